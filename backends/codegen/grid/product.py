"""The matrix product on a GPU.

A block stages slabs of both operands in shared memory, fetching the next into registers meanwhile. Its teams each
take a share of a slab's depth. Their totals meet in shared memory, from where the stores run in the result's order.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from backends.codegen.dialects import Machine
from backends.codegen.grid import tiling
from backends.codegen.grid.rows import coordinates
from backends.codegen.grid.slabs import Slab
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
    turn_depth: int
    turn: str  # adds to the totals the products from `first` on


def _position(n: str, thread: str, size: int, held: int, run: int) -> str:
    """Which row or column of the tile a thread's n-th is, when it holds `held` of them in aligned runs."""
    return f"{n} / {run} * {size * run // held} + {thread} * {run} + {n} % {run}"


def _by_threads(tile: tiling.Tile, left: Slab, right: Slab, teams: int, kind: str) -> _Arithmetic:
    """Whichever way a slab lies, what a thread needs comes in runs of four, which one instruction loads."""
    rows, columns, depth, down, across, _ = tile
    run = min(4, depth // teams)

    def position(n: str, slab: Slab, held: int) -> str:
        return _position(n, f"{slab.name}_thread", slab.size, held, 1 if slab.along_depth else min(held, 4))

    places = f"""const idx right_thread = thread_id % {columns // across};
        const idx left_thread = thread_id / {columns // across} % {rows // down};"""
    turn = f"""{kind} left[{down}][{run}], right[{across}][{run}];
        {left.take(down, run, position("h", left, down), "first")}
        {right.take(across, run, position("h", right, across), "first")}
        UNROLL for (idx d = 0; d < {run}; d++)
            UNROLL for (idx y = 0; y < {down}; y++) UNROLL for (idx x = 0; x < {across}; x++)
                totals[y][x] = fma(left[y][d], right[x][d], totals[y][x]);"""
    return _Arithmetic(places, position("y", left, down), position("x", right, across), run, turn)


def _by_tensor_cores(tile: tiling.Tile, left: Slab, right: Slab) -> _Arithmetic:
    """A warp is eight quads of threads. A quad brings one row and one column, two of eight depths from each thread."""
    rows, columns, _, down, across, _ = tile
    warps_across = columns // (4 * across)
    places = f"""const idx warp = thread_id / 32, quad = thread_id / 4 % 8, member = thread_id % 4;
        const idx left_thread = warp / {warps_across} % {rows // (8 * down)} * 8 + quad;
        const idx right_thread = warp % {warps_across} * 8 + quad, pair = warp % {warps_across} * 4 + member;"""
    turn = f"""float left[{down}][2], right[{across // 2}][2];
        {left.take(down, 2, _position("h", "left_thread", rows, down, 1), "first + 2 * member")}
        {right.take(across // 2, 2, _position("h", "right_thread", columns, across // 2, 1), "first + 2 * member")}
        UNROLL for (idx y = 0; y < {down}; y += 2) UNROLL for (idx x = 0; x < {across}; x += 2)
            multiply_16x8x8(totals[y] + x, totals[y + 1] + x, left[y], left[y + 1], right[x / 2]);"""
    row, column = _position("y", "left_thread", rows, down, 1), _position("x", "pair", columns, across, 2)
    return _Arithmetic(places, row, column, 8, turn)


def write_product(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    *batch, m, n = kernel.axes
    dot = kernel.dot
    k, threads, kind = dot.args[0], machine.threads, c_type(dot.dtype)
    shape = math.prod(map(ix.extent, batch)), ix.extent(m), ix.extent(n), kernel.columns
    tf32 = machine.tensor_cores and kernel.tf32
    tile = tiling.choose_tile(shape, dot.dtype.itemsize, ix.constant(m.args[0]) is not None, tf32, machine)
    rows, columns, depth, down, across, tf32 = tile
    teams, rounds, stop, band = tile.teams(threads), tile.rounds, kernel.limit or k.args[0], rows // tile.rounds
    left = Slab("left", dot.args[1], m, k, rows, tile, threads)
    right = Slab("right", dot.args[2], n, k, columns, tile, threads)
    arithmetic = _by_tensor_cores(tile, left, right) if tf32 else _by_threads(tile, left, right, teams, kind)

    def within(variable: Expr, bound: Expr, step: int) -> list[str]:
        return [] if (ix.constant(bound) or 1) % step == 0 else [f"{variable.data} < {scope(bound)}"]

    def fetch(start: str) -> str:
        return "\n".join(slab.fetch(start, edges[slab.side] + edges[k], scope) for slab in (left, right))

    def stores_along(side: Expr) -> int:
        return sum(ix.stride(store.address, side) == 1 for store in kernel.stores)

    edges = {m: within(m, m.args[0], rows), n: within(n, n.args[0], columns), k: within(k, stop, depth)}
    by_row = stores_along(n) >= stores_along(m)
    pitch, run = columns + tile.result_padding(by_row), arithmetic.turn_depth
    place = f"row = e / {columns}, column = e % {columns}" if by_row else f"row = e % {band}, column = e / {band}"
    each_held = f"UNROLL for (idx y = 0; y < {down}; y++) UNROLL for (idx x = 0; x < {across}; x++)"
    text = f"""const uidx tiles_across = ({scope.extent(n)} + {columns - 1}) / {columns};
        const uidx tiles_down = ({scope.extent(m)} + {rows - 1}) / {rows};
        const idx right_edge = block % tiles_across * {columns}, left_edge = block / tiles_across % tiles_down * {rows};
        {coordinates("block / tiles_across / tiles_down", batch, scope)}
        {scope.flush()}
        {arithmetic.places}
        const idx team = thread_id / {threads // teams};
        LOCAL {kind} *left_slab = (LOCAL {kind} *)scratch, *right_slab = left_slab + {left.elements};
        LOCAL {kind} *result = left_slab;
        {kind} left_next[{left.count}], right_next[{right.count}], totals[{down}][{across}];
        {each_held} totals[y][x] = 0;
        {fetch("0")}
        for (idx slab = 0; slab < {scope(stop)}; slab += {depth}) {{
            {left.stage()}
            {right.stage()}
            BARRIER;
            if (slab + {depth} < {scope(stop)}) {{
                {fetch(f"slab + {depth}")}
            }}
            _Pragma("unroll {max(2, 256 // (run * down * across))}")
            for (idx turn = 0; turn < {depth // teams // run}; turn++) {{
                const idx first = (turn * {teams} + team) * {run};
                {arithmetic.turn}
            }}
            BARRIER;
        }}
        for (idx band = 0; band < {rounds}; band++) {{
            {each_held} if (y / {down // rounds} == band) {{
                const idx row = ({arithmetic.row}) % {band}, column = {arithmetic.column};
                result[(team * {band} + row) * {pitch} + column] = totals[y][x];
            }}
            BARRIER;
            _Pragma("unroll 4")
            for (idx r = 0; r < {ceil_div(band * columns, threads)}; r++) {{
                const uidx e = r * {threads} + thread_id;
                const idx {place}, {m.data} = left_edge + band * {band} + row, {n.data} = right_edge + column;
                if ({" && ".join([f"e < {band * columns}", *edges[m], *edges[n]])}) {{
                    {kind} total = result[row * {pitch} + column];
                    UNROLL for (idx other = 1; other < {teams}; other++)
                        total += result[(other * {band} + row) * {pitch} + column];
                    {scope.inside({dot: "total"}).stores(kernel.stores)}
                }}
            }}
            {"BARRIER;" * (rounds > 1)}
        }}"""
    return Part(text, tile.blocks(shape), tile.shared_elements(threads) * dot.dtype.itemsize)
