"""Distributions of counts.

Poisson and binomial draws need loops whose length depends on the parameters, so NumPy makes them on the host. Its
seed is drawn from the project's generator.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import autodiff as ad
from autodiff.distributions import constraints
from autodiff.distributions.bernoulli import Chance, Trials
from autodiff.distributions.continuous.standard_gamma import log_gamma_draws
from autodiff.distributions.distribution import Distribution
from autodiff.distributions.utils import broadcast_all, one_of, open_uniform, weighted_log
from autodiff.functions.arguments import as_float
from autodiff.functions.generator import random_bits
from autodiff.nn.functional import logsigmoid
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.errors import UnsupportedError
from dispatch.primitives.base import Result
from dispatch.primitives.routines import HostRoutine

_MOST = 2.0**62  # NumPy counts in int64


def _poisson(rate: Any, seed: Any) -> Any:
    valid = (rate >= 0) & (rate < _MOST)
    return np.where(valid, np.random.default_rng(seed.view(np.uint32)).poisson(np.where(valid, rate, 0)), np.nan)


def _binomial(count: Any, probs: Any, seed: Any) -> Any:
    valid = (count >= 0) & (count < _MOST) & (probs >= 0) & (probs <= 1)
    generator = np.random.default_rng(seed.view(np.uint32))
    return np.where(
        valid, generator.binomial(np.where(valid, count, 0).astype(np.int64), np.where(valid, probs, 0)), np.nan
    )


_POISSON = HostRoutine("poisson", "rate seed", "", lambda rate, _: Result(rate.shape, rate.dtype), _poisson)
_BINOMIAL = HostRoutine("binomial", "count probs seed", "", lambda n, *_: Result(n.shape, n.dtype), _binomial)


def _drawn(routine: HostRoutine, shape: Sequence[int], *parameters: Tensor) -> Tensor:
    wide = [x.detach().to(x.dtype.computed).expand(shape) for x in parameters]
    return execute.run(routine, (*wide, random_bits((4,), wide[0].device))).to(parameters[0].dtype)


def _log_chances(logits: Tensor, successes: Tensor, failures: Tensor) -> Tensor:
    """The log-probability of one sequence of outcomes. An outcome with a count of 0 adds 0, even if impossible."""
    won = ad.where((successes == 0) & logits.isinf(), 0, logsigmoid(logits))
    lost = ad.where((failures == 0) & logits.isinf(), 0, logsigmoid(-logits))
    return successes * won + failures * lost


class Poisson(Distribution):
    """The number of events, where `rate` are expected."""

    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        self.rate = as_float(*broadcast_all(rate))
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.rate

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _drawn(_POISSON, self._extended_shape(sample_shape), self.rate)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        value = _as_counts(value, self.rate)
        return weighted_log(value, self.rate) - self.rate - (value + 1).lgamma()


def _as_counts(value: Tensor, like: Tensor) -> Tensor:
    return value if value.dtype.is_floating_point else value.to(like.dtype)


class Geometric(Trials):
    """The number of failures before the first success."""

    support = constraints.nonnegative_integer

    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        if "probs" in vars(self):
            self._require_in(constraints.positive, "probs", self.probs)

    @property
    def mean(self) -> Tensor:
        return 1 / self.probs - 1

    @property
    def mode(self) -> Tensor:
        return ad.zeros_like(self._param)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = open_uniform(self._extended_shape(sample_shape), self._param)
        return (noise.log() / (-self.probs.detach()).log1p()).floor().to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return value * (-ad.where((value == 0) & (self.probs == 1), 0, self.probs)).log1p() + self.probs.log()

    def entropy(self) -> Tensor:
        return -_log_chances(self.logits, self.probs, 1 - self.probs) / self.probs


class _CountedTrials(Trials):
    def __init__(
        self,
        total_count: Tensor | float,
        probs: Chance = None,
        logits: Chance = None,
        validate_args: bool | None = None,
    ) -> None:
        given, count = broadcast_all(one_of(type(self).__name__, probs, logits), total_count)
        self.total_count = count.to(given.dtype)
        super().__init__(None if probs is None else given, given if probs is None else None, validate_args)


class Binomial(_CountedTrials):
    """The number of successes in `total_count` trials."""

    has_enumerate_support = True
    arg_constraints = {"total_count": constraints.nonnegative_integer, **Trials.arg_constraints}

    def __init__(
        self,
        total_count: Tensor | float = 1,
        probs: Chance = None,
        logits: Chance = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(total_count, probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def mode(self) -> Tensor:
        return ((self.total_count + 1) * self.probs).floor().minimum(self.total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _drawn(_BINOMIAL, self._extended_shape(sample_shape), self.total_count, self.probs)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        successes = _as_counts(value, self._param)
        failures = self.total_count - successes
        orders = (self.total_count + 1).lgamma() - (successes + 1).lgamma() - (failures + 1).lgamma()
        return orders + _log_chances(self.logits, successes, failures)

    def entropy(self) -> Tensor:
        log_probs = self.log_prob(self.enumerate_support(expand=False))
        return -(log_probs.exp() * ad.where(log_probs.isinf(), 0, log_probs)).sum(0)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        counts = self.total_count.unique().tolist()
        if len(counts) != 1:
            raise UnsupportedError("Binomial: listing the values needs one total_count for the whole batch")
        return self._counts_to(int(counts[0]), expand)

    def _counts_to(self, total: int, expand: bool) -> Tensor:
        return self._enumerated(ad.arange(total + 1, dtype=self._param.dtype, device=self._param.device), expand)


class NegativeBinomial(_CountedTrials):
    """The number of successes before `total_count` failures, which need not be a whole number."""

    arg_constraints = {
        "total_count": constraints.nonnegative,
        "probs": constraints.half_open_interval(0, 1),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return ((self.total_count - 1) * self.logits.exp()).floor().clamp_min(0)

    @property
    def variance(self) -> Tensor:
        return self.mean / (-self.logits).sigmoid()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        rate = (log_gamma_draws(self.total_count.detach(), shape) + self.logits.detach()).exp()
        return _drawn(_POISSON, shape, rate).to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        value = _as_counts(value, self._param)
        count = ad.where((value == 0) & (self.total_count == 0), 1, self.total_count)  # 0 and 1 both give one order
        orders = (count + value).lgamma() - (value + 1).lgamma() - count.lgamma()
        return orders + _log_chances(self.logits, value, self.total_count)
