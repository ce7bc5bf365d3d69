"""A recurrence on a GPU as a persistent kernel: a block takes one sequence through all its steps.

The weights are loaded once. A thread has those of one unit, for a *part* of the inner dimension, in its registers and
then in shared memory. What fits in neither is loaded again at each step. A step multiplies the weights by the vectors
that the last step left in shared memory. The first part's threads then add up the parts, and do the elementwise work.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.codegen.dialects import Machine
from backends.codegen.writer import Part, Scope, c_type
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr, walk
from dispatch.ir.kernel import Kernel
from dispatch.layout import ceil_div, round_up

_WEIGHT_BYTES = 4 * 192  # of a thread's 255 registers


class Placement(NamedTuple):
    """The lengths count values of the inner dimension, for each thread."""

    parts: int
    turns: int  # how many units each thread has, which is one unless a driver allows it only a small block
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
    assert kernel.inner is not None
    (batch, unit), step, threads = kernel.axes, kernel.inner, machine.threads
    dots = [expr for expr in kernel.exprs if expr.op == "dot"]
    k, dtype, units = dots[0].args[0], dots[0].dtype, ix.extent(unit)
    kind, placement = c_type(dtype), Placement.of(machine, len(dots), units, dtype.itemsize)
    parts, turns, length, in_registers, in_shared = placement
    vectors = list(dict.fromkeys(dot.args[1] for dot in dots))
    own = [expr for expr in walk(kernel.roots, set(dots)) if expr.op == "previous"]
    loads = [expr for expr in walk(kernel.roots, {*dots, *own}) if expr.op == "load"]
    starts = [0, len(vectors) * parts * length, len(dots) * parts * (length + units)]

    def each_unit(condition: str, statements: str) -> str:
        """Spare threads repeat the last unit."""
        return f"""UNROLL for (idx turn = 0; turn < {turns}; turn++) {{
            const idx wanted = turn * {threads} + (idx)thread_id - part * {units}, {unit.data} = LEAST(wanted, {units - 1});
            if ({condition}) {{
                {statements}
            }}
        }}"""

    def assigned(pairs: list[tuple[str, Expr]]) -> str:
        inner = scope.inside()
        return inner.flush(*[f"{name} = {inner(value)};" for name, value in pairs])

    def each_weight(statements: str) -> str:
        return f"""UNROLL for (idx d = 0; d < {length}; d++) {{
            const idx {k.data} = part * {length} + d;
            {kind} weights[{len(dots)}] = {{0}};
            {statements}
        }}"""

    each_dot = f"UNROLL for (idx n = 0; n < {len(dots)}; n++)"
    in_memory = f"spilled[((turn * {in_shared} + d - {in_registers}) * {len(dots)} + n) * {threads} + thread_id]"
    loading = f"""if ({k.data} < {units}) {{
        {assigned([(f"weights[{n}]", dot.args[2]) for n, dot in enumerate(dots)])}
    }}"""
    placing = f"""if (d < {in_registers + in_shared}) {loading}
        {each_dot} if (d < {in_registers}) held[turn][n][d] = weights[n];
        else if (d < {in_registers + in_shared}) {in_memory} = weights[n];"""
    products = (
        f"totals[{n}] = fma(weights[{n}], vectors[{vectors.index(dot.args[1]) * parts * length} + {k.data}], totals[{n}]);"
        for n, dot in enumerate(dots)
    )
    multiplying = f"""if (d >= {in_registers + in_shared}) {loading}
        {each_dot} if (d < {in_registers}) weights[n] = held[turn][n][d];
        else if (d < {in_registers + in_shared}) weights[n] = {in_memory};
        {chr(10).join(products)}"""
    matvec = f"""{assigned([(f"loaded[turn][{n}]", load) for n, load in enumerate(loads)])}
        {kind} totals[{len(dots)}] = {{0}};
        {each_weight(multiplying)}
        {each_dot} if (wanted < {units}) partials[(part * {len(dots)} + n) * {units} + {unit.data}] = totals[n];"""

    known = {dot: f"totals[{n}]" for n, dot in enumerate(dots)} | {x: f"own{n}" for n, x in enumerate(own)}
    cell = scope.inside(known | {load: f"({c_type(load.dtype)})loaded[turn][{n}]" for n, load in enumerate(loads)})
    stores = cell.stores(kernel.stores)
    kept = [f"carried[turn][{n}] = {cell(kernel.stores[x.data].value)};" for n, x in enumerate(own)]
    kept += [
        f"vectors[{n * parts * length} + {unit.data}] = {cell(kernel.stores[x.data].value)};"
        for n, x in enumerate(vectors)
    ]
    elementwise = f"""{kind} totals[{len(dots)}] = {{0}};
        {each_dot} UNROLL for (idx other = 0; other < {parts}; other++)
            totals[n] += partials[(other * {len(dots)} + n) * {units} + {unit.data}];
        {" ".join(f"const {kind} own{n} = carried[turn][{n}];" for n in range(len(own)))}
        {stores}
        {chr(10).join(kept)}"""

    first_vectors = [(f"vectors[{n * parts * length} + {k.data}]", x.args[1]) for n, x in enumerate(vectors)]
    text = f"""const idx {batch.data} = block, part = LEAST((idx)thread_id / {units}, {parts - 1});
        LOCAL {kind} *vectors = (LOCAL {kind} *)scratch, *partials = vectors + {starts[1]}, *spilled = vectors + {starts[2]};
        {kind} held[{turns}][{len(dots)}][{max(in_registers, 1)}], carried[{turns}][{len(own) + 1}], loaded[{turns}][{len(loads)}];
        {each_unit("1", each_weight(placing))}
        {each_unit("1", assigned([(f"carried[turn][{n}]", x.args[1]) for n, x in enumerate(own)]))}
        for (idx {k.data} = thread_id; {k.data} < {parts * length}; {k.data} += {threads}) {{
            {" ".join(f"{name} = 0;" for name, _ in first_vectors)}
            if ({k.data} < {units}) {{
                {assigned(first_vectors)}
            }}
        }}
        BARRIER;
        for (idx {step.data} = 0; {step.data} < {scope.extent(step)}; {step.data}++) {{
            {each_unit("1", matvec)}
            BARRIER;
            {each_unit(f"part == 0 && wanted < {units}", elementwise)}
            BARRIER;
        }}"""
    shared = starts[2] + in_shared * turns * len(dots) * threads
    return Part(
        text, ix.extent(batch), shared * dtype.itemsize, fills_unit=in_registers * len(dots) * dtype.itemsize > 256
    )
