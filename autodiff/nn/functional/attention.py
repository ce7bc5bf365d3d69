"""Scaled dot-product attention.

A GPU has a kernel template for it, which never stores the weights. Elsewhere a long context is taken a block of queries
at a time, and backward computes each block's weights again. Either way memory grows with the context and not with its
square, and causal attention skips most of the keys that a query may not see.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.autograd import templates
from autodiff.autograd.checkpointing import checkpointed
from autodiff.functions.creation import arange
from autodiff.functions.generator import random_bits
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import cat
from autodiff.functions.shapes.strides import unexpanded
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.arguments import narrowed, require_probability, widened
from autodiff.nn.functional.dropouts import dropout
from autodiff.tape.composites import composite
from autodiff.tape.modes import mode
from autodiff.tensor_class import Tensor
from dispatch import dtypes, execute
from dispatch.devices import Device, DeviceLike
from dispatch.errors import DTypeError, ShapeError
from dispatch.layout import Shape, broadcast_shapes, ceil_div, round_up
from dispatch.primitives.templates import (
    HASH_FACTORS,
    HASH_SHIFT,
    AttentionSettings,
    attention,
    attention_gradient,
    least_kept,
)

Mask = Tensor | None
Seeds = Sequence[Tensor]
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


def attended(q: Tensor, k: Tensor, v: Tensor, mask: Mask, p: float, is_causal: bool, scale: float | None) -> Tensor:
    """Attention's output, in the operands' dtype or a wider one."""
    if _is_exported():
        return attention_dropout(attention_weights(q, k, mask, is_causal, scale), p) @ widened(v, "attention")
    scores = *broadcast_shapes(q.shape[:-2], k.shape[:-2], operation="attention"), q.shape[-2], k.shape[-2]
    seeds = _seeds(scores, p, q.device)
    if mask is not None:
        _check_mask(mask, scores)
    compute = _fused if _has_template(q, k, v, mask, p, scale) else _decomposed
    return compute(q, k, v, mask, seeds, p, is_causal, scale)


def _fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, seeds: Seeds, p: float, is_causal: bool, scale: float | None
) -> Tensor:
    batch = broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2], operation="attention")
    if mask is not None:  # a single number may come from the CPU
        mask = mask.detach() if mask.ndim else mask.detach().to(q.device)
    q, k, v, mask = _kept(q, k, v, mask)
    q, k, v = (x if x.shape[:-2] == batch else x.expand(*batch, *x.shape[-2:]) for x in (q, k, v))
    mask = mask if mask is None else mask.expand(*batch, q.shape[-2], k.shape[-2])
    settings = AttentionSettings(
        bool(is_causal), float(q.shape[-1] ** -0.5 if scale is None else scale), mask is not None, float(p)
    )
    return templates.run("attention", _InOneKernel(settings), (q, k, v, mask, *(x.expand(*batch, -1) for x in seeds)))


def _is_exported() -> bool:
    capture = execute.graph_capture()
    return capture is not None and capture.has_symbolic_sizes


def _has_template(q: Tensor, k: Tensor, v: Tensor, mask: Mask, p: float, scale: float | None) -> bool:
    """Whether the fused kernel serves this call. It gives no gradient for a mask, which is as large as the weights."""
    learns_mask = mode.enabled and mask is not None and mask.requires_grad
    is_plain = q.dtype is k.dtype is v.dtype and p < 1 and not isinstance(scale, Tensor) and not learns_mask
    is_empty = 0 in q.shape + k.shape + v.shape
    return is_plain and not is_empty and templates.is_offered(attention, q, q.shape[-1], v.shape[-1])


class _InOneKernel(NamedTuple):
    """Takes the query, the key, the value, a mask or None, and any seeds, all with one batch shape."""

    settings: AttentionSettings

    def forward(self, operands: Sequence[Any]) -> tuple[Tensor, Tensor]:
        packed = execute.run(attention, [x for x in operands if x is not None], (self.settings,))
        output, dtype = _unpacked(packed, operands)[0], operands[0].dtype
        if output.ndim > 3 and output.dtype is not dtype:
            # A plan stores this cast. With the heads side by side, the projection that follows can go to cuBLAS.
            output = execute.copy(output.transpose(-3, -2), dtype).transpose(-3, -2)
        return execute.copy(output, dtype), packed

    def backward(self, operands: Sequence[Any], saved: Tensor, g: Tensor, positions: list[int]) -> list[Tensor]:
        output, shift, inverse = _unpacked(saved, operands)
        given = [*operands[:3], g, shift, inverse, (output * g).sum(-1), *(x for x in operands[3:] if x is not None)]
        return [execute.run(attention_gradient, given, (self.settings, position)) for position in positions]

    def decomposed(self, operands: Sequence[Any]) -> Tensor:
        (q, k, v, mask, *seeds), (is_causal, scale, _, p) = operands, self.settings
        return narrowed(_decomposed(q, k, v, mask, seeds, p, is_causal, scale), q)


def _unpacked(packed: Tensor, operands: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor]:
    queries, channels = operands[0].shape[:-1], operands[2].shape[-1]
    output, shift, inverse = packed.split([n * math.prod(queries) for n in (channels, 1, 1)])
    return output.reshape(*queries, channels), shift.reshape(queries), inverse.reshape(queries)


def attention_dropout(weights: Tensor, p: float) -> Tensor:
    """Dropout of attention's weights."""
    return dropout(weights, p) if _is_exported() else _dropped(weights, _seeds(weights.shape, p, weights.device), p)


def _seeds(scores: Shape, p: float, device: Device) -> Seeds:
    """Random bits for each query and each key. A kernel hashes the pair, which is far faster than a random draw."""
    require_probability("the dropout probability", p)
    *batch, queries, keys = scores
    return random_bits((*batch, queries + keys), device).split([queries, keys], -1) if p else ()


def _dropped(weights: Tensor, seeds: Seeds, p: float) -> Tensor:
    if not seeds or p == 1:
        return weights * 0 if seeds else weights
    bits = (seeds[0].unsqueeze(-1) ^ seeds[1].unsqueeze(-2)) * HASH_FACTORS[0]
    kept = (bits ^ (bits >> HASH_SHIFT)) * HASH_FACTORS[1] >= least_kept(p)
    return weights * kept * (1 / (1 - p))


def _decomposed(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, seeds: Seeds, p: float, is_causal: bool, scale: float | None
) -> Tensor:
    """Attention by matmuls and a softmax, in at least float32. A long context is computed in blocks."""
    queries, keys = q.shape[-2], k.shape[-2]
    if queries <= _BLOCK or keys <= _LONG:
        return _dropped(attention_weights(q, k, mask, is_causal, scale), seeds, p) @ widened(v, "attention")
    q, k, v = (widened(x, "attention") for x in (q, k, v))
    if mask is not None:
        mask = mask.reshape((1,) * (2 - mask.ndim) + mask.shape)
    q, k, v, mask = _kept(q, k, v, mask)
    # As data, and not an `arange`, so that a block's kernels do not depend on where it starts.
    positions = execute.from_host(np.arange(max(queries, keys), dtype=np.int32), q.device) if is_causal else None
    granule = round_up(ceil_div(min(queries, keys), _CAUSAL_LENGTHS), _BLOCK)
    blocks = []
    for start in range(0, queries, _BLOCK):
        rows = slice(start, min(start + _BLOCK, queries))
        seen = slice(min(round_up(rows.stop, granule), keys) if is_causal else keys)
        part = None if mask is None else mask[..., rows if mask.shape[-2] > 1 else slice(None), seen]
        order = None if positions is None else (positions[rows, None], positions[seen])
        own_seeds = tuple(x[..., span] for x, span in zip(seeds, (rows, seen)))
        operands = q[..., rows, :], k[..., seen, :], v[..., seen, :], part, order, own_seeds, p, scale
        execute.fence()  # or a GPU's plan would start all the blocks at once
        blocks.append(checkpointed(_block, operands, {}))
    return cat(blocks, -2)


def _kept(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Tensor, Mask]:
    """Copies of the operands, since the caller may change them before backward reads them. A plan drops the copies."""
    if not mode.enabled:
        return q, k, v, mask
    if mask is not None:  # a constant that is expanded stays as small as it was
        mask = (mask if mask.requires_grad else unexpanded(mask)).clone()
    return q.clone(), k.clone(), v.clone(), mask


@composite()
def _block(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    order: tuple[Tensor, Tensor] | None,
    seeds: Seeds,
    p: float,
    scale: float | None,
) -> Tensor:
    """Attention for one block of queries. If it is causal, `order` holds the positions of the queries and keys."""
    if order is not None:
        allowed = order[1] <= order[0]
        mask = allowed if mask is None else where(allowed, mask, False if mask.dtype is dtypes.bool else -math.inf)
    return _dropped(attention_weights(q, k, mask, False, scale), seeds, p) @ v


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
    return narrowed(attended(query, key, value, attn_mask, dropout_p, is_causal, scale), query)
