"""Whole layers as primitives, for the devices that have a kernel template for them.

They have no NumPy form. The composites that use them ask `Backend.runs_template` first, and otherwise run their
decompositions. Each gives one buffer, in the dtype that arithmetic uses, with its several results laid end to end.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dispatch.layout import Layout
from dispatch.primitives.base import Primitive, Result


class Template(Primitive):
    def __init__(self, name: str, operands: str, attrs: str, rule: Callable[..., Result]) -> None:
        super().__init__(name, operands, attrs, rule, None)


class AttentionSettings(NamedTuple):
    """After its other operands, attention takes a mask if it has one, and then with dropout the two kinds of seeds."""

    is_causal: bool
    scale: float
    has_mask: bool
    dropout: float


HASH_FACTORS, HASH_SHIFT = (0x85EBCA6B - 2**32, 0x9E3779B1 - 2**32), 15
"""Dropout keeps a weight by a hash of its query's seed and its key's: xor, multiply, xor-shift, multiply."""


def least_kept(p: float) -> int:
    """The int32 that a hash is below with probability `p`."""
    return min(round(p * 2**32), 2**32 - 1) - 2**31


def _attention(query: Layout, key: Layout, value: Layout, *others: Any) -> Result:
    return Result((math.prod(query.shape[:-1]) * (value.shape[-1] + 2),), query.dtype.computed)


def _attention_gradient(*arguments: Any) -> Result:
    return Result(arguments[arguments[-1]].shape, arguments[0].dtype.computed)


attention = Template("attention", "query key value optional", "settings", _attention)
"""All operands have the same batch shape. It gives the output, then each query's `shift`, then its `inverse`.

A weight is `exp(score - shift) * inverse`. One log-sum-exp would lose the sum beside a mask of -1e9.
"""

attention_gradient = Template(
    "attention_gradient",
    "query key value cotangent shift inverse delta optional",
    "settings position",
    _attention_gradient,
)
"""The cotangent of the operand at `position`. `delta` is each query's sum of the output times its cotangent."""


class Cell(NamedTuple):
    """A kind of recurrent layer. A step's results are *fields*, each as wide as the state."""

    gates: int
    states: int
    fields: int  # the new states, then the states before the step, then what else backward needs
    gradient_fields: int


CELLS = {"RNN_TANH": Cell(1, 1, 2, 1), "RNN_RELU": Cell(1, 1, 2, 1), "GRU": Cell(3, 1, 6, 7), "LSTM": Cell(4, 2, 8, 5)}


def _recurrence(projected: Layout, weight: Layout, *others: Any) -> Result:
    return Result((CELLS[others[-2]].fields, *projected.shape[:2], weight.shape[0]), projected.dtype.computed)


def _recurrence_gradient(cotangent: Layout, weight: Layout, fields: Layout, *others: Any) -> Result:
    return Result((*fields.shape[1:3], CELLS[others[-2]].gradient_fields * fields.shape[3]), fields.dtype)


recurrence = Template("recurrence", "projected weight state", "mode backwards", _recurrence)
"""All steps of one layer in one direction, as (field, step, batch, unit).

`projected` is the inputs' share of the gates, and `weight` the transposed hidden weight. The first states follow, and
then a GRU's hidden bias, if it has one.
"""

recurrence_gradient = Template("recurrence_gradient", "cotangent weight fields", "mode backwards", _recurrence_gradient)
"""From the cotangent of every step's states, (step, batch, field and unit). `weight` is not transposed.

The first fields are the cotangent of `projected`, and a GRU's next those of the hidden state's share of the gates. The
last of a GRU or an LSTM is what reaches the earlier state without passing the weight.
"""

recurrence_by_steps = Template("recurrence_by_steps", "projected weight state clock", "mode backwards", _recurrence)
recurrence_gradient_by_steps = Template(
    "recurrence_gradient_by_steps", "cotangent weight fields clock", "mode backwards", _recurrence_gradient
)
"""The same for a weight of any size, by a launch for each step. The last operand counts from -1 up to the steps."""
