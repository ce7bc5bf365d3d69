"""Making sparse tensors. Indices are always checked, so `check_invariants` and `pin_memory` are only hints."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from autodiff.functions.arguments import as_int, as_ints, require
from autodiff.functions.creation import as_tensor, zeros
from autodiff.functions.indexing import checked
from autodiff.functions.shapes import stack
from autodiff.sparse.coordinates import expanded, unflattened
from autodiff.sparse.tensor import Format, SparseTensor, checked_shape
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.devices import Device, DeviceLike
from dispatch.dtypes import Category, DType
from dispatch.errors import ArgumentError, DTypeError, ShapeError


def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> SparseTensor:
    """A sparse tensor with `values[k]` at `indices[:, k]`. Given only a size, it is all zeros."""
    if values is None:
        if (indices is None) == (size is None):
            raise ArgumentError("sparse_coo_tensor takes indices and values, or only a size")
        size = as_ints((indices if size is None else size,))
        indices, values = zeros(len(size), 0), zeros(0, dtype=dtype, device=device)
    entries = as_tensor(values, dtype, device)
    coordinates = _as_indices(indices, entries.device)
    if coordinates.ndim != 2 or not len(coordinates) or entries.shape[:1] != coordinates.shape[1:]:
        raise ShapeError(
            f"sparse_coo_tensor: indices {coordinates.layout} need a row for each dimension, and a column for each of "
            f"the values {entries.layout}"
        )
    size = [*map(_extent, coordinates), *entries.shape[1:]] if size is None else size
    result = _checked(coordinates, entries, size, Format.COO, requires_grad)
    if is_coalesced:
        positions = result._positions()
        require(positions[:-1] < positions[1:], "sparse_coo_tensor: the indices repeat or are out of order")
    result.coalesced = bool(is_coalesced) or len(entries) < 2
    return result


def sparse_csr_tensor(
    crow_indices: Any,
    col_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> SparseTensor:
    """A sparse matrix whose row `i` has the columns and values from `crow_indices[i]` up to `crow_indices[i + 1]`."""
    entries = as_tensor(values, dtype, device)
    starts, columns = (_as_indices(x, entries.device) for x in (crow_indices, col_indices))
    if starts.ndim != 1 or not len(starts) or columns.ndim != 1 or entries.shape != columns.shape:
        raise ShapeError(
            "sparse_csr_tensor takes three vectors, the last two equally long, and no batches; got "
            f"{starts.layout}, {columns.layout} and {entries.layout}"
        )
    size = (len(starts) - 1, _extent(columns)) if size is None else as_ints((size,))
    if len(size) != 2 or size[0] != len(starts) - 1:
        raise ShapeError(f"sparse_csr_tensor: {len(starts)} crow_indices do not fit the size {list(size)}")
    rises = (starts[0] == 0) & (starts[-1] == len(entries)) & (starts[:-1] <= starts[1:]).all()
    require(rises, f"sparse_csr_tensor: crow_indices must rise from 0 to the number of values, {len(entries)}")
    return _checked(stack([expanded(starts, len(entries)), columns]), entries, size, Format.CSR, requires_grad)


def _as_indices(data: Any, device: Device) -> Tensor:
    indices = as_tensor(data, None, device)
    if indices.numel() and indices.dtype.category is not Category.INTEGER:
        raise DTypeError(f"a sparse tensor's indices must be integers, not a {indices.layout}; use .long()")
    return indices.long()


def _extent(index: Tensor) -> int:
    return int(index.max()) + 1 if len(index) else 0


def _checked(coordinates: Tensor, entries: Tensor, size: Any, layout: Format, requires_grad: bool) -> SparseTensor:
    shape, count = checked_shape(as_ints((size,))), len(coordinates)
    if len(shape) < count or shape[count:] != entries.shape[1:]:
        raise ShapeError(f"indices {coordinates.layout} and values {entries.layout} do not fit the size {list(shape)}")
    for index, extent in zip(coordinates, shape):
        checked(index, extent)
    result = SparseTensor(coordinates, entries, shape, layout)
    return result.requires_grad_() if requires_grad else result


def from_dense(dense: Tensor, sparse_dim: int | None, layout: Format | None) -> SparseTensor:
    count = dense.ndim if sparse_dim is None else as_int(sparse_dim)
    if not 0 < count <= dense.ndim:
        raise ShapeError(f"to_sparse: a {dense.layout} cannot have {count} sparse dimensions")
    sizes, within = dense.shape[:count], dense.shape[count:]
    slices = dense.reshape(math.prod(sizes), *within)
    (positions,) = (slices != 0).reshape(len(slices), math.prod(within)).any(1).nonzero(as_tuple=True)
    result = SparseTensor(unflattened(positions, sizes), slices.index_select(0, positions), dense.shape, coalesced=True)
    return result.to_sparse(layout=layout)


def _typed(name: str, dtype: DType) -> Callable[..., SparseTensor]:
    def construct(indices: Any, values: Any, size: Sequence[int] | None = None) -> SparseTensor:
        return sparse_coo_tensor(indices, values, size, dtype=dtype)

    construct.__name__, construct.__doc__ = name, f"The older spelling of `sparse_coo_tensor`, for {dtype.name}."
    return construct


FloatTensor = _typed("FloatTensor", dtypes.float32)
DoubleTensor = _typed("DoubleTensor", dtypes.float64)
LongTensor = _typed("LongTensor", dtypes.int64)
