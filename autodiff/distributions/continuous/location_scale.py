"""Families that shift and stretch one standard distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import autodiff as ad
from autodiff.distributions import constraints
from autodiff.distributions.continuous.standard_gamma import log_gamma_draws
from autodiff.distributions.distribution import Distribution
from autodiff.distributions.utils import broadcast_all, open_uniform
from autodiff.tensor_class import Tensor


class LocationScale(Distribution):
    """`loc + scale * z`. A subclass describes the distribution of z, whose mode is 0."""

    has_rsample = True
    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    _mean: Any = 0
    _variance: Any
    _entropy: Any

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)

    def _log_density(self, z: Tensor) -> Tensor:
        raise self._lacks("log_prob()")

    def _cdf(self, z: Tensor, /) -> Tensor:
        raise self._lacks("cdf()")

    def _icdf(self, p: Tensor, /) -> Tensor:
        raise self._lacks("icdf()")

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * self._mean

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale**2 * self._variance

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        z = self._icdf(open_uniform(self._extended_shape(sample_shape), self.scale))
        return self.loc + self.scale * z.to(self.scale.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return self._log_density((value - self.loc) / self.scale) - self.scale.log()

    def entropy(self) -> Tensor:
        return self.scale.log() + self._entropy

    def cdf(self, value: Tensor) -> Tensor:
        return self._cdf((value - self.loc) / self.scale)

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * self._icdf(value if isinstance(value, Tensor) else self.loc.new_full((), value))


class Laplace(LocationScale):
    """A density that falls exponentially on both sides of `loc`."""

    _variance, _entropy = 2, 1 + math.log(2)

    def _log_density(self, z: Tensor) -> Tensor:
        return -z.abs() - math.log(2)

    def _cdf(self, z: Tensor) -> Tensor:
        tail = ad.where(z < 0, z, -z).exp() / 2  # `abs` would lose the slope at 0
        return ad.where(z < 0, tail, 1 - tail)

    def _icdf(self, p: Tensor) -> Tensor:
        left = (2 * ad.where(p < 0.5, p, 1 - p)).log()
        return ad.where(p < 0.5, left, -left)


class Cauchy(LocationScale):
    """Tails so heavy that there is no mean. Half of all draws lie within `scale` of `loc`."""

    _mean, _variance, _entropy = math.nan, math.inf, math.log(4 * math.pi)

    def _log_density(self, z: Tensor) -> Tensor:
        return -(z**2).log1p() - math.log(math.pi)

    def _cdf(self, z: Tensor) -> Tensor:
        return z.atan() / math.pi + 0.5

    def _icdf(self, p: Tensor) -> Tensor:
        """Computed from the nearer tail, since `tan` changes sign where its argument rounds past a right angle."""
        far = (p - 0.5).abs() > 0.25
        tail = ad.where(far, ad.where(p < 0.5, -p, 1 - p), 0.25)
        return ad.where(far, 1 / (math.pi * tail).tan(), (math.pi * (p - 0.5)).tan())


class Gumbel(LocationScale):
    """The limit of the largest of many draws."""

    _mean, _variance, _entropy = float(np.euler_gamma), math.pi**2 / 6, 1 + float(np.euler_gamma)

    def _log_density(self, z: Tensor) -> Tensor:
        return -z - (-z).exp()

    def _cdf(self, z: Tensor) -> Tensor:
        return (-(-z).exp()).exp()

    def _icdf(self, p: Tensor) -> Tensor:
        return -(-p.log()).log()


class StudentT(LocationScale):
    """Student's t with `df` degrees of freedom."""

    arg_constraints = {"df": constraints.positive, **LocationScale.arg_constraints}

    def __init__(
        self,
        df: Tensor | float,
        loc: Tensor | float = 0.0,
        scale: Tensor | float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self.df, loc, scale = broadcast_all(df, loc, scale)
        super().__init__(loc, scale, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc.masked_fill(self.df <= 1, math.nan)

    @property
    def variance(self) -> Tensor:
        finite = self.scale**2 * self.df / ad.where(self.df > 2, self.df - 2, 1)
        return finite.masked_fill(self.df <= 2, math.inf).masked_fill(self.df <= 1, math.nan)

    def _log_normalizer(self) -> Tensor:
        return (self.df * math.pi).log() / 2 + (self.df / 2).lgamma() - ((self.df + 1) / 2).lgamma()

    def _log_density(self, z: Tensor) -> Tensor:
        return -(self.df + 1) / 2 * (z**2 / self.df).log1p() - self._log_normalizer()

    def entropy(self) -> Tensor:
        half, more = self.df / 2, (self.df + 1) / 2
        return self.scale.log() + more * (more.digamma() - half.digamma()) + self._log_normalizer()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        half = self.df / 2
        stretch = ((half.log() - log_gamma_draws(half, self._extended_shape(sample_shape))) / 2).exp()
        return self.loc + self.scale * stretch.to(self.scale.dtype) * self._noise(ad.randn, sample_shape, self.scale)
