"""A recurrent layer, and its backward pass through time.

A step of either multiplies what the last step stored by the hidden weight, and then does elementwise work for each
unit. That is one kernel that loops over the steps, or else a matmul with that work as its epilogue, launched once for
each step. `dispatch/primitives/templates.py` says what the fields are.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial, reduce

from dispatch import primitives as P
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import Clock, Form, Kernel, Store
from dispatch.ir.lowering.site import Site
from dispatch.ir.values import TRUE, below, compute, const, previous, widened
from dispatch.primitives.templates import CELLS

_add, _sub, _sigmoid, _tanh = (partial(compute, primitive) for primitive in (P.add, P.sub, P.sigmoid, P.tanh))


def _mul(*factors: Expr) -> Expr:
    return reduce(partial(compute, P.mul), factors)


def _one_minus(x: Expr) -> Expr:
    return _sub(const(1, x.dtype), x)


class _Steps:
    """One sample and one unit at one step, in which it is `time`. Forward and backward run in opposite directions."""

    def __init__(self, site: Site, out: Buffer, by_steps: bool, is_gradient: bool) -> None:
        self.mode, backwards = site.call.attrs
        _, steps, batch, self.units = (site.layout(2) if is_gradient else site.call.result).shape
        self.site, self.out, self.cell = site, out, CELLS[self.mode]
        self.steps, self.sample, self.direction = (
            site.size(steps),
            site.var("m", batch),
            -1 if backwards != is_gradient else 1,
        )
        # The clock's element 1, so that its pointer has an offset from the first tick on.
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
        return ix.add(ix.mul(time, self.sample.args[0]), self.sample)

    def forward(self, unit: Expr, products: list[Expr], before: list[Expr]) -> list[Store]:
        gates = [self.of_gate(gate, unit) for gate in range(self.cell.gates)]
        if len(self.site.sources) > (bias := 2 + self.cell.states) + bool(self.clock):
            products = [_add(product, self.read(bias, gate)) for product, gate in zip(products, gates)]
        fields = _forward(self.mode, [self.read(0, self.time, self.sample, gate) for gate in gates], products, before)
        return [Store(self.out, self.field(n, self.time, unit), value) for n, value in enumerate(fields)]

    def backward(self, unit: Expr, product: Expr, carried: Expr) -> tuple[Store, ...]:
        """`carried` is the last field of the step before, which only an LSTM and a GRU use."""
        cotangents = [self.read(0, n, self.time, self.sample, unit) for n in range(self.cell.states)]
        cotangents[0] = _add(cotangents[0], product)
        cotangents[-1] = _add(cotangents[-1], carried) if self.cell.gates > 1 else cotangents[-1]
        saved = [self.read(2, n, self.time, self.sample, unit) for n in range(self.cell.fields)]
        fields = enumerate(_backward(self.mode, cotangents, saved))
        return tuple(Store(self.out, self.gradient_field(n, self.time, unit), value) for n, value in fields)

    @property
    def first_of_hidden(self) -> int:
        """The first gradient field that is multiplied by the weight."""
        return self.cell.gates * (self.mode == "GRU")

    def matmul(self, n: Expr, k: Expr, stores: Iterable[Store]) -> Kernel:
        return Kernel(
            Form.MATMUL, (ix.var("batch", 1), self.sample, n), tuple(stores), k, amends=True, clock=self.clock
        )


def recurrence(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    at = _Steps(site, out, by_steps=False, is_gradient=False)
    unit, k = ix.var("unit", at.units), ix.var("k", at.units)

    def state(n: int, unit: Expr) -> Expr:
        return previous(n, unit, at.read(2 + n, at.sample, unit))

    products = [values.dot(k, state(0, k), at.read(1, k, at.of_gate(gate, unit))) for gate in range(at.cell.gates)]
    stores = at.forward(unit, products, [state(n, unit) for n in range(at.cell.states)])
    return [Kernel(Form.RECURRENT, (at.sample, unit), tuple(stores), at.step)]


def recurrence_gradient(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    at, zero = _Steps(site, out, by_steps=False, is_gradient=True), const(0, out.dtype)
    unit, k = ix.var("unit", at.units), ix.var("k", at.units)
    products = [
        values.dot(k, previous(at.first_of_hidden + gate, k, zero), at.read(1, at.of_gate(gate, k), unit))
        for gate in range(at.cell.gates)
    ]
    stores = at.backward(unit, reduce(_add, products), previous(at.cell.gradient_fields - 1, unit, zero))
    return [Kernel(Form.RECURRENT, (at.sample, unit), stores, at.step)]


def recurrence_by_steps(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    """A unit's gates are neighbouring columns. Each step stores its states as those that the next one begins with."""
    at = _Steps(site, out, by_steps=True, is_gradient=False)
    gates, states, width = at.cell.gates, range(at.cell.states), 1 if at.cell.gates == 1 else values.NEIGHBOURS
    n, k = ix.var("n", width * at.units), ix.var("k", at.units)
    unit, gate = ix.unravel(n, [at.units, width])

    def before(state: int, step: ix.Index, unit: Expr) -> Expr:
        return at.field(len(states) + state, at.time_of(step), unit)

    weight = at.read(1, k, at.of_gate(gate, unit), mask=below(gate, gates))
    total = values.dot(k, values.load(out, before(0, at.step, k)), weight, site.tf32)
    products = [total] if gates == 1 else [values.neighbour(total, distance) for distance in range(gates)]
    stores = at.forward(unit, products, [values.load(out, before(state, at.step, unit)) for state in states])
    following = ix.add(at.step, 1)
    for state in states:
        stores[len(states) + state] = Store(
            out, before(state, following, unit), stores[state].value, below(following, at.steps)
        )
    first = tuple(Store(out, before(state, 0, k), at.read(2 + state, at.sample, k)) for state in states)
    return [Kernel(Form.MAP, (at.sample, k), first), at.matmul(n, k, stores)]


def recurrence_gradient_by_steps(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    at = _Steps(site, out, by_steps=True, is_gradient=True)
    unit, k, earlier = ix.var("n", at.units), ix.var("k", at.cell.gates * at.units), ix.sub(at.step, 1)

    def stored(field: int, position: Expr) -> Expr:
        return values.load(out, at.gradient_field(field, at.time_of(earlier), position), below(earlier, at.steps))

    product = values.dot(k, stored(at.first_of_hidden, k), at.read(1, k, unit), site.tf32)
    return [at.matmul(unit, k, at.backward(unit, product, stored(at.cell.gradient_fields - 1, unit)))]


def _forward(mode: str, inputs: list[Expr], hidden: list[Expr], before: list[Expr]) -> list[Expr]:
    gates = list(map(_add, inputs, hidden))
    if mode == "LSTM":
        enter, forget, new, leave = _sigmoid(gates[0]), _sigmoid(gates[1]), _tanh(gates[2]), _sigmoid(gates[3])
        c = _add(_mul(forget, before[1]), _mul(enter, new))
        return [_mul(leave, _tanh(c)), c, *before, enter, forget, new, leave]
    if mode == "GRU":
        reset, update = map(_sigmoid, gates[:2])
        new = _tanh(_add(inputs[2], _mul(reset, hidden[2])))
        return [_add(new, _mul(update, _sub(before[0], new))), *before, reset, update, new, hidden[2]]
    return [_tanh(gates[0]) if mode == "RNN_TANH" else compute(P.maximum, gates[0], const(0, gates[0].dtype)), *before]


def _backward(mode: str, cotangents: list[Expr], saved: list[Expr]) -> list[Expr]:
    def through_sigmoid(g: Expr, out: Expr) -> Expr:
        return _mul(g, out, _one_minus(out))

    def through_tanh(g: Expr, out: Expr) -> Expr:
        return _mul(g, _one_minus(_mul(out, out)))

    of_h, zero = cotangents[0], const(0, cotangents[0].dtype)
    if mode == "LSTM":
        _, c, _, c_before, enter, forget, new, leave = saved
        of_c = _add(cotangents[1], through_tanh(_mul(of_h, leave), _tanh(c)))
        of_enter, of_forget = through_sigmoid(_mul(of_c, new), enter), through_sigmoid(_mul(of_c, c_before), forget)
        of_new, of_leave = through_tanh(_mul(of_c, enter), new), through_sigmoid(_mul(of_h, _tanh(c)), leave)
        return [of_enter, of_forget, of_new, of_leave, _mul(of_c, forget)]
    if mode == "GRU":
        _, before, reset, update, new, hidden = saved
        of_new = through_tanh(_mul(of_h, _one_minus(update)), new)
        shared = [through_sigmoid(_mul(of_new, hidden), reset), through_sigmoid(_mul(of_h, _sub(before, new)), update)]
        return [*shared, of_new, *shared, _mul(of_new, reset), _mul(of_h, update)]
    if mode == "RNN_TANH":
        return [through_tanh(of_h, saved[0])]
    return [compute(P.where, compute(P.le, saved[0], zero), zero, of_h)]
