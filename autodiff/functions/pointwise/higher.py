"""The error function, the gamma function and their relatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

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
    points = np.polynomial.chebyshev.chebpts1(400)  # far more than the degree, so that their rounding averages out
    series = np.polynomial.chebyshev.chebfit(
        points, np.vectorize(function)(points), 23 if dtype is dtypes.float64 else 11
    )
    return np.polynomial.chebyshev.cheb2poly(series).tolist()


def _scaled_tail(t: float) -> float:
    """`erfcx(x) * (x + 1/2)`, which stays near 1/2, at the x that maps to t."""
    x = _PIVOT * (1 + t) / (1 - t)
    if x < 2:
        return math.erfc(x) * math.exp(x * x) * (x + 0.5)
    fraction = x
    for k in range(200, 0, -1):  # Laplace's continued fraction
        fraction = x + k / 2 / fraction
    return (x + 0.5) / fraction / math.sqrt(math.pi)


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


def inverse_erf(value: Tensor, rest: Tensor) -> Tensor:
    """The x >= 0 with `erf(x) = value`. `rest` is `1 - value`, given apart since each is exact at its own end."""
    central = value < 0.5
    log_rest = rest.log()
    spread = -where(central, (-(value * value)).log1p(), log_rest + (1 + value).log())
    middle = 2 / (math.pi * 0.147) - spread / 2  # Winitzki's estimate, good to 0.2%
    x = where(
        central,
        value / _ERF_SLOPE * (1 + value * value * math.pi / 12),
        ((middle * middle + spread / 0.147).sqrt() - middle).sqrt(),
    )
    for _ in range(4 if value.dtype is dtypes.float64 else 2):  # Newton's method; in the tail, on the logarithm
        scaled = _erfcx_of_positive(x)
        step = where(central, (value - erf(x)) * (x * x).exp(), (scaled.log() - x * x - log_rest) * scaled)
        x = x + step / _ERF_SLOPE
    return where(rest == 0, math.inf, x)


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


@floating
def _polygamma(input: Tensor, n: int) -> Tensor:
    if not 0 <= n <= _HIGHEST_POLYGAMMA:
        raise ArgumentError(f"polygamma: the order must be from 0 to {_HIGHEST_POLYGAMMA}, got {n}")
    return (-1.0) ** (n + 1) * math.factorial(n) * zeta(n + 1, input) if n else digamma(input)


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
