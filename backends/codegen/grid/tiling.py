"""Chooses a matmul's tile from its shape alone, so that a program sums in the same order on every run.

There are two levels, as in any GEMM for a GPU. A block's tile of the result is fed through shared memory, a stretch of
K at a time, and each thread holds a register tile of it. If a tile leaves threads over, they split K. Every tiling that
fits the device's shared memory and registers is listed, and a cost model picks one. Nothing is timed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from enum import Enum
from functools import cache, lru_cache
from typing import NamedTuple

from backends.codegen.dialects import Machine
from dispatch.layout import ceil_div

Extents = tuple[int, int, int, int]
"""Batch, rows, columns and depth."""

_LEAST_SPLIT_DEPTH = 128  # a shorter sum of FMAs is more accurate than split operands


class Arithmetic(Enum):
    """The instructions that multiply. All but FMA run on tensor cores, and sum in float32."""

    FMA = "fma"
    TF32 = "tf32"  # on float32 that is rounded to 11 bits
    SPLIT = "split"  # on float32 that is split in three bfloat16 numbers
    HALF = "half"  # on float16 or bfloat16

    @property
    def least_depth(self) -> int:
        return 2 if self is Arithmetic.FMA else 8 if self is Arithmetic.TF32 else 16

    @property
    def parts(self) -> int:
        return 3 if self is Arithmetic.SPLIT else 1

    def operand_bytes(self, itemsize: int) -> int:
        """The bytes that one element of an operand takes in shared memory."""
        return 2 * self.parts if self.least_depth == 16 else itemsize

    def padding(self, along_depth: bool) -> int:
        """Added to the rows of a shared tile, so that threads which load together have no bank conflict."""
        return 8 if self.least_depth == 16 or (self is Arithmetic.TF32 and along_depth) else 4

    def result_padding(self, by_row: bool) -> int:
        """Added to the rows of the totals in shared memory, also against bank conflicts."""
        return 8 if self is not Arithmetic.FMA and by_row else 4


_SPARE_REGISTERS = {Arithmetic.FMA: 72, Arithmetic.TF32: 80, Arithmetic.SPLIT: 60, Arithmetic.HALF: 80}
"""A thread's registers for totals and prefetched operands. Two resident blocks leave it 128 in all."""


HALO_COLUMNS = 32, 64, 128, 256


class Footprint(NamedTuple):
    """What a convolution reads of its image. See `halos.py`."""

    taps: int
    channels: int
    rows: tuple[int, ...]  # in the halo of a tile, for each of `HALO_COLUMNS`


class Halo(NamedTuple):
    taps: int
    rows: int


class Problem(NamedTuple):
    shape: Extents
    itemsize: int  # of the totals
    arithmetic: Arithmetic  # what may be used, beside FMAs
    widths: tuple[int, int]  # of the vectors that each operand can be loaded in
    is_serial: bool = False  # whether one block is to compute all the tiles, in turn
    footprint: Footprint | None = None


class Tile(NamedTuple):
    """A block computes `rows` by `columns`, `depth` at a time. A thread's register tile is `tm` by `tn`."""

    rows: int
    columns: int
    depth: int
    tm: int
    tn: int
    arithmetic: Arithmetic = Arithmetic.FMA
    halo: Halo | None = None  # if the right operand is staged as a halo. `depth` is then taps times a chunk of channels

    @property
    def staged(self) -> list[tuple[int, int]]:
        """The side and the depth of each operand in shared memory."""
        right = (self.halo.rows, self.depth // self.halo.taps) if self.halo else (self.columns, self.depth)
        return [(self.rows, self.depth), right]

    def k_groups(self, threads: int) -> int:
        """Threads beyond those that the tile needs form this many split-K groups."""
        return threads * self.tm * self.tn // (self.rows * self.columns)

    @property
    def rounds(self) -> int:
        """The bands of rows in which the totals pass through shared memory: two for the largest register tile."""
        return 2 if self.tm == self.tn == 8 else 1

    def blocks(self, shape: Extents) -> int:
        return shape[0] * ceil_div(shape[1], self.rows) * ceil_div(shape[2], self.columns)

    def shared_bytes(self, threads: int, itemsize: int) -> int:
        """The shared memory that a block needs, for the worst layout of the operands and the result."""

        def padded(a: int, b: int, after_a: int, after_b: int) -> int:
            return max((a + after_a) * b, a * (b + after_b))

        arithmetic, band = self.arithmetic, self.rows // self.rounds
        paddings = arithmetic.padding(False), arithmetic.padding(True)
        operands = sum(padded(*sides, *paddings) for sides in self.staged) * arithmetic.operand_bytes(itemsize)
        table = 2 * self.halo.taps * self.columns if self.halo else 0
        totals = padded(band, self.columns, arithmetic.result_padding(False), arithmetic.result_padding(True))
        return max(operands + table, self.k_groups(threads) * totals * itemsize)

    def loads(self, problem: Problem, threads: int) -> list[tuple[int, int]]:
        """For each operand, how many loads a thread makes for one stretch of K, and the registers that each fills."""
        is_half = self.arithmetic is Arithmetic.HALF
        widths = (1, 1) if problem.arithmetic is Arithmetic.HALF and not is_half else problem.widths
        return [
            (ceil_div(side * depth, threads * width), ceil_div(width, 1 + is_half))
            for (side, depth), width in zip(self.staged, widths)
        ]

    def fetched(self, problem: Problem, threads: int) -> int:
        """The registers that a thread's loads for one stretch of K fill."""
        return sum(count * registers for count, registers in self.loads(problem, threads))

    def prefetches(self, problem: Problem, threads: int) -> bool:
        """Whether the next stretch fits in registers while this one is multiplied."""
        return self.fetched(problem, threads) <= min(32, _SPARE_REGISTERS[self.arithmetic] - self.tm * self.tn)


_SIDES = 8, 16, 32, 64, 128
_MOST_HALO_REGISTERS = 88  # for totals and fetched operands, when nothing is prefetched


@cache
def _divisions(threads: int, arithmetic: Arithmetic, columns: tuple[int, ...]) -> list[Tile]:
    """The ways to divide a tile among a block's threads, with no depth yet."""

    def fits(tile: Tile) -> bool:
        k_groups = tile.k_groups(threads)
        if k_groups * tile.rows * tile.columns != threads * tile.tm * tile.tn or k_groups & k_groups - 1:
            return False
        fills_warps = arithmetic is Arithmetic.FMA or (tile.rows >= 8 * tile.tm and tile.columns >= 4 * tile.tn)
        return k_groups <= 32 and fills_warps and tile.rows % tile.tm == 0

    if arithmetic is Arithmetic.FMA:
        held = [(1, 1), (2, 2), (3, 2), (4, 2), (3, 4), (4, 4), (6, 4), (8, 4), (8, 8)]
    else:
        held = [(2, 2), (2, 4), (2, 8), (4, 4), (6, 2), (6, 4), (4, 8), (8, 8)]
    sizes = itertools.product((*_SIDES, 24, 48, 96), columns)
    return list(filter(fits, (Tile(*size, 0, *each, arithmetic) for size, each in itertools.product(sizes, held))))


@cache
def _plain_tiles(threads: int, shared_bytes: int, itemsize: int, arithmetic: Arithmetic) -> list[Tile]:
    def fits(tile: Tile) -> bool:
        splits_k = tile.k_groups(threads) <= tile.depth // arithmetic.least_depth
        all_load = tile.depth * min(tile.rows, tile.columns) >= threads
        return splits_k and all_load and tile.shared_bytes(threads, itemsize) <= shared_bytes

    tiles = (x._replace(depth=depth) for x in _divisions(threads, arithmetic, _SIDES) for depth in (*_SIDES, 256))
    return list(filter(fits, tiles))


def _halo_tiles(problem: Problem, footprint: Footprint, arithmetic: Arithmetic, machine: Machine) -> Iterator[Tile]:
    (taps, channels, rows), threads, step = footprint, machine.threads, max(arithmetic.least_depth, 4)
    chunks = [chunk for chunk in range(step, 65, step) if channels % chunk == 0]
    shared_bytes = max(machine.shared_bytes, machine.most_shared_bytes // 2 - 2048)  # two blocks, and their overhead
    for division, chunk in itertools.product(_divisions(threads, arithmetic, HALO_COLUMNS), chunks):
        tile = division._replace(depth=taps * chunk, halo=Halo(taps, rows[HALO_COLUMNS.index(division.columns)]))
        splits_k = tile.depth % (step * tile.k_groups(threads)) == 0
        in_registers = tile.fetched(problem, threads) + tile.tm * tile.tn <= _MOST_HALO_REGISTERS
        if splits_k and in_registers and tile.shared_bytes(threads, problem.itemsize) <= shared_bytes:
            yield tile


def candidates(problem: Problem, machine: Machine) -> list[Tile]:
    kinds = dict.fromkeys([Arithmetic.FMA, problem.arithmetic])
    if problem.shape[3] < _LEAST_SPLIT_DEPTH:
        kinds.pop(Arithmetic.SPLIT, None)
    limits = machine.threads, max(machine.shared_bytes, machine.most_shared_bytes // 3), problem.itemsize
    tiles = [x for kind in kinds for x in _plain_tiles(*limits, kind) if x.prefetches(problem, machine.threads)]
    if problem.footprint:
        tiles += [tile for kind in kinds for tile in _halo_tiles(problem, problem.footprint, kind, machine)]
    return tiles


# Cycles to stage one register of an operand; then, for one step of K, cycles per total and per operand element.
_CYCLES = {
    Arithmetic.FMA: (3.4, 2.2, 2.1),
    Arithmetic.TF32: (10.6, 0.3, 1.0),
    Arithmetic.SPLIT: (16.2, 0.9, 1.8),
    Arithmetic.HALF: (5.6, 0.04, 0.67),
}
_LOAD_CYCLES, _TOTAL_CYCLES, _WAIT_CYCLES = 24, 15, 255  # for a load, for a total's epilogue, and for a stretch's fetch
_HALO_PENALTY = 1.25  # for the indirection table, and for fetches that no multiplication overlaps


def cycles(tile: Tile, problem: Problem, threads: int, units: int) -> float:
    """The time of the busiest multiprocessor.

    The constants are a least-squares fit to `benchmarks/tilings.py` on an H200. For 170 matmuls, the choice came
    within 5% of the best tile that was timed, in the geometric mean, and for 46 convolutions within 7%.
    """
    waves, stretches = ceil_div(tile.blocks(problem.shape), units), ceil_div(problem.shape[3], tile.depth)
    held, loads, prefetched = tile.tm * tile.tn, tile.loads(problem, threads), tile.fetched(problem, threads)
    per_register, per_total, per_operand = _CYCLES[tile.arithmetic]
    fetching = _LOAD_CYCLES * sum(count for count, _ in loads) + per_register * prefetched
    multiplying = tile.depth / tile.k_groups(threads) * (per_total * held + per_operand * (tile.tm + tile.tn))
    resident = 2 if held + prefetched > 24 else 4  # blocks that fit at once, and so hide each other's waits
    waiting = ceil_div(waves, resident) * stretches * _WAIT_CYCLES
    total = waves * (stretches * (fetching + multiplying) + _TOTAL_CYCLES * held) + waiting
    return total * _HALO_PENALTY if tile.halo else total


@lru_cache(maxsize=1 << 12)
def choose_tile(problem: Problem, fixed: bool, machine: Machine) -> Tile:
    """Unless sizes are `fixed`, only a few tiles compete, so that a new shape seldom compiles anything."""
    tiles = candidates(problem, machine)
    if not fixed:
        depth = 256 if problem.shape[3] >= _LEAST_SPLIT_DEPTH else 64
        tiles = [
            choose_tile(problem._replace(shape=(1, n, n, depth), footprint=None), True, machine)
            for n in (128, 512, 4096)
        ]
    threads, units = machine.threads, machine.target.units
    return min(tiles, key=lambda x: (problem.is_serial and x.blocks(problem.shape), cycles(x, problem, threads, units)))
