"""Attention and its gradients on a GPU: FlashAttention's tiling, with the weights in shared memory.

A block owns a tile of rows, and keeps their operands in shared memory. For each tile of columns it computes the *inner*
dots into registers, turns them into weights, and multiplies those by the columns' operand into the totals.

If the weights are a softmax's, it is computed online: each row keeps the greatest score so far. Whenever that rises,
its sum and its totals are scaled down to match.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from backends.codegen.dialects import Machine
from backends.codegen.grid.register_tiles import RegisterTile, each_total, register_tile
from backends.codegen.grid.rows import coordinates
from backends.codegen.grid.shared_tiles import Loader, MatmulOperand, SharedTile
from backends.codegen.grid.tiling import Arithmetic, Tile
from backends.codegen.writer import Part, Scope, c_type
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import DType
from dispatch.errors import KernelError
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr, walk
from dispatch.ir.kernel import Kernel
from dispatch.layout import ceil_div, round_up

_MOST_SHARED_BYTES = 100 << 10  # so that two blocks are resident
_MOST_PREFETCHED = 32  # elements for each thread and operand


class _Tiling(NamedTuple):
    """A block takes `size` rows and `size` columns at a time. `across` threads share each row."""

    size: int
    across: int
    tm: int
    arithmetic: Arithmetic

    def padded(self, features: int) -> int:
        is_fma = self.arithmetic is Arithmetic.FMA
        return round_up(features, max(self.across, 4) if is_fma else max(2 * self.across, 16))

    def tile(self, columns: int, depth: int) -> Tile:
        return Tile(self.size, columns, depth, self.tm, columns // self.across, self.arithmetic)

    def shared_bytes(self, features: int, itemsize: int) -> int:
        """An upper bound: two row operands, two column operands, the weights, and a number from each thread."""
        padding = self.arithmetic.padding(True)
        return self.size * (itemsize * (4 * (self.padded(features) + padding) + self.size + padding) + 8 * self.across)


@cache
def tilings(machine: Machine, arithmetic: Arithmetic, features: int, itemsize: int) -> list[_Tiling]:
    """The tilings that fit in a block, from the largest."""
    found, threads = [], machine.threads
    for size in (64, 32, 16):
        across = threads * 2 // size if arithmetic is not Arithmetic.FMA else 1 << threads.bit_length() // 2
        tiling = _Tiling(size, across, size * across // threads, arithmetic)
        is_whole = 1 <= tiling.tm <= 8 and size >= across * (1 if arithmetic is Arithmetic.FMA else 2)
        in_memory = tiling.shared_bytes(features, itemsize) <= min(machine.largest_shared_bytes, _MOST_SHARED_BYTES)
        if is_whole and in_memory and (size == 16 or size * features <= _MOST_PREFETCHED * threads):
            found.append(tiling)
    return found


def _choose_tiling(kernel: Kernel, dot: Expr, operands: list[MatmulOperand], machine: Machine) -> tuple[_Tiling, DType]:
    """A tiling, and its shared tiles' dtype. Large tiles are faster, if there are enough to fill the device."""
    dtype, stored = dot.dtype, operands[0].stored.dtype
    features = max(map(ix.extent, [kernel.axes[-1], *(x.k for x in operands)]))  # values may be wider than keys
    options = [(Arithmetic.FMA, dtype)]
    if machine.tensor_cores and dtype.itemsize == 4 and (stored is not dtype or dot.data):
        # With two inner dots the weights are the scores' cotangent, which float16 has too little range for.
        is_half = stored is dtypes.bfloat16 or (stored is dtypes.float16 and len(operands) == 1)
        options.insert(0, (Arithmetic.HALF, stored) if is_half else (Arithmetic.TF32, dtype))
    for arithmetic, shared in options:
        if found := tilings(machine, arithmetic, features, shared.itemsize)[:2]:
            batch, rows, _ = map(ix.extent, kernel.axes)
            return found[0 if batch * (rows // found[0].size) >= machine.target.units else -1], shared
    raise KernelError(f"attention with {features} features does not fit in a block of {machine.threads} threads")


def write_attention(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    return _Writer(kernel, scope, machine).part()


class _Writer:
    def __init__(self, kernel: Kernel, scope: Scope, machine: Machine) -> None:
        assert kernel.inner is not None
        self.kernel, self.scope, self.threads = kernel, scope, machine.threads
        (self.batch, self.m, self.last), self.n = kernel.axes, kernel.inner
        *self.dots, self.dot = (expr for expr in kernel.exprs if expr.op == "dot")
        self.reductions = {expr.data: expr for expr in kernel.exprs if expr.op == "reduce"}
        self.kind = c_type(self.dot.dtype)
        of_rows = [MatmulOperand(dot.args[1], self.m, dot.args[0], dot.args[0].args[0]) for dot in self.dots]
        of_columns = [MatmulOperand(dot.args[2], self.n, dot.args[0], dot.args[0].args[0]) for dot in self.dots]
        of_columns.append(MatmulOperand(self.dot.args[2], self.n, self.last, self.last.args[0]))
        self.tiling, self.dtype = _choose_tiling(kernel, self.dot, of_rows, machine)
        self.end = 0  # the bytes of shared memory that are taken so far
        loaders = {operand: self._loader(operand) for operand in dict.fromkeys(of_rows + of_columns)}
        self.kept, self.streamed = ([loaders[x] for x in operands] for operands in (of_rows, of_columns))
        # A softmax's weights are split in two 16-bit parts, so that the output is still only rounded once.
        parts = 2 if self.reductions and self.tiling.arithmetic is Arithmetic.HALF else 1
        self.weights = [self._shared_tile(self.tiling.size) for _ in range(parts)]
        self.scores = self.tiling.tile(self.tiling.size, 16)  # any depth that is a multiple of `step_depth` would do
        self.totals = self.tiling.tile(self.streamed[-1].tile.depth, self.tiling.size)
        self.inner = [
            register_tile(self.scores, left.tile, right.tile, f"dots{n}")
            for n, (left, right) in enumerate(zip(self.kept, self.streamed))
        ]
        self.outer = [register_tile(self.totals, x, self.streamed[-1].tile.transposed, "totals") for x in self.weights]
        self.each_row = f"UNROLL for (idx y = 0; y < {self.tiling.tm}; y++)"

    def _shared_tile(self, depth: int) -> SharedTile:
        size, _, _, arithmetic = self.tiling
        tile = SharedTile(self.scope.unit.fresh("tile"), size, depth, True, self.dtype, arithmetic, self.end)
        self.end = tile.end
        return tile

    def _loader(self, operand: MatmulOperand) -> Loader:
        return Loader(self._shared_tile(self.tiling.padded(ix.extent(operand.k))), operand, self.threads, self.scope)

    def part(self) -> Part:
        scope, size, streamed = self.scope, self.tiling.size, list(dict.fromkeys(self.streamed))
        batches, rows, _ = scope.extent(self.batch), scope.extent(self.m), scope.extent(self.n)
        limit = scope.inside()
        stop = limit(self.kernel.limit or self.n.args[0])

        def fetch(start: str) -> str:
            return "\n".join(loader.fetch(start, "0") for loader in streamed)

        # The last rows come first, since under a causal mask they have the most columns.
        text = f"""{scope.flush()}
            const idx row_edge = (({rows} - 1) / {size} - block / {batches}) * {size};
            {coordinates(f"block % {batches}", [self.batch], scope)}
            idx stop;
            {{
                const idx {self.m.data} = row_edge + {size - 1};
                {limit.flush(f"stop = {stop};")}
            }}
            {self.outer[0].places}
            {chr(10).join(loader.declaration for loader in self.kept + streamed)}
            {chr(10).join(tile.declaration for tile in self.weights)}
            LOCAL {self.kind} *exchange = (LOCAL {self.kind} *)(scratch + {self.end // 8});
            {self.kind} totals[{self.totals.tm}][{self.totals.tn}], peaks[{self.totals.tm}], sums[{self.totals.tm}];
            {each_total(self.totals)} totals[y][x] = 0;
            {self.each_row} peaks[y] = -INFINITY, sums[y] = 0;
            {chr(10).join(loader.fetch("row_edge", "0") for loader in self.kept)}
            {fetch("0")}
            {chr(10).join(loader.stage() for loader in self.kept)}
            for (idx column_edge = 0; column_edge < stop; column_edge += {size}) {{
                {chr(10).join(loader.stage() for loader in streamed)}
                BARRIER;
                if (column_edge + {size} < stop) {{
                    {fetch(f"column_edge + {size}")}
                }}
                {self._inner_dots()}
                {self._softmax_weights() if self.reductions else self._weights({})}
                BARRIER;
                {chr(10).join(_steps(held, size) for held in self.outer)}
                BARRIER;
            }}
            {self._stores()}"""
        blocks = ix.extent(self.batch) * ceil_div(ix.extent(self.m), size)
        return Part(text, blocks, self.end + size * self.tiling.across * self.dot.dtype.itemsize)

    def _inner_dots(self) -> str:
        return "\n".join(
            f"""{self.kind} dots{n}[{self.scores.tm}][{self.scores.tn}];
            {each_total(self.scores)} dots{n}[y][x] = 0;
            {_steps(held, loader.tile.depth)}"""
            for n, (held, loader) in enumerate(zip(self.inner, self.kept))
        )

    def _each_weight(self, inner: Scope, *statements: str) -> str:
        """A loop over a thread's scores. Past an edge it repeats the last row or column, so loads need no branch."""
        rows, columns = self.scope.extent(self.m), self.scope.extent(self.n)
        is_whole = (ix.constant(self.n.args[0]) or 1) % self.tiling.size == 0
        return f"""{each_total(self.scores)} {{
            const idx row = {self.inner[0].row}, column = {self.inner[0].column};
            const idx {self.m.data} = LEAST(row_edge + row, {rows} - 1);
            const idx {self.n.data} = LEAST(column_edge + column, {columns} - 1);
            const i32 is_inside = {1 if is_whole else f"column_edge + column < {columns}"};
            {inner.flush(*statements)}
        }}"""

    def _weights(self, known: dict[Expr, str]) -> str:
        inner = self.scope.inside({dot: f"dots{n}[y][x]" for n, dot in enumerate(self.dots)} | known)
        statements = [f"{self.kind} weight = is_inside ? {inner(self.dot.args[1])} : 0;"]
        for tile in self.weights:
            element, name = tile.element("row", "column"), self.dtype.name
            whole = f"{element} = {tile.rounded('weight')};"
            part = f"{{ const u32 part = to_{name}(weight); {element} = part; weight -= from_{name}(part); }}"
            statements.append(whole if self.dtype is self.dot.dtype else part)
        summed = [f"sums[y] += is_inside ? {inner(self.reductions[P.add].args[1])} : 0;"] if known else []
        return self._each_weight(inner, *statements, *summed)

    def _softmax_weights(self) -> str:
        """Overwrite the dots with the scores, raise each row's peak, and rescale by `exp(earlier peak - new peak)`."""
        peak, exponential = self.reductions[P.maximum], self.reductions[P.add].args[1]
        score = peak.args[1]
        scoring = self.scope.inside({self.dots[0]: "dots0[y][x]"})
        scaling = self.scope.inside({score: "earlier[y]", peak: "peaks[y]"})
        scored, factor = f"dots0[y][x] = is_inside ? {scoring(score)} : -INFINITY;", scaling(exponential)
        return f"""{self.kind} earlier[{self.scores.tm}];
            {self.each_row} earlier[y] = peaks[y];
            {self._each_weight(scoring, scored, "peaks[y] = fmax(peaks[y], dots0[y][x]);")}
            {self._across_rows("peaks", "fmax(peaks[y], other)", "-INFINITY")}
            {self.each_row} {{
                {scaling.flush(f"sums[y] *= {factor};")}
                UNROLL for (idx x = 0; x < {self.totals.tn}; x++) totals[y][x] *= {factor};
            }}
            {self._weights({score: "dots0[y][x]", peak: "peaks[y]"})}"""

    def _across_rows(self, array: str, combined: str, identity: str) -> str:
        """Reduce `array` across the threads that share a row, and give each of them the result."""
        across = self.tiling.across
        row = f"exchange + ({self.outer[0].row}) * {across}"
        return f"""{self.each_row} ({row})[column_thread] = {array}[y];
            BARRIER;
            {self.each_row} {{
                {array}[y] = {identity};
                UNROLL for (idx peer = 0; peer < {across}; peer++) {{
                    const {self.kind} other = ({row})[peer];
                    {array}[y] = {combined};
                }}
            }}"""

    def _stores(self) -> str:
        """Values that use the totals are stored per element. Others, such as a softmax's sum, are stored per row."""
        known = {self.dot: "totals[y][x]"} | dict(zip(self.reductions.values(), ("peaks[y]", "sums[y]")))
        wide = [store for store in self.kernel.stores if self.dot in walk([store.value])]
        narrow = [store for store in self.kernel.stores if store not in wide]
        return f"""{self._across_rows("sums", "sums[y] + other", "0") if self.reductions else ""}
            {each_total(self.totals)} {{
                const idx {self.m.data} = row_edge + {self.outer[0].row}, {self.last.data} = {self.outer[0].column};
                if ({self.m.data} < {self.scope.extent(self.m)} && {self.last.data} < {ix.extent(self.last)}) {{
                    {self.scope.inside(known).stores(wide)}
                    if (x == 0 && {self.last.data} == 0) {{
                        {self.scope.inside(known).stores(narrow)}
                    }}
                }}
            }}"""


def _steps(held: RegisterTile, depth: int) -> str:
    return f"""_Pragma("unroll 4")
        for (idx first = 0; first < {depth}; first += {held.step_depth}) {{
            {held.step}
        }}"""
