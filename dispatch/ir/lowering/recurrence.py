"""A recurrent layer, and its backward pass through time, each as one kernel that loops over the steps.

Both multiply what the last step stored by the hidden weight, one `dot` for each gate, and then do elementwise work for
each unit. `dispatch/primitives/templates.py` says what the fields are.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from dispatch import primitives as P
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import Form, Kernel, Store
from dispatch.ir.lowering.site import Site
from dispatch.ir.values import compute, const, previous, widened
from dispatch.primitives.templates import CELLS

_add, _sub, _sigmoid, _tanh = (partial(compute, primitive) for primitive in (P.add, P.sub, P.sigmoid, P.tanh))


def _mul(*factors: Expr) -> Expr:
    return reduce(partial(compute, P.mul), factors)


def _one_minus(x: Expr) -> Expr:
    return _sub(const(1, x.dtype), x)


class _Steps:
    """The loops of one kernel. It visits `time` in either direction."""

    def __init__(self, site: Site, steps: int, batch: int, units: int, descending: bool) -> None:
        self.site, self.units = site, units
        self.step, self.batch = site.var("step", steps), site.var("batch", batch)
        self.unit, self.k = ix.var("unit", units), ix.var("k", units)
        self.time = ix.sub(self.step.args[0], ix.add(self.step, 1)) if descending else self.step

    def read(self, position: int, *coordinates: ix.Index) -> Expr:
        return widened(self.site.read(position, *((ix.normal(x), [dim]) for dim, x in enumerate(coordinates))))

    def of_gate(self, gate: int, unit: Expr) -> Expr:
        return ix.add(gate * self.units, unit)

    def kernel(self, out: Buffer, fields: list[Expr], address: Callable[[int, Expr], Expr]) -> Kernel:
        """`address` is given a field, and the row-major position of the time and the sample."""
        sample = ix.add(ix.mul(self.time, self.batch.args[0]), self.batch)
        stores = tuple(Store(out, address(n, sample), value) for n, value in enumerate(fields))
        return Kernel(Form.RECURRENT, (self.batch, self.unit), stores, self.step)


def recurrence(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    (mode, backwards), (_, steps, batch, units) = site.call.attrs, site.call.result.shape
    cell, at = CELLS[mode], _Steps(site, steps, batch, units, backwards)

    def state(n: int, unit: Expr) -> Expr:
        return previous(n, unit, at.read(2 + n, at.batch, unit))

    gates = [at.of_gate(gate, at.unit) for gate in range(cell.gates)]
    inputs = [at.read(0, at.time, at.batch, gate) for gate in gates]
    hidden = [values.dot(at.k, state(0, at.k), at.read(1, at.k, gate)) for gate in gates]
    if len(site.sources) > 2 + cell.states:
        hidden = [_add(total, at.read(-1, gate)) for total, gate in zip(hidden, gates)]
    fields = _forward(mode, inputs, hidden, [state(n, at.unit) for n in range(cell.states)])
    samples = ix.mul(at.step.args[0], at.batch.args[0])
    return [
        at.kernel(out, fields, lambda n, sample: ix.add(ix.mul(ix.add(ix.mul(samples, n), sample), units), at.unit))
    ]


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


def recurrence_gradient(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    (mode, backwards), (_, steps, batch, units) = site.call.attrs, site.layout(2).shape
    cell, at, zero = CELLS[mode], _Steps(site, steps, batch, units, not backwards), const(0, out.dtype)
    cotangents = [at.read(0, n, at.time, at.batch, at.unit) for n in range(cell.states)]
    for gate in range(cell.gates):
        later = previous(gate + cell.gates * (mode == "GRU"), at.k, zero)
        cotangents[0] = _add(cotangents[0], values.dot(at.k, later, at.read(1, at.of_gate(gate, at.k), at.unit)))
    if cell.gates > 1:
        cotangents[-1] = _add(cotangents[-1], previous(cell.gradient_fields - 1, at.unit, zero))
    fields = _backward(mode, cotangents, [at.read(2, n, at.time, at.batch, at.unit) for n in range(cell.fields)])
    return [
        at.kernel(out, fields, lambda n, sample: ix.add(ix.mul(sample, len(fields) * units), at.of_gate(n, at.unit)))
    ]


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
