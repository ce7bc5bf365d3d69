"""The QR and LU factorisations.

Each gradient is the usual one for the square part of the matrix. The rest of a wide or tall matrix follows from that
part by a product or a triangular solve, which is undone first.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from autodiff.autograd.function import Function
from autodiff.functions.arguments import require_tensors
from autodiff.functions.creation import arange
from autodiff.functions.decorators import keywords
from autodiff.functions.shapes import cat
from autodiff.linalg.operands import (
    factors,
    identity,
    or_zeros,
    require_matrices,
    require_square,
    require_system,
)
from autodiff.linalg.solvers import solve_triangular
from autodiff.tensor_class import Tensor
from dispatch import dtypes, execute
from dispatch.errors import ArgumentError, DTypeError, GradientError, ShapeError, UnsupportedError
from dispatch.primitives import lapack


class QR(NamedTuple):
    """Orthonormal columns, and an upper triangle."""

    Q: Tensor
    R: Tensor


class PLU(NamedTuple):
    """A permutation, a lower triangle with ones on its diagonal, and an upper triangle."""

    P: Tensor
    L: Tensor
    U: Tensor


class CompactLU(NamedTuple):
    """Both triangles in one matrix, and the row that each step swaps with, counted from 1."""

    LU: Tensor
    pivots: Tensor


class _QR(Function):
    @staticmethod
    def forward(ctx: Any, A: Tensor, complete: bool) -> tuple[Tensor, ...]:
        Q, R = factors(lapack.qr, lapack.qr_shapes(A.shape[-2], A.shape[-1], complete), A, complete)
        ctx.save_for_backward(Q, R)
        return Q, R

    @staticmethod
    def backward(ctx: Any, gQ: Tensor, gR: Tensor) -> tuple[Tensor, None]:
        Q, R = ctx.saved_tensors
        if (k := R.shape[-2]) > R.shape[-1]:
            raise GradientError(
                "qr: the complete Q of a tall matrix is not unique, so use mode='reduced' for gradients"
            )
        gQ = gQ + Q @ (R[..., k:] @ gR[..., k:].mT)
        lower = (R[..., :k] @ gR[..., :k].mT - gQ.mT @ Q).tril()
        square = solve_triangular(R[..., :k].mT, gQ + Q @ (lower + lower.tril(-1).mT), upper=False, left=False)
        return cat([square, Q @ gR[..., k:]], -1), None


@keywords
def qr(A: Tensor, mode: str = "reduced") -> QR:
    """`A = Q @ R`. With `mode="complete"` Q is square, and with `"r"` it is empty."""
    require_matrices("qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise ArgumentError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    Q, R = _QR.apply(A, mode == "complete")
    return QR(A.new_empty(0) if mode == "r" else Q, R)


def _triangles(LU: Tensor) -> tuple[Tensor, Tensor]:
    k = min(LU.shape[-2:])
    return LU[..., :k].tril(-1) + identity(LU.shape[-2], k, LU), LU[..., :k, :].triu()


def _permutation(pivots: Tensor, like: Tensor) -> Tensor:
    rows = like.shape[-2]
    order = execute.run(lapack.row_order, (pivots,), (rows,))
    return (arange(rows, device=like.device).unsqueeze(-1) == order.unsqueeze(-2)).to(like.dtype)


class _LU(Function):
    @staticmethod
    def forward(ctx: Any, A: Tensor, checks: bool) -> tuple[Tensor, ...]:
        LU, swaps = factors(lapack.lu, lapack.lu_shapes(*A.shape[-2:]), A, checks)
        ctx.save_for_backward(LU, pivots := swaps.to(dtypes.int32))
        return LU, pivots

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, _: Any) -> tuple[Tensor, None]:
        LU, pivots = ctx.saved_tensors
        g, k = or_zeros(g, LU), pivots.shape[-1]
        L, U = _triangles(LU[..., :k, :k])
        right = solve_triangular(L.mT, g[..., :k, k:], upper=True)
        below = solve_triangular(U.mT, g[..., k:, :k], upper=False, left=False)
        gL = (g[..., :k, :k] - right @ LU[..., :k, k:].mT).tril(-1)
        gU = (g[..., :k, :k] - LU[..., k:, :k].mT @ below).triu()
        middle = solve_triangular(L.mT, (L.mT @ gL).tril(-1) + (gU @ U.mT).triu(), upper=True)
        square = solve_triangular(U.mT, middle, upper=False, left=False)
        whole = cat([square, right], -1) if LU.shape[-1] > k else cat([square, below], -2)
        return _permutation(pivots, LU) @ whole, None


def _factored(operation: str, A: Tensor, pivot: bool, checks: bool) -> CompactLU:
    require_matrices(operation, A)
    if not pivot:
        raise UnsupportedError(f"{operation}: LAPACK has no LU factorisation without pivoting; leave pivot=True")
    return CompactLU(*_LU.apply(A, checks))


@keywords
def lu_factor(A: Tensor, *, pivot: bool = True) -> CompactLU:
    """The LU factorisation in the compact form that `lu_solve` takes. It needs SciPy."""
    return _factored("lu_factor", A, pivot, checks=True)


@keywords
def lu(A: Tensor, *, pivot: bool = True) -> PLU:
    """`A = P @ L @ U`. It needs SciPy."""
    return lu_unpack(*_factored("lu", A, pivot, checks=False))


def lu_with_info(A: Tensor, pivot: bool, get_infos: bool) -> tuple[Tensor, ...]:
    LU, pivots = _factored("lu", A, pivot, checks=not get_infos)
    if not get_infos:
        return LU, pivots
    sound = ((LU.diagonal(0, -2, -1) == 0).cumsum(-1) == 0).sum(-1)  # how many steps precede the first zero pivot
    return LU, pivots, (sound + 1).masked_fill(sound == pivots.shape[-1], 0).to(dtypes.int32)


def lu_unpack(LU: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> PLU:
    require_matrices("lu_unpack", LU)
    L, U = _triangles(LU) if unpack_data else (LU.new_empty(0), LU.new_empty(0))
    if unpack_pivots:
        _require_pivots("lu_unpack", LU, pivots)
    return PLU(_permutation(pivots, LU) if unpack_pivots else LU.new_empty(0), L, U)


def _require_pivots(operation: str, LU: Tensor, pivots: Tensor) -> None:
    require_tensors(operation, pivots)
    if pivots.dtype is not dtypes.int32:
        raise DTypeError(f"{operation}: pivots must be int32, as lu_factor gives them, not {pivots.dtype.name}")
    if pivots.shape != (wanted := (*LU.shape[:-2], min(LU.shape[-2:]))):
        raise ShapeError(f"{operation}: the pivots of a {LU.layout} have shape {list(wanted)}, not {pivots.layout}")


@keywords
def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    """`solve`, given the result of `lu_factor`. With `adjoint`, for the transposed matrix."""
    require_square("lu_solve", LU)
    require_system("lu_solve", LU, B, left)
    _require_pivots("lu_solve", LU, pivots)
    if not left:
        return lu_solve(LU, pivots, B.mT, adjoint=not adjoint).mT
    P = _permutation(pivots, LU)
    if adjoint:
        return P @ solve_triangular(LU.mT, solve_triangular(LU.mT, B, upper=False), upper=True, unitriangular=True)
    return solve_triangular(LU, solve_triangular(LU, P.mT @ B, upper=False, unitriangular=True), upper=True)
