"""Copies of a tensor with one part replaced."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from autodiff.functions.arguments import as_dim, require_ndim, require_tensors
from autodiff.functions.conversion import clone
from autodiff.functions.decorators import keywords
from autodiff.functions.indexing.reading import checked
from autodiff.functions.indexing.writing import scattered
from autodiff.tape.composites import composite
from dispatch.errors import ShapeError

if TYPE_CHECKING:
    from autodiff.functions.arguments import Operand
    from autodiff.tensor_class import Tensor


@composite()  # so that its plan can drop the clone
def fill(input: Tensor, value: Operand) -> Tensor:
    """A copy with `value` everywhere."""
    return clone(input).fill_(value)


def _replaced(name: str, input: Tensor, src: Tensor, part_of: Callable[[Tensor], Tensor]) -> Tensor:
    require_tensors(name, input, src)
    part = part_of(result := input.clone())
    if part.shape != src.shape:
        raise ShapeError(f"{name}: the source must have the shape {list(part.shape)}, not {list(src.shape)}")
    part.copy_(src)
    return result


def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy with `src` in place of `input.select(dim, index)`."""
    return _replaced("select_scatter", input, src, lambda x: x.select(dim, index))


def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """A copy with `src` in place of the slice `start:end:step` along `dim`."""
    require_ndim("slice_scatter", input, 1)
    key = (*[slice(None)] * as_dim(dim, input.ndim), slice(start, end, step))
    return _replaced("slice_scatter", input, src, lambda x: x[key])


def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A copy with `src` in place of a diagonal."""
    return _replaced("diagonal_scatter", input, src, lambda x: x.diagonal(offset, dim1, dim2))


@keywords
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """A copy with `source` written, or added, at positions in the flattened tensor."""
    positions = checked(index, input.numel(), from_end=True).flatten()
    if source.numel() != len(positions) or source.dtype is not input.dtype:
        raise ShapeError(f"put needs {len(positions)} values of {input.dtype.name}, not a {source.layout}")
    return scattered(input.flatten(), 0, positions, source.flatten(), accumulate).reshape(input.shape)
