"""Copies that reverse, rotate or repeat elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.functions.arguments import (
    Dims,
    as_dim,
    as_dims,
    as_int,
    as_ints,
    require,
    require_ndim,
    require_tensors,
)
from autodiff.functions.decorators import keywords
from autodiff.functions.shapes.joining import cat, stack
from autodiff.tape.composites import composite
from autodiff.tape.record import apply_view
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.dtypes import Category
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.layout import replaced
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def flip(input: Tensor, *chosen: Any, dims: Sequence[int] | None = None) -> Tensor:
    """A copy with some dimensions reversed."""
    require_tensors("flip", input)
    given = as_ints(chosen, dims)
    return _flipped(input, as_dims(given, input.ndim) if given else ())


@composite()
def _flipped(input: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        input = apply_view(P.slice, input, (dim, input.shape[dim] - 1, input.shape[dim], -1))
    return input.clone()


def fliplr(input: Tensor) -> Tensor:
    """`flip` along dimension 1."""
    return flip(input, 1)


def flipud(input: Tensor) -> Tensor:
    """`flip` along dimension 0."""
    require_ndim("flipud", input, 1)
    return flip(input, 0)


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turn by `k` right angles, from the first of `dims` towards the second."""
    require_tensors("rot90", input)
    if len(as_dims(dims, input.ndim)) != 2 or len(dims) != 2:
        raise ArgumentError(f"rot90 turns in two dimensions, not {list(dims)}")
    if k % 2:
        return flip(input, dims[1] if k % 4 == 1 else dims[0]).transpose(*dims)
    return flip(input, dims if k % 4 else ())


def roll(input: Tensor, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
    """Shift elements along dimensions, or along the flattened tensor; those that fall off come round."""
    require_tensors("roll", input)
    steps, along = as_ints((shifts,)), () if dims is None else as_ints((dims,))
    if not along and len(steps) == 1:
        return roll(input.flatten(), steps, 0).reshape(input.shape)
    if len(steps) != len(along) or not steps:
        raise ArgumentError(f"roll needs one dimension for each shift, got shifts={shifts} and dims={dims}")
    for step, dim in zip(steps, along):
        length = input.size(dim)
        wrapped = step % max(length, 1)
        input = cat(input.split([length - wrapped, wrapped], dim)[::-1], dim)
    return input


def repeat(self: Tensor, *counts: Any, repeats: Sequence[int] | None = None) -> Tensor:
    """Whole copies, so many along each dimension."""
    times = as_ints(counts, repeats)
    if len(times) < self.ndim or min(times, default=0) < 0:
        raise ShapeError(f"repeat needs a count of 0 or more for each dimension of a {self.layout}, got {list(times)}")
    pairs = list(zip(times, (1,) * (len(times) - self.ndim) + tuple(self.shape)))
    spread = self.reshape([m for _, n in pairs for m in (1, n)]).expand([m for pair in pairs for m in pair])
    return spread.clone().reshape([count * n for count, n in pairs])


def tile(input: Tensor, *counts: Any, dims: Sequence[int] | None = None) -> Tensor:
    """`repeat`, where missing first counts are 1."""
    require_tensors("tile", input)
    times = as_ints(counts, dims)
    return repeat(input, (1,) * (input.ndim - len(times)) + times)


def _owners(counts: Tensor, total: int | None) -> Tensor:
    """Each position of `counts`, repeated by its count."""
    if counts.ndim != 1 or counts.dtype.category is not Category.INTEGER:
        raise DTypeError(f"repeat_interleave: repeats must be a vector of integers, not a {counts.layout}")
    require(counts >= 0, "repeat_interleave: repeats cannot be negative")
    if total is None:
        total = int(execute.to_host(counts.sum(), "repeat_interleave without output_size"))
    else:
        require(counts.sum() == total, f"repeat_interleave: the repeats do not add up to output_size={total}")
    ends = counts.cumsum(0)  # a mark where each run ends, so that the marks so far count the runs passed
    return (
        counts.new_zeros(total + 1, dtype=dtypes.int64).index_add(0, ends, ends.new_ones(ends.shape)).cumsum(0)[:total]
    )


@keywords
def repeat_interleave(
    input: Tensor, repeats: int | Tensor | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeat each element where it stands. Alone, `input` holds the counts and its positions are repeated."""
    require_tensors("repeat_interleave", input)
    if repeats is None:
        return _owners(input, output_size).to(input.dtype)
    x, dim = (input.flatten(), 0) if dim is None else (input, as_dim(dim, input.ndim))
    if isinstance(repeats, DispatchTensor):
        return x.index_select(dim, _owners(repeats.expand(x.size(dim)), output_size))
    if as_int(repeats) < 0 or output_size not in (None, repeats * x.size(dim)):
        raise ArgumentError(f"repeat_interleave: cannot repeat {repeats} times, with output_size={output_size}")
    spread = x.unsqueeze(dim + 1)
    return spread.expand(replaced(spread.shape, dim + 1, repeats)).clone().flatten(dim, dim + 1)


def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each vector, expanded along the dimensions of the others. `"xy"` swaps the first two dimensions."""
    vectors = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], tuple | list) else tensors
    require_tensors("meshgrid", *vectors)
    if indexing not in (None, "ij", "xy"):
        raise ArgumentError(f"meshgrid: indexing must be 'ij' or 'xy', not {indexing!r}")
    if len({(x.dtype, x.device) for x in vectors}) != 1 or any(x.ndim > 1 for x in vectors):
        raise ArgumentError(f"meshgrid takes vectors of one dtype and device, got {[x.layout for x in vectors]}")
    shape = [x.numel() for x in vectors]
    grids = [x.reshape(replaced([1] * len(shape), dim, shape[dim])).expand(shape) for dim, x in enumerate(vectors)]
    return tuple(grid.transpose(0, 1) if indexing == "xy" and len(grids) > 1 else grid for grid in grids)


def cartesian_prod(*tensors: Tensor) -> Tensor:
    """Every choice of one element from each vector, as rows."""
    require_tensors("cartesian_prod", *tensors)
    return tensors[0] if len(tensors) == 1 else stack([grid.flatten() for grid in meshgrid(*tensors)], 1)


def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """Every choice of `r` elements of a vector, as rows."""
    require_ndim("combinations", input, 1, 1)
    if as_int(r) < 0:
        raise ArgumentError(f"combinations: r cannot be negative, got {r}")
    positions = input.new_tensor(_choices(len(input), r, with_replacement).reshape(-1), dtype=dtypes.int64)
    return input.index_select(0, positions).reshape((len(positions) // r, r) if r else 0)


def _choices(n: int, r: int, with_replacement: bool) -> np.ndarray:
    """Rows of `r` positions below `n`, in order. Each is extended by every position that leaves enough room."""
    rows, least = np.zeros((1, 0), np.int64), np.zeros(1, np.int64)
    for remaining in reversed(range(r)):
        counts = np.maximum((n if with_replacement else n - remaining) - least, 0)
        last = np.arange(counts.sum()) + np.repeat(least - (counts.cumsum() - counts), counts)
        rows, least = np.column_stack([np.repeat(rows, counts, 0), last]), last + (not with_replacement)
    return rows
