"""Scaled dot-product attention."""

from __future__ import annotations

import math

from autodiff.autograd.composites import composite
from autodiff.functions.creation import arange
from autodiff.functions.pointwise import where
from autodiff.nn.functional.arguments import narrowed, widened
from autodiff.nn.functional.dropouts import dropout
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.devices import DeviceLike
from dispatch.errors import DTypeError, ShapeError
from dispatch.layout import broadcast_shapes


def future_mask(queries: int, keys: int, device: DeviceLike | None) -> Tensor:
    """True where a key comes after its query, which causal attention forbids."""
    return arange(keys, device=device) > arange(queries, device=device).unsqueeze(1)


def require_mask_dtype(mask: Tensor) -> None:
    if mask.dtype is not dtypes.bool and not mask.dtype.is_floating_point:
        raise DTypeError(f"attention: a mask must be bool or floating, not a {mask.layout}; convert it with .bool()")


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    if broadcast_shapes(scores.shape, mask.shape, operation="attention's mask") != scores.shape:
        raise ShapeError(f"attention: a mask {mask.layout} is larger than the scores, {list(scores.shape)}")
    require_mask_dtype(mask)
    if mask.dtype is dtypes.bool:
        return where(mask, scores, -math.inf)
    return scores + mask.to(scores.dtype)


@composite()
def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None = None
) -> Tensor:
    """How much each query attends to each key, in at least float32. A query with no key allowed gets zeros."""
    scores = widened(query, "attention") @ widened(key, "attention").mT
    scores = scores * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    queries, keys = scores.shape[-2:]
    if keys == 0:
        return scores
    if is_causal:
        scores = where(future_mask(queries, keys, scores.device), -math.inf, scores)
    if mask is None:
        return scores.softmax(-1)
    scores = _masked(scores, mask)
    no_keys = scores.detach().amax(-1, True) == -math.inf
    return where(no_keys, 0, where(no_keys, 0, scores).softmax(-1))


def _shared_heads(x: Tensor, heads: int) -> Tensor:
    *batch, own, length, width = x.shape
    if heads % own:
        raise ShapeError(f"attention: the {own} heads of a {x.layout} do not divide the query's {heads}")
    return x.unsqueeze(-3).expand(*batch, own, heads // own, length, width).flatten(-4, -3)


@composite()
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale) @ value`. A bool mask is true where allowed, and a floating one is added."""
    least = 3 if enable_gqa else 2
    if min(query.ndim, key.ndim, value.ndim) < least or (key.shape[-1], key.shape[-2]) != (
        query.shape[-1],
        value.shape[-2],
    ):
        raise ShapeError(
            "attention takes a query (..., L, E), a key (..., S, E) and a value (..., S, V), "
            f"not {query.layout}, {key.layout} and {value.layout}"
        )
    if not query.dtype is key.dtype is value.dtype:
        raise DTypeError(f"attention: {query.layout}, {key.layout} and {value.layout} need one dtype; use .to(dtype)")
    if enable_gqa:
        key, value = _shared_heads(key, query.shape[-3]), _shared_heads(value, query.shape[-3])
    weights = dropout(attention_weights(query, key, attn_mask, is_causal, scale), dropout_p)
    return narrowed(weights @ widened(value, "attention"), query)
