"""A recurrent layer, and its backward pass through time.

In both, a step multiplies the previous step's values by the hidden weight, and then does elementwise work for each
unit. Either one kernel loops over the steps, or a kernel is launched once for each step. On a GPU the looping kernel
keeps the previous values on the chip, and the per-step kernel is a matmul with the elementwise work as its epilogue.
On a CPU both read the previous values from memory. `dispatch/primitives/recurrence.py` says what the fields are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from dispatch import primitives as P
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import Clock, Form, Kernel, Store
from dispatch.ir.lowering.site import Site
from dispatch.ir.values import TRUE, below, compute, const, previous, widened
from dispatch.layout import round_up
from dispatch.primitives.recurrence import CELLS, cell_backward, cell_forward

_PANEL = 64  # the columns of a CPU's widest register tile


@dataclass(frozen=True)
class _Value:
    """An expression with Python's operators, for the cells' formulas."""

    expr: Expr

    def __add__(self, other: _Value) -> _Value:
        return _apply(P.add, self, other)

    def __sub__(self, other: _Value) -> _Value:
        return _apply(P.sub, self, other)

    def __rsub__(self, number: int) -> _Value:
        return _apply(P.sub, number, self)

    def __mul__(self, other: _Value) -> _Value:
        return _apply(P.mul, self, other)


def _apply(primitive: P.Elementwise, *operands: Any) -> _Value:
    dtype = [x for x in operands if isinstance(x, _Value)][-1].expr.dtype
    return _Value(compute(primitive, *(x.expr if isinstance(x, _Value) else const(x, dtype) for x in operands)))


def _values(exprs: Iterable[Expr]) -> list[_Value]:
    return list(map(_Value, exprs))


class _Steps:
    """Expressions for one sample and unit at one `step`, at `time` in the sequence. Backward runs the other way."""

    def __init__(self, site: Site, out: Buffer, by_steps: bool, is_gradient: bool) -> None:
        self.mode, backwards = site.call.attrs
        _, steps, batch, self.units = (site.layout(2) if is_gradient else site.call.result).shape
        self.site, self.out, self.cell = site, out, CELLS[self.mode]
        self.steps, self.sample = site.size(steps), site.var("m", batch)
        self.batch = self.sample.args[0]
        self.direction = -1 if backwards != is_gradient else 1
        # Each launch moves the clock's pointer on by one. Loading at index 1 makes the offset a launch argument.
        tick = self.read(-1, 1) if by_steps else None
        self.step = site.var("step", steps) if tick is None else ix.lookup(tick, steps)
        self.clock = None if tick is None else Clock(tick.data, steps)
        self.time = self.time_of(self.step)

    def time_of(self, step: ix.Index) -> Expr:
        return ix.normal(step) if self.direction > 0 else ix.sub(self.steps, ix.add(step, 1))

    def read(self, position: int, *coordinates: ix.Index, mask: Expr = TRUE) -> Expr:
        return widened(self.site.where(mask).read(position, *((ix.normal(x), [n]) for n, x in enumerate(coordinates))))

    def of_gate(self, gate: ix.Index, unit: Expr) -> Expr:
        return ix.add(ix.mul(gate, self.units), unit)

    def field(self, n: int, time: Expr, unit: Expr) -> Expr:
        """Where the forward pass stores a value."""
        return self.of_gate(self._row(ix.add(ix.mul(self.steps, n), time)), unit)

    def gradient_field(self, n: int, time: Expr, unit: Expr) -> Expr:
        return self.of_gate(ix.add(ix.mul(self._row(time), self.cell.gradient_fields), n), unit)

    def _row(self, time: Expr) -> Expr:
        return ix.add(ix.mul(time, self.batch), self.sample)

    def forward(self, unit: Expr, products: list[Expr], before: list[Expr]) -> list[Store]:
        gates = [self.of_gate(gate, unit) for gate in range(self.cell.gates)]
        bias = 2 + self.cell.states  # the position of the hidden bias, if there is one
        if len(self.site.sources) - bool(self.clock) > bias:
            products = [compute(P.add, product, self.read(bias, gate)) for product, gate in zip(products, gates)]
        inputs = [self.read(0, self.time, self.sample, gate) for gate in gates]
        fields = cell_forward(self.mode, _apply, _values(inputs), _values(products), _values(before))
        return [Store(self.out, self.field(n, self.time, unit), x.expr) for n, x in enumerate(fields)]

    def backward(self, unit: Expr, product: Expr, carried: Expr) -> tuple[Store, ...]:
        given = _values(self.read(0, n, self.time, self.sample, unit) for n in range(self.cell.states))
        saved = _values(self.read(2, n, self.time, self.sample, unit) for n in range(self.cell.fields))
        fields = cell_backward(self.mode, _apply, given, _Value(product), _Value(carried), saved)
        return tuple(Store(self.out, self.gradient_field(n, self.time, unit), x.expr) for n, x in enumerate(fields))

    # Steps that pass their values on through memory

    def _before(self, state: int, step: ix.Index, unit: Expr) -> Expr:
        return self.field(self.cell.states + state, self.time_of(step), unit)

    def state(self, n: int, unit: Expr) -> Expr:
        return values.load(self.out, self._before(n, self.step, unit))

    def first_states(self, unit: Expr) -> Kernel:
        states = range(self.cell.states)
        stores = (Store(self.out, self._before(n, 0, unit), self.read(2 + n, self.sample, unit)) for n in states)
        return Kernel(Form.MAP, (self.sample, unit), tuple(stores))

    def forward_in_memory(self, unit: Expr, products: list[Expr]) -> list[Store]:
        """Each step stores its states as those that the next one begins with."""
        count, following = self.cell.states, ix.add(self.step, 1)
        stores = self.forward(unit, products, [self.state(n, unit) for n in range(count)])
        for n in range(count):
            address = self._before(n, following, unit)
            stores[count + n] = Store(self.out, address, stores[n].value, below(following, self.steps))
        return stores

    def stored(self, field: int, position: Expr) -> Expr:
        """A gradient field of the step before, or zero."""
        earlier = ix.sub(self.step, 1)
        address = self.gradient_field(field, self.time_of(earlier), position)
        return values.load(self.out, address, below(earlier, self.steps))

    def backward_in_memory(self, unit: Expr, product: Expr) -> tuple[Store, ...]:
        return self.backward(unit, product, self.stored(self.cell.gradient_fields - 1, unit))

    def matmul(self, n: Expr, k: Expr, stores: Iterable[Store]) -> Kernel:
        axes = ix.var("batch", 1), self.sample, n
        return Kernel(Form.MATMUL, axes, tuple(stores), k, amends=True, clock=self.clock)

    def on_cpu(self, unit: Expr, stores: Iterable[Store]) -> Kernel:
        steps = None if self.clock else self.step
        return Kernel(Form.RECURRENT, (self.sample, unit), tuple(stores), steps, amends=True, clock=self.clock)


def recurrence(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    at = _Steps(site, out, by_steps=False, is_gradient=False)
    if not gpu:
        return _forward_on_cpu(at)
    unit, k = ix.var("unit", at.units), ix.var("k", at.units)

    def state(n: int, unit: Expr) -> Expr:
        return previous(n, unit, at.read(2 + n, at.sample, unit))

    products = [values.dot(k, state(0, k), at.read(1, k, at.of_gate(gate, unit))) for gate in range(at.cell.gates)]
    stores = at.forward(unit, products, [state(n, unit) for n in range(at.cell.states)])
    return [Kernel(Form.RECURRENT, (at.sample, unit), tuple(stores), at.step)]


def recurrence_gradient(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    at, zero = _Steps(site, out, by_steps=False, is_gradient=True), const(0, out.dtype)
    if not gpu:
        return _backward_on_cpu(at)
    unit, k = ix.var("unit", at.units), ix.var("k", at.units)
    products = [
        values.dot(k, previous(at.cell.first_of_hidden + gate, k, zero), at.read(1, at.of_gate(gate, k), unit))
        for gate in range(at.cell.gates)
    ]
    carried = previous(at.cell.gradient_fields - 1, unit, zero)
    stores = at.backward(unit, reduce(partial(compute, P.add), products), carried)
    return [Kernel(Form.RECURRENT, (at.sample, unit), stores, at.step)]


def recurrence_by_steps(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    """On a GPU, a unit's gates are neighbouring columns of the matmul."""
    at = _Steps(site, out, by_steps=True, is_gradient=False)
    if not gpu:
        return _forward_on_cpu(at)
    gates, width = at.cell.gates, 1 if at.cell.gates == 1 else values.NEIGHBOURS
    n, k = ix.var("n", width * at.units), ix.var("k", at.units)
    unit, gate = ix.unravel(n, [at.units, width])
    weight = at.read(1, k, at.of_gate(gate, unit), mask=below(gate, gates))
    total = values.dot(k, at.state(0, k), weight, site.tf32)
    products = [total] if gates == 1 else [values.neighbour(total, distance) for distance in range(gates)]
    return [at.first_states(k), at.matmul(n, k, at.forward_in_memory(unit, products))]


def recurrence_gradient_by_steps(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    at = _Steps(site, out, by_steps=True, is_gradient=True)
    if not gpu:
        return _backward_on_cpu(at)
    unit, k = ix.var("n", at.units), ix.var("k", at.cell.gates * at.units)
    product = values.dot(k, at.stored(at.cell.first_of_hidden, k), at.read(1, k, unit), site.tf32)
    return [at.matmul(unit, k, at.backward_in_memory(unit, product))]


def _forward_on_cpu(at: _Steps) -> list[Kernel]:
    unit, k = ix.var("unit", at.units), ix.var("k", at.units)
    packing, weight = _packed(at, k, at.cell.gates)
    products = [values.dot(k, at.state(0, k), weight(gate, unit)) for gate in range(at.cell.gates)]
    return [packing, at.first_states(k), at.on_cpu(unit, at.forward_in_memory(unit, products))]


def _backward_on_cpu(at: _Steps) -> list[Kernel]:
    unit, k = ix.var("unit", at.units), ix.var("k", at.cell.gates * at.units)
    packing, weight = _packed(at, k, 1)
    product = values.dot(k, at.stored(at.cell.first_of_hidden, k), weight(0, unit))
    return [packing, at.on_cpu(unit, at.backward_in_memory(unit, product))]


def _packed(at: _Steps, k: Expr, gates: int) -> tuple[Kernel, Callable[[int, Expr], Expr]]:
    """A kernel that copies the weight into panels of (k, gate, unit), and how to load a gate's unit from those."""
    width = _PANEL if gates == 1 else _PANEL // 4
    sizes = [round_up(at.units, width) // width, ix.extent(k), gates, width]
    axes = panel, _, gate, lane = ix.var("panel", sizes[0]), k, ix.var("gate", gates), ix.var("lane", width)
    panels, unit = Buffer(at.out.dtype, math.prod(sizes)), ix.ravel((panel, lane))
    element = at.read(1, k, at.of_gate(gate, ix.least(unit, at.units - 1)))  # the padding repeats the last unit

    def load(gate: int, unit: Expr) -> Expr:
        panel, lane = ix.unravel(unit, [sizes[0], width])
        row = ix.add(ix.mul(panel, sizes[1]), k)
        return values.load(panels, ix.add(ix.mul(row, gates * width), gate * width, lane))

    return Kernel(Form.MAP, axes, (Store(panels, ix.ravel(axes), element),)), load
