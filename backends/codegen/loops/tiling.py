"""Chooses how a CPU cuts up a matmul, by counting cycles.

The blocking is that of Goto's GEMM, and `mc` and `kc` are its names. A register tile broadcasts a few rows of the left
operand against a few vectors of a packed panel of the right one, and blocks are sized to keep the panels in L2 cache.
Either operand may take either role. Each choice of roles and register tile is costed, and the cheapest wins.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from backends.codegen.dialects import Machine
from backends.codegen.loops.pairs import PAIR
from dispatch import dtypes
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr
from dispatch.ir.kernel import Kernel
from dispatch.ir.values import TRUE
from dispatch.layout import ceil_div, round_up

_CACHED_BYTES = 160 * 1024  # for the panels, and as much for totals that are revisited: both fit any recent L2 cache
_NARROWEST_BLOCK, _WIDEST_BLOCK = 48, 256  # columns; each block reads all of its rows of the left operand
_NEAR = 16  # elements; a longer stride takes a new cache line at each step
_KC = 256  # the depth that is taken at a time when the left operand is staged


def stride(operand: Expr, variable: Expr) -> int | None:
    """How far a plain load, or a conversion of one, moves with each step of `variable`; None if that varies."""
    if operand.op == "cast" or operand.op is PAIR:
        return stride(operand.args[0], variable)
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
    def depth(self) -> int:
        return math.prod(map(ix.extent, self.ks))

    @cached_property
    def stores_by_row(self) -> bool:
        along_m, along_n = (
            sum(ix.terms(s.address)[0].get(x) == 1 for s in self.kernel.stores) for x in (self.m, self.n)
        )
        return along_n >= along_m

    @cached_property
    def transposes_right(self) -> bool:
        """Whether the right operand is contiguous along K, so that it can be packed by 4 x 4 transposes."""
        along_depth = stride(self.right, self.ks[-1]) == 1 and stride(self.right, self.n) != 1
        whole = ix.extent(self.ks[-1]) % 4 == 0 and self.kernel.limit is None
        return along_depth and whole and self.right.op == "load" and self.right.dtype is dtypes.float32

    @cached_property
    def reads_left_in_place(self) -> bool:
        """False if the left operand must be staged: it needs arithmetic, or each step of K would miss the cache."""
        step, inner = stride(self.left, self.ks[-1]), frozenset(k.data for k in self.ks)
        if step is None or self.left.op != "load":
            return False
        if any(self.m.free <= atom.free and atom.free & inner for atom in ix.terms(self.left.args[0])[0]):
            return False
        return abs(step) <= _NEAR or abs(step) * ix.extent(self.ks[-1]) <= 1 << 13


@dataclass(frozen=True)
class Tiling:
    roles: Roles
    rows: int  # of a tile
    vectors: int  # in a row of a tile
    lanes: int
    columns: int  # of a block
    mc: int  # the rows of a block
    kc: int  # how many steps of the outermost loop over K are taken at a time

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def choose_tiling(orientations: list[Roles], cores: int, machine: Machine) -> Tiling:
    """The cheapest tiling. `cores` is how many cores share one matrix of the batch."""
    tiles = [(6, 2), (4, 3), (5, 2), (4, 2), (8, 1)] + [(6, 4), (8, 3), (12, 2), (8, 2)] * (machine.registers > 16)
    candidates = [
        _blocked(roles, rows, vectors, machine.vector_bytes // roles.left.dtype.itemsize, cores, split_columns)
        for roles, (rows, vectors), split_columns in itertools.product(orientations, tiles, (False, True))
    ]
    return min(candidates, key=lambda tiling: _cycles(tiling, cores))


def _kc(roles: Roles) -> int:
    outermost = ix.extent(roles.ks[0])
    if roles.reads_left_in_place or roles.depth <= 1.5 * _KC or roles.kernel.limit is not None:
        return outermost
    if len(roles.ks) > 1:
        return max(outermost * _KC // roles.depth, 1)
    return round_up(ceil_div(outermost, ceil_div(roles.depth, _KC)), 4)


def _blocked(roles: Roles, rows: int, vectors: int, lanes: int, cores: int, split_columns: bool) -> Tiling:
    """Cache-sized blocks for a given register tile, which the cores share evenly by rows or by columns."""
    height, outermost, width, kc = ix.extent(roles.m), ix.extent(roles.ks[0]), vectors * lanes, _kc(roles)
    cached = _CACHED_BYTES // roles.left.dtype.itemsize
    widest = min(max(cached // (roles.depth * kc // outermost), _NARROWEST_BLOCK), _WIDEST_BLOCK)
    panels = ceil_div(ix.extent(roles.n), width)
    fewest_column_blocks = ceil_div(panels, max(widest // width, 1))
    columns = width * ceil_div(panels, round_up(fewest_column_blocks, cores) if split_columns else fewest_column_blocks)

    column_blocks = ceil_div(ix.extent(roles.n), columns)
    fewest_row_blocks = ceil_div(height * columns, cached) if kc < outermost else 1
    row_blocks = round_up(
        fewest_row_blocks, cores // math.gcd(column_blocks, cores) if column_blocks < 4 * cores else 1
    )
    return Tiling(roles, rows, vectors, lanes, columns, rows * ceil_div(ceil_div(height, rows), row_blocks), kc)


def _cycles(t: Tiling, cores: int) -> float:
    roles, panels, tiles = t.roles, t.columns // t.width, t.mc // t.rows
    # For each element:
    packing = 0.4 if stride(roles.right, roles.n) == 1 else 0.7 if roles.transposes_right else 1.5
    reading = 0.15 if roles.reads_left_in_place else 0.8 if stride(roles.left, roles.m) == 1 else 1.5
    storing = 0.0 if roles.stores_by_row else 1.0
    step = max(t.rows * t.vectors / 2, (t.rows + t.vectors) / 2, 4.5) + 0.4  # 2 FMAs or loads a cycle, or latency
    block = roles.depth * (panels * (tiles * step + t.width * packing) + t.mc * reading)
    block += t.mc * panels * (t.vectors * 2 + t.width * storing)
    blocks = ceil_div(ix.extent(roles.n), t.columns) * ceil_div(ix.extent(roles.m), t.mc)
    return block * ceil_div(blocks, cores)
