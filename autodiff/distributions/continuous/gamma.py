"""The gamma distribution, and those that are made from its draws."""

from __future__ import annotations

import math
from collections.abc import Sequence

import autodiff as ad
from autodiff.distributions import constraints
from autodiff.distributions.continuous.standard_gamma import gamma_cdf, log_gamma_draws
from autodiff.distributions.distribution import Distribution
from autodiff.distributions.utils import broadcast_all, inside_unit, weighted_log
from autodiff.functions.arguments import require_ndim, require_tensors
from autodiff.tensor_class import Tensor


def _positive(log_draws: Tensor, like: Tensor) -> Tensor:
    """Draws that underflow are kept above 0, where `log_prob` is finite."""
    return log_draws.exp().to(like.dtype).clamp_min(ad.finfo(like.dtype).tiny)


class _ConcentrationAndRate(Distribution):
    has_rsample = True
    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}

    def __init__(self, concentration: Tensor | float, rate: Tensor | float, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    def _log_draws(self, sample_shape: Sequence[int]) -> Tensor:
        return log_gamma_draws(self.concentration, self._extended_shape(sample_shape)) - self.rate.log()

    def _log_normalizer(self) -> Tensor:
        return self.concentration.lgamma() - self.concentration * self.rate.log()


class Gamma(_ConcentrationAndRate):
    """A density in proportion to `x ** (concentration - 1) * exp(-rate * x)`."""

    support = constraints.nonnegative

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return ((self.concentration - 1) / self.rate).clamp_min(0)

    @property
    def variance(self) -> Tensor:
        return self.concentration / self.rate**2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _positive(self._log_draws(sample_shape), self.concentration)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return weighted_log(self.concentration - 1, value) - self.rate * value - self._log_normalizer()

    def entropy(self) -> Tensor:
        a = self.concentration
        return a - self.rate.log() + a.lgamma() + (1 - a) * a.digamma()

    def cdf(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return gamma_cdf(self.concentration, self.rate * value)


class Chi2(Gamma):
    """The sum of the squares of `df` standard normal draws."""

    arg_constraints = {"df": constraints.positive}

    def __init__(self, df: Tensor | float, validate_args: bool | None = None) -> None:
        super().__init__(broadcast_all(df)[0] / 2, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        """The degrees of freedom."""
        return 2 * self.concentration


class InverseGamma(_ConcentrationAndRate):
    """The reciprocal of a draw from `Gamma`."""

    support = constraints.positive

    @property
    def mean(self) -> Tensor:
        return (self.rate / (self.concentration - 1)).masked_fill(self.concentration <= 1, math.inf)

    @property
    def mode(self) -> Tensor:
        return self.rate / (self.concentration + 1)

    @property
    def variance(self) -> Tensor:
        a = self.concentration
        return ((self.rate / (a - 1)) ** 2 / (a - 2)).masked_fill(a <= 2, math.inf)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return 1 / _positive(self._log_draws(sample_shape), self.concentration)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return -(self.concentration + 1) * value.log() - self.rate / value - self._log_normalizer()

    def entropy(self) -> Tensor:
        a = self.concentration
        return a + self.rate.log() + a.lgamma() - (1 + a) * a.digamma()

    def cdf(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return 1 - gamma_cdf(self.concentration, self.rate / value)


def log_beta(concentration: Tensor) -> Tensor:
    """The logarithm of the beta function of the last dimension."""
    return concentration.lgamma().sum(-1) - concentration.sum(-1).lgamma()


def expected_logs(concentration: Tensor) -> Tensor:
    """The mean logarithm of each element of a Dirichlet draw."""
    return concentration.digamma() - concentration.sum(-1, True).digamma()


class Dirichlet(Distribution):
    """Probabilities that sum to 1, with a `concentration` for each along the last dimension."""

    has_rsample = True
    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        require_tensors("Dirichlet", concentration)
        require_ndim("Dirichlet", concentration, 1)
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, True)

    @property
    def mode(self) -> Tensor:
        """The likeliest value. If every concentration is below 1, it is one-hot at the largest concentration."""
        a = self.concentration
        excess, corner = (a - 1).clamp_min(0), a.argmax(-1, True) == ad.arange(a.shape[-1], device=a.device)
        weights = ad.where((a < 1).all(-1, True), corner.to(a.dtype), excess)
        return weights / weights.sum(-1, True)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self.concentration.sum(-1, True) + 1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        log_draws = log_gamma_draws(self.concentration, self._extended_shape(sample_shape))
        return inside_unit(log_draws.softmax(-1).to(self.concentration.dtype))

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return weighted_log(self.concentration - 1, value).sum(-1) - log_beta(self.concentration)

    def entropy(self) -> Tensor:
        return log_beta(self.concentration) - ((self.concentration - 1) * expected_logs(self.concentration)).sum(-1)


class Beta(Distribution):
    """A density in proportion to `x ** (concentration1 - 1) * (1 - x) ** (concentration0 - 1)`."""

    has_rsample = True
    arg_constraints = {"concentration1": constraints.positive, "concentration0": constraints.positive}
    support = constraints.unit_interval

    def __init__(
        self, concentration1: Tensor | float, concentration0: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.concentration1, self.concentration0 = broadcast_all(concentration1, concentration0)
        super().__init__(self.concentration1.shape, validate_args=validate_args)

    @property
    def _dirichlet(self) -> Dirichlet:
        return Dirichlet(ad.stack([self.concentration1, self.concentration0], -1), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._dirichlet.mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0].contiguous()

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return self._dirichlet.log_prob(ad.stack([value, 1 - value], -1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()
