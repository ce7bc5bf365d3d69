"""Exponentials, logarithms, and circular and hyperbolic functions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from autodiff.functions.arguments import as_float, require_tensors
from autodiff.functions.decorators import floating
from autodiff.functions.pointwise.arithmetic import copysign
from autodiff.functions.pointwise.comparison import isinf, isnan, maximum, minimum, where
from autodiff.functions.pointwise.forms import binary, floating_pair, unary
from autodiff.tape.composites import composite
from dispatch import primitives as P

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

exp = unary(P.exp, "exponential")
expm1 = unary(P.expm1, "exponential, less 1,")
log = unary(P.log, "natural logarithm")
log1p = unary(P.log1p, "natural logarithm, after adding 1,")
sin = unary(P.sin, "sine")
cos = unary(P.cos, "cosine")
tan = unary(P.tan, "tangent")
asin = arcsin = unary(P.asin, "inverse sine")
acos = arccos = unary(P.acos, "inverse cosine")
atan = arctan = unary(P.atan, "inverse tangent")
sinh = unary(P.sinh, "hyperbolic sine")
cosh = unary(P.cosh, "hyperbolic cosine")
tanh = unary(P.tanh, "hyperbolic tangent")
sigmoid = unary(P.sigmoid, "logistic function")
atan2 = arctan2 = binary(P.atan2, "The angle of the point (`other`, `input`)")

_LN2 = math.log(2)
_HUGE = 1e9  # from here on x * x + 1 is x * x even in float64, and squaring could soon overflow float32


@composite()  # in a plan the base is a constant, so no logarithm is computed
def exp2(input: Tensor) -> Tensor:
    """`2 ** input`."""
    return 2.0 ** as_float(input)


@composite(input=lambda g, input, base: g / (input * math.log(base)))
def _logarithm(input: Tensor, base: float) -> Tensor:
    estimate = log(input) / math.log(base)
    whole = estimate.round()
    return where(base**whole == input, whole, estimate)  # exact at the powers of the base, which people truncate


@floating
def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return _logarithm(input, 2.0)


@floating
def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return _logarithm(input, 10.0)


@floating_pair
@composite(
    input=lambda g, input, other: g * sigmoid(input - other), other=lambda g, input, other: g * sigmoid(other - input)
)
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow."""
    gap = where(input == other, 0, (input - other).abs())  # two infinities have no difference
    return maximum(input, other) + log1p(exp(-gap))


@floating_pair
def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    """`log2(2 ** input + 2 ** other)`, without overflow."""
    return logaddexp(input * _LN2, other * _LN2) / _LN2


@floating_pair
@composite(
    input=lambda g, input, other: g * log(where((input == 0) & (other <= 0), 1, other)),
    other=lambda g, input, other: g * input / other,
)
def xlogy(input: Tensor, other: Tensor) -> Tensor:
    """`input * log(other)`, and 0 where `input` is 0."""
    return where((input == 0) & ~isnan(other), 0, input * log(other))


@floating
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`, after clamping to `[eps, 1 - eps]` if that is given."""
    x = input if eps is None else input.clamp(eps, 1 - eps)
    return log(x / (1 - x))


@floating_pair
@composite(input=lambda g, input, out: g * (input / out), other=lambda g, other, out: g * (other / out))
def hypot(input: Tensor, other: Tensor) -> Tensor:
    """`sqrt(input ** 2 + other ** 2)`, without overflow."""
    a, b = input.abs(), other.abs()
    longer = maximum(a, b)
    ratio = minimum(a, b) / where(longer == 0, 1, longer)
    return where(isinf(a) | isinf(b), math.inf, longer * (1 + ratio * ratio).sqrt())


@floating
@composite(input=lambda g, input: g * (input * input + 1).rsqrt())
def asinh(input: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    a = input.abs()
    return copysign(where(a > _HUGE, log(a) + _LN2, log1p(a + a * a / (1 + (1 + a * a).sqrt()))), input)


@floating
@composite(input=lambda g, input: g * ((input - 1) * (input + 1)).rsqrt())
def acosh(input: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    above = input - 1
    return where(input > _HUGE, log(input) + _LN2, log1p(above + above.sqrt() * (input + 1).sqrt()))


@floating
@composite(input=lambda g, input: g / ((1 - input) * (1 + input)))
def atanh(input: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return 0.5 * (log1p(input) - log1p(-input))


arcsinh, arccosh, arctanh = asinh, acosh, atanh


@floating
def sinc(input: Tensor) -> Tensor:
    """`sin(pi * input) / (pi * input)`, and 1 at 0."""
    angle = math.pi * input
    near = angle.abs() < 0.02  # where the quotient's derivatives cancel, the series takes over
    safe, square = where(near, 1, angle), where(near, angle, 0) ** 2
    return where(near, 1 - square / 6 * (1 - square / 20 * (1 - square / 42)), sin(safe) / safe)


def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians."""
    require_tensors("deg2rad", input)
    return input * (math.pi / 180)


def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees."""
    require_tensors("rad2deg", input)
    return input * (180 / math.pi)


@floating
@composite(input=lambda g: g.new_zeros(g.shape))
def angle(input: Tensor) -> Tensor:
    """The angle of each element in the complex plane. For a real one it is pi if that is negative, and else 0."""
    return where(isnan(input), input, (input < 0).to(input.dtype) * math.pi)
