"""Norms and products, under the names of `torch.linalg`. There are no factorisations or solvers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from autodiff.functions import linalg as products
from autodiff.functions.arguments import Dims, as_ints, require_ndim
from autodiff.functions.decorators import keywords, rounded_once
from autodiff.functions.linalg import matmul, matrix_power
from autodiff.functions.reductions import vector_norm
from autodiff.missing import explain_missing
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

__all__ = ["cross", "diagonal", "matmul", "matrix_norm", "matrix_power", "multi_dot", "norm", "vecdot", "vector_norm"]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)


@keywords
def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The Frobenius norm, or the extreme sum of absolute values in a column (`ord` 1, -1) or a row (inf, -inf)."""
    require_ndim("matrix_norm", input, 2)
    if len(as_ints((dim,))) != 2:
        raise ArgumentError(f"matrix_norm needs two dimensions, not {dim}")
    if ord == "fro":
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise UnsupportedError(f"matrix_norm: the order {ord!r} is not supported; use 'fro', 1, -1, inf or -inf")
    sums = vector_norm(input, 1, dim[0] if abs(ord) == 1 else dim[1], True, dtype=dtype)
    return sums.amax(dim, keepdim) if ord > 0 else sums.amin(dim, keepdim)


@keywords
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`vector_norm` over one dimension and `matrix_norm` over two. With no `ord`, the 2-norm of the elements."""
    if ord is None:
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    dims = tuple(range(input.ndim)) if dim is None else as_ints((dim,))
    if len(dims) == 1 and not isinstance(ord, str):
        return vector_norm(input, ord, dims, keepdim, dtype=dtype)
    return matrix_norm(input, ord, dims, keepdim, dtype=dtype)


@keywords
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product along `dim`."""
    return products.cross(input, other, dim)


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """A view of a diagonal of each matrix."""
    return A.diagonal(offset, dim1, dim2)


@keywords
@rounded_once
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The inner products along `dim`."""
    return (x * y).sum(dim)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of two or more matrices, taken from the left."""
    if len(tensors) < 2:
        raise ArgumentError(f"multi_dot needs two or more tensors, got {len(tensors)}")
    for position, x in enumerate(tensors):
        require_ndim("multi_dot", x, 1 if position in (0, len(tensors) - 1) else 2, 2)
    return functools.reduce(matmul, tensors)
