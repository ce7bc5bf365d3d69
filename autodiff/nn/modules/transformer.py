"""Multi-head attention and the Transformer's layers. Here a bool mask is true where attention is forbidden."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

from autodiff.functions.creation import arange
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import cat, pad_dim
from autodiff.nn import functional as F
from autodiff.nn import init
from autodiff.nn.functional.arguments import narrowed, require_choice, require_shape
from autodiff.nn.functional.attention import attention_weights
from autodiff.nn.modules.activation import Dropout
from autodiff.nn.modules.container import ModuleList
from autodiff.nn.modules.linear import Linear
from autodiff.nn.modules.module import Module
from autodiff.nn.modules.normalization import LayerNorm
from autodiff.nn.modules.utils import new_parameter
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, DTypeError, ShapeError

Mask = Tensor | None
Activation = str | Callable[[Tensor], Tensor]


def _additive(mask: Tensor) -> Tensor:
    if mask.dtype is dtypes.bool:
        return where(mask, -math.inf, 0.0)
    if not mask.dtype.is_floating_point:
        raise DTypeError(f"an attention mask must be bool or floating, not a {mask.layout}; convert it with .bool()")
    return mask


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
            attn_mask = _future(q.shape[1], k.shape[1], q.device)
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
            mask = _additive(attn_mask.unflatten(0, (batch, self.num_heads)) if by_head else attn_mask)
        if padding is not None:
            padding = _additive(padding).reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        return mask

    def _with_extra_keys(self, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Mask]:
        keys = k.shape[1]
        if self.bias_k is not None:
            k, v = (cat([x, bias.expand(x.shape[0], 1, -1)], 1) for x, bias in ((k, self.bias_k), (v, self.bias_v)))
        if self.add_zero_attn:
            k, v = pad_dim(k, 1, 0, 1), pad_dim(v, 1, 0, 1)
        return k, v, None if mask is None else pad_dim(mask, mask.ndim - 1, 0, k.shape[1] - keys)


def _future(queries: int, keys: int, device: DeviceLike | None) -> Tensor:
    return arange(keys, device=device) > arange(queries, device=device).unsqueeze(1)


class _TransformerLayer(Module):
    """Attention blocks and then a feed-forward block, each with a residual connection, a norm and dropout."""

    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            self.add_module(name, MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **common))
        self.linear1 = Linear(d_model, dim_feedforward, **common)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **common)
        blocks = range(1, len(self._attentions) + 2)
        for number in blocks:
            self.add_module(f"norm{number}", LayerNorm(d_model, layer_norm_eps, **common))
        for number in blocks:
            self.add_module(f"dropout{number}", Dropout(dropout))
        if isinstance(activation, str):
            require_choice("activation", activation, ("relu", "gelu"))
        self.activation = getattr(F, activation) if isinstance(activation, str) else activation
        self.norm_first = norm_first

    def _residual(self, x: Tensor, norm: Module, dropout: Module, block: Callable[[Tensor], Tensor]) -> Tensor:
        return x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _attending(
    attention: Module, memory: Tensor | None, mask: Mask, padding: Mask, is_causal: bool
) -> Callable[[Tensor], Tensor]:
    """A block that attends to `memory`, or without one to its own input."""

    def block(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        return attention(
            x, source, source, attn_mask=mask, key_padding_mask=padding, need_weights=False, is_causal=is_causal
        )[0]

    return block


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention, then a feed-forward network."""

    _attentions = ("self_attn",)

    def forward(
        self, src: Tensor, src_mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool = False
    ) -> Tensor:
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = self._residual(src, self.norm1, self.dropout1, attend)
        return self._residual(x, self.norm2, self.dropout2, self._feed_forward)


class TransformerDecoderLayer(_TransformerLayer):
    """Self-attention, attention to the encoder's output, then a feed-forward network."""

    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        attend = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        recall = _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        x = self._residual(tgt, self.norm1, self.dropout1, attend)
        x = self._residual(x, self.norm2, self.dropout2, recall)
        return self._residual(x, self.norm3, self.dropout3, self._feed_forward)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _through(self, x: Tensor, *args: Any, **options: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **options)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of an encoder layer, and then `norm`. The last two arguments are PyTorch's hints about speed."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self, src: Tensor, mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool | None = None
    ) -> Tensor:
        return self._through(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))


class TransformerDecoder(_Stack):
    """Copies of a decoder layer, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        return self._through(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder and a decoder."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = F.relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        def build(stack: Callable[..., Module], kind: type[_TransformerLayer], count: int) -> Module:
            layer = kind(
                d_model,
                nhead,
                dim_feedforward,
                dropout,
                activation,
                layer_norm_eps,
                batch_first,
                norm_first,
                bias,
                device,
                dtype,
            )
            return stack(layer, count, LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype))

        if custom_encoder is None:
            custom_encoder = build(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        if custom_decoder is None:
            custom_decoder = build(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: DeviceLike | None = None, dtype: DType | None = None
    ) -> Tensor:
        """The causal mask: -inf above the diagonal, and zero elsewhere."""
        return _additive(_future(sz, sz, device)).to(dtype)
