"""The matrix product on a GPU.

A block stages slabs of both operands in shared memory, fetching the next into registers meanwhile. Its teams each
take a share of a slab's depth. Their totals meet in shared memory, from where the stores run in the result's order.
"""

from __future__ import annotations

import math

from backends.codegen.dialects import Machine
from backends.codegen.grid import tiling
from backends.codegen.grid.rows import coordinates
from backends.codegen.writer import Part, Scope, c_type
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr, walk
from dispatch.ir.kernel import Kernel
from dispatch.layout import ceil_div


class _Slab:
    """One operand's way from global memory, through shared memory, to a thread's registers.

    The slab lies as the operand does, so that neighbouring threads copy neighbouring elements. Either way, what a
    thread holds comes in aligned runs of four, which one instruction loads.
    """

    def __init__(
        self, name: str, operand: Expr, side: Expr, k: Expr, size: int, held: int, depth: int, threads: int
    ) -> None:
        self.name, self.operand, self.side, self.k, self.size, self.held = name, operand, side, k, size, held
        places = [load.args[0] for load in walk([operand]) if load.op == "load"]
        self.along_depth = any(ix.stride(place, k) == 1 != ix.stride(place, side) for place in places)
        self.count, self.pitch = size * depth // threads, (depth if self.along_depth else size) + tiling.PADDING
        self.elements = self.pitch * (size if self.along_depth else depth)
        fast, slow, run = ("deep", "at", depth) if self.along_depth else ("at", "deep", size)
        self.each_element = f"""UNROLL
            for (idx r = 0; r < {self.count}; r++) {{
                const idx {fast} = thread_id % {run} + r * {threads} % {run};
                const idx {slow} = thread_id / {run} + r * {threads} / {run};"""

    def element(self, at: str, deep: str) -> str:
        slow, fast = (at, deep) if self.along_depth else (deep, at)
        return f"{self.name}_slab[({slow}) * {self.pitch} + {fast}]"

    def fetch(self, start: str, tests: list[str], scope: Scope) -> str:
        inner = scope.inside()
        value = inner(self.operand)
        return f"""{self.each_element}
            const idx {self.side.data} = {self.name}_edge + at, {self.k.data} = {start} + deep;
            {self.name}_next[r] = 0;
            if ({" && ".join(tests) or 1}) {{
                {inner.flush(f"{self.name}_next[r] = {value};")}
            }}
        }}"""

    def stage(self) -> str:
        return f"{self.each_element}\n{self.element('at', 'deep')} = {self.name}_next[r];\n}}"

    def position(self, n: str) -> str:
        """Which row or column of the tile a thread's n-th is."""
        run = 1 if self.along_depth else min(self.held, 4)
        return f"{n} / {run} * {self.size * run // self.held} + {self.name}_thread * {run} + {n} % {run}"

    def take(self, run: int) -> str:
        return f"""UNROLL for (idx h = 0; h < {self.held}; h++)
            UNROLL for (idx d = 0; d < {run}; d++)
                {self.name}[h][d] = {self.element(self.position("h"), "first + d")};"""


def write_product(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    *batch, m, n = kernel.axes
    dot = kernel.dot
    k, threads, kind = dot.args[0], machine.threads, c_type(dot.dtype)
    shape = math.prod(map(ix.extent, batch)), ix.extent(m), ix.extent(n), kernel.columns
    tile = tiling.choose_tile(shape, dot.dtype.itemsize, ix.constant(m.args[0]) is not None, machine)
    rows, columns, depth, down, across = tile
    teams, rounds, stop = tile.teams(threads), tile.rounds, kernel.limit or k.args[0]
    run, band = min(4, depth // teams), rows // rounds
    left = _Slab("left", dot.args[1], m, k, rows, down, depth, threads)
    right = _Slab("right", dot.args[2], n, k, columns, across, depth, threads)

    def within(variable: Expr, bound: Expr, step: int) -> list[str]:
        return [] if (ix.constant(bound) or 1) % step == 0 else [f"{variable.data} < {scope(bound)}"]

    def fetch(start: str) -> str:
        return "\n".join(slab.fetch(start, edges[slab.side] + edges[k], scope) for slab in (left, right))

    def stores_along(side: Expr) -> int:
        return sum(ix.stride(store.address, side) == 1 for store in kernel.stores)

    edges = {m: within(m, m.args[0], rows), n: within(n, n.args[0], columns), k: within(k, stop, depth)}
    by_row = stores_along(n) >= stores_along(m)
    place = f"row = e / {columns}, column = e % {columns}" if by_row else f"row = e % {band}, column = e / {band}"
    each_held = f"UNROLL for (idx y = 0; y < {down}; y++) UNROLL for (idx x = 0; x < {across}; x++)"
    text = f"""const uidx tiles_across = ({scope.extent(n)} + {columns - 1}) / {columns};
        const uidx tiles_down = ({scope.extent(m)} + {rows - 1}) / {rows};
        const idx right_edge = block % tiles_across * {columns}, left_edge = block / tiles_across % tiles_down * {rows};
        {coordinates("block / tiles_across / tiles_down", batch, scope)}
        {scope.flush()}
        const idx right_thread = thread_id % {columns // across};
        const idx left_thread = thread_id / {columns // across} % {rows // down};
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
                {kind} left[{down}][{run}], right[{across}][{run}];
                {left.take(run)}
                {right.take(run)}
                UNROLL for (idx d = 0; d < {run}; d++)
                    {each_held} totals[y][x] = fma(left[y][d], right[x][d], totals[y][x]);
            }}
            BARRIER;
        }}
        for (idx band = 0; band < {rounds}; band++) {{
            {each_held} if (y / {down // rounds} == band) {{
                const idx row = ({left.position("y")}) % {band}, column = {right.position("x")};
                result[(team * {band} + row) * {columns + 1} + column] = totals[y][x];
            }}
            BARRIER;
            _Pragma("unroll 4")
            for (idx r = 0; r < {ceil_div(band * columns, threads)}; r++) {{
                const uidx e = r * {threads} + thread_id;
                const idx {place}, {m.data} = left_edge + band * {band} + row, {n.data} = right_edge + column;
                if ({" && ".join([f"e < {band * columns}", *edges[m], *edges[n]])}) {{
                    {kind} total = result[row * {columns + 1} + column];
                    UNROLL for (idx other = 1; other < {teams}; other++)
                        total += result[(other * {band} + row) * {columns + 1} + column];
                    {scope.inside({dot: "total"}).stores(kernel.stores)}
                }}
            }}
            {"BARRIER;" * (rounds > 1)}
        }}"""
    return Part(text, tile.blocks(shape), tile.shared_elements(threads) * dot.dtype.itemsize)
