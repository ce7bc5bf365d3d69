"""Chooses a matmul's tile from its shape alone, so that a program sums in the same order on every run."""

from __future__ import annotations

import itertools
from functools import cache, lru_cache
from typing import NamedTuple

from backends.codegen.dialects import Machine
from dispatch.layout import ceil_div

Shape = tuple[int, int, int, int]
"""Batch, rows, columns and depth."""


class Tile(NamedTuple):
    """A block computes `rows` by `columns`, `depth` at a time. A thread's register tile is `tm` by `tn`."""

    rows: int
    columns: int
    depth: int
    tm: int
    tn: int
    tf32: bool = False  # whether tensor cores multiply

    def k_groups(self, threads: int) -> int:
        """Threads beyond those that the tile needs form this many split-K groups."""
        return threads * self.tm * self.tn // (self.rows * self.columns)

    @property
    def rounds(self) -> int:
        """The largest totals pass through shared memory in two bands."""
        return 2 if self.tm * self.tn > 32 else 1

    def blocks(self, shape: Shape) -> int:
        return shape[0] * ceil_div(shape[1], self.rows) * ceil_div(shape[2], self.columns)

    def padding(self, along_depth: bool) -> int:
        """Added to the rows of a shared tile, so that threads which load together have no bank conflict."""
        return 8 if self.tf32 and along_depth else 4

    def result_padding(self, read_by_row: bool) -> int:
        """The same for the totals."""
        return 8 if self.tf32 and read_by_row else 1

    def shared_elements(self, threads: int) -> int:
        """However the operands and the result lie."""
        sides, depth = (self.rows, self.columns), self.depth
        operands = sum(side * depth + max(side * self.padding(True), depth * self.padding(False)) for side in sides)
        return max(
            operands, self.k_groups(threads) * self.rows * (self.columns + self.result_padding(True)) // self.rounds
        )


@cache
def candidates(threads: int, shared_elements: int, tf32: bool) -> list[Tile]:
    def fits(tile: Tile) -> bool:
        loads = [tile.depth * side // threads for side in (tile.rows, tile.columns)]
        splits_k = 1 <= tile.k_groups(threads) <= min(tile.depth // (8 if tile.tf32 else 2), 32)
        fills_warps = not tile.tf32 or (tile.rows >= 8 * tile.tm and tile.columns >= 4 * tile.tn)
        # Two resident blocks leave a thread 128 registers, and tensor cores need fewer of them for operands.
        in_registers = sum(loads) <= min(32, 72 + 8 * tile.tf32 - tile.tm * tile.tn)
        in_memory = tile.shared_elements(threads) <= shared_elements
        return splits_k and fills_warps and min(loads) >= 1 and in_registers and in_memory

    sides = 8, 16, 32, 64, 128
    kinds = [(*held, False) for held in ((1, 1), (2, 2), (4, 2), (4, 4), (8, 4), (8, 8))]
    kinds += [(*held, True) for held in ((2, 2), (2, 4), (4, 4), (4, 8), (8, 8)) if tf32]
    tiles = (Tile._make((*sizes, *kind)) for *sizes, kind in itertools.product(sides, sides, (*sides, 256), kinds))
    return list(filter(fits, tiles))


def cycles(tile: Tile, shape: Shape, threads: int, units: int) -> float:
    """The constants are a least-squares fit to `benchmarks/tilings.py` on an H100, where the choice came within 7%
    of the best tile, in the geometric mean. Those for TF32 are counted from the instructions instead.
    """
    waves, steps = ceil_div(tile.blocks(shape), units), ceil_div(shape[3], tile.depth)
    held, loads = tile.tm * tile.tn, tile.depth * (tile.rows + tile.columns) / threads
    fetching = loads * (14.7 + 36 / min(tile.rows, tile.columns))
    each = 0.4 * held + 2 * tile.tm + tile.tn if tile.tf32 else 1.5 * held + 4.3 * (tile.tm + tile.tn)
    multiplying = tile.depth / tile.k_groups(threads) * each
    resident = 2 if held + loads > 24 else 4  # blocks that fit at once, and so hide each other's waits
    return waves * (steps * (fetching + multiplying) + 27.5 * held) + ceil_div(waves, resident) * steps * 180


@lru_cache(maxsize=1 << 12)
def choose_tile(shape: Shape, itemsize: int, fixed: bool, tf32: bool, machine: Machine) -> Tile:
    """Unless sizes are `fixed`, only a few tiles compete, so that a new shape seldom compiles anything."""
    tf32 = tf32 and shape[1] >= 64 and shape[2] >= 32  # thinner matmuls measured slower on tensor cores
    tiles = candidates(machine.threads, machine.shared_bytes // itemsize, tf32)
    if not fixed:
        tiles = [choose_tile((1, side, side, 256), itemsize, True, tf32, machine) for side in (128, 512, 4096)]
    return min(tiles, key=lambda tile: cycles(tile, shape, machine.threads, machine.target.units))
