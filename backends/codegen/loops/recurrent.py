"""A recurrent layer on a CPU: a matmul's micro-kernel, with a register tile for each gate and the cell as its epilogue.

The samples of a batch do not depend on each other. So if the weight stays in a core's cache, each block takes some of
the samples through all the steps, and no thread waits for another. Otherwise the kernel is one step, and each block
takes some of the units, so as to read only its own part of the weight. An earlier kernel packs the weight into panels.
"""

from __future__ import annotations

from backends.codegen.dialects import Machine
from backends.codegen.loops.arrays import array
from backends.codegen.loops.nests import names, nest, wanted_blocks
from backends.codegen.writer import Part, Scope, c_type
from dispatch.ir import index as ix
from dispatch.ir.kernel import Kernel
from dispatch.layout import ceil_div

_FEWEST_TOTALS = 12  # vectors in a register tile, which keep both FMA units busy despite their latency
_MOST_ROWS = 8  # in a register tile, since each needs a pointer


def write_recurrent(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    return _Writer(kernel, scope, machine).part()


class _Writer:
    """All the dots have the same left operand, which is a load. Each right one is a load from the panels."""

    def __init__(self, kernel: Kernel, scope: Scope, machine: Machine) -> None:
        self.kernel, self.scope, (self.sample, self.unit) = kernel, scope, kernel.axes
        self.dots = [expr for expr in kernel.exprs if expr.op == "dot"]
        self.k, self.left, _ = self.dots[0].args
        self.samples, self.units, self.kind = ix.extent(self.sample), ix.extent(self.unit), c_type(self.left.dtype)
        self.lanes = machine.vector_bytes // self.left.dtype.itemsize
        # A tile's width is a power of two, of at most four vectors or one for each gate, so it never straddles a panel.
        widest = max((4 if machine.registers > 16 else 2) // len(self.dots), 1)
        self.vectors = min(widest, 1 << (ceil_div(self.units, self.lanes) - 1).bit_length())
        self.width = self.vectors * self.lanes
        multiplications = kernel.rows * kernel.columns * ix.extent(self.k) * len(self.dots)
        blocks = min(wanted_blocks(multiplications / 2, machine), machine.target.units)
        self.own_samples = ceil_div(self.samples, 1 if kernel.clock else blocks)
        self.own_units = self.width * ceil_div(ceil_div(self.units, self.width), blocks if kernel.clock else 1)
        # Registers hold the totals, a row of weights and a broadcast. With few registers, weights stay in memory.
        in_a_row = self.vectors * len(self.dots)
        most = min(max((machine.registers - 2) // in_a_row - 1, _FEWEST_TOTALS // in_a_row), _MOST_ROWS)
        self.rows = ceil_div(self.own_samples, ceil_div(self.own_samples, most))

    def part(self) -> Part:
        unit_blocks = ceil_div(self.units, self.own_units)
        steps = [] if self.kernel.inner is None else [self.kernel.inner]
        text = f"""const idx first = block / {unit_blocks} * {self.own_samples};
            const idx end = LEAST(first + {self.own_samples}, {self.samples});
            const idx left_edge = block % {unit_blocks} * {self.own_units};
            const idx right_edge = LEAST(left_edge + {self.own_units}, {self.units});
            {array(self.scope, self.kind, "totals", len(self.dots), self.rows, self.width, aligned=True)}
            {nest(self.scope.inside(), steps, [], self._step)}"""
        return Part(text, ceil_div(self.samples, self.own_samples) * unit_blocks)

    def _step(self, scope: Scope) -> str:
        return f"""{scope.hoist(self.kernel.roots, names([self.sample, self.unit, self.k]))}
            ROLLED for (idx column = left_edge; column < right_edge; column += {self.width})
            ROLLED for (idx top = first; top < end; top += {self.rows}) {{
                {self._products(scope.inside({self.unit: "column", self.k: "0"}))}
                {self._cell(scope.inside())}
            }}"""

    def _products(self, scope: Scope) -> str:
        """Rows past the edge repeat the last, and panels are padded, so a tile is always whole."""
        vector, (address, mask), lines = f"{self.kind}_vector", self.left.args, []
        for row in range(self.rows):
            one = scope.inside({self.sample: f"LEAST(top + {row}, end - 1)"})
            lines.append(one.flush(f"const idx left{row} = {one(address)};"))
        across = [(n, v) for n in range(len(self.dots)) for v in range(self.vectors)]
        tile = {f"c{n}_{row}_{v}": (n, row, v) for n, v in across for row in range(self.rows)}
        weights, loop = [dot.args[2] for dot in self.dots], []
        starts, stride = [scope(x.args[0]) for x in weights], ix.terms(weights[0].args[0])[0].get(self.k, 0)
        for n, v in across:
            place = f"{scope.unit.pointer(weights[n].data)} + {starts[n]} + k * {stride} + {v * self.lanes}"
            loop.append(f"const {vector} r{n}_{v} = *(GLOBAL const {vector} *)({place});")
        for row in range(self.rows):
            loop.append(f"const {self.kind} l{row} = {scope.unit.pointer(self.left.data)}[left{row} + k];")
            loop += [f"c{n}_{row}_{v} = {self.kind}_mad(l{row}, r{n}_{v}, c{n}_{row}_{v});" for n, v in across]
        return scope.flush(
            *lines,
            f"{vector} {', '.join(f'{name} = ZERO({vector})' for name in tile)};",
            f"{scope.condition(mask)}for (idx k = 0; k < {ix.extent(self.k)}; k++) {{",
            *loop,
            "}",
            *(f"*({vector} *)&totals[{n}][{row}][{v * self.lanes}] = {name};" for name, (n, row, v) in tile.items()),
        )

    def _cell(self, scope: Scope) -> str:
        totals = {dot: f"totals[{n}][row][lane]" for n, dot in enumerate(self.dots)}
        lanes = self.width if self.units % self.width == 0 else f"LEAST({self.width}, {self.units} - column)"
        return f"""ROLLED for (idx row = 0; row < LEAST({self.rows}, end - top); row++) {{
            const idx {self.sample.data} = top + row, lanes = {lanes};
            SIMD
            for (idx lane = 0; lane < lanes; lane++) {{
                const idx {self.unit.data} = column + lane;
                {scope.inside(totals, self.unit).stores(self.kernel.stores)}
            }}
        }}"""
