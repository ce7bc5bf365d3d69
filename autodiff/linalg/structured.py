"""Matrices that are built from vectors, and tensors that stand for matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autodiff.functions.arguments import as_int, as_ints, require_ndim, require_tensors
from autodiff.functions.shapes import atleast_1d, cat
from autodiff.linalg.operands import identity, require_alike, require_matrices
from autodiff.linalg.solvers import inv, solve, solve_triangular
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, ShapeError


def vander(x: Tensor, N: int | None = None) -> Tensor:
    """The powers 0 to `N - 1` of each element, in a new last dimension. By default the matrices are square."""
    require_tensors("vander", x)
    column = atleast_1d(x).unsqueeze(-1)
    if (N := column.shape[-2] if N is None else as_int(N)) < 1:
        raise ArgumentError(f"vander needs one or more columns, not {N}")
    return cat([column.new_ones(column.shape), column.expand(*column.shape[:-1], N - 1)], -1).cumprod(-1)


def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    """The first columns of the product of each `I - tau[k] * outer(v, v)`. Below its leading 1, v is column k."""
    require_matrices("householder_product", input)
    require_tensors("householder_product", tau)
    require_ndim("householder_product", tau, 1)
    require_alike("householder_product", input, tau)
    (m, n), k = input.shape[-2:], tau.shape[-1]
    if not m >= n >= k or input.shape[:-2] != tau.shape[:-1]:
        raise ShapeError(
            f"householder_product needs shapes [..., m, n] and [..., k] with m >= n >= k, "
            f"not {input.layout} and {tau.layout}"
        )
    # The product is I - V @ T @ V.mT for a triangular T, so one solve replaces a loop over the reflections.
    V = input[..., :k].tril(-1) + identity(m, k, input)
    scaled = tau.unsqueeze(-1) * V.mT
    return identity(m, n, input) - V @ solve_triangular(scaled @ V, scaled[..., :n], upper=True, unitriangular=True)


def _as_square(operation: str, A: Tensor, split: int) -> Tensor:
    if (rows := math.prod(A.shape[:split])) != math.prod(A.shape[split:]):
        raise ShapeError(f"{operation}: the first {split} dimensions of a {A.layout} must hold as much as the rest")
    return A.reshape(rows, rows)


def tensorinv(A: Tensor, ind: int = 2) -> Tensor:
    """The inverse under `tensordot`, where the first `ind` dimensions are the rows."""
    require_tensors("tensorinv", A)
    if (ind := as_int(ind)) < 1:
        raise ArgumentError(f"tensorinv: ind must be positive, not {ind}")
    return inv(_as_square("tensorinv", A, ind)).reshape((*A.shape[ind:], *A.shape[:ind]))


def tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """The X with `tensordot(A, X, X.ndim) = B`, once the `dims` of `A` have been moved to its end."""
    require_tensors("tensorsolve", A, B)
    if dims is not None:
        moved = as_ints((dims,))
        A = A.movedim(moved, tuple(range(-len(moved), 0)))
    return solve(_as_square("tensorsolve", A, B.ndim), B.reshape(B.numel())).reshape(A.shape[B.ndim :])
