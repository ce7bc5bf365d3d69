"""A matmul's operands on their way from global memory, through registers, to shared memory.

This is software pipelining with one stage: a `Loader` fetches the next stretch of K into registers while the present
one is multiplied, and stores it afterwards. An operand may be any expression, which is how a cast or a convolution's
implicit im2col fuses in. A plain load goes in vectors. The rows of a `SharedTile` are padded against bank conflicts.
"""

from __future__ import annotations

import copy
from typing import NamedTuple

from backends.codegen.grid.tiling import Arithmetic
from backends.codegen.grid.vectors import WIDEST, Lanes, if_aligned, is_multiple, vector_type
from backends.codegen.writer import STORED, Scope
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import DType
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Expr, walk
from dispatch.layout import ceil_div


class MatmulOperand(NamedTuple):
    """An expression of `side`, which is a row or a column of the result, and of `k`, which runs to `k_stop`."""

    value: Expr
    side: Expr
    k: Expr
    k_stop: Expr

    @property
    def stored(self) -> Expr:
        """The value before it was widened from 16 bits, if it was."""
        is_widened = self.value.op == "cast" and self.value.args[0].dtype in (dtypes.float16, dtypes.bfloat16)
        return self.value.args[0] if is_widened else self.value

    @property
    def lies_along_depth(self) -> bool:
        places = [load.args[0] for load in walk([self.value]) if load.op == "load"]
        return any(ix.stride(place, self.k) == 1 != ix.stride(place, self.side) for place in places)

    def as_vectors(self, along_depth: bool) -> _VectorLoad | None:
        """The operand as a load of the widest possible vectors, or None if it is not a load that can use vectors."""
        variable, stop = (self.k, self.k_stop) if along_depth else (self.side, self.side.args[0])
        if (load := unpadded(self.stored)).op != "load":
            return None
        for width in (n for n in (8, 4, 2) if n * load.dtype.itemsize <= WIDEST and is_multiple(stop, n)):
            lanes = Lanes(variable, width)
            wide = values.substitute([load], lanes.replacement)[load]
            if (start := lanes.start_of(*wide.args)) is not None:
                return _VectorLoad(lanes, values.load(load.data, start, wide.args[1]))
        return None


class _VectorLoad(NamedTuple):
    lanes: Lanes
    first: Expr  # the load of the first lane


def unpadded(value: Expr) -> Expr:
    """Drop a `where` that pads with zeros, if the load inside is already masked by the same conditions."""
    if value.op is P.where and value.args[2] is values.const(0, value.dtype):
        load = unpadded(value.args[1])
        if load.op == "load" and set(values.conditions(value.args[0])) <= set(values.conditions(load.args[1])):
            return load
    return value


class SharedTile:
    """`size` rows or columns of an operand, `depth` deep, from byte `start` of shared memory on.

    A split operand has one such array for each of its parts.
    """

    def __init__(
        self, name: str, size: int, depth: int, along_depth: bool, dtype: DType, arithmetic: Arithmetic, start: int
    ) -> None:
        self.name, self.size, self.depth, self.along_depth, self.dtype = name, size, depth, along_depth, dtype
        self.arithmetic, self.start = arithmetic, start
        self.run = depth if along_depth else size
        self.pitch = self.run + arithmetic.padding(along_depth)
        self.elements = self.pitch * (size if along_depth else depth)
        self.end = start + arithmetic.parts * self.elements * dtype.itemsize

    @property
    def declaration(self) -> str:
        kind = STORED[self.dtype.name]
        return f"LOCAL {kind} *{self.name} = (LOCAL {kind} *)(scratch + {self.start // 8});"

    @property
    def transposed(self) -> SharedTile:
        """The same memory with side and depth swapped, for a matmul that sums over this tile's side."""
        other = copy.copy(self)
        other.size, other.depth, other.along_depth = self.depth, self.size, not self.along_depth
        return other

    def element(self, at: str, deep: str) -> str:
        slow, fast = (at, deep) if self.along_depth else (deep, at)
        return f"{self.name}[({slow}) * {self.pitch} + {fast}]"

    def rounded(self, value: str) -> str:
        return f"as_tf32({value})" if self.arithmetic is Arithmetic.TF32 else value


class Loader:
    """Fills a shared tile in two steps, so that other work can hide the wait for global memory between them.

    Neighbouring threads copy neighbouring elements. A vector travels as 32-bit words, which nothing unpacks.
    """

    def __init__(self, tile: SharedTile, operand: MatmulOperand, threads: int, scope: Scope) -> None:
        self.tile, self.operand, self.scope, self.next = tile, operand, scope, f"{tile.name}_next"
        self.as_read = tile  # the tile as a register tile indexes it, which for a halo is through a table
        dtype = operand.value.dtype if tile.arithmetic is Arithmetic.SPLIT else tile.dtype
        self.value = operand.stored if operand.stored.dtype is dtype else operand.value
        self.vectors = operand.as_vectors(tile.along_depth) if operand.stored.dtype is dtype else None
        width = self.vectors.lanes.width if self.vectors else 1
        self.words = width * dtype.itemsize // 4
        self.kind = vector_type(dtypes.int32, self.words, scope) if self.vectors else STORED[dtype.name]
        moves, across = tile.size * tile.depth // width, tile.run // width
        self.count = ceil_div(moves, threads)
        fast, slow = ("deep", "at") if tile.along_depth else ("at", "deep")
        # If `across` is a power of two, the terms are divided separately, so the compiler sees what is constant.
        terms = ["thread_id", f"r * {threads}"] if across & across - 1 == 0 else [f"(thread_id + r * {threads})"]
        has_work = f"if (thread_id + r * {threads} < {moves}) " if moves % threads else ""
        self._each_move = f"""UNROLL
            for (idx r = 0; r < {self.count}; r++) {has_work}{{
                const idx {fast} = ({" + ".join(f"{x} % {across}" for x in terms)}) * {width};
                const idx {slow} = {" + ".join(f"{x} / {across}" for x in terms)};"""

    @property
    def declaration(self) -> str:
        return f"{self.tile.declaration}\n{self.kind} {self.next}[{self.count}];"

    def fetch(self, edge: str, k_start: str) -> str:
        """Load into registers the tile that starts at these values of the side and of `k`."""
        if self.vectors is None:
            inner = self.scope.inside()
            return self._each_inside(edge, k_start, "0", inner, f"{self.next}[r] = {inner(self.value)};")
        (lanes, first), inner = self.vectors, self.scope.inside()
        inner.lines.append(lanes.definition)
        test, place = inner.condition(first.args[1]), f"({inner.unit.pointer(first.data)} + {inner(first.args[0])})"
        halves = f"((const GLOBAL u16 *){place})"
        wide = f"{self.next}[r] = *(const GLOBAL {self.kind} *){place};"
        narrow = f"""UNROLL for (idx w = 0; w < {self.words}; w++)
            {self.next}[r].lanes[w] = {halves}[2 * w] | (u32){halves}[2 * w + 1] << 16;"""
        wide, narrow = (self._each_inside(edge, k_start, "{{0}}", inner, test + load) for load in (wide, narrow))
        return if_aligned([first.data], lanes.width, wide, narrow, self.scope)

    def _each_inside(self, edge: str, k_start: str, zero: str, inner: Scope, statement: str) -> str:
        _, side, k, k_stop = self.operand
        tests = within(side, side.args[0], self.tile.size, self.scope) + within(k, k_stop, self.tile.depth, self.scope)
        return f"""{self._each_move}
            const idx {side.data} = {edge} + at, {k.data} = {k_start} + deep;
            const {self.kind} zero = {zero};
            {self.next}[r] = zero;
            if ({" && ".join(tests) or 1}) {{
                {chr(10).join([*inner.lines, statement])}
            }}
        }}"""

    def stage(self) -> str:
        """Store to shared memory what was fetched."""
        tile, element, fetched = self.tile, self.tile.element("at", "deep"), f"{self.next}[r]"
        if tile.arithmetic is Arithmetic.SPLIT:
            statements = self._split(element, fetched)
        elif self.vectors is None:
            statements = f"{element} = {tile.rounded(fetched)};"
        else:
            word = f"{fetched}.lanes[w]"
            rounding = f"UNROLL for (idx w = 0; w < {self.words}; w++) {word} = as_uint(as_tf32(as_float({word})));\n"
            statements = (
                rounding * (tile.arithmetic is Arithmetic.TF32) + f"*(LOCAL {self.kind} *)&{element} = {fetched};"
            )
        return f"{self._each_move}\n{statements}\n}}"

    def _split(self, element: str, fetched: str) -> str:
        each_part, place = "UNROLL for (idx part = 0; part < 3; part++)", f"(&{element} + part * {self.tile.elements})"
        if self.vectors is None:
            return f"u32 parts[3];\nsplit_pair({fetched}, 0, parts);\n{each_part} *{place} = parts[part];"
        pairs, kind = self.words // 2, vector_type(dtypes.int32, self.words // 2, self.scope)
        return f"""u32 parts[{pairs}][3];
            UNROLL for (idx w = 0; w < {pairs}; w++)
                split_pair(as_float({fetched}.lanes[2 * w]), as_float({fetched}.lanes[2 * w + 1]), parts[w]);
            {each_part} {{
                {kind} packed;
                UNROLL for (idx w = 0; w < {pairs}; w++) packed.lanes[w] = parts[w][part];
                *(LOCAL {kind} *){place} = packed;
            }}"""


def within(variable: Expr, bound: Expr, step: int, scope: Scope) -> list[str]:
    """The bounds test for a variable that advances in tiles of `step`. There is none if `step` divides `bound`."""
    return [] if (ix.constant(bound) or 1) % step == 0 else [f"{variable.data} < {scope(bound)}"]
