"""Eigenvalues of symmetric matrices, singular values, and what is built on those: ranks and least squares."""

from __future__ import annotations

from typing import Any, NamedTuple

from autodiff.autograd.function import Function
from autodiff.functions.conversion import finfo
from autodiff.functions.decorators import keywords
from autodiff.functions.pointwise import where
from autodiff.linalg.operands import (
    factors,
    identity,
    is_vectors,
    or_zeros,
    require_matrices,
    require_square,
    require_system,
)
from autodiff.tape.composites.own_rules import with_gradient
from autodiff.tape.record import apply, gradient
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.errors import ArgumentError
from dispatch.primitives import lapack

Tolerance = Tensor | float | None


class Eigen(NamedTuple):
    """Eigenvalues in ascending order, and a column for each."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class SVD(NamedTuple):
    """Left singular vectors as columns, singular values in descending order, and right singular vectors as rows."""

    U: Tensor
    S: Tensor
    Vh: Tensor


class SVDWithV(NamedTuple):
    """As `SVD`, with the right singular vectors as columns."""

    U: Tensor
    S: Tensor
    V: Tensor


class LeastSquares(NamedTuple):
    """A solution. Which of the others are empty depends on the driver."""

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _skew_over(x: Tensor, divisors: Tensor) -> Tensor:
    """`(x - x.mT) / divisors`, with 0 on the diagonal."""
    return (x - x.mT) / where(identity(x.shape[-1], x.shape[-1], x) == 1, 1, divisors)


def _gaps(values: Tensor) -> Tensor:
    return values.unsqueeze(-2) - values.unsqueeze(-1)


class _Eigh(Function):
    """The vectors' part of a gradient is infinite where values repeat, so it is left out if they were not used."""

    @staticmethod
    def forward(ctx: Any, A: Tensor) -> tuple[Tensor, ...]:
        results = factors(lapack.eigh, lapack.eigh_shapes(*A.shape[-2:]), A)
        ctx.save_for_backward(*results)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, gL: Tensor | None, gV: Tensor | None) -> Tensor:
        L, V = ctx.saved_tensors
        middle = or_zeros(gL, L).diag_embed()
        if gV is not None:
            middle = middle + _skew_over(V.mT @ gV, _gaps(L)) / 2
        return V @ middle @ V.mT


def _by_eigenvalues(g: Tensor, a: Tensor) -> Tensor:
    V = eigh(a).eigenvectors
    return (V * g.unsqueeze(-2)) @ V.mT


gradient(lapack.eigvalsh, a=_by_eigenvalues)


def _in_lower_triangle(operation: str, A: Tensor, UPLO: str) -> Tensor:
    require_square(operation, A)
    if UPLO not in ("L", "U", "l", "u"):
        raise ArgumentError(f"{operation}: UPLO must be 'L' or 'U', not {UPLO!r}")
    return A if UPLO.upper() == "L" else A.mT


@keywords
def eigh(A: Tensor, UPLO: str = "L") -> Eigen:
    """The eigenvalues and eigenvectors of symmetric matrices, of which only the triangle `UPLO` is read."""
    return Eigen(*_Eigh.apply(_in_lower_triangle("eigh", A, UPLO)))


@keywords
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues that `eigh` gives."""
    return apply(lapack.eigvalsh, (_in_lower_triangle("eigvalsh", A, UPLO),))


def _leaving_the_span(U: Tensor, gU: Tensor, S: Tensor) -> Tensor:
    """The gradient from how a tall matrix's left vectors tilt out of their span, and any further ones into it."""
    k = S.shape[-1]
    own, g_own = U[..., :k], gU[..., :k]
    return (g_own - own @ (own.mT @ g_own) - U[..., k:] @ (gU[..., k:].mT @ own)) / S.unsqueeze(-2)


class _Svd(Function):
    """The gradient is that of Townsend, "Differentiating the singular value decomposition"."""

    @staticmethod
    def forward(ctx: Any, A: Tensor, full: bool) -> tuple[Tensor, ...]:
        results = factors(lapack.svd, lapack.svd_shapes(A.shape[-2], A.shape[-1], full), A, full)
        ctx.save_for_backward(*results)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, gU: Tensor | None, gS: Tensor | None, gVh: Tensor | None) -> tuple[Tensor, None]:
        whole_U, S, whole_Vh = ctx.saved_tensors
        k = S.shape[-1]
        U, Vh, middle = whole_U[..., :k], whole_Vh[..., :k, :], or_zeros(gS, S).diag_embed()
        gaps = _gaps(S) * (S.unsqueeze(-2) + S.unsqueeze(-1))
        if gU is not None:
            middle = middle + _skew_over(U.mT @ gU[..., :k], gaps) * S.unsqueeze(-2)
        if gVh is not None:
            middle = middle + _skew_over(Vh @ gVh[..., :k, :].mT, gaps) * S.unsqueeze(-1)
        total = U @ middle @ Vh
        if gU is not None and U.shape[-2] > k:
            total = total + _leaving_the_span(whole_U, gU, S) @ Vh
        if gVh is not None and Vh.shape[-1] > k:
            total = total + U @ _leaving_the_span(whole_Vh.mT, gVh.mT, S).mT
        return total, None


def _by_singular_values(g: Tensor, a: Tensor) -> Tensor:
    U, _, Vh = svd(a, False)
    return (U * g.unsqueeze(-2)) @ Vh


gradient(lapack.svdvals, a=_by_singular_values)


@keywords
def svd(A: Tensor, full_matrices: bool = True) -> SVD:
    """`A = U @ diag_embed(S) @ Vh`. With `full_matrices`, U and Vh are completed to square matrices."""
    require_matrices("svd", A)
    return SVD(*_Svd.apply(A, bool(full_matrices)))


@keywords
def svdvals(A: Tensor) -> Tensor:
    """The singular values that `svd` gives."""
    require_matrices("svdvals", A)
    return apply(lapack.svdvals, (A,))


def svd_with_v(A: Tensor, some: bool, compute_uv: bool) -> SVDWithV:
    if compute_uv:
        U, S, Vh = svd(A, not some)
        return SVDWithV(U, S, Vh.mT)
    S = svdvals(A)
    U, V = (A.new_zeros((*A.shape[:-2], n, n)) for n in A.shape[-2:])
    return SVDWithV(U, S, V)


def _counts(S: Tensor, A: Tensor, atol: Tolerance, rtol: Tolerance) -> Tensor:
    """Which singular values are above both tolerances."""
    atol, rtol = (x.unsqueeze(-1) if isinstance(x, Tensor) and x.ndim else x for x in (atol, rtol))
    if rtol is None:
        rtol = finfo(A.dtype).eps * max(A.shape[-2:]) * (True if atol is None else atol <= 0)
    return (S[..., :1] * rtol < S) & ((0 if atol is None else atol) < S)


def _mirrored(operation: str, A: Tensor) -> Tensor:
    """The symmetric matrix with this lower triangle."""
    require_square(operation, A)
    return A.tril() + A.tril(-1).mT


@keywords
def matrix_rank(
    A: Tensor, tol: Tolerance = None, hermitian: bool = False, *, atol: Tolerance = None, rtol: Tolerance = None
) -> Tensor:
    """How many singular values exceed `atol`, and `rtol` times the largest. `tol` is an older name for `atol`."""
    require_matrices("matrix_rank", A)
    if tol is not None:
        if atol is not None or rtol is not None:
            raise ArgumentError("matrix_rank: give either tol, or atol and rtol")
        atol, rtol = tol, 0
    S = svdvals((_mirrored("matrix_rank", A) if hermitian else A).detach())
    return _counts(S, A, atol, rtol).sum(-1)


def _inverse_factors(A: Tensor, atol: Tolerance, rtol: Tolerance) -> tuple[Tensor, Tensor]:
    """Two matrices whose product is the pseudoinverse."""
    U, S, Vh = svd(A, False)
    return Vh.mT * where(_counts(S, A, atol, rtol), 1 / S, 0).unsqueeze(-2), U.mT


def _by_pseudoinverse(g: Tensor, A: Tensor, out: Tensor) -> Tensor:
    """Golub and Pereyra's gradient, which holds while the rank stays the same, even if singular values repeat."""
    if A.shape[-2] < A.shape[-1]:  # so that no product is larger than the matrix
        return _by_pseudoinverse(g.mT, A.mT, out.mT).mT
    inner = out @ g.mT
    return (g.mT - A @ inner) @ (out @ out.mT) + out.mT @ (inner - inner.mT - inner @ (out @ A))


def _pseudoinverse(A: Tensor, atol: Tolerance, rtol: Tolerance, hermitian: bool) -> Tensor:
    first, second = _inverse_factors(_mirrored("pinv", A) if hermitian else A, atol, rtol)
    return first @ second


def _by_matrix(g: Tensor, A: Tensor, out: Tensor, hermitian: bool) -> Tensor:
    return _by_pseudoinverse(g, _mirrored("pinv", A) if hermitian else A, out)


_pinv = with_gradient(_pseudoinverse, {"A": _by_matrix}, [])


@keywords
def pinv(
    A: Tensor, rcond: Tolerance = None, hermitian: bool = False, *, atol: Tolerance = None, rtol: Tolerance = None
) -> Tensor:
    """The pseudoinverse, without the singular values that `matrix_rank` leaves out. `rcond` is an older `rtol`."""
    require_matrices("pinv", A)
    if rcond is not None and (atol is not None or rtol is not None):
        raise ArgumentError("pinv: give either rcond, or atol and rtol")
    return _pinv(A, atol, rtol if rcond is None else rcond, hermitian)


def _least_squares(A: Tensor, B: Tensor, rtol: float | None) -> Tensor:
    """Multiplying the factors out first would lose accuracy."""
    first, second = _inverse_factors(A, None, rtol)
    return first @ (second @ B)


_lstsq = with_gradient(
    _least_squares,
    {
        "A": lambda g, A, B, rtol: _by_pseudoinverse(g @ B.mT, A, pinv(A, rtol)),
        "B": lambda g, A, rtol: pinv(A, rtol).mT @ g,
    },
    [],
)


def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> LeastSquares:
    """The smallest X that minimises `norm(A @ X - B)`, by the SVD. `driver` chooses only what else is returned."""
    require_matrices("lstsq", A)
    if driver not in (None, "gels", "gelsy", "gelsd", "gelss"):
        raise ArgumentError(f"lstsq: driver must be 'gels', 'gelsy', 'gelsd' or 'gelss', not {driver!r}")
    vectors = is_vectors("lstsq", A, B)
    require_system("lstsq", A, B := B.unsqueeze(-1) if vectors else B)
    X = _lstsq(A, B, rcond)
    residuals, rank, values = A.new_empty(0), A.new_empty(0, dtype=dtypes.int64), A.new_empty(0)
    if driver != "gels":
        S = svdvals(A.detach()).expand(*X.shape[:-2], min(A.shape[-2:]))
        rank, values = _counts(S, A, None, rcond).sum(-1), S.clone() if driver in ("gelsd", "gelss") else values
    if (
        A.shape[-2] > A.shape[-1]
        and driver not in (None, "gelsy")
        and (driver == "gels" or (rank == A.shape[-1]).all())
    ):
        residuals = (A @ X - B).square().sum(-2)
    return LeastSquares(X.squeeze(-1) if vectors else X, residuals, rank, values)
