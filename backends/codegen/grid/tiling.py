"""Chooses a product's tile from its shape alone, so that a program sums in the same order on every run."""

from __future__ import annotations

import itertools
from functools import cache
from typing import NamedTuple

from backends.codegen.dialects import Machine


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

    def shared_elements(self, threads: int) -> int:
        return max(self.depth * (self.rows + self.columns + 8), self.teams(threads) * self.rows * (self.columns + 1))


@cache
def candidates(machine: Machine, itemsize: int) -> list[Tile]:
    sides, threads = (8, 16, 32, 64, 128), machine.threads
    found = []
    for rows, columns, depth, held in itertools.product(sides, sides, sides, ((1, 1), (2, 2), (4, 2), (4, 4), (8, 4))):
        tile = Tile(rows, columns, depth, *held)
        loads = depth * min(rows, columns) // threads, depth * (rows + columns) // threads
        if 1 <= tile.teams(threads) <= min(depth, 16) and loads[0] >= 1 and loads[1] <= 32:
            if tile.shared_elements(threads) * itemsize <= machine.shared_bytes:
                found.append(tile)
    return found


def cycles(tile: Tile, batch: int, m: int, n: int, k: int, machine: Machine) -> float:
    threads, teams = machine.threads, tile.teams(machine.threads)
    blocks = batch * -(-m // tile.rows) * -(-n // tile.columns)
    waves, steps = -(-blocks // machine.target.units), -(-k // tile.depth)
    loads, turns = tile.depth * (tile.rows + tile.columns) / threads, tile.depth / teams
    step = 22 * loads + turns * max(2.4 * tile.down * tile.across, 5 * (tile.down + tile.across))
    finish = 14 * tile.down * tile.across + 40 * tile.rows * tile.columns / threads
    return steps * (max(waves * step, 300 + step) + 40) + waves * finish


@cache
def choose_tile(batch: int, m: int, n: int, k: int, itemsize: int, fixed: bool, machine: Machine) -> Tile:
    """Unless sizes are `fixed`, only a few tiles compete, so that a new shape seldom compiles anything."""
    tiles = candidates(machine, itemsize)
    if not fixed:
        tiles = list(
            dict.fromkeys(choose_tile(1, side, side, 256, itemsize, True, machine) for side in (128, 512, 4096))
        )
    return min(tiles, key=lambda tile: cycles(tile, batch, m, n, k, machine))
