"""Multi-head attention: the projections, masks and extra keys around `attention`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from autodiff.functions.autocasting import follow_autocast
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import cat, pad_dim
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.arguments import narrowed, require_shape, widened
from autodiff.nn.functional.attention import (
    Mask,
    attended,
    attention_dropout,
    attention_weights,
    future_mask,
    require_mask_dtype,
)
from autodiff.nn.functional.vectors import linear
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.errors import ArgumentError, ShapeError

_NAME = "multi-head attention"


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
        is_causal = is_causal and attn_mask is None
        if is_causal and (self.bias_k is not None or self.add_zero_attn):  # every query sees those extra keys
            is_causal, attn_mask = False, future_mask(q.shape[1], k.shape[1], q.device)
        mask = self._joined_mask(attn_mask, padding, q.shape[0], q.shape[1], k.shape[1])
        k, v, mask = self._with_extra_keys(k, v, mask)
        head_shape = (self.num_heads, q.shape[2] // self.num_heads)
        q, k, v = (x.unflatten(2, head_shape).transpose(1, 2) for x in (q, k, v))
        if need_weights:
            weights = attention_dropout(attention_weights(q, k, mask, is_causal), self.dropout_p)
            mixed = weights @ widened(v, "attention")
        else:
            weights, mixed = None, attended(q, k, v, mask, self.dropout_p, is_causal, None)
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
