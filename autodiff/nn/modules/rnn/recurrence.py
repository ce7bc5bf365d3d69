"""The arithmetic of recurrent layers and their cells.

The inputs of all time steps are projected in one product, so the loop holds only what depends on the last state.
That loop is one kernel if the hidden weight fits on a multiprocessor or in a core's cache, and otherwise a kernel for
each step. It is unrolled under `vmap`, `scan` and export, and for a large LSTM whose projection is not worth folding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.autograd import templates
from autodiff.functions.autocasting import follow_autocast
from autodiff.functions.creation import arange, tensor
from autodiff.functions.shapes import cat, pad_dim, stack
from autodiff.nn.functional import dropouts
from autodiff.nn.functional.arguments import widened
from autodiff.nn.modules.rnn.packing import Rectangles
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.primitives.recurrence import (
    CELLS,
    recurrence,
    recurrence_by_steps,
    recurrence_gradient,
    recurrence_gradient_by_steps,
)
from dispatch.primitives.templates import Template

# Folding a projection into a large weight costs arithmetic, so it is done only to spare planning a long sequence.
_ALWAYS_FOLDED, _MOST_UNROLLED = 128, 64  # units, and steps
_NARROWEST_FOLDED = 0.4  # a projection's share of the units at which folding doubles the arithmetic of a step

State = tuple[Tensor, ...]
"""`(h,)`, or `(h, c)` for an LSTM."""

Weights = list[Any]
"""The weights of one layer in one direction, in the order of their names. Any but the first two may be None."""


class _Recurrence(NamedTuple):
    """One layer in one direction. The matrices are already transposed."""

    mode: str
    from_input: Tensor
    from_hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None  # only a GRU has one, since its reset gate scales it
    projection: Tensor | None

    @classmethod
    def of(cls, mode: str, weights: Weights) -> _Recurrence:
        weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = weights
        if bias_ih is not None and mode != "GRU":
            bias_ih, bias_hh = bias_ih + bias_hh, None
        return cls(mode, weight_ih.mT, weight_hh.mT, bias_ih, bias_hh, None if weight_hr is None else weight_hr.mT)

    def project(self, inputs: Tensor) -> Tensor:
        return _biased(inputs @ self.from_input, self.input_bias)

    def step(self, projected: Tensor, state: State) -> State:
        hidden, size = _biased(state[0] @ self.from_hidden, self.hidden_bias), state[-1].shape[1]
        if self.mode == "GRU":
            (reset_x, update_x, new_x), (reset_h, update_h, new_h) = projected.split(size, 1), hidden.split(size, 1)
            new = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
            return (new + (update_x + update_h).sigmoid() * (state[0] - new),)
        gates = projected + hidden
        if self.mode != "LSTM":
            return (gates.tanh() if self.mode == "RNN_TANH" else gates.relu(),)
        enter, forget, new, leave = gates.split(size, 1)
        c = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
        h = leave.sigmoid() * c.tanh()
        return (h if self.projection is None else h @ self.projection, c)

    def run(self, projected: Tensor, sizes: list[int] | None, state: State, backwards: bool) -> tuple[Tensor, State]:
        """Every step's output and the last state. `projected` is time-major, or packed if there are batch `sizes`."""
        if not self._has_template(projected, state, len(sizes or projected)):
            return self._unrolled(projected, sizes, state, backwards)
        if self.projection is not None:
            return self._with_folded_projection(projected, sizes, state, backwards)
        if sizes is not None:
            return self._padded(projected, Rectangles.of(sizes, backwards), state)
        states = self._by_template(projected, state, backwards)
        return states.select(0, 0), states.select(1, 0 if backwards else -1).unbind(0)

    def _has_template(self, projected: Tensor, state: State, steps: int) -> bool:
        if not (
            projected.numel()
            and self._is_regular(projected, state)
            and templates.is_offered(recurrence_by_steps, projected)
        ):
            return False
        outputs, units = state[0].shape[1], state[-1].shape[1]
        is_long_and_wide = steps > _MOST_UNROLLED and outputs >= _NARROWEST_FOLDED * units
        return self.projection is None or units <= _ALWAYS_FOLDED or is_long_and_wide

    def _is_regular(self, projected: Tensor, state: State) -> bool:
        """Whether shapes and dtypes agree. A fused kernel checks neither, whereas `step` raises on a mismatch."""
        outputs, units = state[0].shape[1], state[-1].shape[1]
        width, projection = CELLS[self.mode].gates * units, self.projection
        shapes = [(self.from_hidden, (outputs, width)), (self.hidden_bias, (width,)), (projection, (units, outputs))]
        weights = [(x, shape) for x, shape in shapes if x is not None]
        if any(x.dtype is not projected.dtype for x in (*state, *(x for x, _ in weights))):
            return False
        is_chained = projected.shape[-1] == width and (projection is not None or outputs == units)
        return is_chained and all(x.shape == shape for x, shape in weights)

    def _unrolled(
        self, projected: Tensor, sizes: list[int] | None, state: State, backwards: bool
    ) -> tuple[Tensor, State]:
        outputs = []
        steps = projected.unbind(0) if sizes is None else projected.split(sizes)
        for x in reversed(steps) if backwards else steps:
            running = x.shape[0]
            if running == state[0].shape[0]:
                state = stepped = self.step(x, state)
            else:  # the shorter sequences have no element at this step, and keep their state
                stepped = self.step(x, tuple(part[:running] for part in state))
                state = tuple(cat([new, old[running:]]) for new, old in zip(stepped, state))
            outputs.append(stepped[0])
        return (stack if sizes is None else cat)(outputs[::-1] if backwards else outputs), state

    def _by_template(self, projected: Tensor, state: State, backwards: bool) -> Tensor:
        # Copies, since the caller may change the originals before backward, as in carrying a state. A plan drops them.
        kept = [x if x is None else x.clone() for x in (self.hidden_bias, *state)]
        fits = templates.is_offered(recurrence, projected, CELLS[self.mode].gates, state[0].shape[1])
        operation = _Templated(self.mode, backwards, by_steps=not fits)
        return templates.run(self.mode.lower(), operation, (projected, self.from_hidden, *kept))

    def _padded(self, projected: Tensor, at: Rectangles, state: State) -> tuple[Tensor, State]:
        # A ReLU's state is held at zero in the padding, where it could overflow and make NaN of a zero cotangent.
        filler = -math.inf if self.mode == "RNN_RELU" else 0
        padded, parts = _picked(pad_dim(projected, 0, 0, 1, value=filler), 0, at.rows), []
        for x, (steps, batch) in zip(padded.split([steps * batch for steps, batch in at.shapes]), at.shapes):
            states = self._by_template(x.unflatten(0, (steps, batch)), tuple(part[:batch] for part in state), False)
            state = states.select(1, -1).unbind(0)
            parts.append(states.flatten(1, 2))
        states = cat(parts, 1)
        return _picked(states.select(0, 0), 0, at.places), _picked(states, 1, at.last_places).unbind(0)

    def _with_folded_projection(
        self, projected: Tensor, sizes: list[int] | None, state: State, backwards: bool
    ) -> tuple[Tensor, State]:
        """The projection feeds only the hidden weight, so the two are one matrix, and the outputs are projected later.

        The first `h` is already projected, so its share of the gates joins the inputs' share instead.
        """
        dtype, operands = projected.dtype, (projected, *state, self.from_hidden, self.projection)
        # The product of two 16-bit weights could overflow. `h` is copied for the same reason as in `_by_template`.
        projected, h, c, weight, projection = (widened(x, "an LSTM") for x in operands if x is not None)
        at = Rectangles.of(sizes or [len(h)] * len(projected), backwards)
        first_rows = tensor(at.rows[: len(h)], device=h.device)
        projected = projected.flatten(0, -2).index_add(0, first_rows, h.clone() @ weight).view_as(projected)
        plain = self._replace(from_hidden=projection @ weight, projection=None)
        outputs, (h, c) = plain.run(projected, sizes, (c.new_zeros(c.shape), c), backwards)
        return (outputs @ projection).to(dtype), ((h @ projection).to(dtype), c.to(dtype))


def _picked(x: Tensor, dim: int, places: np.ndarray) -> Tensor:
    return x.index_select(dim, tensor(places, device=x.device))


class _Templated(NamedTuple):
    """Takes `projected`, `from_hidden`, `hidden_bias` and the first states, and gives (state, step, batch, unit)."""

    mode: str
    backwards: bool
    by_steps: bool

    def _run(self, looping: Template, stepping: Template, first: Tensor, weight: Tensor, *others: Tensor) -> Tensor:
        if not self.by_steps:  # in the looping kernel, neighbouring threads load the weights of neighbouring units
            return execute.run(looping, (first, weight.contiguous(), *others), (self.mode, self.backwards))
        clock = arange(-1, first.shape[-3], device=first.device)
        operands = first, widened(weight, "a recurrent layer"), *others, clock
        return execute.run(stepping, operands, (self.mode, self.backwards))

    def forward(self, operands: Sequence[Any]) -> tuple[Tensor, Tensor]:
        projected, weight, bias, *state = operands
        fields = self._run(recurrence, recurrence_by_steps, projected, weight, *state, *[bias] * (bias is not None))
        return execute.copy(fields[: len(state)], projected.dtype), fields

    def backward(self, operands: Sequence[Any], saved: Tensor, g: Tensor, positions: list[int]) -> list[Tensor]:
        weight, cell, units = operands[1].mT, CELLS[self.mode], saved.shape[-1]
        fields = self._run(recurrence_gradient, recurrence_gradient_by_steps, g, weight, saved).to(weight.dtype)
        width, first = cell.gates * units, -1 if self.backwards else 0
        of_hidden, direct = fields.narrow(2, cell.first_of_hidden * units, width), fields[first, :, -units:]
        rules = [  # one for each operand. The engine sums the bias's down to its shape
            lambda: fields[..., :width],
            lambda: saved[cell.states].flatten(0, 1).to(weight.dtype).mT @ of_hidden.flatten(0, 1),
            lambda: of_hidden,
            lambda: _biased(of_hidden[first] @ weight, direct if self.mode == "GRU" else None),
            lambda: direct,
        ]
        return [rules[position]() for position in positions]

    def decomposed(self, operands: Sequence[Any]) -> Tensor:
        projected, weight, bias, *first = operands
        layer, states, state = _Recurrence(self.mode, weight, weight, None, bias, None), [], tuple(first)
        for x in projected.unbind(0)[:: -1 if self.backwards else 1]:
            states.append(stack(state := layer.step(x, state)))
        return stack(states[:: -1 if self.backwards else 1], 1)


@composite()
def _recurrent_layers(
    x: Tensor, batch_sizes: list[int] | None, initial: State, mode: str, layers: list[list[Weights]], dropout: float
) -> tuple[Tensor, ...]:
    """The last layer's outputs, followed by the parts of the final state. A layer has weights for each direction."""
    finals: list[State] = []
    for depth, directions in enumerate(layers):
        x, outputs = dropouts.dropout(x, dropout) if depth else x, []
        for backwards, weights in enumerate(directions):
            state = tuple(part.select(0, len(finals)) for part in initial)
            layer = _Recurrence.of(mode, weights)
            output, state = layer.run(layer.project(x), batch_sizes, state, bool(backwards))
            outputs.append(output)
            finals.append(state)
        x = cat(outputs, -1) if len(outputs) > 1 else outputs[0]
    return x, *(stack(parts) for parts in zip(*finals))


@composite()
def _recurrent_cell(x: Tensor, state: State, mode: str, weights: Weights) -> State:
    recurrence = _Recurrence.of(mode, weights)
    return recurrence.step(recurrence.project(x), state)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


follow_autocast(__name__)
