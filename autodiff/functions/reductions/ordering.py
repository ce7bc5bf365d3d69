"""Sorting, order statistics and searching."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from autodiff.functions.arguments import (
    as_dims,
    as_int,
    require,
    require_floating,
    require_ndim,
    require_tensors,
)
from autodiff.functions.creation import arange, tensor
from autodiff.functions.decorators import keywords
from autodiff.functions.pointwise import where
from autodiff.functions.pointwise.forms import promoted
from autodiff.functions.reductions.extremes import Selection, share_among_ties
from autodiff.functions.reductions.totals import dropped
from autodiff.functions.shapes import pad_dim
from autodiff.tape.composites import composite
from autodiff.tape.record import apply
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.errors import ArgumentError, IndexingError, ShapeError
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.functions.arguments import Operand
    from autodiff.tensor_class import Tensor


_SMALLEST_BLOCK = 6  # below it, the passes over blocks cost more than sorting less saves


def _order(input: Tensor, dim: int, descending: bool) -> Tensor:
    rows = input.detach().transpose(dim, -1)
    if not rows.ndim:
        return rows.new_zeros((), dtype=dtypes.int64)
    if not descending:
        return apply(P.argsort, (rows,)).transpose(dim, -1)
    # Reversing both before and after leaves ties in their first order.
    return (rows.shape[-1] - 1 - apply(P.argsort, (rows.flip(-1),)).flip(-1)).transpose(dim, -1)


def _selected(input: Tensor, dim: int, indices: Tensor, keepdim: bool = True) -> Selection:
    dims, indices = as_dims(dim, input.ndim), indices.contiguous()
    values = apply(P.gather, (input, indices), dims) if dims else input.clone()
    return Selection(dropped(values, dims, keepdim), dropped(indices, dims, keepdim))


def _ranked(name: str, input: Tensor, dim: int, start: int, count: int, descending: bool = False) -> Tensor:
    """The positions of the elements with `count` ranks from `start`."""
    rows = input.detach().transpose(dim, -1)
    if min(start, count) < 0 or start + count > (rows.shape[-1] if input.ndim else 1):
        raise IndexingError(f"{name}: dimension {dim} of a {input.layout} has no element of rank {start + count}")
    if not input.ndim:
        return _order(input, dim, descending)
    return _leaders(rows, start + count, descending).narrow(-1, start, count).transpose(dim, -1)


@composite()
def _leaders(rows: Tensor, count: int, descending: bool) -> Tensor:
    """The first `count` positions of each row's stable order.

    They lie in the `count` blocks whose own best elements sort first, so only those blocks are sorted.
    """
    length = rows.shape[-1]
    size = math.isqrt(length // max(count, 1))  # which makes the two sorts equally long
    if size < _SMALLEST_BLOCK or not (count and rows.layout.size):
        return _order(rows, -1, descending).narrow(-1, 0, count)
    least, greatest = rows.dtype.limits
    last = least if descending else math.nan if rows.dtype.is_floating_point else greatest
    blocks = pad_dim(rows, rows.ndim - 1, 0, -length % size, value=last).unflatten(-1, (-1, size))
    chosen = _leaders(_block_leaders(blocks, descending), count, descending).sort().values.unsqueeze(-1)
    candidates = apply(P.gather, (blocks, chosen.expand(*chosen.shape[:-1], size)), (rows.ndim - 1,)).flatten(-2)
    places = (chosen * size + arange(size, device=rows.device)).flatten(-2)
    return apply(P.gather, (places, _leaders(candidates, count, descending)), (rows.ndim - 1,))


def _block_leaders(blocks: Tensor, descending: bool) -> Tensor:
    if descending or not blocks.dtype.is_floating_point:
        return blocks.amax(-1) if descending else blocks.amin(-1)
    is_nan = blocks.isnan()  # which counts as greatest, but would spread through `amin`
    return where(is_nan.all(-1), math.nan, where(is_nan, math.inf, blocks).amin(-1))


@keywords
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The positions that would sort `input`. It is always stable, and NaN counts as greatest."""
    return _order(input, dim, descending).contiguous()


@keywords
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Selection:
    """The elements in order, and where they came from. It is always stable, and NaN counts as greatest."""
    return _selected(input, dim, _order(input, dim, descending))


@keywords
def msort(input: Tensor) -> Tensor:
    """The elements in order along the first dimension."""
    return sort(input, 0).values


@keywords
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Selection:
    """The `k` greatest or least elements, always in order."""
    return _selected(input, dim, _ranked("topk", input, dim, 0, as_int(k), largest))


@keywords
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Selection:
    """The `k`th least element, counted from 1."""
    return _selected(input, dim, _ranked("kthvalue", input, dim, as_int(k) - 1, 1), keepdim)


def _median(input: Tensor, dim: int | None, keepdim: bool, skip_nan: bool) -> Any:
    if dim is None:
        return _overall_median(input, skip_nan) if input.layout.size else input.new_full((), math.nan)
    numbers = (~input.isnan()).sum(dim, True)
    rank = (numbers - 1).clamp_min(0) // 2
    if not skip_nan:
        rank = where(input.isnan().any(dim, True), numbers, rank)  # the first NaN, which sorts after the numbers
    return _selected(input, dim, _order(input, dim, False).gather(dim, rank), keepdim)


@composite(input=share_among_ties)
def _overall_median(input: Tensor, skip_nan: bool) -> Tensor:
    return _median(input.flatten(), 0, False, skip_nan).values


@keywords
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower middle element, or NaN if there is one; along `dim`, the values and their indices."""
    return _median(input, dim, keepdim, False)


@keywords
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`median` of all but the NaNs."""
    return _median(input, dim, keepdim, True)


@keywords
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Selection:
    """The least of the commonest elements, and its last position."""
    if not input.ndim:
        return _selected(input, dim, _order(input, dim, False))
    rows, order = sort(input.detach().transpose(dim, -1))
    run_so_far = arange(rows.shape[-1], device=rows.device) - searchsorted(rows, rows)
    return _selected(input, dim, order.gather(-1, run_so_far.argmax(-1, True)).transpose(dim, -1), keepdim)


_ROUNDINGS = {"lower": P.floor, "higher": P.ceil, "nearest": P.round}


def _at_ranks(rows: Tensor, ranks: Tensor, interpolation: str) -> Tensor:
    if interpolation in _ROUNDINGS:
        return rows.gather(-1, apply(_ROUNDINGS[interpolation], (ranks,)).long())
    if interpolation not in ("linear", "midpoint"):
        raise ArgumentError(f"quantile: {interpolation!r} is not linear, lower, higher, nearest or midpoint")
    weight = ranks - ranks.floor() if interpolation == "linear" else 0.5
    return _at_ranks(rows, ranks, "lower").lerp(_at_ranks(rows, ranks, "higher"), weight)


def _quantile(input: Tensor, q: Any, dim: int | None, keepdim: bool, interpolation: str, skip_nan: bool) -> Tensor:
    require_floating("quantile", input)
    dtype, dims, problem = input.dtype.computed, as_dims(dim, input.ndim), "quantile: q must lie between 0 and 1"
    if isinstance(q, DispatchTensor):
        require((q >= 0) & (q <= 1), problem)  # type: ignore[arg-type, operator]
    elif not 0 <= q <= 1:
        raise ArgumentError(f"{problem}, not {q}")
    shares = q.to(dtype) if hasattr(q, "to") else tensor(q, dtype, input.device)
    require_ndim("quantile's q", shares, 0, 1)
    rows = sort((input.flatten() if dim is None or not dims else input.movedim(dim, -1)).to(dtype)).values
    numbers, last = (~rows.isnan()).sum(-1, True), rows.shape[-1] - 1
    ranks = shares.flatten() * (numbers - 1).clamp_min(0)
    result = _at_ranks(rows, ranks if skip_nan else where(numbers > last, ranks, last), interpolation)
    kept = [1 if d in dims else n for d, n in enumerate(input.shape) if keepdim or d not in dims]
    return result.movedim(-1, 0).reshape((*shares.shape, *kept)).to(input.dtype)


@keywords
def quantile(
    input: Tensor, q: Operand, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The values below which the shares `q` of the elements lie. A vector `q` adds a first dimension."""
    return _quantile(input, q, dim, keepdim, interpolation, False)


@keywords
def nanquantile(
    input: Tensor, q: Operand, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """`quantile` of all but the NaNs."""
    return _quantile(input, q, dim, keepdim, interpolation, True)


def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in the sorted last dimension: before its equals, or after them with `right`."""
    require_tensors("searchsorted", sorted_sequence)
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ArgumentError(f"searchsorted: side must be 'left' or 'right', and agree with right={right}; got {side!r}")
    require_ndim("searchsorted", sorted_sequence, 1)
    rows, values = promoted(sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter), input)
    if rows.ndim > 1 and rows.shape[:-1] != values.shape[:-1]:
        raise ShapeError(f"searchsorted: {rows.layout} and {values.layout} may differ only in the last dimension")
    passed = _binary_search(rows.detach(), values.flatten() if rows.ndim == 1 else values, right or side == "right")
    return passed.reshape(values.shape).to(dtypes.int32 if out_int32 else dtypes.int64)


@composite()
def _binary_search(rows: Tensor, wanted: Tensor, right: bool) -> Tensor:
    """A binary search for all the `wanted` values at once, in a fixed number of steps."""
    passed, length = wanted.new_zeros(wanted.shape, dtype=dtypes.int64), rows.shape[-1]
    for bit in reversed(range(length.bit_length())):
        further = (passed + (1 << bit)).clamp_max(length)
        probe = apply(P.gather, (rows, further - 1), (rows.ndim - 1,))
        passed = where(probe > wanted if right else probe >= wanted, passed, further)
    return passed


def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """The bucket that each element falls in, between sorted boundaries."""
    require_ndim("bucketize", boundaries, 1, 1)
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each element is among `test_elements`."""
    values, known = promoted(elements, test_elements)
    if not known.layout.size:
        return values.new_full(values.shape, invert, dtype=dtypes.bool)
    known = sort(known.detach().flatten()).values
    ordered = known.masked_fill(known.isnan(), known.dtype.limits[1])  # a NaN would mislead the search
    nearest = known.take(searchsorted(ordered, values).clamp_max(len(known) - 1))
    return nearest != values if invert else nearest == values
