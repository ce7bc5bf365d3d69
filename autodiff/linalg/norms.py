"""Norms, condition numbers and products."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from autodiff.functions import linalg as products
from autodiff.functions.arguments import Dims, as_dims, as_ints, require_ndim
from autodiff.functions.decorators import keywords, rounded_once
from autodiff.functions.linalg import matmul
from autodiff.functions.reductions import vector_norm
from autodiff.linalg.operands import identity, require_matrices, require_square
from autodiff.linalg.solvers import inv, slogdet
from autodiff.linalg.spectral import svdvals
from autodiff.tensor_class import Tensor
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, ShapeError


@keywords
def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The Frobenius norm, the nuclear norm (`"nuc"`), or an extreme.

    That is the largest or smallest singular value (`ord` 2, -2), or sum of absolute values in a column (1, -1) or a
    row (inf, -inf).
    """
    require_ndim("matrix_norm", input, 2)
    if len(as_ints((dim,))) != 2:
        raise ArgumentError(f"matrix_norm needs two dimensions, not {dim}")
    if ord == "fro":
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    if ord in ("nuc", 2, -2):
        return _spectral_norm(input.to(dtype or input.dtype), ord, dim, keepdim)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise ArgumentError(f"matrix_norm: the order {ord!r} is none of 'fro', 'nuc', 1, -1, 2, -2, inf and -inf")
    sums = vector_norm(input, 1, dim[0] if abs(ord) == 1 else dim[1], True, dtype=dtype)
    return sums.amax(dim, keepdim) if ord > 0 else sums.amin(dim, keepdim)


def _spectral_norm(x: Tensor, ord: float | str, dim: Sequence[int], keepdim: bool) -> Tensor:
    first, second = as_dims(dim, x.ndim)
    S = svdvals(x.movedim((first, second), (-2, -1)))
    result = S.amin(-1) if ord == -2 else S.amax(-1) if ord == 2 and S.shape[-1] else S.sum(-1)
    return result.unsqueeze(first).unsqueeze(second) if keepdim else result


@keywords
def cond(A: Tensor, p: float | str | None = None) -> Tensor:
    """The norm of each matrix times that of its inverse, in the order `p` of `matrix_norm`, by default 2."""
    require_matrices("cond", A)
    if not min(A.shape[-2:]):
        raise ShapeError(f"cond: the empty matrices of a {A.layout} have no condition number")
    if p in (None, 2, -2):
        S = svdvals(A)
        return S[..., -1] / S[..., 0] if p == -2 else S[..., 0] / S[..., -1]
    require_square("cond", A)
    singular = slogdet(A.detach()).sign == 0
    inverse = inv(identity(A.shape[-1], A.shape[-1], A).where(singular[..., None, None], A))
    return (matrix_norm(A, p) * matrix_norm(inverse, p)).masked_fill(singular, math.inf)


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
    """The inner products along `dim`, with `x` conjugated."""
    return (x.conj() * y).sum(dim)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of two or more matrices, taken from the left."""
    if len(tensors) < 2:
        raise ArgumentError(f"multi_dot needs two or more tensors, got {len(tensors)}")
    for position, x in enumerate(tensors):
        require_ndim("multi_dot", x, 1 if position in (0, len(tensors) - 1) else 2, 2)
    return functools.reduce(matmul, tensors)
