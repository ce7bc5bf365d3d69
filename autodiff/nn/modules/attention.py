"""Multi-head attention. Here a bool mask is true where attention is forbidden."""

from __future__ import annotations

import math

from autodiff.functions.pointwise import where
from autodiff.functions.shapes import cat, pad_dim
from autodiff.nn import functional as F
from autodiff.nn import init
from autodiff.nn.functional.arguments import narrowed, require_shape
from autodiff.nn.functional.attention import attention_weights, future_mask, require_mask_dtype
from autodiff.nn.modules.linear import Linear
from autodiff.nn.modules.module import Module
from autodiff.nn.modules.utils import new_parameter
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, ShapeError

Mask = Tensor | None


def additive_mask(mask: Tensor) -> Tensor:
    """A mask as what to add to the scores."""
    require_mask_dtype(mask)
    return where(mask, -math.inf, 0.0) if mask.dtype is dtypes.bool else mask


class MultiheadAttention(Module):
    """Attention in several heads. A call gives the output, and the attention weights or None."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ArgumentError(f"MultiheadAttention: {num_heads} heads do not divide embed_dim={embed_dim}")
        self.embed_dim, self.kdim, self.vdim = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.num_heads, self.head_dim = num_heads, embed_dim // num_heads
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        joint = self.kdim == self.vdim == embed_dim
        self.register_parameter("in_proj_weight", new_parameter((3 * embed_dim, embed_dim), device, dtype, joint))
        for letter, size in zip("qkv", (embed_dim, self.kdim, self.vdim)):
            self.register_parameter(f"{letter}_proj_weight", new_parameter((embed_dim, size), device, dtype, not joint))
        self.register_parameter("in_proj_bias", new_parameter((3 * embed_dim,), device, dtype, bias))
        for name in ("bias_k", "bias_v"):
            self.register_parameter(name, new_parameter((1, 1, embed_dim), device, dtype, add_bias_kv))
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("proj_weight"):
                init.xavier_uniform_(parameter)
            elif name.startswith("bias_"):
                init.xavier_normal_(parameter)
            elif name.endswith("bias"):
                init.zeros_(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Mask = None,
        need_weights: bool = True,
        attn_mask: Mask = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        self._check(query, key, value)
        batched = query.ndim == 3
        q, k, v = (self._batch_major(x) for x in self._project(query, key, value))
        if key_padding_mask is not None:
            require_shape("MultiheadAttention", "key_padding_mask", key_padding_mask, k.shape[1 - batched : 2])
        if is_causal and attn_mask is None:
            attn_mask = future_mask(q.shape[1], k.shape[1], q.device)
        mask = self._joined_mask(attn_mask, key_padding_mask, q.shape[0], q.shape[1], k.shape[1])
        k, v, mask = self._with_extra_keys(k, v, mask)
        q, k, v = (x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (q, k, v))
        weights = F.dropout(attention_weights(q, k, mask, False), self.dropout, self.training)
        mixed = narrowed(weights @ v.to(weights.dtype), q).transpose(1, 2)
        mixed = mixed.select(0, 0) if not batched else mixed if self.batch_first else mixed.transpose(0, 1)
        output = F.linear(mixed.flatten(-2), self.out_proj.weight, self.out_proj.bias)
        if not need_weights:
            return output, None
        weights = narrowed(weights.mean(1) if average_attn_weights else weights, q)
        return output, weights if batched else weights.select(0, 0)

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        batch = 0 if self.batch_first else 1
        if not (
            query.ndim == key.ndim in (2, 3)
            and (query.shape[-1], key.shape[-1], value.shape[-1:]) == (self.embed_dim, self.kdim, (self.vdim,))
            and key.shape[:-1] == value.shape[:-1]
            and (query.ndim == 2 or query.shape[batch] == key.shape[batch])
        ):
            order = "batch, length" if self.batch_first else "length, batch"
            raise ShapeError(
                f"MultiheadAttention takes ({order}, features) with {self.embed_dim}, {self.kdim} and {self.vdim} "
                f"features, not {query.layout}, {key.layout} and {value.layout}; check batch_first"
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        weight, bias, size = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        if weight is not None and query is key is value:
            return F.linear(query, weight, bias).split(size, -1)
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if weight is None else weight.split(size)
        return tuple(map(F.linear, (query, key, value), weights, (None,) * 3 if bias is None else bias.split(size)))

    def _batch_major(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0) if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)

    def _joined_mask(self, attn_mask: Mask, padding: Mask, batch: int, queries: int, keys: int) -> Mask:
        """What to add to the scores, (batch, head, query, key)."""
        mask = None
        if attn_mask is not None:
            by_head = attn_mask.ndim == 3
            require_shape(
                "MultiheadAttention", "attn_mask", attn_mask, (batch * self.num_heads,) * by_head + (queries, keys)
            )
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
