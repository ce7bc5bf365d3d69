"""The Bernoulli distribution, and what it shares with others that have a chance of success."""

from __future__ import annotations

import math
from collections.abc import Sequence

import autodiff as ad
from autodiff.distributions import constraints
from autodiff.distributions.distribution import Distribution
from autodiff.distributions.utils import broadcast_all, lazy_property, one_of, probs_to_logits
from autodiff.nn.functional import binary_cross_entropy_with_logits
from autodiff.tensor_class import Tensor

Chance = Tensor | float | None


class Trials(Distribution):
    """A distribution whose chance of success is given as `probs`, or as the log-odds `logits`."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}

    def __init__(self, probs: Chance = None, logits: Chance = None, validate_args: bool | None = None) -> None:
        (given,) = broadcast_all(one_of(type(self).__name__, probs, logits))
        if probs is None:
            self.logits = given
        else:
            self.probs = given
        super().__init__(given.shape, validate_args=validate_args)

    @lazy_property
    def probs(self) -> Tensor:
        return self.logits.sigmoid()

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, is_binary=True)

    @property
    def _param(self) -> Tensor:
        """Whichever of `probs` and `logits` needs no computing."""
        return self.probs if "probs" in vars(self) else self.logits

    @property
    def param_shape(self) -> ad.Size:
        """The shape of `probs`."""
        return self._param.shape


class Bernoulli(Trials):
    """1 with probability `probs`, or with log-odds `logits`, and otherwise 0."""

    has_enumerate_support = True
    support = constraints.boolean

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return (self.probs > 0.5).to(self.probs.dtype).masked_fill(self.probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return ad.bernoulli(self.probs.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        logits, value = broadcast_all(self.logits, value)
        return -binary_cross_entropy_with_logits(logits, value, reduction="none")

    def entropy(self) -> Tensor:
        return binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(ad.arange(2, dtype=self._param.dtype, device=self._param.device), expand)
