"""The modified Bessel functions of the first kind, of orders 0 and 1."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from autodiff.functions.decorators import floating
from autodiff.functions.pointwise.comparison import where
from autodiff.functions.pointwise.higher import polynomial
from autodiff.tape.composites import composite
from dispatch import dtypes

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

# By dtype: the largest x for the power series, its number of terms, and the number of terms of the asymptotic series.
_SERIES = {dtypes.float32: (9, 17, 11), dtypes.float64: (20, 37, 24)}


def _bessel(input: Tensor, order: int, scaled: bool) -> Tensor:
    """The Bessel function of order 0 or 1, multiplied by `exp(-|input|)` if `scaled`."""
    (limit, near_terms, far_terms), x = _SERIES[input.dtype], input.abs()
    near = polynomial(x * x / 4, [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(near_terms)])
    near = near * (x / 2) if order else near
    ratios = [((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, far_terms)]
    far = polynomial(1 / x, [math.prod(ratios[:k]) for k in range(far_terms)]) / x.sqrt() / math.sqrt(2 * math.pi)
    if scaled:
        near = near * (-x).exp()
    else:
        half = (x / 2).exp()  # `exp(x)` itself would overflow before the result does
        far = where(x == math.inf, x, far * half * half)
    size = where(x <= limit, near, far)
    return where(input < 0, -size, size) if order else size


def _over(values: Tensor, x: Tensor) -> Tensor:
    """`values / x` for a function of order 1, whose limit at 0 is a half."""
    return where(x == 0, 0.5, values / where(x == 0, 1, x))


def _i0_gradient(g: Tensor, input: Tensor) -> Tensor:
    return g * i1(input)


def _i1_gradient(g: Tensor, input: Tensor, out: Tensor) -> Tensor:
    return g * (i0(input) - _over(out, input))


def _i0e_gradient(g: Tensor, input: Tensor, out: Tensor) -> Tensor:
    return g * (i1e(input) - input.sign() * out)


def _i1e_gradient(g: Tensor, input: Tensor, out: Tensor) -> Tensor:
    return g * (i0e(input) - input.sign() * out - _over(out, input))


@floating
@composite(input=_i0_gradient)
def i0(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind and order 0."""
    return _bessel(input, 0, False)


@floating
@composite(input=_i1_gradient)
def i1(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind and order 1."""
    return _bessel(input, 1, False)


@floating
@composite(input=_i0e_gradient)
def i0e(input: Tensor) -> Tensor:
    """`exp(-|input|) * i0(input)`, which does not overflow."""
    return _bessel(input, 0, True)


@floating
@composite(input=_i1e_gradient)
def i1e(input: Tensor) -> Tensor:
    """`exp(-|input|) * i1(input)`, which does not overflow."""
    return _bessel(input, 1, True)
