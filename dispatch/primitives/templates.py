"""Whole layers as primitives, for the devices that have a kernel template for them.

No backend has to implement them. The composites that use them ask `Backend.runs_template` first, and otherwise run
their decompositions. Each gives one buffer, in the dtype that arithmetic uses, with its several results laid end to
end. Attention's are here, and recurrent layers' in `recurrence.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dispatch.layout import Layout
from dispatch.primitives.base import Primitive, Result


class Template(Primitive):
    def __init__(self, name: str, operands: str, attrs: str, rule: Callable[..., Result], numpy: Any = None) -> None:
        super().__init__(name, operands, attrs, rule, None)
        self.numpy = numpy  # set afterwards, to keep it out of the table that every backend implements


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

A weight is `exp(score - shift) * inverse`. A single log-sum-exp would round the sum away beside a mask of -1e9.
"""

attention_gradient = Template(
    "attention_gradient",
    "query key value cotangent shift inverse delta optional",
    "settings position",
    _attention_gradient,
)
"""The cotangent of the operand at `position`. `delta` is each query's sum of the output times its cotangent."""
