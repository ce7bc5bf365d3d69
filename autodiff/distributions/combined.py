"""Distributions that are made from others: by grouping, by mixing, and by transforming."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autodiff.autograd import no_grad
from autodiff.distributions import constraints
from autodiff.distributions.categorical import Categorical
from autodiff.distributions.distribution import Distribution
from autodiff.distributions.transforms import ComposeTransform, Transform
from autodiff.distributions.utils import sum_last
from autodiff.tensor_class import Tensor
from dispatch.errors import DTypeError, ShapeError, UnsupportedError
from dispatch.layout import broadcast_shapes


def _require_kind(owner: Distribution, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise DTypeError(f"{type(owner).__name__}: expected a {kind.__name__}, got {type(value).__name__}")


class Independent(Distribution):
    """A distribution whose last batch dimensions count as part of one value, so that `log_prob` sums over them."""

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        _require_kind(self, base := base_distribution, Distribution)
        if not 0 <= reinterpreted_batch_ndims <= len(base.batch_shape):
            raise ShapeError(f"Independent: {base} does not have {reinterpreted_batch_ndims} batch dimensions")
        self.base_dist, self.reinterpreted_batch_ndims = base, reinterpreted_batch_ndims
        self.has_rsample = base.has_rsample
        self.has_enumerate_support = base.has_enumerate_support and not reinterpreted_batch_ndims
        kept = len(base.batch_shape) - reinterpreted_batch_ndims
        super().__init__(base.batch_shape[:kept], (*base.batch_shape[kept:], *base.event_shape), validate_args)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint | None:
        support = self.base_dist.support
        return None if support is None else constraints.with_event_dim(support, len(self.event_shape))

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if not self.has_enumerate_support:
            raise self._lacks("enumerate_support()")
        return self.base_dist.enumerate_support(expand)


class _InSomeComponent(constraints.Constraint):
    def __init__(self, base_constraint: constraints.Constraint) -> None:
        self.base_constraint = base_constraint
        self.is_discrete, self.event_dim = base_constraint.is_discrete, base_constraint.event_dim

    def check(self, value: Tensor) -> Tensor:
        return self.base_constraint.check(value.unsqueeze(-1 - self.event_dim)).any(-1)


class MixtureSameFamily(Distribution):
    """A draw from the component that a `Categorical` picks. The last batch dimension of the components lists them."""

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        _require_kind(self, mixture := mixture_distribution, Categorical)
        _require_kind(self, components := component_distribution, Distribution)
        if components.batch_shape[-1:] != mixture.param_shape[-1:]:
            count = mixture.param_shape[-1]
            raise ShapeError(
                f"MixtureSameFamily: the batch shape of {components} must end in {count}, one for each weight"
            )
        whole = broadcast_shapes(mixture.param_shape, components.batch_shape, operation="MixtureSameFamily")
        self.mixture_distribution = mixture if mixture.param_shape == whole else mixture.expand(whole[:-1])
        self.component_distribution = components if components.batch_shape == whole else components.expand(whole)
        super().__init__(whole[:-1], components.event_shape, validate_args)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint | None:
        support = self.component_distribution.support
        return None if support is None else _InSomeComponent(support)

    @property
    def _dim(self) -> int:
        return -1 - len(self.event_shape)

    def _averaged(self, each: Tensor) -> Tensor:
        probs = self.mixture_distribution.probs
        return (probs.reshape(*probs.shape, *[1] * len(self.event_shape)) * each).sum(self._dim)

    @property
    def mean(self) -> Tensor:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        components = self.component_distribution
        return self._averaged(components.variance + (components.mean - self.mean.unsqueeze(self._dim)) ** 2)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        chosen = self.mixture_distribution.sample(sample_shape)
        index = chosen.reshape(*chosen.shape, *[1] * -self._dim).expand(*chosen.shape, 1, *self.event_shape)
        return self.component_distribution.sample(sample_shape).gather(self._dim, index).squeeze(self._dim)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        each = self.component_distribution.log_prob(value.unsqueeze(self._dim))
        return (each + self.mixture_distribution.logits).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        return self._averaged(self.component_distribution.cdf(value.unsqueeze(self._dim)))


class TransformedDistribution(Distribution):
    """Draws from another distribution, passed through a transform or a list of them."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        _require_kind(self, base := base_distribution, Distribution)
        chain = ComposeTransform(transforms if isinstance(transforms, list | tuple) else [transforms])  # type: ignore[list-item]
        given, extra = base._extended_shape(), chain.domain.event_dim - len(base.event_shape)
        if extra > len(base.batch_shape):
            raise ShapeError(
                f"the transforms need values of {chain.domain.event_dim} dimensions, unlike those of {base}"
            )
        shape = chain.forward_shape(given)
        if (needed := chain.inverse_shape(shape)) != given:  # so that each element of the result has its own draw
            base = base.expand(needed[: len(needed) - len(base.event_shape)])
        self.base_dist = Independent(base, extra) if extra > 0 else base
        self.transforms, self.has_rsample = chain.parts, base.has_rsample
        cut = len(shape) - chain.codomain.event_dim - max(-extra, 0)
        super().__init__(shape[:cut], shape[cut:], validate_args)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint | None:
        if not self.transforms:
            return self.base_dist.support
        return constraints.with_event_dim(self.transforms[-1].codomain, len(self.event_shape))

    def _forward(self, x: Tensor) -> Tensor:
        return ComposeTransform(self.transforms)(x)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with no_grad():
            return self._forward(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._forward(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        y, event_dim = value, len(self.event_shape)
        volume: Any = 0
        for transform in reversed(self.transforms):
            x = transform.inv(y)
            volume = volume + sum_last(transform.log_abs_det_jacobian(x, y), event_dim - transform.codomain.event_dim)
            y, event_dim = x, event_dim + transform.domain.event_dim - transform.codomain.event_dim
        return self.base_dist.log_prob(y) - volume

    def _oriented(self, probs: Tensor) -> Tensor:
        """A decreasing transform swaps the two tails."""
        if self.event_shape:
            raise UnsupportedError(f"{type(self).__name__}: only a distribution of numbers has a cdf")
        sign = ComposeTransform(self.transforms).sign
        return (1 - sign) / 2 + sign * probs

    def cdf(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return self._oriented(self.base_dist.cdf(ComposeTransform(self.transforms).inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return self._forward(self.base_dist.icdf(self._oriented(value)))
