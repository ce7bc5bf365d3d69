"""Multi-head attention. Here a bool mask is true where attention is forbidden."""

from __future__ import annotations

from autodiff.nn import init
from autodiff.nn.checks import require_flag
from autodiff.nn.functional.attention import Mask
from autodiff.nn.functional.multi_head import MultiHead, returned_weights
from autodiff.nn.modules.linear import Linear
from autodiff.nn.modules.module import Module
from autodiff.nn.modules.utils import new_parameter
from autodiff.tensor_class import Tensor
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError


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
        if not type(need_weights) is type(average_attn_weights) is type(is_causal) is bool:
            require_flag("need_weights", need_weights)
            require_flag("average_attn_weights", average_attn_weights)
            require_flag("is_causal", is_causal)
        joint = self.in_proj_weight
        heads = MultiHead(
            self.num_heads,
            (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if joint is None else joint,
            self.in_proj_bias,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout if self.training else 0.0,
            self.out_proj.weight,
            self.out_proj.bias,
            self.batch_first,
        )
        output, weights = heads.attend(query, key, value, key_padding_mask, attn_mask, is_causal, need_weights)
        return output, returned_weights(weights, output, average_attn_weights) if need_weights else None
