"""Chooses how a CPU cuts up a product, by counting cycles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from backends.codegen.dialects import Machine
from dispatch import dtypes
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr
from dispatch.ir.kernel import Kernel
from dispatch.ir.values import TRUE

_CACHED_BYTES = 160 * 1024  # of panels, and again of a result that is revisited: both stay in any recent L2 cache
_NARROWEST_BLOCK, _WIDEST_BLOCK = 48, 256  # columns; each block reads all of its rows of the left operand
_NEAR = 16  # elements; a longer stride takes a new cache line at each step
_SLAB = 256  # the depth that is taken at a time when the left operand is staged


def stride(operand: Expr, variable: Expr) -> int | None:
    """How far a plain load moves with each step of `variable`; None if that is not constant."""
    if operand.op != "load" or operand.args[1] is not TRUE:
        return None
    atoms, _ = ix.terms(operand.args[0])
    return (
        None if any(atom is not variable and variable.free <= atom.free for atom in atoms) else atoms.get(variable, 0)
    )


@dataclass(frozen=True)
class Roles:
    """`m` and `left` are the side that is broadcast; `n` and `right` the side that fills vectors."""

    kernel: Kernel
    m: Expr
    n: Expr
    left: Expr
    right: Expr
    ks: tuple[Expr, ...]

    @cached_property
    def stores_by_row(self) -> bool:
        along_m, along_n = (
            sum(ix.terms(s.address)[0].get(x) == 1 for s in self.kernel.stores) for x in (self.m, self.n)
        )
        return along_n >= along_m

    @cached_property
    def transposes_right(self) -> bool:
        """Whether the right operand runs along the inner dimension, so that it can be packed in squares of four."""
        along_depth = stride(self.right, self.ks[-1]) == 1 and stride(self.right, self.n) != 1
        whole = ix.extent(self.ks[-1]) % 4 == 0 and self.kernel.limit is None
        return along_depth and whole and self.right.dtype is dtypes.float32

    @cached_property
    def reads_left_in_place(self) -> bool:
        """Otherwise it is staged: it takes arithmetic, or each step of the inner loop would miss the cache."""
        step, inner = stride(self.left, self.ks[-1]), frozenset(k.data for k in self.ks)
        if step is None or any(
            self.m.free <= atom.free and atom.free & inner for atom in ix.terms(self.left.args[0])[0]
        ):
            return False
        return abs(step) <= _NEAR or abs(step) * ix.extent(self.ks[-1]) <= 1 << 13


@dataclass(frozen=True)
class Tiling:
    roles: Roles
    rows: int  # of a tile
    vectors: int  # in a row of a tile
    lanes: int
    columns: int  # of a block
    share: int  # the rows of a block
    slab: int  # how much of the outermost inner loop is taken at a time

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def choose_tiling(orientations: list[Roles], cores: int, machine: Machine) -> Tiling:
    """`cores` is how many are to share one matrix of the batch."""
    return min((pair for roles in orientations for pair in _costs(roles, cores, machine)), key=lambda pair: pair[0])[1]


def _costs(roles: Roles, cores: int, machine: Machine) -> Iterator[tuple[float, Tiling]]:
    itemsize = roles.left.dtype.itemsize
    lanes, cached = machine.vector_bytes // itemsize, _CACHED_BYTES // itemsize
    height, breadth, outermost = ix.extent(roles.m), ix.extent(roles.n), ix.extent(roles.ks[0])
    depth, slab = math.prod(map(ix.extent, roles.ks)), outermost
    if not roles.reads_left_in_place and depth > 1.5 * _SLAB and roles.kernel.limit is None:
        slab = (
            -(-outermost // (4 * -(-depth // _SLAB))) * 4 if len(roles.ks) == 1 else max(outermost * _SLAB // depth, 1)
        )
    # Cycles for each element.
    packing = 0.4 if stride(roles.right, roles.n) == 1 else 0.7 if roles.transposes_right else 1.5
    reading = 0.15 if roles.reads_left_in_place else 0.8 if stride(roles.left, roles.m) == 1 else 1.5
    storing = 0.0 if roles.stores_by_row else 1.0

    shapes = [(6, 2), (4, 3), (5, 2), (4, 2), (8, 1)] + [(6, 4), (8, 3), (12, 2), (8, 2)] * (machine.registers > 16)
    for (rows, vectors), split_columns in itertools.product(shapes, (False, True)):
        width = vectors * lanes
        panels, tiles = -(-breadth // width), -(-height // rows)
        across = -(
            -panels // max(min(max(cached // (depth * slab // outermost), _NARROWEST_BLOCK), _WIDEST_BLOCK) // width, 1)
        )
        per_block = -(-panels // (-(-across // cores) * cores if split_columns else across))
        across = -(-panels // per_block)
        unit = cores // math.gcd(across, cores) if across < 4 * cores else 1
        fewest = -(-height * per_block * width // cached) if slab < outermost else 1
        share = -(-tiles // (-(-fewest // unit) * unit))
        step = max(rows * vectors / 2, (rows + vectors) / 2, 4.5) + 0.4  # two units, two loads, and the latency
        block = depth * (per_block * (share * step + width * packing) + share * rows * reading)
        block += share * per_block * rows * (vectors * 2 + width * storing)
        cycles = block * -(-across * -(-tiles // share) // cores)
        yield cycles, Tiling(roles, rows, vectors, lanes, per_block * width, share * rows, slab)
