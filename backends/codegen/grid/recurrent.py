"""A recurrence on a GPU as a persistent kernel: a block takes one sequence through all its steps.

The weights are loaded once. A thread keeps one hidden unit's weights, for a *part* of the inner dimension, in registers
and then in shared memory. The rest are loaded again at each step. A step multiplies the weights by the vectors
that the last step left in shared memory. The first part's threads then add up the parts, and do the elementwise work.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from backends.codegen.dialects import Machine
from backends.codegen.writer import Part, Scope, c_type
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr, walk
from dispatch.ir.kernel import Kernel
from dispatch.layout import ceil_div, round_up

_WEIGHT_BYTES = 4 * 192  # of a thread's 255 registers


class Placement(NamedTuple):
    """How the weights are divided among threads. Each length counts one thread's values of the inner dimension."""

    parts: int
    turns: int  # hidden units for each thread: one, unless the driver allows the kernel only a small block
    length: int
    in_registers: int
    in_shared: int

    @classmethod
    def of(cls, machine: Machine, dots: int, units: int, itemsize: int) -> Placement:
        length = round_up(ceil_div(units, max(machine.threads // units, 1)), 4)
        parts, turns = ceil_div(units, length), ceil_div(units, machine.threads)
        each = dots * turns * itemsize
        spare = machine.largest_shared_bytes - dots * parts * (length + units) * itemsize
        in_registers = min(length, _WEIGHT_BYTES // each)
        return cls(parts, turns, length, in_registers, min(length - in_registers, spare // (each * machine.threads)))

    @property
    def fits(self) -> bool:
        return self.turns == 1 and self.in_shared >= 0 and 4 * (self.in_registers + self.in_shared) >= 3 * self.length


def write_recurrent(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    return _Writer(kernel, scope, machine).part()


class _Writer:
    """The last step's results are in `vectors` if the dots read them, and in `carried` if only the same unit does."""

    def __init__(self, kernel: Kernel, scope: Scope, machine: Machine) -> None:
        self.kernel, self.scope, self.threads = kernel, scope, machine.threads
        self.dots = dots = [expr for expr in kernel.exprs if expr.op == "dot"]
        self.vectors = list(dict.fromkeys(dot.args[1] for dot in dots))
        self.carried = [expr for expr in walk(kernel.roots, set(dots)) if expr.op == "previous"]
        self.loads = [expr for expr in walk(kernel.roots, {*dots, *self.carried}) if expr.op == "load"]
        self.k, self.unit, self.units = dots[0].args[0].data, kernel.axes[1].data, ix.extent(kernel.axes[1])
        self.kind, self.itemsize = c_type(dots[0].dtype), dots[0].dtype.itemsize
        self.placement = Placement.of(machine, len(dots), self.units, self.itemsize)
        self.padded = self.placement.parts * self.placement.length
        self.each_dot = f"UNROLL for (idx n = 0; n < {len(dots)}; n++)"

    def part(self) -> Part:
        step = self.kernel.inner
        assert step is not None
        (parts, turns, _, in_registers, in_shared), dots, kind = self.placement, len(self.dots), self.kind
        partials, spilled = dots * self.padded, dots * (self.padded + parts * self.units)
        first_carried = [(f"carried[turn][{n}]", x.args[1]) for n, x in enumerate(self.carried)]
        text = f"""const idx {self.kernel.axes[0].data} = block;
            const idx part = LEAST((idx)thread_id / {self.units}, {parts - 1});
            LOCAL {kind} *vectors = (LOCAL {kind} *)scratch;
            LOCAL {kind} *partials = vectors + {partials}, *spilled = vectors + {spilled};
            {kind} held[{turns}][{dots}][{max(in_registers, 1)}];
            {kind} carried[{turns}][{len(self.carried) + 1}], loaded[{turns}][{len(self.loads)}];
            {self._each_unit(self._placed_weights(), self._assigned(first_carried))}
            {self._first_vectors()}
            BARRIER;
            for (idx {step.data} = 0; {step.data} < {self.scope.extent(step)}; {step.data}++) {{
                {self._each_unit(self._partial_sums())}
                BARRIER;
                {self._each_unit(self._elementwise())}
                BARRIER;
            }}"""
        shared_bytes = (spilled + in_shared * turns * dots * self.threads) * self.itemsize
        fills_unit = in_registers * dots * self.itemsize > _WEIGHT_BYTES // 3
        return Part(text, ix.extent(self.kernel.axes[0]), shared_bytes, fills_unit)

    def _each_unit(self, *statements: str) -> str:
        """A loop over a thread's hidden units. Spare threads repeat the last unit."""
        return f"""UNROLL for (idx turn = 0; turn < {self.placement.turns}; turn++) {{
            const idx wanted = turn * {self.threads} + (idx)thread_id - part * {self.units};
            const idx {self.unit} = LEAST(wanted, {self.units - 1});
            {chr(10).join(statements)}
        }}"""

    def _assigned(self, pairs: list[tuple[str, Expr]]) -> str:
        inner = self.scope.inside()
        return f"{{\n{inner.flush(*[f'{name} = {inner(value)};' for name, value in pairs])}\n}}"

    def _each_weight(self, is_loaded: str, move: Callable[[str], str], *statements: str) -> str:
        """`move` gives the statement that copies `weights[n]` to or from the place where it is kept."""
        (_, _, length, in_registers, in_shared), dots = self.placement, len(self.dots)
        spilled = f"spilled[((turn * {in_shared} + d - {in_registers}) * {dots} + n) * {self.threads} + thread_id]"
        return f"""UNROLL for (idx d = 0; d < {length}; d++) {{
            const idx {self.k} = part * {length} + d, is_kept = d < {in_registers + in_shared};
            {self.kind} weights[{dots}] = {{0}};
            if ({is_loaded} && {self.k} < {self.units})
            {self._assigned([(f"weights[{n}]", dot.args[2]) for n, dot in enumerate(self.dots)])}
            {self.each_dot} {{
                if (d < {in_registers}) {move("held[turn][n][d]")};
                else if (is_kept) {move(spilled)};
            }}
            {chr(10).join(statements)}
        }}"""

    def _placed_weights(self) -> str:
        return self._each_weight("is_kept", lambda place: f"{place} = weights[n]")

    def _element(self, vector: Expr, at: str) -> str:
        return f"vectors[{self.vectors.index(vector) * self.padded} + {at}]"

    def _first_vectors(self) -> str:
        first = [(self._element(vector, self.k), vector.args[1]) for vector in self.vectors]
        return f"""for (idx {self.k} = thread_id; {self.k} < {self.padded}; {self.k} += {self.threads}) {{
            {" ".join(f"{element} = 0;" for element, _ in first)}
            if ({self.k} < {self.units}) {self._assigned(first)}
        }}"""

    def _partial_sums(self) -> str:
        """A thread's part of each dot. The elementwise work's loads come first, so the FMAs hide their latency."""
        products = [
            f"totals[{n}] = fma(weights[{n}], {self._element(dot.args[1], self.k)}, totals[{n}]);"
            for n, dot in enumerate(self.dots)
        ]
        return f"""{self._assigned([(f"loaded[turn][{n}]", load) for n, load in enumerate(self.loads)])}
            {self.kind} totals[{len(self.dots)}] = {{0}};
            {self._each_weight("!is_kept", lambda place: f"weights[n] = {place}", *products)}
            {self.each_dot} if (wanted < {self.units}) {self._partial("part")} = totals[n];"""

    def _partial(self, part: str) -> str:
        return f"partials[({part} * {len(self.dots)} + n) * {self.units} + {self.unit}]"

    def _elementwise(self) -> str:
        known = {dot: f"totals[{n}]" for n, dot in enumerate(self.dots)}
        known |= {x: f"before{n}" for n, x in enumerate(self.carried)}
        known |= {load: f"({c_type(load.dtype)})loaded[turn][{n}]" for n, load in enumerate(self.loads)}
        cell, stores = self.scope.inside(known), self.kernel.stores
        kept = [(f"carried[turn][{n}]", x) for n, x in enumerate(self.carried)]
        kept += [(self._element(x, self.unit), x) for x in self.vectors]
        return f"""if (part == 0 && wanted < {self.units}) {{
            {self.kind} totals[{len(self.dots)}] = {{0}};
            {self.each_dot} UNROLL for (idx other = 0; other < {self.placement.parts}; other++)
                totals[n] += {self._partial("other")};
            {" ".join(f"const {self.kind} before{n} = carried[turn][{n}];" for n in range(len(self.carried)))}
            {cell.stores(stores)}
            {" ".join(f"{place} = {cell(stores[x.data].value)};" for place, x in kept)}
        }}"""
