"""Sums, means and maxima of bags of embeddings."""

from __future__ import annotations

from typing import Any

from autodiff.functions.arguments import require
from autodiff.functions.creation import arange
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import pad_dim
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.arguments import narrowed, require_choice, require_shape, widened
from autodiff.nn.functional.vectors import embedding, padding_row
from autodiff.nn.mistakes import takes_tensors
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, ShapeError

MODES = ("sum", "mean", "max")


@takes_tensors
@checks_settings
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum, mean or maximum of the rows of `weight` that each bag names. An empty bag gives zeros.

    The bags are the rows of a matrix, or the stretches of a vector that start at `offsets`. `padding_idx` is left out.
    """
    require_choice("embedding_bag: mode", mode, MODES)
    if per_sample_weights is not None and mode != "sum":
        raise ArgumentError(f"embedding_bag: per_sample_weights needs mode='sum', not {mode!r}")
    require_shape("embedding_bag", "per_sample_weights", per_sample_weights, input.shape)
    if (input.ndim, None if offsets is None else offsets.ndim) not in ((2, None), (1, 1)):
        raise ShapeError(
            "embedding_bag takes a matrix of indices without offsets, or a vector with a vector of offsets; "
            f"got a {input.layout} with {'none' if offsets is None else offsets.layout}"
        )
    if offsets is not None and include_last_offset and not len(offsets):
        raise ShapeError("embedding_bag: with include_last_offset there must be at least one offset")
    if offsets is not None:
        offsets = offsets.to(weight.device)
        problem = f"embedding_bag: offsets must start at 0, never fall, and stay within the {len(input)} indices"
        require(_is_ordered(offsets, len(input)), problem)
    padding = -1 if padding_idx is None else padding_row(padding_idx, len(weight))
    pooling = (per_sample_weights, offsets, bool(include_last_offset), padding, mode)
    if max_norm is None and not (scale_grad_by_freq or sparse):
        return _looked_up_and_pooled(input, weight, padding_idx, *pooling)
    rows = embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    return _pooled(input, rows, *pooling)


@composite()
def _is_ordered(offsets: Tensor, size: int) -> Tensor:
    rises = (offsets >= pad_dim(offsets, 0, 1, 0)[:-1]) & (offsets <= size)
    return rises & ((offsets == 0) | (arange(len(offsets), device=offsets.device) > 0))


@composite()
def _looked_up_and_pooled(input: Tensor, weight: Tensor, padding_idx: int | None, *pooling: Any) -> Tensor:
    """The look-up and the pooling as one composite, so that its plan never stores the rows that are looked up."""
    return _pooled(input, embedding(input, weight, padding_idx), *pooling)


@composite()
def _pooled(
    input: Tensor, found: Tensor, scales: Tensor | None, offsets: Tensor | None, has_end: bool, padding: int, mode: str
) -> Tensor:
    rows, counted = widened(found, "embedding_bag"), input.to(found.device) != padding
    if scales is not None:
        rows = rows * scales.to(rows.dtype).unsqueeze(-1)
    if offsets is None:
        return narrowed(_pooled_rows(rows, counted.unsqueeze(2), mode), found)
    return narrowed(_pooled_stretches(rows, counted, offsets, has_end, mode), found)


def _pooled_rows(rows: Tensor, counted: Tensor, mode: str) -> Tensor:
    if mode == "max" and rows.shape[1]:
        return where(counted.any(1), where(counted, rows, rows.dtype.limits[0]).max(1).values, 0)
    total = where(counted, rows, 0).sum(1)
    return total / counted.sum(1).clamp_min(1) if mode == "mean" else total


def _pooled_stretches(rows: Tensor, counted: Tensor, offsets: Tensor, has_end: bool, mode: str) -> Tensor:
    """Rows that belong to no bag go to a spare one at the end, which is dropped."""
    size, count = len(rows), len(offsets) - has_end
    starts = offsets.new_zeros(size + 1).index_add(0, offsets, offsets.new_ones(len(offsets)))
    bags = starts[:size].cumsum(0) - 1
    bags = where(counted & (bags >= 0), bags, count)
    if mode == "max":
        return _greatest(rows, bags.unsqueeze(1).expand(rows.shape), count)
    total = rows.new_zeros(count + 1, rows.shape[1]).index_add(0, bags, rows)[:count]
    if mode == "sum":
        return total
    return total / bags.new_zeros(count + 1).index_add(0, bags, bags.new_ones(size))[:count, None].clamp_min(1)


def _greatest(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """Of equal maxima, the first takes the gradient. An empty bag picks a row of zeros after the last."""
    values, (size, width) = rows.detach(), rows.shape
    peaks = values.new_zeros(count + 1, width).scatter_reduce(0, bags, values, "amax", include_self=False)
    is_peak = (values == peaks.gather(0, bags)) | (values != values)
    places = where(is_peak, arange(size, device=rows.device).unsqueeze(1), size)
    first = places.new_full(peaks.shape, size).scatter_reduce(0, bags, places, "amin")
    return pad_dim(rows, 0, 0, 1).gather(0, first[:count])
