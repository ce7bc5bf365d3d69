"""Scaled dot-product attention, and multi-head attention around it.

A long context is taken a block of queries at a time, and backward computes each block's weights again. Memory then
grows with the context and not with its square, and a causal block skips most of the keys that it may not see.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from autodiff.autograd.checkpointing import checkpointed
from autodiff.functions.autocasting import follow_autocast
from autodiff.functions.creation import arange
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import cat, pad_dim
from autodiff.functions.shapes.strides import unexpanded
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.arguments import narrowed, require_shape, widened
from autodiff.nn.functional.dropouts import dropout
from autodiff.nn.functional.vectors import linear
from autodiff.tape.composites import composite
from autodiff.tape.modes import mode
from autodiff.tensor_class import Tensor
from dispatch import dtypes, execute
from dispatch.devices import DeviceLike
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.layout import broadcast_shapes, ceil_div, round_up

Mask = Tensor | None
_NAME = "multi-head attention"
_BLOCK, _LONG = 256, 512  # queries; keys
_CAUSAL_LENGTHS = 4  # the blocks see only so many different numbers of keys, since each needs kernels of its own


def future_mask(queries: int, keys: int, device: DeviceLike | None) -> Tensor:
    """True where a key comes after its query, which causal attention forbids."""
    return arange(keys, device=device) > arange(queries, device=device).unsqueeze(1)


def require_mask_dtype(mask: Tensor) -> None:
    if mask.dtype is not dtypes.bool and not mask.dtype.is_floating_point:
        raise DTypeError(f"attention: a mask must be bool or floating, not a {mask.layout}; convert it with .bool()")


def _check_mask(mask: Tensor, scores: tuple[int, ...]) -> None:
    if broadcast_shapes(scores, mask.shape, operation="attention's mask") != scores:
        raise ShapeError(f"attention: a mask {mask.layout} is larger than the scores, {list(scores)}")
    require_mask_dtype(mask)


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    _check_mask(mask, scores.shape)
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


def _attended(q: Tensor, k: Tensor, v: Tensor, mask: Mask, p: float, is_causal: bool, scale: float | None) -> Tensor:
    """Attention's output, in at least float32. A long context is computed in blocks."""
    capture = execute.graph_capture()
    if q.shape[-2] <= _BLOCK or k.shape[-2] <= _LONG or (capture is not None and capture.has_symbolic_sizes):
        return dropout(attention_weights(q, k, mask, is_causal, scale), p) @ widened(v, "attention")
    q, k, v = (widened(x, "attention") for x in (q, k, v))
    return _in_blocks(q, k, v, mask, p, is_causal, scale)


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Mask, p: float, is_causal: bool, scale: float | None) -> Tensor:
    queries, keys = q.shape[-2], k.shape[-2]
    if mask is not None:
        _check_mask(mask, (*broadcast_shapes(q.shape[:-2], k.shape[:-2], operation="attention"), queries, keys))
        mask = mask.reshape((1,) * (2 - mask.ndim) + mask.shape)
    if mode.enabled:  # backward reads them again, by when the caller may have changed them; a plan drops the copies
        q, k, v, mask = q.clone(), k.clone(), v.clone(), None if mask is None else _copied(mask)
    # As data, and not an `arange`, so that a block's kernels do not depend on where it starts.
    positions = execute.from_host(np.arange(max(queries, keys), dtype=np.int32), q.device) if is_causal else None
    granule = round_up(ceil_div(min(queries, keys), _CAUSAL_LENGTHS), _BLOCK)
    blocks = []
    for start in range(0, queries, _BLOCK):
        rows = slice(start, min(start + _BLOCK, queries))
        seen = slice(min(round_up(rows.stop, granule), keys) if is_causal else keys)
        part = None if mask is None else mask[..., rows if mask.shape[-2] > 1 else slice(None), seen]
        order = None if positions is None else (positions[rows, None], positions[seen])
        operands = q[..., rows, :], k[..., seen, :], v[..., seen, :], part, order, p, scale
        execute.fence()  # or a GPU's plan would start all the blocks at once
        blocks.append(checkpointed(_block, operands, {}))
    return cat(blocks, -2)


def _copied(mask: Tensor) -> Tensor:
    """A constant that is expanded stays as small as it was."""
    return (mask if mask.requires_grad else unexpanded(mask)).clone()


@composite()
def _block(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, order: tuple[Tensor, Tensor] | None, p: float, scale: float | None
) -> Tensor:
    """Causal attention has the positions of the queries and of the keys in `order`."""
    if order is not None:
        allowed = order[1] <= order[0]
        mask = allowed if mask is None else where(allowed, mask, False if mask.dtype is dtypes.bool else -math.inf)
    return dropout(attention_weights(q, k, mask, False, scale), p) @ v


def _shared_heads(x: Tensor, heads: int) -> Tensor:
    *batch, own, length, width = x.shape
    if heads % own:
        raise ShapeError(f"attention: the {own} heads of a {x.layout} do not divide the query's {heads}")
    return x.unsqueeze(-3).expand(*batch, own, heads // own, length, width).flatten(-4, -3)


@composite()
@checks_settings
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
    return narrowed(_attended(query, key, value, attn_mask, dropout_p, is_causal, scale), query)


def additive_mask(mask: Tensor) -> Tensor:
    """A mask that is true where attention is forbidden, as what to add to the scores."""
    require_mask_dtype(mask)
    return where(mask, -math.inf, 0.0) if mask.dtype is dtypes.bool else mask


class MultiHead(NamedTuple):
    """The weights and settings of multi-head attention."""

    num_heads: int
    in_weight: Tensor | tuple[Tensor, ...]  # for the query, the key and the value, in one matrix or three
    in_bias: Tensor | None
    bias_k: Any
    bias_v: Any
    add_zero_attn: bool
    dropout_p: float
    out_weight: Tensor
    out_bias: Tensor | None
    batch_first: bool = False
    static: tuple[Tensor | None, Tensor | None] = (None, None)  # keys and values that take the projected ones' place

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        padding: Mask,
        attn_mask: Mask,
        is_causal: bool,
        need_weights: bool,
    ) -> tuple[Tensor, Any]:
        """The output, and the weights (batch, head, query, key) or None."""
        self._check(query, key, value)
        batched = query.ndim == 3
        q, k, v = (self._batch_major(x) for x in self._project(query, key, value))
        k, v = map(self._replaced, (k, v), self.static)
        require_shape(_NAME, "key_padding_mask", padding, k.shape[1 - batched : 2])
        if is_causal and attn_mask is None:
            attn_mask = future_mask(q.shape[1], k.shape[1], q.device)
        mask = self._joined_mask(attn_mask, padding, q.shape[0], q.shape[1], k.shape[1])
        k, v, mask = self._with_extra_keys(k, v, mask)
        head_shape = (self.num_heads, q.shape[2] // self.num_heads)
        q, k, v = (x.unflatten(2, head_shape).transpose(1, 2) for x in (q, k, v))
        if need_weights:
            weights = dropout(attention_weights(q, k, mask, False), self.dropout_p)
            mixed = weights @ widened(v, "attention")
        else:
            weights, mixed = None, _attended(q, k, v, mask, self.dropout_p, False, None)
        mixed = narrowed(mixed, q).transpose(1, 2)
        mixed = mixed.select(0, 0) if not batched else mixed if self.batch_first else mixed.transpose(0, 1)
        return linear(mixed.flatten(-2), self.out_weight, self.out_bias), weights

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        batch, weight = 0 if self.batch_first else 1, self.in_weight
        widths = (weight.shape[1],) * 3 if isinstance(weight, Tensor) else tuple([x.shape[1] for x in weight])
        if not (
            query.ndim == key.ndim == value.ndim in (2, 3)
            and (query.shape[-1], key.shape[-1], value.shape[-1]) == widths
            and key.shape[:-1] == value.shape[:-1]
            and (query.ndim == 2 or query.shape[batch] == key.shape[batch])
        ):
            order = "batch, length" if self.batch_first else "length, batch"
            raise ShapeError(
                f"{_NAME} takes ({order}, features) with {widths[0]}, {widths[1]} and {widths[2]} features, "
                f"not {query.layout}, {key.layout} and {value.layout}; check batch_first"
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        weight, bias, size = self.in_weight, self.in_bias, query.shape[-1]
        if isinstance(weight, Tensor) and query is key is value:
            return linear(query, weight, bias).split(size, -1)
        weights = weight.split(size) if isinstance(weight, Tensor) else weight
        return tuple(map(linear, (query, key, value), weights, (None,) * 3 if bias is None else bias.split(size)))

    def _replaced(self, projected: Tensor, static: Tensor | None) -> Tensor:
        if static is None:
            return projected
        batch, _, width = projected.shape
        shape = (batch * self.num_heads, static.size(1), width // self.num_heads)
        require_shape(_NAME, "static_k and static_v", static, shape)
        return static.unflatten(0, (batch, self.num_heads)).transpose(1, 2).flatten(2)

    def _batch_major(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0) if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)

    def _joined_mask(self, attn_mask: Mask, padding: Mask, batch: int, queries: int, keys: int) -> Mask:
        """What to add to the scores, (batch, head, query, key)."""
        mask = None
        if attn_mask is not None:
            by_head = attn_mask.ndim == 3
            require_shape(_NAME, "attn_mask", attn_mask, (batch * self.num_heads,) * by_head + (queries, keys))
            mask = additive_mask(attn_mask.unflatten(0, (batch, self.num_heads)) if by_head else attn_mask)
        if padding is not None:
            padding = additive_mask(padding).reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        return mask

    def _with_extra_keys(self, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Mask]:
        keys = k.shape[1]
        if self.bias_k is not None:
            k, v = (cat([x, bias.expand(x.shape[0], 1, -1)], 1) for x, bias in ((k, self.bias_k), (v, self.bias_v)))
        if self.add_zero_attn:
            k, v = pad_dim(k, 1, 0, 1), pad_dim(v, 1, 0, 1)
        return k, v, None if mask is None else pad_dim(mask, mask.ndim - 1, 0, k.shape[1] - keys)


def returned_weights(weights: Tensor, output: Tensor, average: bool) -> Tensor:
    """The weights of `MultiHead.attend` as callers get them."""
    weights = narrowed(weights.mean(1) if average else weights, output)
    return weights if output.ndim == 3 else weights.select(0, 0)


@checks_settings
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Mask = None,
    need_weights: bool = True,
    attn_mask: Mask = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`MultiheadAttention` of (length, batch, features). A bool mask is true where attention is forbidden."""
    size = embed_dim_to_check
    if query.size(-1) != size or num_heads < 1 or size % num_heads:
        raise ShapeError(f"{_NAME}: a {query.layout} must have {size} features, which {num_heads} heads must divide")
    if (bias_k is None) != (bias_v is None) or not (bias_k is None or static_k is static_v is None):
        raise ArgumentError(f"{_NAME}: bias_k and bias_v come together, and not with static_k or static_v")
    given: Any = (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else (in_proj_weight,)
    if any(x is None or x.ndim != 2 or len(x) * len(given) != 3 * size for x in given):
        raise ShapeError(
            f"{_NAME} needs an in_proj_weight of {3 * size} rows, or with use_separate_proj_weight a q_proj_weight, "
            f"a k_proj_weight and a v_proj_weight of {size}"
        )
    require_shape(_NAME, "in_proj_bias", in_proj_bias, (3 * size,))
    inner = (
        in_proj_bias,
        bias_k,
        bias_v,
        add_zero_attn,
        dropout_p if training else 0.0,
        out_proj_weight,
        out_proj_bias,
    )
    heads = MultiHead(num_heads, given if use_separate_proj_weight else given[0], *inner, static=(static_k, static_v))
    output, weights = heads.attend(query, key, value, key_padding_mask, attn_mask, is_causal, need_weights)
    return output, returned_weights(weights, output, average_attn_weights) if need_weights else None


follow_autocast(MultiHead)
