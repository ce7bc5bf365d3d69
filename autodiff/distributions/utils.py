"""Helpers for writing a distribution."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import autodiff as ad
from autodiff.functions.arguments import require_floating
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.errors import ArgumentError


def broadcast_all(*values: Any) -> Sequence[Tensor]:
    """Tensors and numbers as tensors of one shape. Numbers take the first tensor's dtype and device."""
    like = next((value for value in values if isinstance(value, Tensor)), None)
    options: dict[str, Any] = {} if like is None else {"device": like.device}
    options["dtype"] = like.dtype if like is not None and like.dtype.is_floating_point else ad.get_default_dtype()
    return ad.broadcast_tensors(
        *[
            x if isinstance(x, Tensor) else ad.full((), execute.as_number(x, "a distribution"), **options)
            for x in values
        ]
    )


def lazy_property(compute: Callable[[Any], Tensor]) -> functools.cached_property[Tensor]:
    """A property that is computed once. A later reader may want its gradient, even if the first one does not."""

    @functools.wraps(compute)
    def with_gradient(self: Any) -> Tensor:
        with ad.inference_mode(False):  # unlike `enable_grad`, this also records inside inference mode
            return compute(self)

    return functools.cached_property(with_gradient)


def one_of(name: str, probs: Any, logits: Any) -> Any:
    """Whichever of `probs` and `logits` was given."""
    if (probs is None) == (logits is None):
        raise ArgumentError(f"{name}: give either probs or logits")
    return logits if probs is None else probs


def clamp_probs(probs: Tensor) -> Tensor:
    """Probabilities kept just away from 0 and 1, so that their logs are finite."""
    eps = ad.finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def inside_unit(x: Tensor) -> Tensor:
    """As `clamp_probs`, but as near to 0 as the dtype allows."""
    limits = ad.finfo(x.dtype)
    return x.clamp(limits.tiny, 1 - limits.eps)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """Finite log-probabilities, or log-odds if `is_binary`."""
    probs = clamp_probs(probs)
    return probs.log() - (-probs).log1p() if is_binary else probs.log()


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """The softmax of the last dimension, or the sigmoid if `is_binary`."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def sum_last(x: Tensor, count: int) -> Tensor:
    """The sum over the last `count` dimensions, which may be none."""
    return x.sum(tuple(range(-count, 0))) if count else x


def weighted_log(weight: Tensor, x: Tensor) -> Tensor:
    """`xlogy`, with a finite gradient where both are 0."""
    return weight * ad.where((weight == 0) & (x == 0), 1, x).log()


def open_uniform(shape: Sequence[int], like: Tensor) -> Tensor:
    """Uniform draws that are never 0 or 1, in the dtype that `like` is computed in."""
    require_floating("drawing from a distribution", like)
    dtype = like.dtype.computed
    return ad.rand(shape, dtype=dtype, device=like.device).clamp_min(ad.finfo(dtype).eps / 4)
