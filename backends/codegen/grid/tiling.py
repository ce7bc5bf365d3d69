"""Chooses a product's tile from its shape alone, so that a program sums in the same order on every run."""

from __future__ import annotations

import itertools
from functools import cache, lru_cache
from typing import NamedTuple

from backends.codegen.dialects import Machine
from dispatch.layout import ceil_div

PADDING = 4
"""Added to the rows of a slab, so that eight of them start in different banks of shared memory."""

Shape = tuple[int, int, int, int]
"""Batch, rows, columns and depth."""


class Tile(NamedTuple):
    """A block computes `rows` by `columns`, `depth` at a time. Each thread holds `down` by `across` of them."""

    rows: int
    columns: int
    depth: int
    down: int
    across: int

    def teams(self, threads: int) -> int:
        """Threads beyond those that the tile needs split the inner dimension among teams."""
        return threads * self.down * self.across // (self.rows * self.columns)

    @property
    def rounds(self) -> int:
        """The largest totals pass through shared memory in two bands."""
        return 2 if self.down * self.across > 32 else 1

    def blocks(self, shape: Shape) -> int:
        return shape[0] * ceil_div(shape[1], self.rows) * ceil_div(shape[2], self.columns)

    def shared_elements(self, threads: int) -> int:
        slabs = sum(side * self.depth + PADDING * max(side, self.depth) for side in (self.rows, self.columns))
        return max(slabs, self.teams(threads) * self.rows * (self.columns + 1) // self.rounds)


@cache
def candidates(threads: int, shared_elements: int) -> list[Tile]:
    def fits(tile: Tile) -> bool:
        loads = [tile.depth * side // threads for side in (tile.rows, tile.columns)]
        shares = 1 <= tile.teams(threads) <= min(tile.depth // 2, 32)
        in_registers = sum(loads) <= min(32, 72 - tile.down * tile.across)  # of the 128 that two resident blocks leave
        return shares and min(loads) >= 1 and in_registers and tile.shared_elements(threads) <= shared_elements

    sides, held = (8, 16, 32, 64, 128), ((1, 1), (2, 2), (4, 2), (4, 4), (8, 4), (8, 8))
    tiles = (Tile._make((*sizes, *each)) for *sizes, each in itertools.product(sides, sides, (*sides, 256), held))
    return list(filter(fits, tiles))


def cycles(tile: Tile, shape: Shape, threads: int, units: int) -> float:
    """The constants are a least-squares fit to `benchmarks/tilings.py` on an H100, where the choice came within 7%
    of the best tile, in the geometric mean.
    """
    waves, steps = ceil_div(tile.blocks(shape), units), ceil_div(shape[3], tile.depth)
    held, loads = tile.down * tile.across, tile.depth * (tile.rows + tile.columns) / threads
    fetching = loads * (14.7 + 36 / min(tile.rows, tile.columns))
    multiplying = tile.depth / tile.teams(threads) * (1.5 * held + 4.3 * (tile.down + tile.across))
    resident = 2 if held + loads > 24 else 4  # blocks that fit at once, and so hide each other's waits
    return waves * (steps * (fetching + multiplying) + 27.5 * held) + ceil_div(waves, resident) * steps * 180


@lru_cache(maxsize=1 << 12)
def choose_tile(shape: Shape, itemsize: int, fixed: bool, machine: Machine) -> Tile:
    """Unless sizes are `fixed`, only a few tiles compete, so that a new shape seldom compiles anything."""
    tiles = candidates(machine.threads, machine.shared_bytes // itemsize)
    if not fixed:
        tiles = [choose_tile((1, side, side, 256), itemsize, True, machine) for side in (128, 512, 4096)]
    return min(tiles, key=lambda tile: cycles(tile, shape, machine.threads, machine.target.units))
