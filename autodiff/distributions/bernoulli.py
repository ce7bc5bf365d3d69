"""The Bernoulli distribution."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import autodiff as ad
from autodiff.distributions.distribution import Distribution, broadcast_all, inside_unit, one_of, recorded
from autodiff.nn.functional import binary_cross_entropy_with_logits
from autodiff.tensor_class import Tensor


class Bernoulli(Distribution):
    """1 with probability `probs`, or with log-odds `logits`, and otherwise 0."""

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        (given,) = broadcast_all(one_of("Bernoulli", probs, logits))
        super().__init__(given.shape, validate_args=validate_args)
        if probs is None:
            self.logits = given
            self._require(lambda: given == given, "logits must not be NaN")
        else:
            self.probs = given
            self._require(lambda: (given >= 0) & (given <= 1), "probs must be in [0, 1]")

    @cached_property
    @recorded
    def probs(self) -> Tensor:
        return self.logits.sigmoid()

    @cached_property
    @recorded
    def logits(self) -> Tensor:
        probs = inside_unit(self.probs)
        return probs.log() - (-probs).log1p()

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        return self.probs

    @property
    def variance(self) -> Tensor:
        """The expected squared distance from the mean."""
        return self.probs * (1 - self.probs)

    @property
    def stddev(self) -> Tensor:
        """The standard deviation."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return ad.bernoulli(self.probs.detach().expand((*sample_shape, *self.batch_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        self._require(lambda: (value == 0) | (value == 1), "log_prob got a value that is not 0 or 1")
        logits, value = broadcast_all(self.logits, value)
        return -binary_cross_entropy_with_logits(logits, value, reduction="none")

    def entropy(self) -> Tensor:
        return binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")
