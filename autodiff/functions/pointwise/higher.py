"""The error function, the gamma function and their relatives."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from autodiff.functions.arguments import as_int
from autodiff.functions.decorators import floating
from autodiff.functions.pointwise.arithmetic import copysign
from autodiff.functions.pointwise.comparison import isinf, where
from autodiff.functions.pointwise.forms import floating_pair, unary
from autodiff.tape.composites import composite
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

erf = unary(P.erf, "error function")

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_PIVOT = 3.75  # (x - _PIVOT) / (x + _PIVOT) takes all x >= 0 to [-1, 1), where a short polynomial fits
_DEPTHS = {dtypes.float32: (0, 5, 104), dtypes.float64: (0, 5, 36, 745)}  # where `inverse_erf` changes its polynomial
_STIRLING_FROM = 10
_HIGHEST_POLYGAMMA = 34  # the last factorial that float32 holds
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """By Horner's rule. The constant comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


@functools.cache
def _fitted(function: Callable[[float], float], dtype: DType) -> list[float]:
    """The coefficients of a polynomial that matches a smooth function on [-1, 1]."""
    chebyshev = np.polynomial.chebyshev
    points = chebyshev.chebpts1(400)  # far more than the degree, so that their rounding averages out
    values, degree = np.vectorize(function)(points), 23 if dtype is dtypes.float64 else 11
    series = chebyshev.chebfit(points, values, degree)
    series += chebyshev.chebfit(points, values - chebyshev.chebval(points, series), degree)  # refits the residual
    return chebyshev.cheb2poly(series).tolist()


def _erfcx_of_number(x: float) -> float:
    if x < 2:
        return math.erfc(x) * math.exp(x * x)
    fraction = x
    for k in range(200, 0, -1):  # Laplace's continued fraction
        fraction = x + k / 2 / fraction
    return 1 / fraction / math.sqrt(math.pi)


def _scaled_tail(t: float) -> float:
    """`erfcx(x) * (x + 1/2)`, which stays near 1/2, at the x that maps to t."""
    x = _PIVOT * (1 + t) / (1 - t)
    return _erfcx_of_number(x) * (x + 0.5)


def _erfcx_of_positive(x: Tensor) -> Tensor:
    return polynomial(1 - 2 * _PIVOT / (x + _PIVOT), _fitted(_scaled_tail, x.dtype)) / (x + 0.5)


@floating
@composite(input=lambda g, input, out: g * (2 * input * out - _ERF_SLOPE))
def erfcx(input: Tensor) -> Tensor:
    """`exp(input ** 2) * erfc(input)`, which does not underflow."""
    tail = _erfcx_of_positive(input.abs())
    return where(input < 0, 2 * (input * input).exp() - tail, tail)


@floating
@composite(input=lambda g, input: g * (-_ERF_SLOPE * (-(input * input)).exp()))
def erfc(input: Tensor) -> Tensor:
    """`1 - erf(input)`, accurate far into the tail."""
    return where(input < 0.5, 1 - erf(input), (-(input * input)).exp() * _erfcx_of_positive(input.abs()))


def _inverse_erf_ratio(depth: float) -> float:
    """`erfinv(v) / v` where `depth` is `-log(1 - v * v)`. By Newton's method; in the tail, on the logarithm."""
    value, x = math.sqrt(-math.expm1(-depth)), math.sqrt(depth)
    for _ in range(5):
        if value < 0.7:
            x += (value - math.erf(x)) * math.exp(x * x) / _ERF_SLOPE
        else:
            scaled = _erfcx_of_number(x)
            x += (math.log(scaled * (1 + value)) + (depth - x * x)) * scaled / _ERF_SLOPE
    return x / value


class _Stretch(NamedTuple):
    """A range of `u = 1 / sqrt(depth + 4)`, in which a short polynomial fits `u * _inverse_erf_ratio(depth)`."""

    middle: float
    radius: float

    @classmethod
    def of_depths(cls, first: float, last: float) -> _Stretch:
        high, low = (first + 4) ** -0.5, (last + 4) ** -0.5
        return cls((high + low) / 2, (high - low) / 2)

    def __call__(self, t: float) -> float:
        u = self.middle + t * self.radius
        return u * _inverse_erf_ratio(u**-2 - 4)


def inverse_erf(value: Tensor, rest: Tensor) -> Tensor:
    """The x >= 0 with `erf(x) = value`. `rest` is `1 - value`, passed too since each is accurate where it is small."""
    depth = -(rest * (1 + value)).log()
    root = (depth + 4).sqrt()
    u, ratio = 1 / root, None
    for first, last in itertools.pairwise(_DEPTHS[value.dtype]):
        stretch = _Stretch.of_depths(first, last)
        fit = polynomial((u - stretch.middle) * (1 / stretch.radius), _fitted(stretch, value.dtype))
        ratio = fit if ratio is None else where(depth < first, ratio, fit)
    return value * root * ratio


@floating
@composite(input=lambda g, out: g * ((out * out).exp() / _ERF_SLOPE))
def erfinv(input: Tensor) -> Tensor:
    """The inverse of `erf`."""
    size = input.abs()
    return copysign(inverse_erf(size, 1 - size), input)


def _lgamma_slope(t: float) -> float:
    """`lgamma(2 + f) / f` at f = t / 2, by its Taylor series, whose terms hold `zeta(k) - 1`."""
    total = 1 - np.euler_gamma
    for k in range(2, 40):
        zeta_rest = sum(n**-k for n in range(2, 200)) + 200.0**-k * (
            200 / (k - 1) + 0.5 + k / 2400 - k * (k + 1) * (k + 2) / 720 / 200**3
        )
        total -= zeta_rest / k * (-t / 2) ** (k - 1)
    return total


def _lgamma_of_positive(x: Tensor) -> Tensor:
    """Small arguments step to the neighbourhood of 2, which keeps the zeros at 1 and 2 exact."""
    whole = x.round()
    f = x - whole
    factors = where(whole == 0, 1 / f, 1)
    for k in range(2, _STIRLING_FROM):
        factors = where(whole > k, factors * (f + k), factors)
    small = f * polynomial(2 * f, _fitted(_lgamma_slope, x.dtype)) + factors.log() - where(whole < 2, f.log1p(), 0)
    series = polynomial(1 / (x * x), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / x
    return where(x < _STIRLING_FROM, small, (x - 0.5) * (x.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series)


@floating
@composite(input=lambda g, input: g * digamma(input))
def lgamma(input: Tensor) -> Tensor:
    """The logarithm of the gamma function's absolute value."""
    direct = _lgamma_of_positive(input.abs())
    sine = (math.pi * (input - input.round())).sin().abs()
    reflected = (math.pi / sine).log() - input.abs().log() - direct
    return where(isinf(input), math.inf, where(input < 0, reflected, direct))


@floating
def digamma(input: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    negative = input < 0
    x = where(negative, 1 - input, input)
    shifted = x + _STIRLING_FROM
    series = polynomial(1 / (shifted * shifted), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    result = shifted.log() - 0.5 / shifted - series
    for k in range(_STIRLING_FROM - 1, 0, -1):
        result = result - 1 / (x + k)
    offset = where(negative, input - input.round(), 0.25)
    reflection = where(offset == 0, math.nan, math.pi / (math.pi * offset).tan())
    return result - 1 / x - where(negative, reflection, 0)


def _zeta_of_positive(s: Tensor, q: Tensor) -> Tensor:
    """The first terms one by one, and the rest by the Euler-Maclaurin formula."""
    start = q + _STIRLING_FROM
    total, factor = start / (s - 1) + 0.5, s / start
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        total = total + factor * (bernoulli / math.factorial(2 * k))
        factor = factor * ((s + (2 * k - 1)) / start) * ((s + 2 * k) / start)
    power = start**-s
    total = where(power == 0, start ** (1 - s) / (s - 1), total * power)  # which avoids 0 * inf
    for k in reversed(range(_STIRLING_FROM)):
        total = total + (q + k) ** -s
    return total


def _no_gradient(g: Tensor) -> Tensor:
    raise UnsupportedError("zeta has no gradient for its exponent; .detach() that")


@floating_pair
@composite(input=_no_gradient, other=lambda g, input, other: -g * input * zeta(input + 1, other))
def zeta(input: Tensor, other: Tensor) -> Tensor:
    """The Hurwitz zeta function: the sum of `(other + k) ** -input` over all k from 0."""
    s, q, fraction = input, other, other - other.floor()
    direct = _zeta_of_positive(s, where(q > 0, q, fraction))
    # The terms with a negative base are those from 1 - fraction up to -q, mirrored.
    mirrored = _zeta_of_positive(s, q.ceil() - q) - _zeta_of_positive(s, 1 - q)
    reflected = where(s == s.floor(), direct + (1 - 2 * (s % 2)) * mirrored, math.nan)
    result = where(q > 0, direct, where(fraction == 0, math.inf, reflected))
    return where(s == 1, math.inf, where(s < 1, math.nan, result))


def _whole_power(x: Tensor, n: int) -> Tensor:
    """By squaring, for an `n` of at least 1."""
    result = x
    for digit in bin(n)[3:]:
        result = result * result * x if digit == "1" else result * result
    return result


def _two_sided_zeta(q: Tensor, s: int) -> Tensor:
    """The sum of `(q + k) ** -s` over all integers k: `pi * cot(pi * q)` for s = 1, and else a polynomial in that."""
    terms = np.polynomial.Polynomial([0, 1])
    for order in range(1, s):
        terms = terms.deriv() * np.polynomial.Polynomial([math.pi**2, 0, 1]) / order
    offset = q - q.round()
    cotangent = where(offset.abs() == 0.5, 0, math.pi / (math.pi * offset).tan())
    even = polynomial(cotangent * cotangent, terms.coef[s % 2 :: 2].tolist())
    return where(offset == 0, math.inf, even * cotangent if s % 2 else even)


@composite(q=lambda g, q, s: -s * g * _whole_zeta(q, s + 1))  # type: ignore[has-type]
def _whole_zeta(q: Tensor, s: int) -> Tensor:
    """`zeta` for a whole `s` above 1, which needs no general powers."""
    x = where(q > 0, q, 1 - q)
    inverse = 1 / (x + _STIRLING_FROM)
    series = [b * math.comb(s + 2 * k - 2, 2 * k) / (s - 1) for k, b in enumerate((1, *_BERNOULLI))]
    total = (polynomial(inverse * inverse, series) + inverse / 2) * _whole_power(inverse, s - 1)
    for k in reversed(range(_STIRLING_FROM)):
        total = total + _whole_power(1 / (x + k), s)
    return where(q > 0, total, _two_sided_zeta(q, s) - (-1) ** s * total)


@floating
def _polygamma(input: Tensor, n: int) -> Tensor:
    if not 0 <= n <= _HIGHEST_POLYGAMMA:
        raise ArgumentError(f"polygamma: the order must be from 0 to {_HIGHEST_POLYGAMMA}, got {n}")
    return (-1.0) ** (n + 1) * math.factorial(n) * _whole_zeta(input, n + 1) if n else digamma(input)


def polygamma(n: int, input: Tensor) -> Tensor:
    """The `n`th derivative of `digamma`."""
    return _polygamma(input, as_int(n))


@floating
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `p`."""
    if as_int(p) < 1:
        raise ArgumentError(f"mvlgamma: p must be at least 1, got {p}")
    shifted = input.unsqueeze(-1) - input.new_tensor([k / 2 for k in range(p)])
    return lgamma(shifted).sum(-1) + p * (p - 1) / 4 * math.log(math.pi)
