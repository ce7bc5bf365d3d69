"""The matmul on a GPU: the usual tiling in shared memory and registers, with split-K inside a block.

A block computes one tile of the result. For each stretch of the inner dimension K, it stages a tile of both operands in
shared memory, and meanwhile prefetches the next ones into registers. Each thread accumulates a register tile of
`tm` by `tn` totals, by FMAs or on tensor cores.

A small tile needs fewer threads than a block has, so they form split-K groups, each of which takes a part of every
stretch. The groups' totals are added in shared memory. The epilogue, which is the elementwise work that was fused into
the matmul, reads them from there in the result's order, so that its stores coalesce.

A convolution may stage its image another way, which `halos.py` describes.
"""

from __future__ import annotations

import math

from backends.codegen.dialects import Machine
from backends.codegen.grid import tiling
from backends.codegen.grid.halos import HaloLoader, Window, chunked
from backends.codegen.grid.register_tiles import each_total, register_tile
from backends.codegen.grid.rows import coordinates
from backends.codegen.grid.shared_tiles import Loader, MatmulOperand, SharedTile, within
from backends.codegen.grid.tiling import Arithmetic, Tile
from backends.codegen.grid.vectors import LANES, Lanes, is_multiple, vector_stores
from backends.codegen.writer import Part, Scope, c_type
from dispatch import dtypes
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr
from dispatch.ir.kernel import Kernel
from dispatch.ir.values import NEIGHBOURS
from dispatch.layout import ceil_div


def operands_of(kernel: Kernel) -> list[MatmulOperand]:
    k, *factors = kernel.dot.args
    return [MatmulOperand(value, side, k, kernel.limit or k.args[0]) for value, side in zip(factors, kernel.axes[-2:])]


def problem_of(kernel: Kernel, machine: Machine) -> tiling.Problem:
    (*batch, m, n), operands, dtype = kernel.axes, operands_of(kernel), kernel.dot.dtype
    shape = math.prod(map(ix.extent, batch)), ix.extent(m), ix.extent(n), kernel.columns
    stored = operands[0].stored.dtype if operands[0].stored.dtype is operands[1].stored.dtype else dtype
    if not machine.tensor_cores or dtype is not dtypes.float32:
        arithmetic = Arithmetic.FMA
    elif stored is not dtype or kernel.tf32:
        arithmetic = Arithmetic.HALF if stored is not dtype else Arithmetic.TF32
    else:
        arithmetic = Arithmetic.SPLIT if machine.splits_float32 else Arithmetic.FMA
    left, right = (x.lanes.width if (x := each.as_vectors(each.lies_along_depth)) else 1 for each in operands)
    window = None if kernel.row_groups or kernel.amends else Window.of(operands[1])
    footprint = window.footprint if window else None
    return tiling.Problem(shape, dtype.itemsize, arithmetic, (left, right), bool(kernel.row_groups), footprint)


def _loaders(kernel: Kernel, tile: Tile, threads: int, scope: Scope) -> tuple[Loader, Loader]:
    (left, right), arithmetic = operands_of(kernel), tile.arithmetic
    dtype = (left.stored if arithmetic is Arithmetic.HALF else left.value).dtype
    dtype = dtypes.bfloat16 if arithmetic is Arithmetic.SPLIT else dtype

    def plain(name: str, operand: MatmulOperand, size: int, start: int) -> Loader:
        shared = SharedTile(name, size, tile.depth, operand.lies_along_depth, dtype, arithmetic, start)
        return Loader(shared, operand, threads, scope)

    window = Window.of(right) if tile.halo else None
    first = plain("left_tile", chunked(left, window, tile.depth) if window else left, tile.rows, 0)
    if window:
        return first, HaloLoader(window, tile, dtype, first.tile.end, threads, scope)
    return first, plain("right_tile", right, tile.columns, first.tile.end)


def write_matmul(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    (*batch, m, n), threads, problem = kernel.axes, machine.threads, problem_of(kernel, machine)
    tile = tiling.choose_tile(problem, ix.constant(m.args[0]) is not None, machine)
    rows, columns, depth, tm, tn, arithmetic, halo = tile
    (left, right), k_groups = _loaders(kernel, tile, threads, scope), tile.k_groups(threads)
    held = register_tile(tile, left.as_read, right.as_read, "totals", k_groups)
    stop = scope(operands_of(kernel)[0].k_stop)
    steps_unrolled = 4 if arithmetic is Arithmetic.HALF else max(2, 256 // (held.step_depth * tm * tn))

    def fetch(k_start: str) -> str:
        if not halo:
            return f"{left.fetch('left_edge', k_start)}\n{right.fetch('right_edge', k_start)}"
        both = f"{left.fetch('left_edge', '0')}\n{right.fetch('0', '0')}"  # their addresses use `stretch` for K
        return f"{{\nconst idx stretch = (uidx)({k_start}) / {depth};\n{both}\n}}"

    if tile.prefetches(problem, threads):
        first, own, ahead = fetch("0"), "", f"if (k_start + {depth} < {stop}) {{\n{fetch(f'k_start + {depth}')}\n}}"
    else:
        first, own, ahead = "", fetch("k_start"), ""
    text = f"""const uidx column_tiles = ({scope.extent(n)} + {columns - 1}) / {columns};
        const uidx row_tiles = ({scope.extent(m)} + {rows - 1}) / {rows};
        const idx right_edge = block % column_tiles * {columns}, left_edge = block / column_tiles % row_tiles * {rows};
        {coordinates("block / column_tiles / row_tiles", batch, scope)}
        {scope.flush()}
        {held.places}
        const idx k_group = thread_id / {threads // k_groups};
        {left.declaration}
        {right.declaration}
        {c_type(kernel.dot.dtype)} totals[{tm}][{tn}];
        {each_total(tile)} totals[y][x] = 0;
        {first}
        for (idx k_start = 0; k_start < {stop}; k_start += {depth}) {{
            {own}
            {left.stage()}
            {right.stage()}
            BARRIER;
            {ahead}
            _Pragma("unroll {steps_unrolled}")
            for (idx step = 0; step < {depth // k_groups // held.step_depth}; step++) {{
                const idx first = (step * {k_groups} + k_group) * {held.step_depth};
                {held.step}
            }}
            BARRIER;
        }}
        {_epilogue(kernel, tile, held.row, held.column, scope, threads)}"""
    return Part(text, tile.blocks(problem.shape), tile.shared_bytes(threads, problem.itemsize))


def _epilogue(kernel: Kernel, tile: Tile, row: str, column: str, scope: Scope, threads: int) -> str:
    """The totals pass through shared memory, laid out like the result, in one or two bands of rows."""

    def stores_along(side: Expr) -> int:
        return sum(ix.stride(store.address, side) == 1 for store in kernel.stores)

    (m, n), kind, k_groups = kernel.axes[-2:], c_type(kernel.dot.dtype), tile.k_groups(threads)
    neighbours = {expr: f"sums[{expr.data}]" for expr in kernel.exprs if expr.op == "neighbour"}
    band, by_row = tile.rows // tile.rounds, bool(neighbours) or stores_along(n) >= stores_along(m)
    (slow, fast), run = ("row", "column") if by_row else ("column", "row"), tile.columns if by_row else band
    pitch, count = run + tile.arithmetic.result_padding(by_row), band * tile.columns
    each_group, side = count // run * pitch, n if by_row else m
    width = LANES if count >= LANES * threads and is_multiple(side.args[0], LANES) else 1
    edges = within(m, m.args[0], tile.rows, scope) + within(n, n.args[0], tile.columns, scope)
    if width == 1 or neighbours:
        width = NEIGHBOURS if neighbours else 1
        stores = scope.inside(neighbours or {kernel.dot: "sums[0]"}).stores(kernel.stores)
    else:
        lanes = Lanes(side, width)
        stores = vector_stores(kernel.stores, lanes, scope, {kernel.dot: f"sums[{lanes.lane.data}]"})
    return f"""LOCAL {kind} *result = (LOCAL {kind} *)scratch;
        for (idx band = 0; band < {tile.rounds}; band++) {{
            {each_total(tile)} if (y / {tile.tm // tile.rounds} == band) {{
                const idx row = ({row}) % {band}, column = {column};
                result[k_group * {each_group} + {slow} * {pitch} + {fast}] = totals[y][x];
            }}
            BARRIER;
            _Pragma("unroll {max(LANES // width, 1)}")
            for (idx r = 0; r < {ceil_div(count, threads * width)}; r++) {{
                const uidx e = r * {threads} + thread_id;
                const idx {slow} = e / {run // width}, {fast} = e % {run // width} * {width};
                const idx {m.data} = left_edge + band * {band} + row, {n.data} = right_edge + column;
                if ({" && ".join([f"e < {count // width}", *edges])}) {{
                    {kind} sums[{width}];
                    UNROLL for (idx w = 0; w < {width}; w++) {{
                        sums[w] = result[{slow} * {pitch} + {fast} + w];
                        UNROLL for (idx other = 1; other < {k_groups}; other++)
                            sums[w] += result[other * {each_group} + {slow} * {pitch} + {fast} + w];
                    }}
                    {_mended(kernel, side, width, scope) if tile.arithmetic is Arithmetic.SPLIT else ""}
                    {stores}
                }}
            }}
            {"BARRIER;" * (tile.rounds > 1)}
        }}"""


def _mended(kernel: Kernel, side: Expr, width: int, scope: Scope) -> str:
    """Splitting into bfloat16 parts turns an infinity into NaN, so a sum that is not finite is recomputed by FMAs."""
    (left, right), inner, k = operands_of(kernel), scope.inside(), kernel.dot.args[0].data
    product = f"again = fma({inner(left.value)}, {inner(right.value)}, again);"
    return f"""const idx first_lane = {side.data};
        if (!({" & ".join(f"(fabs(sums[{w}]) < INFINITY)" for w in range(width))})) {{
            _Pragma("unroll 1") for (idx w = 0; w < {width}; w++) {{
                const idx {side.data} = first_lane + w;
                float again = 0;
                _Pragma("unroll 1") for (idx {k} = 0; {k} < {scope(left.k_stop)}; {k}++) {{
                    {inner.flush(product)}
                }}
                UNROLL for (idx v = 0; v < {width}; v++) if (v == w && !(fabs(sums[v]) < INFINITY)) sums[v] = again;
            }}
        }}"""
