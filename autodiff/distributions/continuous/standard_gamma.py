"""The gamma distribution of rate 1: its draws, their gradients, and its distribution function.

All three take a fixed number of steps, so they run on any device and fuse. Draws are kept as logarithms, since those
of a small concentration `a` underflow.

A draw x follows `a` as if its quantile were held fixed (Figurnov et al., "Implicit reparameterization gradients"). That
slope and the distribution function are both integrals of the density over one tail. Below x = 1 a power series gives
them. From there on Gauss-Legendre quadrature does, in v = log(t / x), over the tail that does not hold the peak.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

import autodiff as ad
from autodiff.distributions.utils import open_uniform
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor

_STIRLING_FROM = 30


def _precise(x: Tensor) -> bool:
    return x.dtype is ad.float64


def _series(a: Tensor, x: Tensor) -> Iterator[Tensor]:
    """The terms `x**k / (a (a + 1) ... (a + k))`, for x up to 1."""
    yield (term := 1 / a)
    for k in range(1, 19 if _precise(a) else 11):
        yield (term := term * x / (a + k))


@functools.cache
def _legendre(count: int) -> np.ndarray:
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return np.stack([nodes + 1, weights]) / 2


def _tail(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Quadrature nodes v, in a new last dimension, and signed weights scaled by the density relative to x >= 1."""
    a, x = a.unsqueeze(-1), x.unsqueeze(-1)
    with ad.no_grad():  # bounds on where the density has fallen by exp(-fall)
        fall = 38 if _precise(a) else 19
        linear, quadratic = fall / (x - a).abs(), (2 * fall / x).sqrt()
        above = linear.minimum(quadratic)
        end = ad.where(x > a, above.minimum(((fall + a * above) / x).log1p()), -linear.minimum(fall / x + quadratic))
    nodes, weights = ad.tensor(_legendre(64 if _precise(a) else 24), dtype=a.dtype, device=a.device)
    v = end * nodes
    return v, end * weights * ((a - x) * v - x * (v.expm1() - v)).exp()


def _slope(a: Tensor, log_x: Tensor) -> Tensor:
    """The derivative of a draw's logarithm with respect to the concentration."""
    small, psi = log_x < 0, (a + 1).digamma()
    v, weights = _tail(a, x := ad.where(small, 0, log_x).exp())
    # This is `log(x) - digamma(a)`, whose terms cancel for a large `a` unless Stirling's series takes them apart.
    large = a.clamp_min(_STIRLING_FROM)
    square = 1 / (large * large)
    stable = (
        (x / large).log() + 0.5 / large + square * (1 / 12 - square * (1 / 120 - square * (1 / 252 - square / 240)))
    )
    score = ad.where(a > _STIRLING_FROM, stable, x.log() - psi + 1 / a)
    by_quadrature = (weights * (score.unsqueeze(-1) + v)).sum(-1)
    by_series = ad.zeros_like(log_x)
    for k, term in enumerate(_series(a, ad.where(small, log_x, 0).exp()), 1):
        by_series, psi = by_series + term * (psi - log_x), psi + 1 / (a + k)
    return ad.where(small, by_series, by_quadrature)


@composite(a=lambda g, a, out: g * _slope(a, out))
def _following(a: Tensor, log_draws: Tensor) -> Tensor:
    return log_draws.clone()


def _marsaglia_tsang(a: Tensor, shape: Sequence[int]) -> Tensor:
    """A round of rejection fails less than once in 20, so all of them fail more rarely than the dtype can tell."""
    rounds = 13 if _precise(a) else 6
    d = ad.where(a < 1, a + 1, a) - 1 / 3
    z = ad.randn((rounds, *shape), dtype=a.dtype, device=a.device)
    boost, darts = open_uniform((rounds + 1, *shape), a).log().split([1, rounds])
    log_v = 3 * (z / (9 * d).sqrt()).log1p()  # NaN, which is rejected, where the cube would be negative
    chosen = ad.zeros_like(d)
    for candidate, accepted in zip(log_v, darts < z * z / 2 + d * (log_v - log_v.expm1())):
        chosen = ad.where(accepted, candidate, chosen)
    return d.log() + chosen + ad.where(a < 1, boost[0] / a, 0)


def log_gamma_draws(concentration: Tensor, shape: Sequence[int]) -> Tensor:
    """The logarithms of draws, in the dtype that `concentration` is computed in."""
    a = concentration.to(concentration.dtype.computed)
    return _following(a, _marsaglia_tsang(a.detach(), shape))


def _log_density_of_log(a: Tensor, x: Tensor) -> Tensor:
    """`a log x - x - lgamma(a)`, whose terms cancel for a large `a` unless Stirling's series takes them apart."""
    large = a.clamp_min(_STIRLING_FROM)
    excess, square = (x - large) / large, 1 / (large * large)
    remainder = (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680))) / large
    log_ratio = ad.where(excess < -0.5, (x / large).log(), excess.clamp_min(-0.5).log1p())
    stable = large * (log_ratio - excess) + (large / math.tau).log() / 2 - remainder
    return ad.where(a > _STIRLING_FROM, stable, a * x.log() - x - a.lgamma())


def gamma_cdf(concentration: Tensor, value: Tensor) -> Tensor:
    """The regularised lower incomplete gamma function."""
    a, x = ad.broadcast_tensors(concentration.to(value.dtype.computed), value.to(value.dtype.computed))
    inside = ad.where((x <= 0) | x.isinf(), 1, x)
    density, small = _log_density_of_log(a, inside).exp(), inside < 1
    by_series = density * sum(_series(a, ad.where(small, inside, 1)))
    by_quadrature = (inside > a).to(a.dtype) - density * _tail(a, ad.where(small, 1, inside))[1].sum(-1)
    cdf = ad.where(small, by_series, by_quadrature)
    return cdf.masked_fill(x.isinf(), 1).masked_fill(x <= 0, 0).to(value.dtype)
