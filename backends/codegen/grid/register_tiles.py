"""How the threads of a block multiply two shared tiles, each into a register tile of `tm` by `tn` totals."""

from __future__ import annotations

import math
from typing import NamedTuple

from backends.codegen.grid.shared_tiles import SharedTile
from backends.codegen.grid.tiling import Arithmetic, Tile
from backends.codegen.writer import c_type


class RegisterTile(NamedTuple):
    """A thread's `totals[y][x]` is the block's element at `row` and `column`."""

    places: str  # defines `left_thread`, and `column_thread`, which numbers the threads that share a row
    row: str
    column: str
    step_depth: int
    step: str  # adds to the totals the products from `first` on


def register_tile(tile: Tile, left: SharedTile, right: SharedTile, totals: str, k_groups: int = 1) -> RegisterTile:
    if tile.arithmetic is Arithmetic.FMA:
        return _by_threads(tile, left, right, totals, k_groups)
    return _by_tensor_cores(tile, left, right, totals)


def each_total(tile: Tile) -> str:
    return f"UNROLL for (idx y = 0; y < {tile.tm}; y++) UNROLL for (idx x = 0; x < {tile.tn}; x++)"


def _position(n: str, thread: str, size: int, held: int, run: int) -> str:
    """Which row or column of the tile a thread's n-th is, when it holds `held` of them in aligned runs."""
    return f"({n}) / {run} * {size * run // held} + {thread} * {run} + ({n}) % {run}"


def _take(name: str, source: SharedTile, held: int, run: int, at: str, first: str) -> str:
    """Load `held` rows or columns, the h-th from `at`, and of each `run` elements from `first` on."""
    return f"""{c_type(source.dtype)} {name}[{held}][{run}];
        UNROLL for (idx h = 0; h < {held}; h++)
            UNROLL for (idx d = 0; d < {run}; d++)
                {name}[h][d] = {source.element(at, f"{first} + d")};"""


def _by_threads(tile: Tile, left: SharedTile, right: SharedTile, totals: str, k_groups: int) -> RegisterTile:
    """Outer products by FMAs. However a shared tile lies, a thread reads it in runs of four, one load each."""
    rows, columns, depth, tm, tn, _ = tile
    run = min(4, depth // k_groups)

    def position(n: str, operand: SharedTile, thread: str, held: int) -> str:
        return _position(n, thread, operand.size, held, 1 if operand.along_depth else math.gcd(held, 4))

    places = f"""const idx column_thread = thread_id % {columns // tn};
        const idx left_thread = thread_id / {columns // tn} % {rows // tm};"""
    step = f"""{_take("left", left, tm, run, position("h", left, "left_thread", tm), "first")}
        {_take("right", right, tn, run, position("h", right, "column_thread", tn), "first")}
        UNROLL for (idx d = 0; d < {run}; d++)
            {each_total(tile)} {totals}[y][x] = fma(left[y][d], right[x][d], {totals}[y][x]);"""
    row, column = position("y", left, "left_thread", tm), position("x", right, "column_thread", tn)
    return RegisterTile(places, row, column, run, step)


def _by_tensor_cores(tile: Tile, left: SharedTile, right: SharedTile, totals: str) -> RegisterTile:
    """`mma.m16n8k8` on TF32, or `mma.m16n8k16` on 16-bit floats. To those a warp is eight quads of four threads.

    A quad holds a row of the left operand and a column of the right, and each of its threads two registers of that.
    """
    rows, columns, _, tm, tn, arithmetic = tile
    warps_per_row = columns // (4 * tn)
    places = f"""const idx warp = thread_id / 32, quad = thread_id / 4 % 8, member = thread_id % 4;
        const idx left_warp = warp / {warps_per_row} % {rows // (8 * tm)} * 8, right_warp = warp % {warps_per_row} * 8;
        const idx left_thread = left_warp + quad, column_thread = right_warp / 2 + member;"""
    if arithmetic is Arithmetic.HALF:
        takes = [_take_matrices("left", left, tm), _take_matrices("right", right, tn // 2)]
        multiply = f"multiply_16x8x16_{left.dtype.name}"
    else:
        takes = [
            _take(
                name,
                source,
                held,
                2,
                _position("h", f"({name}_warp + quad)", source.size, held, 1),
                "first + 2 * member",
            )
            for name, source, held in (("left", left, tm), ("right", right, tn // 2))
        ]
        multiply = "multiply_16x8x8" if arithmetic is Arithmetic.TF32 else "multiply_split_16x8x8"
    step = f"""{chr(10).join(takes)}
        UNROLL for (idx y = 0; y < {tm}; y += 2) UNROLL for (idx x = 0; x < {tn}; x += 2)
            {multiply}({totals}[y] + x, {totals}[y + 1] + x, left[y], left[y + 1], right[x / 2]);"""
    row, column = _position("y", "left_thread", rows, tm, 1), _position("x", "column_thread", columns, tn, 2)
    return RegisterTile(places, row, column, arithmetic.least_depth, step)


def _take_matrices(name: str, source: SharedTile, held: int) -> str:
    """By `ldmatrix`, which loads two or four 8 x 8 matrices. Each thread gives the address of one of their rows."""
    together = 1 if held % 2 else 2
    at = _position(f"h + thread_id / 16 % {together}", f"{name}_warp", source.size, held, 1)
    deep = "first + thread_id / 8 % 2 * 8"
    at, deep = (f"{at} + thread_id % 8", deep) if source.along_depth else (at, f"{deep} + thread_id % 8")
    function = f"load_{2 * together}_matrices{'' if source.along_depth else '_transposed'}"
    return f"""u32 {name}[{held}][2];
        UNROLL for (idx h = 0; h < {held}; h += {together}) {function}({name} + h, &{source.element(at, deep)});"""
