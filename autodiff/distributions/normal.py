"""The normal distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence

import autodiff as ad
from autodiff.distributions.distribution import Distribution, broadcast_all
from autodiff.tensor_class import Tensor

_LOG_ROOT_TAU = math.log(math.tau) / 2


class Normal(Distribution):
    """Gaussian, with mean `loc` and standard deviation `scale`."""

    has_rsample = True

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)
        self._require(lambda: (self.scale > 0) & (self.loc == self.loc), "scale must be positive, and loc not NaN")

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        return self.loc

    mode = mean

    @property
    def stddev(self) -> Tensor:
        """The standard deviation."""
        return self.scale

    @property
    def variance(self) -> Tensor:
        """The expected squared distance from the mean."""
        return self.scale**2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.loc + self.scale * self._noise(ad.randn, sample_shape, self.loc)

    def log_prob(self, value: Tensor) -> Tensor:
        self._require(lambda: value == value, "log_prob got NaN")
        return -0.5 * ((value - self.loc) / self.scale) ** 2 - self.scale.log() - _LOG_ROOT_TAU

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + _LOG_ROOT_TAU)

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw below `value`."""
        return 0.5 + 0.5 * ((value - self.loc) / (self.scale * math.sqrt(2))).erf()

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        return self.loc + self.scale * math.sqrt(2) * (2 * value - 1).erfinv()
