"""Distinct values and how often they occur."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from autodiff.functions.arguments import as_int, require_floating, require_tensors
from autodiff.functions.creation import linspace
from autodiff.functions.decorators import keywords
from autodiff.functions.indexing.reading import beside, is_large_on_a_gpu, nonzero
from autodiff.functions.indexing.writing import scattered
from autodiff.functions.reductions import searchsorted
from autodiff.functions.shapes import cat, stack
from autodiff.tape.composites import composite
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.dtypes import Category
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def _row_order(rows: np.ndarray) -> np.ndarray:
    return P.argsort.numpy(rows[:, 0]) if rows.shape[1] == 1 else np.lexsort(rows.T[::-1])


def _distinct(
    name: str, input: Tensor, ordered: bool, return_inverse: bool, return_counts: bool, dim: int | None
) -> Any:
    require_tensors(name, input)
    if dim is None and is_large_on_a_gpu(input):
        results = _groups_on_the_device(input.detach(), ordered, return_inverse, return_counts)
    else:
        results = _groups_on_the_host(name, input, ordered, return_inverse, return_counts, dim)
    return tuple(results) if len(results) > 1 else results[0]


def _groups_on_the_device(input: Tensor, ordered: bool, return_inverse: bool, return_counts: bool) -> list[Tensor]:
    values, order = input.flatten().sort(stable=True) if ordered else (input.flatten(), None)
    is_start = cat([values.new_ones(1, dtype=dtypes.bool), values[1:] != values[:-1]])
    (starts,) = nonzero(is_start, as_tuple=True)
    results = [values[starts]]
    if return_inverse:
        groups = is_start.cumsum(0) - 1
        results.append((groups if order is None else groups.scatter(0, order, groups)).reshape(input.shape))
    if return_counts:
        results.append(starts.diff(append=starts.new_full((1,), len(values))))
    return results


def _groups_on_the_host(
    name: str, input: Tensor, ordered: bool, return_inverse: bool, return_counts: bool, dim: int | None
) -> list[Tensor]:
    slices = (input.flatten() if dim is None else input.movedim(dim, 0)).detach()
    rows = execute.to_host(slices.to(slices.dtype.computed), name).reshape(len(slices), math.prod(slices.shape[1:]))
    order = _row_order(rows) if ordered and rows.size else None
    rows = rows if order is None else rows.take(order, 0)
    is_start = np.ones(len(rows) + 1, bool)  # the last stands for the end
    np.any(rows[1:] != rows[:-1], 1, out=is_start[1:-1])
    starts = np.flatnonzero(is_start)
    values = execute.from_host(rows.take(starts[:-1], 0), input.device).to(input.dtype)
    values = values.reshape(len(values), *slices.shape[1:])
    results = [values if dim is None else values.movedim(0, dim)]
    if return_inverse:
        groups = is_start[:-1].cumsum() - 1
        if order is not None:
            groups[order] = groups.copy()
        results.append(execute.from_host(groups.reshape(input.shape if dim is None else -1), input.device))
    if return_counts:
        results.append(execute.from_host(np.diff(starts), input.device))
    return results


@keywords
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, always in order; if asked, each one's group and the counts."""
    return _distinct("unique", input, True, return_inverse, return_counts, dim)


@keywords
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """`unique`, merging only neighbours."""
    return _distinct("unique_consecutive", input, False, return_inverse, return_counts, dim)


@composite()
def _ends(values: Tensor) -> Tensor:
    return stack([values.amin(), values.amax()])


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 occurs, or the sum of its weights."""
    require_tensors("bincount", input)
    if input.ndim != 1 or input.dtype.category is not Category.INTEGER:
        raise DTypeError(f"bincount takes a vector of integers, not a {input.layout}; use .flatten() or .long()")
    index = input.long()
    least, greatest = execute.to_host(_ends(index), "bincount").tolist() if len(input) else (0, -1)
    if min(minlength, least) < 0:
        raise ArgumentError("bincount: neither the values nor minlength can be negative")
    if weights is None:
        weights = input.new_ones((), dtype=dtypes.int64).expand(input.shape)
    elif weights.dtype is not dtypes.float32:
        weights = weights.double()
    if weights.shape != input.shape:
        raise ShapeError(f"bincount: the weights {weights.layout} must have the shape of {input.layout}")
    return scattered(weights.new_zeros(max(greatest + 1, minlength)), 0, beside(index, weights), weights, True)


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Counts in equal bins from `min` to `max`, or over the data's range if those are equal."""
    require_floating("histc", input)
    x = input.detach().flatten().to(input.dtype.computed)
    if min == max and len(x):
        min, max = x.min().item(), x.max().item()
    if min == max:
        min, max = min - 1, max + 1
    if bins < 1 or not 0 < max - min < math.inf:
        raise ArgumentError(f"histc cannot make {bins} bins from {min} to {max}")
    places = ((x - min) * bins / (max - min)).long().clamp(0, bins - 1)
    return places.new_zeros(bins).index_add(0, places, ((x >= min) & (x <= max)).long()).to(input.dtype)


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Tensor


def _edges(x: Tensor, bins: int, ends: Sequence[float] | None) -> Tensor:
    low, high = ends if ends is not None else (x.min().item(), x.max().item()) if len(x) else (0, 1)
    if low == high:
        low, high = low - 0.5, high + 0.5
    if as_int(bins) < 1 or not 0 < high - low < math.inf:
        raise ArgumentError(f"histogram cannot make {bins} bins from {low} to {high}")
    return linspace(low, high, bins + 1, dtype=x.dtype, device=x.device)


def histogram(
    input: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """The count or weight in each bin, and the edges. `bins` is a number of equal ones, or their rising edges."""
    require_floating("histogram", input)
    x = input.detach().flatten()
    if not isinstance(bins, DispatchTensor):
        edges = _edges(x, bins, range)
    elif range is None and bins.ndim == 1 and len(bins) > 1:
        edges = bins.detach().to(x, copy=True)
    else:
        raise ArgumentError(f"histogram takes a vector of two or more edges and no range, got a {bins.layout}")
    if weight is not None and weight.shape != input.shape:
        raise ShapeError(f"histogram: the weights {weight.layout} must have the shape of {input.layout}")
    inside = (x >= edges[0]) & (x <= edges[-1])
    amounts = inside.long() if weight is None else weight.detach().flatten().where(inside, 0)
    places = searchsorted(edges[1:-1], x, right=True)
    totals = amounts.new_zeros(len(edges) - 1).index_add(0, places, amounts).to(x.dtype.computed)
    return Histogram((totals / totals.sum() / edges.diff() if density else totals).to(x.dtype), edges)
