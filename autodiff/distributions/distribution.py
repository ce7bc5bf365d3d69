"""What all distributions share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import autodiff as ad
from autodiff.functions.arguments import require
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.errors import ArgumentError, UnsupportedError
from dispatch.layout import Size


class Distribution:
    """A batch of distributions. Arguments are checked unless `validate_args` is False or a function is captured."""

    has_rsample = False
    event_shape = Size(())
    _validate_args = True

    def __init__(
        self, batch_shape: Sequence[int] = (), event_shape: Sequence[int] = (), validate_args: bool | None = None
    ) -> None:
        self.batch_shape, self.event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Turn the checks on or off. Each one waits for the device."""
        Distribution._validate_args = value

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws of shape `sample_shape + batch_shape`, with no gradient."""
        with ad.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws that gradients flow through."""
        raise UnsupportedError(f"{type(self).__name__} has no rsample(); use sample() with log_prob()")

    def log_prob(self, value: Tensor) -> Tensor:
        """The log of the density or probability of `value`."""
        raise UnsupportedError(f"{type(self).__name__} must define log_prob()")

    def entropy(self) -> Tensor:
        """The entropy of each distribution, in nats."""
        raise UnsupportedError(f"{type(self).__name__} must define entropy()")

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()

    def _noise(self, draw: Callable[..., Tensor], sample_shape: Sequence[int], like: Tensor) -> Tensor:
        return draw((*sample_shape, *self.batch_shape), dtype=like.dtype, device=like.device)

    def _require(self, holds: Callable[[], Tensor], problem: str) -> None:
        if self._validate_args and not execute.is_dry_run():
            require(holds(), f"{type(self).__name__}: {problem}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)})"


def broadcast_all(*values: Any) -> Sequence[Tensor]:
    """Tensors and numbers as tensors of one shape. Numbers take the first tensor's dtype and device."""
    like = next((value for value in values if isinstance(value, Tensor)), None)
    options: dict[str, Any] = {} if like is None else {"device": like.device}
    options["dtype"] = like.dtype if like is not None and like.dtype.is_floating_point else ad.get_default_dtype()
    return ad.broadcast_tensors(*[v if isinstance(v, Tensor) else ad.full((), v, **options) for v in values])


def recorded(compute: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """For a value that is cached: a later reader may want its gradient, even if the first one does not."""

    @functools.wraps(compute)
    def with_gradient(self: Any) -> Tensor:
        with ad.inference_mode(False):  # unlike `enable_grad`, this also records inside inference mode
            return compute(self)

    return with_gradient


def one_of(name: str, probs: Any, logits: Any) -> Any:
    """Whichever of `probs` and `logits` was given."""
    if (probs is None) == (logits is None):
        raise ArgumentError(f"{name}: give either probs or logits")
    return logits if probs is None else probs


def inside_unit(probs: Tensor) -> Tensor:
    """Probabilities kept just away from 0 and 1, so that their logs are finite."""
    eps = ad.finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)
