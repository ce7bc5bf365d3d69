"""The matmul on a GPU: the usual tiling in shared memory and registers, with split-K inside a block.

A block computes one tile of the result. For each stretch of the inner dimension K, it stages a tile of both operands in
shared memory, and meanwhile prefetches the next ones into registers. Each thread accumulates a register tile of
`tm` by `tn` totals, by FMAs or on tensor cores.

A small tile needs fewer threads than a block has, so they form split-K groups, each of which takes a part of every
stretch. The groups' totals are added in shared memory. The epilogue, which is the elementwise work that was fused into
the matmul, reads them from there in the result's order, so that its stores coalesce.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from backends.codegen.dialects import Machine
from backends.codegen.grid import tiling
from backends.codegen.grid.rows import coordinates
from backends.codegen.grid.shared_tiles import SharedTile
from backends.codegen.writer import Part, Scope, c_type
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr
from dispatch.ir.kernel import Kernel
from dispatch.layout import ceil_div


class _Arithmetic(NamedTuple):
    """How threads share a tile. `totals[y][x]` is the tile's element at `row` and `column`."""

    places: str
    row: str
    column: str
    step_depth: int
    step: str  # adds to the totals the products from `first` on


def _position(n: str, thread: str, size: int, held: int, run: int) -> str:
    """Which row or column of the tile a thread's n-th is, when it holds `held` of them in aligned runs."""
    return f"{n} / {run} * {size * run // held} + {thread} * {run} + {n} % {run}"


def _by_threads(tile: tiling.Tile, left: SharedTile, right: SharedTile, k_groups: int, kind: str) -> _Arithmetic:
    """Outer products by FMAs. However a shared tile lies, a thread reads it in runs of four, one load each."""
    rows, columns, depth, tm, tn, _ = tile
    run = min(4, depth // k_groups)

    def position(n: str, operand: SharedTile, held: int) -> str:
        return _position(n, f"{operand.name}_thread", operand.size, held, 1 if operand.along_depth else min(held, 4))

    places = f"""const idx right_thread = thread_id % {columns // tn};
        const idx left_thread = thread_id / {columns // tn} % {rows // tm};"""
    step = f"""{kind} left[{tm}][{run}], right[{tn}][{run}];
        {left.take(tm, run, position("h", left, tm), "first")}
        {right.take(tn, run, position("h", right, tn), "first")}
        UNROLL for (idx d = 0; d < {run}; d++)
            UNROLL for (idx y = 0; y < {tm}; y++) UNROLL for (idx x = 0; x < {tn}; x++)
                totals[y][x] = fma(left[y][d], right[x][d], totals[y][x]);"""
    return _Arithmetic(places, position("y", left, tm), position("x", right, tn), run, step)


def _by_tensor_cores(tile: tiling.Tile, left: SharedTile, right: SharedTile) -> _Arithmetic:
    """`mma.m16n8k8` on TF32. In its fragment layout a warp is eight quads of four threads.

    A quad holds a row of the left operand and a column of the right, and each thread two of the eight steps of K.
    """
    rows, columns, _, tm, tn, _ = tile
    warps_per_row = columns // (4 * tn)
    places = f"""const idx warp = thread_id / 32, quad = thread_id / 4 % 8, member = thread_id % 4;
        const idx left_thread = warp / {warps_per_row} % {rows // (8 * tm)} * 8 + quad;
        const idx right_thread = warp % {warps_per_row} * 8 + quad, pair = warp % {warps_per_row} * 4 + member;"""
    step = f"""float left[{tm}][2], right[{tn // 2}][2];
        {left.take(tm, 2, _position("h", "left_thread", rows, tm, 1), "first + 2 * member")}
        {right.take(tn // 2, 2, _position("h", "right_thread", columns, tn // 2, 1), "first + 2 * member")}
        UNROLL for (idx y = 0; y < {tm}; y += 2) UNROLL for (idx x = 0; x < {tn}; x += 2)
            multiply_16x8x8(totals[y] + x, totals[y + 1] + x, left[y], left[y + 1], right[x / 2]);"""
    row, column = _position("y", "left_thread", rows, tm, 1), _position("x", "pair", columns, tn, 2)
    return _Arithmetic(places, row, column, 8, step)


def write_matmul(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    *batch, m, n = kernel.axes
    dot = kernel.dot
    k, threads, kind = dot.args[0], machine.threads, c_type(dot.dtype)
    shape = math.prod(map(ix.extent, batch)), ix.extent(m), ix.extent(n), kernel.columns
    tf32 = machine.tensor_cores and kernel.tf32
    tile = tiling.choose_tile(shape, dot.dtype.itemsize, ix.constant(m.args[0]) is not None, tf32, machine)
    rows, columns, depth, tm, tn, tf32 = tile
    k_groups, rounds, stop, band = tile.k_groups(threads), tile.rounds, kernel.limit or k.args[0], rows // tile.rounds
    left = SharedTile("left", dot.args[1], m, k, rows, tile, threads)
    right = SharedTile("right", dot.args[2], n, k, columns, tile, threads)
    arithmetic = _by_tensor_cores(tile, left, right) if tf32 else _by_threads(tile, left, right, k_groups, kind)

    def within(variable: Expr, bound: Expr, step: int) -> list[str]:
        return [] if (ix.constant(bound) or 1) % step == 0 else [f"{variable.data} < {scope(bound)}"]

    def fetch(start: str) -> str:
        return "\n".join(x.fetch(start, edges[x.side] + edges[k], scope) for x in (left, right))

    def stores_along(side: Expr) -> int:
        return sum(ix.stride(store.address, side) == 1 for store in kernel.stores)

    edges = {m: within(m, m.args[0], rows), n: within(n, n.args[0], columns), k: within(k, stop, depth)}
    by_row = stores_along(n) >= stores_along(m)
    pitch, run = columns + tile.result_padding(by_row), arithmetic.step_depth
    place = f"row = e / {columns}, column = e % {columns}" if by_row else f"row = e % {band}, column = e / {band}"
    each_held = f"UNROLL for (idx y = 0; y < {tm}; y++) UNROLL for (idx x = 0; x < {tn}; x++)"
    text = f"""const uidx column_tiles = ({scope.extent(n)} + {columns - 1}) / {columns};
        const uidx row_tiles = ({scope.extent(m)} + {rows - 1}) / {rows};
        const idx right_edge = block % column_tiles * {columns}, left_edge = block / column_tiles % row_tiles * {rows};
        {coordinates("block / column_tiles / row_tiles", batch, scope)}
        {scope.flush()}
        {arithmetic.places}
        const idx k_group = thread_id / {threads // k_groups};
        LOCAL {kind} *left_shared = (LOCAL {kind} *)scratch, *right_shared = left_shared + {left.elements};
        LOCAL {kind} *result = left_shared;
        {kind} left_next[{left.count}], right_next[{right.count}], totals[{tm}][{tn}];
        {each_held} totals[y][x] = 0;
        {fetch("0")}
        for (idx k_start = 0; k_start < {scope(stop)}; k_start += {depth}) {{
            {left.stage()}
            {right.stage()}
            BARRIER;
            if (k_start + {depth} < {scope(stop)}) {{
                {fetch(f"k_start + {depth}")}
            }}
            _Pragma("unroll {max(2, 256 // (run * tm * tn))}")
            for (idx step = 0; step < {depth // k_groups // run}; step++) {{
                const idx first = (step * {k_groups} + k_group) * {run};
                {arithmetic.step}
            }}
            BARRIER;
        }}
        for (idx band = 0; band < {rounds}; band++) {{
            {each_held} if (y / {tm // rounds} == band) {{
                const idx row = ({arithmetic.row}) % {band}, column = {arithmetic.column};
                result[(k_group * {band} + row) * {pitch} + column] = totals[y][x];
            }}
            BARRIER;
            _Pragma("unroll 4")
            for (idx r = 0; r < {ceil_div(band * columns, threads)}; r++) {{
                const uidx e = r * {threads} + thread_id;
                const idx {place}, {m.data} = left_edge + band * {band} + row, {n.data} = right_edge + column;
                if ({" && ".join([f"e < {band * columns}", *edges[m], *edges[n]])}) {{
                    {kind} total = result[row * {pitch} + column];
                    UNROLL for (idx other = 1; other < {k_groups}; other++)
                        total += result[(other * {band} + row) * {pitch} + column];
                    {scope.inside({dot: "total"}).stores(kernel.stores)}
                }}
            }}
            {"BARRIER;" * (rounds > 1)}
        }}"""
    return Part(text, tile.blocks(shape), tile.shared_elements(threads) * dot.dtype.itemsize)
