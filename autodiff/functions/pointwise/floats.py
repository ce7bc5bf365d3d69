"""Functions of how floats are represented. They are made of arithmetic, not of bit operations, so that they fuse."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from autodiff.functions.arguments import require_floating
from autodiff.functions.conversion.facts import finfo, result_type
from autodiff.functions.decorators import keywords
from autodiff.functions.pointwise.arithmetic import pow
from autodiff.functions.pointwise.comparison import where
from autodiff.functions.pointwise.forms import floating_pair, promoted
from autodiff.tape.composites import composite
from dispatch import dtypes
from dispatch.errors import DTypeError

if TYPE_CHECKING:
    from autodiff.functions.arguments import Operand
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
@composite()
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    """The float next to `input` in the direction of `other`."""
    if not (dtype := result_type(input, other)).is_floating_point:
        raise DTypeError(f"nextafter needs floating operands, not {dtype.name}; convert them with .float()")
    return _nextafter(*promoted(input, other))


@composite()
def _scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """`x * 2 ** exponent` in three steps, since the power alone may be out of range where the result is not."""
    reach = -3 * math.log2(finfo(x.dtype).tiny) - 3
    exponent = exponent.clamp(-reach, reach)
    third = (exponent.detach() / 3).trunc()
    power = 2.0**third
    return x * 2.0 ** (exponent - 2 * third) * power * power


@floating_pair
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """`input * 2 ** other`."""
    return _scaled(input, other)


class Decomposed(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


@composite()
def _decomposed(x: Tensor) -> tuple[Tensor, Tensor]:
    """Sizes below 1 are lifted above it. Then each bit of the exponent is found by a comparison, and divided out."""
    highest = math.frexp(finfo(x.dtype).max)[1] - 1
    is_regular, exponent = (x != 0) & x.isfinite(), x.new_ones(())
    lifts, drops = [-highest] * 2, [1 << bit for bit in reversed(range(highest.bit_length()))]
    for step in lifts + drops:  # two lifts reach the denormals
        applies = x.abs() < 1 if step < 0 else x.abs() >= 2.0**step
        x, exponent = where(applies, x * 2.0**-step, x), where(applies, exponent + step, exponent)
    return x / 2, where(is_regular, exponent, 0).int()


def frexp(input: Tensor) -> Decomposed:
    """A mantissa whose size is in [1/2, 1), and an int32 exponent, of which `ldexp` makes `input`."""
    require_floating("frexp", input)
    mantissa, exponent = _decomposed(input.to(input.dtype.computed))
    return Decomposed(mantissa.to(input.dtype), exponent)


@keywords
def float_power(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent` in float64."""
    base, power = promoted(input, exponent, dtype=dtypes.float64)
    return pow(base, exponent if isinstance(exponent, int | float) else power)  # `pow` has shortcuts for some numbers
