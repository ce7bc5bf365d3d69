"""Functions of how floats are represented. They are exact, though made of arithmetic and not of bit operations."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from autodiff.autograd.composites import composite
from autodiff.functions.conversion.facts import finfo, result_type
from autodiff.functions.decorators import keywords
from autodiff.functions.pointwise.comparison import where
from autodiff.functions.pointwise.forms import promoted
from dispatch.errors import DTypeError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


@composite(input=lambda g, input, other: where(input != other, g, 0), other=lambda g: g.new_zeros(g.shape))
def _nextafter(input: Tensor, other: Tensor) -> Tensor:
    """Adding a little over half a last place rounds to the neighbour (Rump, Zimmermann, Boldo and Melquiond, 2009).

    Small numbers are scaled up first, so that this step does not underflow.
    """
    facts, x = finfo(input.dtype), input.to(input.dtype.computed)
    roundoff, is_small = facts.eps / 2, x.abs() < 1
    scaled = where(is_small, x / roundoff, x)
    step = (scaled.abs() * (roundoff * (1 + facts.eps))).clamp_min(2 * facts.tiny)
    moved = (scaled + where(other > input, step, -step)).to(input.dtype)
    result = where(input.isinf(), input.clamp(facts.min, facts.max), where(is_small, moved * roundoff, moved))
    result = where(result == 0, input * 0, result)  # a zero keeps the sign of the side that it was reached from
    return where(input == other, other, where(input.isnan() | other.isnan(), math.nan, result))


@keywords
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    """The float next to `input` in the direction of `other`."""
    if not (dtype := result_type(input, other)).is_floating_point:
        raise DTypeError(f"nextafter needs floating operands, not {dtype.name}; convert them with .float()")
    return _nextafter(*promoted(input, other))
