"""The uniform distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence

import autodiff as ad
from autodiff.distributions.distribution import Distribution, broadcast_all
from autodiff.tensor_class import Tensor


class Uniform(Distribution):
    """Even over [`low`, `high`)."""

    has_rsample = True

    def __init__(self, low: Tensor | float, high: Tensor | float, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, validate_args=validate_args)
        self._require(lambda: self.low < self.high, "low must be below high")

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Tensor:
        """The expected squared distance from the mean."""
        return (self.high - self.low) ** 2 / 12

    @property
    def stddev(self) -> Tensor:
        """The standard deviation."""
        return self.variance.sqrt()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(self._noise(ad.rand, sample_shape, self.low))

    def log_prob(self, value: Tensor) -> Tensor:
        self._require(lambda: (self.low <= value) & (value <= self.high), "log_prob got a value outside [low, high]")
        return ad.where((self.low <= value) & (value < self.high), -self.entropy(), -math.inf)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw below `value`."""
        return ((value - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        return self.low + value * (self.high - self.low)
