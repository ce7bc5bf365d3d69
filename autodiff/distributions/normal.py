"""The normal distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence

import autodiff as ad
from autodiff.distributions.continuous.location_scale import LocationScale
from autodiff.special import ndtr, ndtri
from autodiff.tensor_class import Tensor

LOG_ROOT_TAU = math.log(math.tau) / 2


class Normal(LocationScale):
    """Gaussian, with mean `loc` and standard deviation `scale`."""

    _entropy = 0.5 + LOG_ROOT_TAU

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale**2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.loc + self.scale * self._noise(ad.randn, sample_shape, self.loc)

    def _log_density(self, z: Tensor) -> Tensor:
        return -0.5 * z**2 - LOG_ROOT_TAU

    _cdf, _icdf = staticmethod(ndtr), staticmethod(ndtri)
