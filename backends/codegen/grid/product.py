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


class _Slab:
    """One operand's way from global memory, through registers, to shared memory."""

    def __init__(self, name: str, operand: Expr, side: Expr, k: Expr, size: int, depth: int, threads: int) -> None:
        self.name, self.operand, self.side, self.k, self.size = name, operand, side, k, size
        self.count, self.pitch = size * depth // threads, size + 4
        places = [load.args[0] for load in walk([operand]) if load.op == "load"]
        along_depth = any(ix.stride(place, k) == 1 != ix.stride(place, side) for place in places)
        # Runs of eight along the depth fill a memory sector, and with this pitch land in different banks.
        place = (
            f"at = e / 8 % {size}, deep = e / {8 * size} * 8 + e % 8"
            if along_depth
            else f"at = e % {size}, deep = e / {size}"
        )
        self.loop = f"UNROLL\nfor (idx r = 0; r < {self.count}; r++) {{\nconst uidx e = r * {threads} + thread_id;\nconst idx {place};"

    def fetch(self, start: str, tests: list[str], scope: Scope) -> str:
        inner = scope.inside()
        value = inner(self.operand)
        return f"""{self.loop}
            const idx {self.side.data} = {self.name}_edge + at, {self.k.data} = {start} + deep;
            {self.name}_next[r] = 0;
            if ({" && ".join(tests) or 1}) {{
                {inner.flush(f"{self.name}_next[r] = {value};")}
            }}
        }}"""

    def stage(self) -> str:
        return f"{self.loop}\n{self.name}_slab[deep * {self.pitch} + at] = {self.name}_next[r];\n}}"

    def held(self, thread: str, count: int, element: str) -> str:
        """Where a thread's element lies. They come in runs of four, which one instruction loads."""
        run = min(count, 4)
        return f"{element} / {run} * {self.size * run // count} + {thread} * {run} + {element} % {run}"


def write_product(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    *batch, m, n = kernel.axes
    dot = next(expr for expr in kernel.exprs if expr.op == "dot")
    k, threads, kind = dot.args[0], machine.threads, c_type(dot.dtype)
    sizes = math.prod(map(ix.extent, batch)), ix.extent(m), ix.extent(n), kernel.columns
    tile = tiling.choose_tile(*sizes, dot.dtype.itemsize, ix.constant(m.args[0]) is not None, machine)
    rows, columns, depth, down, across = tile
    teams, stop = tile.teams(threads), kernel.limit or k.args[0]
    left, right = (
        _Slab("left", dot.args[1], m, k, rows, depth, threads),
        _Slab("right", dot.args[2], n, k, columns, depth, threads),
    )

    def within(variable: Expr, bound: Expr, step: int) -> list[str]:
        return [] if (ix.constant(bound) or 1) % step == 0 else [f"{variable.data} < {scope(bound)}"]

    edges = {m: within(m, m.args[0], rows), n: within(n, n.args[0], columns), k: within(k, stop, depth)}

    def fetch(start: str) -> str:
        return "\n".join(slab.fetch(start, edges[slab.side] + edges[k], scope) for slab in (left, right))

    by_row = sum(ix.stride(s.address, n) == 1 for s in kernel.stores) >= sum(
        ix.stride(s.address, m) == 1 for s in kernel.stores
    )
    place = f"row = e / {columns}, column = e % {columns}" if by_row else f"row = e % {rows}, column = e / {rows}"
    each_held = f"UNROLL\nfor (idx y = 0; y < {down}; y++) UNROLL for (idx x = 0; x < {across}; x++)"
    start = f"""const uidx tiles_across = ({scope.extent(n)} + {columns - 1}) / {columns};
        const uidx tiles_down = ({scope.extent(m)} + {rows - 1}) / {rows};
        const idx right_edge = block % tiles_across * {columns}, left_edge = block / tiles_across % tiles_down * {rows};
        {coordinates("block / tiles_across / tiles_down", batch, scope)}"""
    stop_name = scope(stop)
    text = f"""{start}
        {scope.flush()}
        const idx thread_x = thread_id % {columns // across}, thread_y = thread_id / {columns // across} % {rows // down};
        const idx team = thread_id / {threads // teams};
        LOCAL {kind} *left_slab = (LOCAL {kind} *)scratch, *right_slab = left_slab + {depth * left.pitch};
        {kind} left_next[{left.count}], right_next[{right.count}], totals[{down}][{across}];
        {each_held} totals[y][x] = 0;
        {fetch("0")}
        for (idx slab = 0; slab < {stop_name}; slab += {depth}) {{
            {left.stage()}
            {right.stage()}
            BARRIER;
            if (slab + {depth} < {stop_name}) {{
                {fetch(f"slab + {depth}")}
            }}
            UNROLL
            for (idx turn = 0; turn < {depth // teams}; turn++) {{
                const idx deep = turn * {teams} + team;
                {kind} l[{down}], r[{across}];
                UNROLL for (idx y = 0; y < {down}; y++) l[y] = left_slab[deep * {left.pitch} + {left.held("thread_y", down, "y")}];
                UNROLL for (idx x = 0; x < {across}; x++) r[x] = right_slab[deep * {right.pitch} + {right.held("thread_x", across, "x")}];
                {each_held} totals[y][x] = fma(l[y], r[x], totals[y][x]);
            }}
            BARRIER;
        }}
        LOCAL {kind} *result = left_slab;
        {each_held} {{
            const idx row = {left.held("thread_y", down, "y")}, column = {right.held("thread_x", across, "x")};
            result[(team * {rows} + row) * {columns + 1} + column] = totals[y][x];
        }}
        BARRIER;
        _Pragma("unroll 4")
        for (idx r = 0; r < {-(-rows * columns // threads)}; r++) {{
            const uidx e = r * {threads} + thread_id;
            const idx {place}, {m.data} = left_edge + row, {n.data} = right_edge + column;
            if ({" && ".join([f"e < {rows * columns}", *edges[m], *edges[n]])}) {{
                {kind} total = result[row * {columns + 1} + column];
                UNROLL for (idx other = 1; other < {teams}; other++) total += result[(other * {rows} + row) * {columns + 1} + column];
                {scope.inside({dot: "total"}).stores(kernel.stores)}
            }}
        }}"""
    blocks = sizes[0] * -(-sizes[1] // rows) * -(-sizes[2] // columns)
    return Part(text, blocks, tile.shared_elements(threads) * dot.dtype.itemsize)
