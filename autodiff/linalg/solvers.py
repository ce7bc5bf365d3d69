"""Square systems, inverses, determinants, the Cholesky factorisation and the matrix exponential."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from autodiff.functions.decorators import keywords
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import cat
from autodiff.linalg.operands import identity, is_vectors, require_square, require_system
from autodiff.tape.record import apply, gradient
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.layout import broadcast_shapes
from dispatch.primitives import lapack


class SignedLog(NamedTuple):
    """A determinant's sign, and the logarithm of its absolute value."""

    sign: Tensor
    logabsdet: Tensor


class Attempt(NamedTuple):
    """A Cholesky factor, and 0 or the order of the first leading minor that is not positive definite."""

    L: Tensor
    info: Tensor


class TriangularSolution(NamedTuple):
    """A solution, and a copy of the matrix."""

    solution: Tensor
    cloned_coefficient: Tensor


def _broadcast(operation: str, solver: Callable[[Tensor, Tensor], Tensor], A: Tensor, B: Tensor) -> Tensor:
    """Right sides that share a matrix become its columns, so that it is factored once and its gradient stays small."""
    if A.shape[:-2] == B.shape[:-2]:
        return solver(A, B)
    batch = broadcast_shapes(A.shape[:-2], B.shape[:-2], operation=operation)
    own = (1,) * (len(batch) + 2 - A.ndim) + tuple(A.shape[:-2])
    shared = [dim for dim, n in enumerate(own) if n == 1]
    last = list(range(-len(shared), 0))
    moved = B.expand(*batch, *B.shape[-2:]).movedim(shared, last)
    columns = B.shape[-1] * math.prod(batch[dim] for dim in shared)
    return solver(A, moved.reshape(*A.shape[:-1], columns)).reshape(moved.shape).movedim(last, shared)


def _solve(a: Tensor, b: Tensor) -> Tensor:
    return apply(lapack.solve, (a, b))


gradient(lapack.solve, a=lambda g, a, out: -_solve(a.mT, g) @ out.mT, b=lambda g, a: _solve(a.mT, g))


@keywords
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X with `A @ X = B`, or with `X @ A = B` if not `left`. `B` may be a vector, or one for each matrix."""
    require_square("solve", A)
    if left and is_vectors("solve", A, B):
        return solve(A, B.unsqueeze(-1).expand(*A.shape[:-2], B.shape[-1], 1)).squeeze(-1)
    require_system("solve", A, B, left)
    return _broadcast("solve", _solve, A, B) if left else _broadcast("solve", _solve, A.mT, B.mT).mT


def _substitute(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    return apply(lapack.solve_triangular, (a, b), (upper, unit))


def _by_triangle(g: Tensor, a: Tensor, out: Tensor, upper: bool, unit: bool) -> Tensor:
    whole = -_substitute(a.mT, g, not upper, unit) @ out.mT
    return whole.triu(int(unit)) if upper else whole.tril(-int(unit))


gradient(lapack.solve_triangular, a=_by_triangle, b=lambda g, a, upper, unit: _substitute(a.mT, g, not upper, unit))


@keywords
def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """`solve`, reading only one triangle of `A`. With `unitriangular`, its diagonal is taken to be ones."""
    require_square("solve_triangular", A)
    require_system("solve_triangular", A, B, left)
    if not left:
        return solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    return _broadcast("solve_triangular", lambda a, b: _substitute(a, b, bool(upper), bool(unitriangular)), A, B)


def triangular_solve(B: Tensor, A: Tensor, upper: bool, transpose: bool, unit: bool) -> TriangularSolution:
    require_square("triangular_solve", A)
    X = solve_triangular(A.mT if transpose else A, B, upper=bool(upper) != bool(transpose), unitriangular=unit)
    return TriangularSolution(X, A.expand(*X.shape[:-2], *A.shape[-2:]).clone())


def _inverse(a: Tensor, operation: str) -> Tensor:
    return apply(lapack.inv, (a,), (operation,))


gradient(lapack.inv, a=lambda g, out: -out.mT @ g @ out.mT)


@keywords
def inv(A: Tensor) -> Tensor:
    """The inverse of each matrix. `solve(A, B)` is more accurate than `inv(A) @ B`."""
    require_square("inv", A)
    return _inverse(A, "inv")


def _by_cofactors(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
    inverse = _inverse(a, "the second derivative of det").mT
    return (g * inverse).sum((-2, -1), True) * out - out @ g.mT @ inverse


gradient(lapack.det, a=lambda g, a: g[..., None, None] * apply(lapack.cofactors, (a,)))
gradient(lapack.cofactors, a=_by_cofactors)
gradient(lapack.slogdet, a=lambda g, a: g[..., 1, None, None] * _inverse(a, "the gradient of a log-determinant").mT)


@keywords
def det(A: Tensor) -> Tensor:
    """The determinant of each matrix."""
    require_square("det", A)
    return apply(lapack.det, (A,))


@keywords
def slogdet(A: Tensor) -> SignedLog:
    """The sign of each determinant and the logarithm of its size, which does not overflow."""
    require_square("slogdet", A)
    sign, size = apply(lapack.slogdet, (A,)).unbind(-1)
    return SignedLog(sign.clone(), size.clone())


def _by_cholesky(g: Tensor, out: Tensor) -> Tensor:
    """From Murray, "Differentiation of the Cholesky decomposition". It is symmetric, as the operand is taken to be."""
    lower = (out.mT @ g).tril()
    middle = (lower + lower.tril(-1).mT) / 2
    return _substitute(out.mT, _substitute(out.mT, middle, True).mT, True)


gradient(lapack.cholesky, a=_by_cholesky)
gradient(lapack.partial_cholesky, a=_by_cholesky)


@keywords
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular L with `L @ L.mT = A`, or its transpose. Only that triangle of `A` is read."""
    require_square("cholesky", A)
    return cholesky(A.mT).mT if upper else apply(lapack.cholesky, (A,))


@keywords
def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Attempt:
    """`cholesky`, which reports a failure in `info` and leaves NaN in the factor, unless `check_errors`."""
    require_square("cholesky_ex", A)
    factor = apply(lapack.cholesky if check_errors else lapack.partial_cholesky, (A.mT if upper else A,))
    failed = factor.diagonal(0, -2, -1).isnan().sum(-1)
    return Attempt(factor.mT if upper else factor, where(failed > 0, A.shape[-1] + 1 - failed, 0).to(dtypes.int32))


def cholesky_solve(B: Tensor, L: Tensor, upper: bool) -> Tensor:
    require_square("cholesky_solve", L)
    require_system("cholesky_solve", L, B)
    lower = L.mT if upper else L
    return solve_triangular(lower.mT, solve_triangular(lower, B, upper=False), upper=True)


def cholesky_inverse(L: Tensor, upper: bool) -> Tensor:
    require_square("cholesky_inverse", L)
    root = solve_triangular(L.mT if upper else L, identity(L.shape[-1], L.shape[-1], L), upper=False)
    return root.mT @ root


def _by_exponential(g: Tensor, a: Tensor) -> Tensor:
    """The Fréchet derivative is a corner of a block matrix's exponential. A large `g` there would cost accuracy."""
    if not (n := a.shape[-1]):
        return g
    largest = g.detach().abs().amax((-2, -1), True)
    scale = where(largest > 0, largest, 1)
    blocks = cat([cat([a.mT, g / scale], -1), cat([a.new_zeros(a.shape), a.mT], -1)], -2)
    return matrix_exp(blocks)[..., :n, n:] * scale


gradient(lapack.matrix_exp, a=_by_exponential)


@keywords
def matrix_exp(A: Tensor) -> Tensor:
    """The exponential of each matrix. It needs SciPy."""
    require_square("matrix_exp", A)
    return apply(lapack.matrix_exp, (A,))
