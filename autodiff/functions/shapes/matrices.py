"""Diagonals and triangles."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from autodiff.functions.arguments import as_int, require_ndim, require_tensors
from autodiff.functions.creation import positions, tensor
from autodiff.functions.shapes.joining import cat, pad_dim, pad_dims
from autodiff.tape.composites import composite
from autodiff.tape.record import apply_view
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType, Scalar

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


@composite()
def _triangle(input: Tensor, diagonal: int, is_lower: bool) -> Tensor:
    rows, columns = (positions(input.layout, input.ndim - n) for n in (2, 1))
    return input.masked_fill(columns - diagonal > rows if is_lower else columns - diagonal < rows, 0)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros above a diagonal. Positive ones lie above the main one."""
    require_ndim("tril", input, 2)
    return _triangle(input, as_int(diagonal), True)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below a diagonal. Positive ones lie above the main one."""
    require_ndim("triu", input, 2)
    return _triangle(input, as_int(diagonal), False)


def tril_indices(
    row: int, col: int, offset: int = 0, *, dtype: DType = dtypes.int64, device: DeviceLike | None = None
) -> Tensor:
    """The rows and the columns of the elements that `tril` keeps."""
    return tensor(np.stack(np.tril_indices(row, offset, col)), dtype, device)


def triu_indices(
    row: int, col: int, offset: int = 0, *, dtype: DType = dtypes.int64, device: DeviceLike | None = None
) -> Tensor:
    """The rows and the columns of the elements that `triu` keeps."""
    return tensor(np.stack(np.triu_indices(row, offset, col)), dtype, device)


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of two dimensions, as a new last one."""
    require_ndim("diagonal", input, 2)
    matrices = input.movedim((dim1, dim2), (-2, -1))
    rows, columns = matrices.shape[-2:]
    row, column = min(max(-offset, 0), rows), min(max(offset, 0), columns)
    length = min(rows - row, columns - column)
    return apply_view(P.diagonal, matrices.narrow(-2, row, length).narrow(-1, column, length))


@composite()
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices of zeros with the last dimension of `input` on a diagonal."""
    require_ndim("diag_embed", input, 1)
    length, above, below = input.shape[-1], max(offset, 0), max(-offset, 0)
    square = pad_dim(input, input.ndim - 1, 0, 0, between=length).reshape(*input.shape, length)
    shifted = pad_dims(square, ((0, 0, 0),) * (input.ndim - 1) + ((below, above, 0), (above, below, 0)))
    return shifted.movedim((-2, -1), (dim1, dim2)).clone()


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on its diagonal, or a copy of a matrix's diagonal."""
    require_ndim("diag", input, 1, 2)
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """The matrix with all the elements on its diagonal."""
    require_tensors("diagflat", input)
    return diag_embed(input.flatten(), offset)


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    require_ndim("trace", input, 2, 2)
    return diagonal(input).sum()


def fill_diagonal_(self: Tensor, fill_value: Scalar) -> Tensor:
    """Set the diagonal of a matrix."""
    require_ndim("fill_diagonal_", self, 2, 2)
    diagonal(self).fill_(fill_value)
    return self


def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix with these along its diagonal and zeros elsewhere."""
    for block in tensors:
        require_ndim("block_diag", block, 0, 2)
    blocks = [block if block.ndim == 2 else block.reshape(1, block.numel()) for block in tensors]
    starts = list(itertools.accumulate((block.shape[1] for block in blocks), initial=0))
    return cat([pad_dim(block, 1, start, starts[-1] - end) for block, start, end in zip(blocks, starts, starts[1:])])
