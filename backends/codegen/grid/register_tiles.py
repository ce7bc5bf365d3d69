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
    step: str  # adds to the totals the products for `step_depth` values of K, starting at `first`


def register_tile(tile: Tile, left: SharedTile, right: SharedTile, totals: str, k_groups: int = 1) -> RegisterTile:
    if tile.arithmetic is Arithmetic.FMA:
        return _by_threads(tile, left, right, totals, k_groups)
    return _by_tensor_cores(tile, left, right, totals)


def each_total(tile: Tile) -> str:
    return f"UNROLL for (idx y = 0; y < {tile.tm}; y++) UNROLL for (idx x = 0; x < {tile.tn}; x++)"


def _position(n: str, thread: str, size: int, held: int, run: int) -> str:
    """The tile's row or column for a thread's n-th element, when it holds `held` elements in aligned runs."""
    return f"({n}) / {run} * {size * run // held} + {thread} * {run} + ({n}) % {run}"


def _take(name: str, source: SharedTile, held: int, run: int, at: str, first: str) -> str:
    """Load `held` rows or columns into registers. `at` locates the h-th, and each is `run` deep from `first`."""
    return f"""{c_type(source.dtype)} {name}[{held}][{run}];
        UNROLL for (idx h = 0; h < {held}; h++)
            UNROLL for (idx d = 0; d < {run}; d++)
                {name}[h][d] = {source.element(at, f"{first} + d")};"""


def _by_threads(tile: Tile, left: SharedTile, right: SharedTile, totals: str, k_groups: int) -> RegisterTile:
    """Outer products by FMAs. In either layout, a thread reads a shared tile in runs of four, one load each."""
    rows, columns, depth, tm, tn, *_ = tile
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
    """`mma.m16n8k8` on TF32, or `mma.m16n8k16` on 16-bit floats. Both treat a warp as eight quads of four threads.

    A quad holds a row of the left operand and a column of the right. Each of its threads has two registers of each.
    """
    rows, columns, _, tm, tn, arithmetic, _ = tile
    warps_per_row = columns // (4 * tn)
    places = f"""const idx warp = thread_id / 32, quad = thread_id / 4 % 8, member = thread_id % 4;
        const idx left_warp = warp / {warps_per_row} % {rows // (8 * tm)} * 8, right_warp = warp % {warps_per_row} * 8;
        const idx left_thread = left_warp + quad, column_thread = right_warp / 2 + member;"""
    step = (_tf32_step if arithmetic is Arithmetic.TF32 else _16_bit_step)(tile, left, right, totals)
    row, column = _position("y", "left_thread", rows, tm, 1), _position("x", "column_thread", columns, tn, 2)
    return RegisterTile(places, row, column, arithmetic.least_depth, step)


def _tf32_step(tile: Tile, left: SharedTile, right: SharedTile, totals: str) -> str:
    def take(name: str, source: SharedTile, held: int) -> str:
        at = _position("h", f"({name}_warp + quad)", source.size, held, 1)
        return _take(name, source, held, 2, at, "first + 2 * member")

    return f"""{take("left", left, tile.tm)}
        {take("right", right, tile.tn // 2)}
        UNROLL for (idx y = 0; y < {tile.tm}; y += 2) UNROLL for (idx x = 0; x < {tile.tn}; x += 2)
            multiply_16x8x8({totals}[y] + x, {totals}[y + 1] + x, left[y], left[y + 1], right[x / 2]);"""


def _16_bit_step(tile: Tile, left: SharedTile, right: SharedTile, totals: str) -> str:
    """Operands come by `ldmatrix`, which loads two or four 8 x 8 matrices, and so 8 or 16 rows, 16 deep."""
    columns, together = tile.tn // 2, 1 if tile.tn % 4 else 2
    each_part = f"UNROLL for (idx part = 0; part < {tile.arithmetic.parts}; part++)"
    of_right = [f"right[part][h + {n}] + {half}" for n in range(together) for half in range(2)]
    of_left = [f"left[part][{n}] + {half}" for half in range(2) for n in range(2)]
    at_right = _position(f"h + thread_id / 16 % {together}", "right_warp", right.size, columns, 1)
    at_left = _position("y + thread_id / 8 % 2", "left_warp", left.size, tile.tm, 1)
    sums = f"{totals}[y] + x, {totals}[y + 1] + x"
    if tile.arithmetic is Arithmetic.SPLIT:
        multiply = f"MULTIPLY_SPLIT({sums}, left, right, x / 2)"
    else:
        multiply = f"multiply_16x8x16_{left.dtype.name}({sums}, left[0][0], left[0][1], right[0][x / 2]);"
    return f"""u32 left[{tile.arithmetic.parts}][2][2], right[{tile.arithmetic.parts}][{columns}][2];
        {each_part} UNROLL for (idx h = 0; h < {columns}; h += {together})
            {_load_matrices(right, at_right, "thread_id / 8 % 2", of_right)}
        UNROLL for (idx y = 0; y < {tile.tm}; y += 2) {{
            {each_part} {_load_matrices(left, at_left, "thread_id / 16 % 2", of_left)}
            UNROLL for (idx x = 0; x < {tile.tn}; x += 2) {multiply}
        }}"""


def _load_matrices(source: SharedTile, at: str, half: str, registers: list[str]) -> str:
    """An `ldmatrix`. Eight threads address the rows of each matrix, at row or column `at` and K `first + 8 * half`."""
    deep = f"first + {half} * 8"
    at, deep = (f"{at} + thread_id % 8", deep) if source.along_depth else (at, f"{deep} + thread_id % 8")
    function = f"load_{len(registers)}_matrices{'' if source.along_depth else '_transposed'}"
    return f"{function}(&{source.element(at, deep)} + part * {source.elements}, {', '.join(registers)});"
