"""The top-level names and methods for `autodiff.linalg`, which is imported only when one of them is called."""

from __future__ import annotations

import importlib
import math
from typing import TYPE_CHECKING, Any

from autodiff.functions.decorators import keywords

if TYPE_CHECKING:
    from autodiff.linalg.factorisations import PLU, QR
    from autodiff.linalg.solvers import SignedLog, TriangularSolution
    from autodiff.linalg.spectral import SVDWithV
    from autodiff.tensor_class import Tensor


def _linalg() -> Any:
    return importlib.import_module("autodiff.linalg")


@keywords
def inverse(input: Tensor) -> Tensor:
    """`linalg.inv`."""
    return _linalg().inv(input)


def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """`linalg.pinv`, with a smaller tolerance."""
    return _linalg().pinv(input, rcond)


def det(input: Tensor) -> Tensor:
    """`linalg.det`."""
    return _linalg().det(input)


def slogdet(input: Tensor) -> SignedLog:
    """`linalg.slogdet`."""
    return _linalg().slogdet(input)


def logdet(input: Tensor) -> Tensor:
    """The logarithm of each determinant, which is NaN for a negative one."""
    sign, size = _linalg().slogdet(input)
    return size.masked_fill(sign < 0, math.nan)


def matrix_exp(input: Tensor) -> Tensor:
    """`linalg.matrix_exp`."""
    return _linalg().matrix_exp(input)


@keywords
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """`linalg.cholesky`."""
    return _linalg().cholesky(input, upper=upper)


@keywords
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """The X with `A @ X = input`, where `input2` is the Cholesky factor of A."""
    return _linalg().solvers.cholesky_solve(input, input2, upper)


@keywords
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of the matrix whose Cholesky factor is given."""
    return _linalg().solvers.cholesky_inverse(input, upper)


@keywords
def qr(input: Tensor, some: bool = True) -> QR:
    """`linalg.qr`, which is complete unless `some`."""
    return _linalg().qr(input, "reduced" if some else "complete")


@keywords
def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> SVDWithV:
    """`linalg.svd`, with V in place of its transpose, and full matrices unless `some`."""
    return _linalg().spectral.svd_with_v(input, some, compute_uv)


@keywords
def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> TriangularSolution:
    """`linalg.solve_triangular` with the right side first, and a copy of `A`."""
    return _linalg().solvers.triangular_solve(input, A, upper, transpose, unitriangular)


@keywords
def lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    """`linalg.lu_factor`. With `get_infos` it does not raise, and also gives 0 or the first step with a zero pivot."""
    return _linalg().factorisations.lu_with_info(A, pivot, get_infos)


@keywords
def lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """`linalg.lu_solve`, with the right side first."""
    return _linalg().lu_solve(LU_data, LU_pivots, input)


@keywords
def lu_unpack(LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> PLU:
    """The result of `linalg.lu`, from that of `linalg.lu_factor`. What is not unpacked is empty."""
    return _linalg().factorisations.lu_unpack(LU_data, LU_pivots, unpack_data, unpack_pivots)
