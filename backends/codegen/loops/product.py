"""The matrix product on a CPU.

A block copies its columns of the right operand into panels that stay in the L2 cache. A tile of the result then
sits in vector registers for the whole inner loop, while single elements of the left operand are broadcast from
wherever they lie. So a convolution reads its windows in place, as the left operand.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from backends.codegen.dialects import Machine
from backends.codegen.loops.nests import cut, dealt, names, nest, refined, wanted_blocks
from backends.codegen.writer import Part, Scope, c_type
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr
from dispatch.ir.kernel import Kernel
from dispatch.ir.values import TRUE

_PANEL_BYTES = 192 * 1024
_WIDEST_BLOCK = 256
_SHORTEST_SIDE = 32


@dataclass(frozen=True)
class Tiling:
    """`m` and `left` are the side that is broadcast; `n` and `right` the side that fills vectors."""

    m: Expr
    n: Expr
    left: Expr
    right: Expr
    rows: int  # of a tile
    vectors: int  # in a row of a tile
    lanes: int
    columns: int  # of a block
    blocks_down: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def write_product(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    assert kernel.inner is not None
    *batch, m, n = kernel.axes
    depth, ks, work = kernel.columns, [kernel.inner], kernel.rows * kernel.columns / 2
    if kernel.limit is None:
        kernel, ks = refined(kernel, ks)
    kernel, m = _without_digits(kernel, m, batch)
    kernel, n = _without_digits(kernel, n, batch)
    kernel, batch = refined(kernel, batch)
    wanted = wanted_blocks(work, machine)
    tiling = _choose(
        kernel, m, n, ks, depth, min(wanted, machine.target.units) / math.prod(map(ix.extent, batch)), machine
    )
    across, down = ix.var("across", -(-ix.extent(tiling.n) // tiling.columns)), ix.var("down", tiling.blocks_down)
    blocks = max(wanted, tiling.blocks_down)
    return dealt(scope, [*batch, across, down], blocks, [], lambda inner: _block(kernel, tiling, ks, depth, inner))


def _dot(kernel: Kernel) -> Expr:
    return next(expr for expr in kernel.exprs if expr.op == "dot")


def _without_digits(kernel: Kernel, side: Expr, batch: list[Expr]) -> tuple[Kernel, Expr]:
    """Move a side's outer digits to the batch, where the result's addresses would otherwise divide."""
    places = [store.address for store in kernel.stores]
    cuts = [at for at in ix.boundaries(places, side) if at >= _SHORTEST_SIDE and ix.extent(side) % at == 0]
    if not cuts:
        return kernel, side
    kernel, outer, inner = cut(kernel, side, min(cuts))
    batch.append(outer)
    return kernel, inner


def _stride(operand: Expr, variable: Expr) -> int | None:
    """How far a plain load moves with each step of `variable`; None if that is not constant."""
    if operand.op != "load" or operand.args[1] is not TRUE:
        return None
    atoms, _ = ix.terms(operand.args[0])
    return (
        None if any(atom is not variable and variable.free <= atom.free for atom in atoms) else atoms.get(variable, 0)
    )


def _stores_along(kernel: Kernel, side: Expr) -> int:
    return sum(ix.terms(store.address)[0].get(side) == 1 for store in kernel.stores)


def _choose(kernel: Kernel, m: Expr, n: Expr, ks: list[Expr], depth: int, blocks: float, machine: Machine) -> Tiling:
    """The cheapest by a count of cycles: multiply-adds with padding, packing, and stores that are not vectors."""
    _, left, right = _dot(kernel).args
    lanes, costs = machine.vector_bytes // left.dtype.itemsize, {}
    shapes = [(6, 2), (4, 3), (5, 2), (4, 2), (8, 1)] + [(6, 4), (8, 3), (12, 2), (8, 2)] * (machine.registers > 16)
    for sides in ((m, n, left, right), (n, m, right, left)):
        height, breadth = ix.extent(sides[0]), ix.extent(sides[1])
        packing = 0.25 if _stride(sides[3], sides[1]) == 1 else 0.6 if _transposes(sides[3], ks) else 1.5
        storing = 0.2 if _stores_along(kernel, sides[1]) >= _stores_along(kernel, sides[0]) else 0.1 * len(kernel.exprs)
        for rows, vectors in shapes:
            width = vectors * lanes
            panels, tiles = -(-breadth // width), -(-height // rows)
            fitting = min(max(_PANEL_BYTES // (depth * width * left.dtype.itemsize), 1), _WIDEST_BLOCK // width)
            fewest = -(-panels // fitting)
            for across in {fewest, min(panels, math.ceil(blocks) * -(-fewest // math.ceil(blocks)))}:
                per_block = -(-panels // across)
                across = -(-panels // per_block)
                down = (
                    min(tiles, math.ceil(blocks) // math.gcd(across, math.ceil(blocks))) if across < 4 * blocks else 1
                )
                step = max(rows * vectors / 2, (rows + vectors) / 2, 4.5) + 0.4  # two units, two loads, latency
                one = per_block * depth * (-(-tiles // down) * step + width * packing) + depth * height / down * 0.3
                cost = one * math.ceil(across * down / max(blocks, 1)) + storing * height * breadth / max(blocks, 1)
                costs[Tiling(*sides, rows, vectors, lanes, per_block * width, down)] = cost
    return min(costs, key=costs.__getitem__)


def _transposes(right: Expr, ks: list[Expr]) -> bool:
    """Whether the operand runs along the inner dimension, so that it can be packed in squares of four."""
    return c_type(right.dtype) == "float" and _stride(right, ks[-1]) == 1 and ix.extent(ks[-1]) % 4 == 0


def _block(kernel: Kernel, t: Tiling, ks: list[Expr], depth: int, scope: Scope) -> str:
    kind, height, breadth = c_type(t.left.dtype), ix.extent(t.m), ix.extent(t.n)
    stores_by_row = _stores_along(kernel, t.n) >= _stores_along(kernel, t.m)
    strip = t.rows * (2 if stores_by_row else 8)
    share = -(-height // (t.blocks_down * t.rows)) * t.rows
    bounds = ("0", scope(kernel.limit)) if kernel.limit else None
    columns = t.columns if breadth % t.columns == 0 else f"LEAST({t.columns}, {breadth} - left_edge)"
    stage, left = _left(t, ks, depth, bounds, scope)
    tile = [[f"c{row}_{vector}" for vector in range(t.vectors)] for row in range(t.rows)]

    def multiply(inner: Scope) -> str:
        lines = [f"const {kind}_vector r{v} = *({kind}_vector *)(next + {v * t.lanes});" for v in range(t.vectors)]
        for row, totals in enumerate(tile):
            element = left(row, inner)
            lines += [inner.flush(f"const {kind} l{row} = {element};")]
            lines += [f"{total} = {kind}_mad(l{row}, r{v}, {total});" for v, total in enumerate(totals)]
        return "\n".join([*lines, f"next += {t.width};"])

    spills = [
        f"*({kind}_vector *)&result[row + {row}][column + {v * t.lanes}] = {total};"
        for row, totals in enumerate(tile)
        for v, total in enumerate(totals)
    ]
    row_loop = f"for (idx row = 0; row < rows; row++) {{\nconst idx {t.m.data} = top + row;"
    column_loop = f"for (idx column = 0; column < columns; column++) {{\nconst idx {t.n.data} = left_edge + column;"
    outer = scope.inside()
    return f"""{scope.flush()}
        const idx left_edge = across * {t.columns}, columns = {columns};
        const idx bottom = LEAST((down + 1) * {share}, {height});
        {kind} panels[{depth * t.columns}] __attribute__((aligned(64)));
        {_packed(t, ks, depth, bounds, scope)}
        for (idx top = down * {share}; top < bottom; top += {strip}) {{
            const idx rows = LEAST({strip}, bottom - top);
            {kind} result[{strip}][{t.columns}] __attribute__((aligned(64)));
            for (idx row = 0; row < rows; row += {t.rows}) {{
                {stage}
                for (idx column = 0; column < columns; column += {t.width}) {{
                    {kind} *next = panels + column * {depth};
                    {kind}_vector {", ".join(f"{total} = ZERO({kind}_vector)" for totals in tile for total in totals)};
                    {nest(scope.inside(), ks, [], multiply, bounds=bounds)}
                    {chr(10).join(spills)}
                }}
            }}
            {row_loop if stores_by_row else column_loop}
                {outer.hoist(kernel.roots, names([t.n if stores_by_row else t.m, *ks]))}
                SIMD
                {column_loop if stores_by_row else row_loop}
                    {outer.inside({_dot(kernel): "result[row][column]"}).stores(kernel.stores)}
                }}
            }}
        }}"""


def _packed(t: Tiling, ks: list[Expr], depth: int, bounds: tuple[str, str] | None, scope: Scope) -> str:
    """Copy the block's columns into panels, each as wide as a tile. Columns past the edge repeat the last."""
    n, breadth, position = t.n.data, ix.extent(t.n), ix.ravel(ks)

    def column(offset: object) -> str:
        return (
            f"left_edge + column + {offset}"
            if breadth % t.width == 0
            else f"LEAST(left_edge + column + {offset}, {breadth - 1})"
        )

    def place(inner: Scope) -> str:
        return f"panels + column * {depth} + {inner(position)} * {t.width}"

    def one_row(inner: Scope) -> str:
        def lanes(at: str) -> str:
            lane = inner.inside()
            value = lane(t.right)
            return f"for (idx lane = 0; lane < {t.width}; lane++) {{\nconst idx {n} = {at};\n{lane.flush(f'({place(lane)})[lane] = {value};')}\n}}"

        whole = "SIMD\n" + lanes("left_edge + column + lane")
        edge = f"if (column + {t.width} <= columns) {{\n{whole}\n}} else {{\n{lanes(column('lane'))}\n}}"
        return f"for (idx column = 0; column < columns; column += {t.width}) {{\n{edge if breadth % t.width else whole}\n}}"

    def squares(inner: Scope) -> str:
        k, sources = ks[-1].data, []
        for offset in range(4):
            one = inner.inside({t.n: f"n{offset}"})
            address = one(t.right.args[0])
            sources.append(
                f"const idx n{offset} = {column(f'lane + {offset}')};\n"
                + one.flush(f"const float4 s{offset} = LOAD4({scope.unit.buffers[t.right.data]} + {address});")
            )
        return f"""for (idx {k} = 0; {k} < {ix.extent(ks[-1])}; {k} += 4) {{
            UNROLL
            for (idx lane = 0; lane < {t.width}; lane += 4) {{
                {chr(10).join(sources)}
                store_transposed({place(inner.inside())} + lane, {t.width}, s0, s1, s2, s3);
            }}
        }}"""

    if _stride(t.right, t.n) != 1 and _transposes(t.right, ks) and bounds is None:
        return f"for (idx column = 0; column < columns; column += {t.width}) {{\n{nest(scope.inside(), ks[:-1], [], squares)}\n}}"
    if _stride(t.right, t.n) == 1:
        return nest(scope.inside(), ks, [], one_row, bounds=bounds)

    def one_element(inner: Scope) -> str:
        value = inner(t.right)
        return inner.flush(f"({place(inner)})[lane] = {value};")

    return f"""for (idx column = 0; column < columns; column += {t.width}) {{
        for (idx lane = 0; lane < {t.width}; lane++) {{
            const idx {n} = {column("lane")};
            {nest(scope.inside(), ks, [t.right], one_element, bounds=bounds)}
        }}
    }}"""


def _left(t: Tiling, ks: list[Expr], depth: int, bounds: tuple[str, str] | None, scope: Scope):  # type: ignore[no-untyped-def]
    """The lines that find a tile's rows of the left operand, and a function that names an element of one."""
    kind, inner_names = c_type(t.left.dtype), names(ks)
    clamp = "{}" if ix.extent(t.m) % t.rows == 0 else f"LEAST({{}}, {ix.extent(t.m) - 1})"
    lines = [f"const idx m{row} = {clamp.format(f'top + row + {row}')};" for row in range(t.rows)]
    atoms, offset = ix.terms(t.left.args[0]) if t.left.op == "load" else ({}, 0)
    separate = _stride(t.left, ks[-1]) is not None and not any(
        t.m.free <= a.free and a.free & inner_names for a in atoms
    )
    # Rows that are far apart along the inner dimension would evict each other from the L1 cache between panels.
    if separate and (abs(_stride(t.left, ks[-1]) or 0) <= 64 or t.columns <= 2 * t.width):
        along = ix.linear([(atom, c) for atom, c in atoms.items() if atom.free & inner_names])
        start = ix.linear([(atom, c) for atom, c in atoms.items() if not atom.free & inner_names], offset)
        for row in range(t.rows):
            one = scope.inside({t.m: f"m{row}"})
            address = one(start)
            lines.append(one.flush(f"GLOBAL const {kind} *left{row} = {scope.unit.buffers[t.left.data]} + {address};"))
        return "\n".join(lines), lambda row, inner: f"left{row}[{inner(along)}]"

    position = ix.mul(ix.ravel(ks), t.rows)

    def copy(inner: Scope) -> str:
        copies = []
        for row in range(t.rows):
            one = inner.inside({t.m: f"m{row}"})
            value = one(t.left)
            copies.append(one.flush(f"staged[{one(position)} + {row}] = {value};"))
        return "\n".join(copies)

    lines += [f"{kind} staged[{depth * t.rows}];", nest(scope.inside(), ks, [], copy, bounds=bounds)]
    return "\n".join(lines), lambda row, inner: f"staged[{inner(position)} + {row}]"
