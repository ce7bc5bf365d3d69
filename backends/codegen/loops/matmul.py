"""The matmul on a CPU, blocked as in GotoBLAS and BLIS.

A block packs its columns of the right operand into panels that stay in the L2 cache. The micro-kernel keeps a register
tile of the result in vector registers for the whole loop over K, and broadcasts single elements of the left operand.
Unlike in BLIS, that operand is packed only if reading it in place would be slow, so a convolution needs no im2col copy.
The epilogue, which is the elementwise work that was fused into the matmul, runs on each strip of rows in cache.
"""

from __future__ import annotations

import math

from backends.codegen.dialects import Machine
from backends.codegen.loops.arrays import SmallStackUnit, array
from backends.codegen.loops.nests import Body, cut, dealt, names, nest, refined, wanted_blocks
from backends.codegen.loops.pairs import in_pairs
from backends.codegen.loops.tiling import Roles, Tiling, choose_tiling, stride
from backends.codegen.writer import Part, Scope, c_type
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr
from dispatch.ir.kernel import Kernel
from dispatch.layout import ceil_div

_SHORTEST_SIDE = 32
_FAR = 1 << 15  # elements; a smaller buffer is likely to be in cache
_STRIP = 48  # rows that are staged, or transposed, together: whole cache lines, and whole tiles of most heights


def write_matmul(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    assert kernel.inner is not None
    *batch, m, n = kernel.axes
    ks, wanted = [kernel.inner], wanted_blocks(kernel.rows * kernel.columns / 2, machine)
    if kernel.limit is None:
        kernel, ks = refined(kernel, ks)
    kernel, m = _without_digits(kernel, m, batch)
    kernel, n = _without_digits(kernel, n, batch)
    kernel, batch = refined(kernel, batch)
    _, left, right = kernel.dot.args
    paired = in_pairs(left, right, ks, scope.unit) if machine.bfloat16_pairs and kernel.limit is None else None
    left, right, ks = paired or (left, right, ks)
    mad = "pairs_mad" if paired else f"{c_type(left.dtype)}_mad"
    cores = ceil_div(min(wanted, machine.target.units), math.prod(map(ix.extent, batch)))
    tiling = choose_tiling(
        [Roles(kernel, m, n, left, right, tuple(ks)), Roles(kernel, n, m, right, left, tuple(ks))], cores, machine
    )
    row_block = ix.var("row_block", ceil_div(ix.extent(tiling.roles.m), tiling.mc))
    column_block = ix.var("column_block", ceil_div(ix.extent(tiling.roles.n), tiling.columns))
    return dealt(scope, [*batch, row_block, column_block], wanted, [], lambda x: _Block(tiling, mad, x).text())


def _without_digits(kernel: Kernel, side: Expr, batch: list[Expr]) -> tuple[Kernel, Expr]:
    """Split M or N, and move its outer loop to the batch, if the result's addresses would otherwise need division."""
    places = [store.address for store in kernel.stores]
    cuts = [at for at in ix.boundaries(places, side) if at >= _SHORTEST_SIDE and ix.extent(side) % at == 0]
    if not cuts:
        return kernel, side
    kernel, outer, inner = cut(kernel, side, min(cuts))
    batch.append(outer)
    return kernel, inner


_lines = "\n".join


class _Block:
    def __init__(self, tiling: Tiling, mad: str, scope: Scope) -> None:
        self.t, self.roles, self.mad, self.scope = tiling, tiling.roles, mad, scope
        self.kind = c_type(self.roles.left.dtype)
        self.height, self.breadth = ix.extent(self.roles.m), ix.extent(self.roles.n)
        self.outermost, inner = ix.extent(self.roles.ks[0]), math.prod(map(ix.extent, self.roles.ks[1:]))
        self.depth, self.whole_k = tiling.kc * inner, tiling.kc >= self.outermost
        self.deep = ix.sub(
            ix.ravel(self.roles.ks), ix.mul(ix.var("k_start", self.outermost), inner)
        )  # within a stretch of K
        long = not (self.roles.stores_by_row and self.roles.reads_left_in_place)
        self.strip = math.lcm(tiling.rows, 4) * max(_STRIP // math.lcm(tiling.rows, 4), 1) if long else 2 * tiling.rows

    def text(self) -> str:
        t, kind, strip, limit = self.t, self.kind, self.strip, self.roles.kernel.limit
        columns = t.columns if self.breadth % t.columns == 0 else f"LEAST({t.columns}, {self.breadth} - left_edge)"
        k_end = f"k_start + {t.kc}" if self.outermost % t.kc == 0 else f"LEAST(k_start + {t.kc}, {self.outermost})"
        k_end = self.scope(limit) if limit else k_end
        # A block's totals stay in memory between stretches of K. If K is not split, only one strip's are needed.
        totals = "totals" if self.whole_k else f"totals + (top - row_block * {t.mc})"
        return f"""{self.scope.flush()}
            const idx left_edge = column_block * {t.columns}, columns = {columns};
            const idx bottom = LEAST((row_block + 1) * {t.mc}, {self.height});
            {self._array("panels", self.depth * t.columns)}
            {self._array("totals", strip + (0 if self.whole_k else t.mc), t.columns)}
            for (idx k_start = 0; k_start < {self.outermost}; k_start += {t.kc}) {{
                const idx k_end = {k_end};
                {self._pack_right()}
                ROLLED for (idx top = row_block * {t.mc}; top < bottom; top += {strip}) {{
                    const idx rows = LEAST({strip}, bottom - top);
                    {kind} (*result)[{t.columns}] = {totals};
                    {"" if self.roles.reads_left_in_place else self._stage_left()}
                    ROLLED for (idx row = 0; row < rows; row += {t.rows}) {{
                        {self._tiles()}
                    }}
                    if (k_start + {t.kc} >= {self.outermost}) {{
                        {self._finish()}
                    }}
                }}
            }}"""

    def _array(self, name: str, *shape: int) -> str:
        return array(self.scope, self.kind, name, *shape, aligned=True)

    def _over_k(self, body: Body, roots: tuple[Expr, ...] = (), unrolls: bool = False) -> str:
        return nest(self.scope.inside(), self.roles.ks, roots, body, bounds=("k_start", "k_end"), unrolls=unrolls)

    def _row(self, offset: object) -> str:
        """Rows and columns past the edge repeat the last, and are never stored."""
        return f"top + {offset}" if self.height % self.t.rows == 0 else f"LEAST(top + {offset}, {self.height - 1})"

    def _column(self, offset: object) -> str:
        column = f"left_edge + column + {offset}"
        return column if self.breadth % self.t.width == 0 else f"LEAST({column}, {self.breadth - 1})"

    def _tiles(self) -> str:
        t, kind, roles = self.t, self.kind, self.roles
        tile = {
            (row, v): f"*({kind}_vector *)&result[row + {row}][column + {v * t.lanes}]"
            for row in range(t.rows)
            for v in range(t.vectors)
        }
        if roles.reads_left_in_place:
            atoms, _ = ix.terms(roles.left.args[0])
            along = ix.linear([(atom, c) for atom, c in atoms.items() if atom.free & names(roles.ks)])
            start, pointers = ix.sub(roles.left.args[0], along), []
            for row in range(t.rows):
                one = self.scope.inside({roles.m: f"m{row}"})
                line = f"GLOBAL const {kind} *left{row} = {self.scope.unit.pointer(roles.left.data)} + {one(start)};"
                pointers += [f"const idx m{row} = {self._row(f'row + {row}')};", one.flush(line)]
        else:
            along, pointers = (
                ix.mul(self.deep, self.strip),
                [f"{kind} *left{n} = staged + row + {n};" for n in range(t.rows)],
            )

        def multiply(inner: Scope) -> str:
            lines = [f"{kind}_vector r{v} = *({kind}_vector *)(next + {v * t.lanes});" for v in range(t.vectors)]
            lines += [f"IN_REGISTER(r{v});" for v in range(t.vectors)]
            for row in range(t.rows):
                lines += [inner.flush(f"const {kind} l{row} = left{row}[{inner(along)}];")]
                lines += [f"c{row}_{v} = {self.mad}(l{row}, r{v}, c{row}_{v});" for v in range(t.vectors)]
            return _lines([*lines, f"next += {t.width};"])

        resume = _lines(f"c{row}_{v} = {place};" for (row, v), place in tile.items())
        return f"""{_lines(pointers)}
            ROLLED for (idx column = 0; column < columns; column += {t.width}) {{
                {self._prefetch()}
                {kind} *next = panels + column * {self.depth};
                {kind}_vector {", ".join(f"c{row}_{v} = ZERO({kind}_vector)" for row, v in tile)};
                {"" if self.whole_k else f"if (k_start) {{ {resume} }}"}
                {self._over_k(multiply, unrolls=True)}
                {_lines(f"{place} = c{row}_{v};" for (row, v), place in tile.items())}
            }}"""

    def _prefetch(self) -> str:
        """Prefetch the memory that a tile's epilogue will load and store, while the tile is multiplied."""
        t, roles, scope = self.t, self.roles, self.scope.inside()
        places = [(store.buffer, store.address) for store in roles.kernel.stores]
        places += [(load.data, load.args[0]) for load in roles.kernel.loads if load.free.isdisjoint(names(roles.ks))]
        outer, inner = (roles.m, roles.n) if roles.stores_by_row else (roles.n, roles.m)
        hints = [
            f"__builtin_prefetch(&{scope.unit.buffers[buffer]}[{scope(address)}]);"
            for buffer, address in dict.fromkeys(places)
            if buffer.size >= _FAR and outer.free <= address.free and ix.terms(address)[0].get(inner) == 1
        ]
        if (
            not hints
            or isinstance(scope.unit, SmallStackUnit)
            or any(expr.op == "lookup" for expr in roles.kernel.exprs)
        ):
            return ""
        steps = {roles.m: 1, roles.n: 1, inner: 64 // roles.left.dtype.itemsize}
        return f"""if (k_start + {t.kc} >= {self.outermost} && row % {steps[roles.m]} < {t.rows}) {{
            for (idx y = 0; y < {t.rows}; y += {steps[roles.m]})
            for (idx x = 0; x < {t.width}; x += {steps[roles.n]}) {{
                const idx {roles.m.data} = top + row + y, {roles.n.data} = left_edge + column + x;
                {scope.flush(*hints)}
            }}
        }}"""

    def _copy(
        self, operand: Expr, side: Expr, first: str, count: int, in_bounds: str, clamped: str, to: str, scope: Scope
    ) -> str:
        """Copy `count` neighbours along `side`, as vectors if the C condition `in_bounds` is empty or holds."""

        def loop(position: str) -> str:
            inner = scope.inside(lane=side)
            line = f"({to})[lane] = {inner(operand)};"
            return f"""for (idx lane = 0; lane < {count}; lane++) {{
                const idx {side.data} = {position};
                {inner.flush(line)}
            }}"""

        plain = f"SIMD\n{loop(f'{first} + lane')}"
        return f"if ({in_bounds}) {{\n{plain}\n}} else {{\nROLLED {loop(clamped)}\n}}" if in_bounds else plain

    def _stage_left(self) -> str:
        roles, strip = self.roles, self.strip
        in_bounds = "" if self.height % strip == self.t.mc % strip == 0 else f"top + {strip} <= {self.height}"
        clamped = f"LEAST(top + lane, {self.height - 1})"

        def one_step(inner: Scope) -> str:
            to = f"staged + {inner(self.deep)} * {strip}"
            return inner.flush(self._copy(roles.left, roles.m, "top", strip, in_bounds, clamped, to, inner))

        return _lines([self._array("staged", self.depth * strip), self._over_k(one_step)])

    def _pack_right(self) -> str:
        """Pack the block's columns into panels, each as wide as a tile, reading the operand in memory order."""
        roles, width = self.roles, self.t.width
        each_panel = f"ROLLED for (idx column = 0; column < columns; column += {width}) {{"

        def place(inner: Scope) -> str:
            return f"panels + column * {self.depth} + {inner(self.deep)} * {width}"

        def one_step(inner: Scope) -> str:
            in_bounds = f"column + {width} <= columns" if self.breadth % width else ""
            copy = self._copy(
                roles.right, roles.n, "left_edge + column", width, in_bounds, self._column("lane"), place(inner), inner
            )
            return inner.flush(each_panel, copy, "}")

        def squares(inner: Scope) -> str:
            k, source, loads = roles.ks[-1], self.scope.unit.pointer(roles.right.data), []
            for n in range(4):
                one = inner.inside({roles.n: f"n{n}"})
                line = f"const float4 s{n} = LOAD4({source} + {one(roles.right.args[0])});"
                loads += [f"const idx n{n} = {self._column(f'lane + {n}')};", one.flush(line)]
            start, stop = ("k_start", "k_end") if len(roles.ks) == 1 else (0, ix.extent(k))
            return f"""for (idx {k.data} = {start}; {k.data} < {stop}; {k.data} += 4) {{
                for (idx lane = 0; lane < {width}; lane += 4) {{
                    {_lines(loads)}
                    store_transposed({place(inner.inside())} + lane, {width}, s0, s1, s2, s3);
                }}
            }}"""

        def one_element(inner: Scope) -> str:
            return inner.flush(f"({place(inner)})[lane] = {inner(roles.right)};")

        if stride(roles.right, roles.n) == 1:
            return self._over_k(one_step)
        if roles.transposes_right:
            return _lines(
                [each_panel, nest(self.scope.inside(), roles.ks[:-1], [], squares, bounds=("k_start", "k_end")), "}"]
            )
        return f"""{each_panel}
            ROLLED for (idx lane = 0; lane < {width}; lane++) {{
                const idx {roles.n.data} = {self._column("lane")};
                {self._over_k(one_element, (roles.right,))}
            }}
        }}"""

    def _finish(self) -> str:
        """The epilogue for a strip of rows, with its loops in the memory order of the stores."""
        roles, kernel, scope = self.roles, self.roles.kernel, self.scope.inside()
        rows = f"for (idx row = 0; row < rows; row++) {{\nconst idx {roles.m.data} = top + row;"
        columns = f"for (idx column = 0; column < columns; column++) {{\nconst idx {roles.n.data} = left_edge + column;"
        outer, inner, inner_side = (rows, columns, roles.n) if roles.stores_by_row else (columns, rows, roles.m)
        total, turn = "result[row][column]", ""
        if not roles.stores_by_row and self.kind == "float":
            square = ", ".join(f"LOAD4(&result[row + {n}][column])" for n in range(4))
            total = "turned[column][row]"
            turn = f"""{self._array("turned", self.t.columns, self.strip)}
                ROLLED for (idx row = 0; row < rows; row += 4)
                ROLLED for (idx column = 0; column < columns; column += 4) {{
                    store_transposed(&turned[column][row], {self.strip}, {square});
                }}"""
        return f"""{turn}
            ROLLED {outer}
                {scope.hoist(kernel.roots, names([inner_side, *roles.ks]))}
                SIMD
                {inner}
                    {scope.inside({kernel.dot: total}, inner_side).stores(kernel.stores)}
                }}
            }}"""
