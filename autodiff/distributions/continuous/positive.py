"""Distributions of positive numbers, other than the gamma family."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import autodiff as ad
from autodiff.distributions import constraints
from autodiff.distributions.combined import TransformedDistribution
from autodiff.distributions.continuous.location_scale import Cauchy, LocationScale
from autodiff.distributions.distribution import Distribution
from autodiff.distributions.normal import Normal
from autodiff.distributions.transforms import ExpTransform
from autodiff.distributions.utils import broadcast_all, open_uniform, weighted_log
from autodiff.tensor_class import Tensor


class _Lifetime(Distribution):
    """A distribution given by its cumulative hazard, `-log(1 - cdf)`, which makes its draws standard exponential."""

    has_rsample = True

    def _hazard(self, value: Tensor) -> Tensor:
        raise self._lacks("cdf()")

    def _at_hazard(self, hazard: Tensor) -> Tensor:
        raise self._lacks("icdf()")

    def _draws(self, sample_shape: Sequence[int], like: Tensor) -> Tensor:
        return self._at_hazard(-open_uniform(self._extended_shape(sample_shape), like).log()).to(like.dtype)

    def cdf(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return -(-self._hazard(value).clamp_min(0)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self._at_hazard(-(-value).log1p())


class Exponential(_Lifetime):
    """The wait for the next of events that come at `rate`."""

    arg_constraints = {"rate": constraints.positive}
    support = constraints.nonnegative

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def mode(self) -> Tensor:
        return ad.zeros_like(self.rate)

    @property
    def variance(self) -> Tensor:
        return self.mean**2

    def _hazard(self, value: Tensor) -> Tensor:
        return self.rate * value

    def _at_hazard(self, hazard: Tensor) -> Tensor:
        return hazard / self.rate

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._draws(sample_shape, self.rate)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return self.rate.log() - self._hazard(value)

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()


class Weibull(_Lifetime):
    """`scale` times an exponential draw to the power `1 / concentration`."""

    arg_constraints = {"scale": constraints.positive, "concentration": constraints.positive}
    support = constraints.positive

    def __init__(self, scale: Tensor | float, concentration: Tensor | float, validate_args: bool | None = None) -> None:
        self.scale, self.concentration = broadcast_all(scale, concentration)
        super().__init__(self.scale.shape, validate_args=validate_args)

    def _moment(self, order: int) -> Tensor:
        return self.scale**order * (1 + order / self.concentration).lgamma().exp()

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def mode(self) -> Tensor:
        return self._at_hazard((1 - 1 / self.concentration).clamp_min(0))

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self.mean**2

    def _hazard(self, value: Tensor) -> Tensor:
        return (value / self.scale) ** self.concentration

    def _at_hazard(self, hazard: Tensor) -> Tensor:
        return self.scale * hazard ** (1 / self.concentration)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._draws(sample_shape, self.scale).clamp_min(ad.finfo(self.scale.dtype).tiny)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        k = self.concentration
        return (k / self.scale).log() + weighted_log(k - 1, value / self.scale) - self._hazard(value)

    def entropy(self) -> Tensor:
        return float(np.euler_gamma) * (1 - 1 / self.concentration) + (self.scale / self.concentration).log() + 1


class Pareto(_Lifetime):
    """A power law from `scale` up, whose tail falls with the exponent `alpha`."""

    arg_constraints = {"scale": constraints.positive, "alpha": constraints.positive}

    def __init__(self, scale: Tensor | float, alpha: Tensor | float, validate_args: bool | None = None) -> None:
        self.scale, self.alpha = broadcast_all(scale, alpha)
        super().__init__(self.scale.shape, validate_args=validate_args)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return constraints.greater_than_eq(self.scale)

    @property
    def mean(self) -> Tensor:
        return self.alpha * self.scale / (self.alpha - 1).clamp_min(0)

    @property
    def mode(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.mean**2 / self.alpha / (self.alpha - 2).clamp_min(0)

    def _hazard(self, value: Tensor) -> Tensor:
        return self.alpha * (value / self.scale).log()

    def _at_hazard(self, hazard: Tensor) -> Tensor:
        return self.scale * (hazard / self.alpha).exp()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._draws(sample_shape, self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return ((self.alpha / value).log() - self._hazard(value)).masked_fill(value < self.scale, -math.inf)

    def entropy(self) -> Tensor:
        return (self.scale / self.alpha).log() + 1 + 1 / self.alpha


class LogNormal(TransformedDistribution):
    """The exponential of a draw from `Normal(loc, scale)`."""

    arg_constraints = Normal.arg_constraints
    support = constraints.positive

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        normal = Normal(loc, scale, validate_args=False)
        self.loc, self.scale = normal.loc, normal.scale
        super().__init__(normal, ExpTransform(), validate_args)

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale**2 / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.scale**2).exp()

    @property
    def variance(self) -> Tensor:
        return (self.scale**2).expm1() * self.mean**2

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class _Folded(Distribution):
    """The absolute value of a draw from a distribution that is symmetric about 0."""

    has_rsample = True
    arg_constraints = {"scale": constraints.positive}
    support = constraints.nonnegative
    _family: type[LocationScale]
    _mean: float
    _variance: float

    def __init__(self, scale: Tensor | float, validate_args: bool | None = None) -> None:
        self.base_dist = self._family(0, scale, validate_args=False)
        self.scale = self.base_dist.scale
        super().__init__(self.scale.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.scale * self._mean

    @property
    def mode(self) -> Tensor:
        return ad.zeros_like(self.scale)

    @property
    def variance(self) -> Tensor:
        return self.scale**2 * self._variance

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape).abs()

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return (self.base_dist.log_prob(value) + math.log(2)).masked_fill(value < 0, -math.inf)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)

    def cdf(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return (2 * self.base_dist.cdf(value) - 1).clamp_min(0)

    def icdf(self, value: Tensor) -> Tensor:
        return self.base_dist.icdf((value + 1) / 2)


class HalfNormal(_Folded):
    """The absolute value of a draw from `Normal(0, scale)`."""

    _family, _mean, _variance = Normal, math.sqrt(2 / math.pi), 1 - 2 / math.pi


class HalfCauchy(_Folded):
    """The absolute value of a draw from `Cauchy(0, scale)`."""

    _family, _mean, _variance = Cauchy, math.inf, math.inf
