"""A recurrent layer and its backward pass through time, as templates.

A cell's arithmetic is written once, on anything that has Python's operators. The NumPy forms here give it arrays, and
`dispatch/ir/lowering/recurrence.py` gives it expressions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dispatch.layout import Layout
from dispatch.primitives.base import Result
from dispatch.primitives.elementwise import Elementwise, le, maximum, sigmoid, tanh, where
from dispatch.primitives.templates import Template


class Cell(NamedTuple):
    """A kind of recurrent layer. A step's results are *fields*, each as wide as the state."""

    gates: int
    states: int
    fields: int  # the new states, then the states before the step, then what else backward needs
    gradient_fields: int
    first_of_hidden: int = 0  # the first gradient field that is multiplied by the weight


CELLS = {
    "RNN_TANH": Cell(1, 1, 2, 1),
    "RNN_RELU": Cell(1, 1, 2, 1),
    "GRU": Cell(3, 1, 6, 7, first_of_hidden=3),
    "LSTM": Cell(4, 2, 8, 5),
}

Apply = Callable[..., Any]
"""Applies an elementwise primitive to values and Python numbers."""


def cell_forward(mode: str, apply: Apply, inputs: Sequence[Any], hidden: Sequence[Any], before: Sequence[Any]) -> Any:
    """A step's fields, from each gate's two summands and the states before it."""
    if mode == "GRU":
        reset, update = (apply(sigmoid, inputs[n] + hidden[n]) for n in range(2))
        new = apply(tanh, inputs[2] + reset * hidden[2])
        return [new + update * (before[0] - new), *before, reset, update, new, hidden[2]]
    gates = [x + h for x, h in zip(inputs, hidden)]
    if mode == "LSTM":
        enter, forget, new, leave = map(apply, (sigmoid, sigmoid, tanh, sigmoid), gates)
        c = forget * before[1] + enter * new
        return [leave * apply(tanh, c), c, *before, enter, forget, new, leave]
    return [apply(tanh, gates[0]) if mode == "RNN_TANH" else apply(maximum, gates[0], 0), *before]


def cell_backward(mode: str, apply: Apply, given: Sequence[Any], product: Any, carried: Any, saved: Any) -> Any:
    """A step's gradient fields, from its `saved` fields and the cotangents that its states are `given` from outside.

    The next step's cotangent arrives as `product` through the weight, and in an LSTM or GRU as `carried` bypassing it.
    """
    of_h = given[0] + product
    if mode == "LSTM":
        _, c, _, c_before, enter, forget, new, leave = saved
        squashed = apply(tanh, c)
        of_c = given[1] + carried + _through_tanh(of_h * leave, squashed)
        of_enter, of_forget = _through_sigmoid(of_c * new, enter), _through_sigmoid(of_c * c_before, forget)
        of_new, of_leave = _through_tanh(of_c * enter, new), _through_sigmoid(of_h * squashed, leave)
        return [of_enter, of_forget, of_new, of_leave, of_c * forget]
    if mode == "GRU":
        (_, before, reset, update, new, hidden), of_h = saved, of_h + carried
        of_new = _through_tanh(of_h * (1 - update), new)
        shared = [_through_sigmoid(of_new * hidden, reset), _through_sigmoid(of_h * (before - new), update)]
        return [*shared, of_new, *shared, of_new * reset, of_h * update]
    return [_through_tanh(of_h, saved[0]) if mode == "RNN_TANH" else apply(where, apply(le, saved[0], 0), 0, of_h)]


def _through_sigmoid(g: Any, out: Any) -> Any:
    return g * out * (1 - out)


def _through_tanh(g: Any, out: Any) -> Any:
    return g * (1 - out * out)


def _on_arrays(primitive: Elementwise, *operands: Any) -> Any:
    return np.where(*operands) if primitive is where else primitive.numpy(*operands)


def _widened(arrays: Sequence[Any]) -> list[Any]:
    return [np.asarray(x, np.float32) if x.dtype.itemsize == 2 else x for x in arrays]


def _numpy_forward(*arguments: Any) -> Any:
    *operands, mode, backwards = arguments
    cell, (projected, weight, *others) = CELLS[mode], _widened(operands)
    states, bias = others[: cell.states], others[cell.states :]
    (steps, batch, _), units = projected.shape, len(weight)
    fields = np.empty((cell.fields, steps, batch, units), projected.dtype)
    inputs = projected.reshape(steps, batch, cell.gates, units).swapaxes(1, 2)
    for time in range(steps)[:: -1 if backwards else 1]:
        hidden = sum(bias, states[0] @ weight).reshape(batch, cell.gates, units).swapaxes(0, 1)
        for n, field in enumerate(stepped := cell_forward(mode, _on_arrays, inputs[time], hidden, states)):
            fields[n, time] = field
        states = stepped[: cell.states]
    return fields


def _numpy_backward(cotangent: Any, weight: Any, saved: Any, mode: str, backwards: bool) -> Any:
    cell, (cotangent, weight), (_, steps, batch, units) = CELLS[mode], _widened([cotangent, weight]), saved.shape
    fields = np.empty((steps, batch, cell.gradient_fields * units), saved.dtype)
    of_hidden = fields[..., cell.first_of_hidden * units :][..., : cell.gates * units]
    product = carried = 0
    for time in range(steps)[:: 1 if backwards else -1]:
        stepped = cell_backward(mode, _on_arrays, cotangent[:, time], product, carried, saved[:, time])
        np.concatenate(stepped, 1, out=fields[time])
        product, carried = of_hidden[time] @ weight, stepped[-1]
    return fields


def _without_clock(form: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: form(*arguments[:-3], *arguments[-2:])


def _forward(projected: Layout, weight: Layout, *others: Any) -> Result:
    return Result((CELLS[others[-2]].fields, *projected.shape[:2], weight.shape[0]), projected.dtype.computed)


def _backward(cotangent: Layout, weight: Layout, fields: Layout, *others: Any) -> Result:
    return Result((*fields.shape[1:3], CELLS[others[-2]].gradient_fields * fields.shape[3]), fields.dtype)


_ATTRS = "mode backwards"

recurrence = Template("recurrence", "projected weight state", _ATTRS, _forward, _numpy_forward)
"""All steps of one layer in one direction, as (field, step, batch, unit).

`projected` is the inputs' share of the gates, and `weight` the transposed hidden weight. The first states follow, and
then a GRU's hidden bias, if it has one.
"""

recurrence_gradient = Template("recurrence_gradient", "cotangent weight fields", _ATTRS, _backward, _numpy_backward)
"""The gradient fields, as (step, batch, field and unit), from every step's states' cotangent. `weight` is untransposed.

The first fields are the cotangent of `projected`, and a GRU's next three are the cotangent of the hidden state's share
of the gates. The last field of a GRU or an LSTM is the cotangent that reaches the earlier state, bypassing the weight.
"""

recurrence_by_steps = Template(
    "recurrence_by_steps", "projected weight state clock", _ATTRS, _forward, _without_clock(_numpy_forward)
)
recurrence_gradient_by_steps = Template(
    "recurrence_gradient_by_steps", "cotangent weight fields clock", _ATTRS, _backward, _without_clock(_numpy_backward)
)
"""The two templates above for a weight of any size, by a launch for each step. `clock` is `arange(-1, steps)`."""

RECURRENCES = (recurrence, recurrence_gradient, recurrence_by_steps, recurrence_gradient_by_steps)
