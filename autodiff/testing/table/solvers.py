"""Solvers and factorisations. Operands are well conditioned, and their eigenvalues and singular values lie apart."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import autodiff as ad
from autodiff.tensor_class import Tensor
from autodiff.testing.table.drawing import Draw
from autodiff.testing.table.rows import FLOATS, Accuracy, rows_of

row = rows_of(FLOATS[:2], Accuracy.SUMMED, special=False)
la = np.linalg


def matrices(d: Draw, square: bool = True, least: int = 0) -> Tensor:
    batch, m = d.pick((), (2,), (3, 1), (), (0,)), d.size(least)
    n = m if square else d.size(least)
    values = np.eye(m, n) * (1 + np.arange(n) / 2) + d.numbers.uniform(-0.07, 0.07, (*batch, m, n))
    return d.laid_out(values.astype(d.dtype.numpy)).requires_grad_(d.values == "smooth")


def square(d: Draw) -> list[Any]:
    return [matrices(d)]


def rectangular(d: Draw) -> list[Any]:
    return [matrices(d, square=False)]


def system(d: Draw, square: bool = True) -> list[Any]:
    A = matrices(d, square, least=1)
    return [A, d.tensor(*d.pick(A.shape[:-2], (2, *A.shape[:-2])), A.shape[-2], d.size())]


def of_symmetric(function: Callable[..., Any], A: Any) -> Any:
    """A function that reads one triangle has a symmetric gradient, which is a slope only along symmetric changes."""
    return function((A + A.mT) / 2)


def symmetric(reference: Callable[..., Any]) -> dict[str, Any]:
    return {"reference": lambda A: of_symmetric(reference, A), "call": of_symmetric}


def free_of_signs(U: Any, S: Any, Vh: Any) -> list[Any]:
    return [U * U, S, Vh * Vh, (U * S[..., None, :]) @ Vh]


def exponential(A: Any) -> Any:
    return sum(la.matrix_power(A, k) / float(math.factorial(k)) for k in range(50))


def eliminated(A: Any) -> tuple[Any, Any]:
    """Gaussian elimination. The diagonal dominates, so no row is swapped."""
    LU, steps = A.copy(), min(A.shape[-2:])
    for k in range(steps):
        LU[..., k + 1 :, k] /= LU[..., k, k, None]
        LU[..., k + 1 :, k + 1 :] -= LU[..., k + 1 :, k, None] * LU[..., None, k, k + 1 :]
    return LU, np.broadcast_to(np.arange(1, steps + 1, dtype=np.int32), (*A.shape[:-2], steps))


def unpacked(A: Any) -> list[Any]:
    LU, (m, n) = eliminated(A)[0], A.shape[-2:]
    P = np.broadcast_to(np.eye(m), (*A.shape[:-2], m, m))
    return [P, (np.tril(LU, -1) + np.eye(m, n))[..., : min(m, n)], np.triu(LU)[..., : min(m, n), :]]


def product_of_factor(L: Any) -> Any:
    return np.tril(L) @ np.tril(L).mT


def without_failure(A: Any, *results: Any) -> list[Any]:
    return [*results, np.zeros(A.shape[:-2], np.int32)]


def reflectors(d: Draw) -> list[Any]:
    batch, (k, n, m) = d.pick((), (2,)), sorted(d.size() for _ in range(3))
    return [d.tensor(*batch, m, n, low=-0.5, high=0.5), d.tensor(*batch, k, low=0, high=1)]


def reflected(A: Any, tau: Any) -> Any:
    Q = np.zeros(A.shape) + np.eye(*A.shape[-2:])
    for k in reversed(range(tau.shape[-1])):
        v = (np.tril(A, -1) + np.eye(*A.shape[-2:]))[..., k, None]
        Q = Q - tau[..., k, None, None] * v @ (v.mT @ Q)
    return Q


def folded(d: Draw) -> Tensor:
    values = (2 * np.eye(6) + d.numbers.uniform(-0.2, 0.2, (6, 6))).reshape(2, 3, *d.pick((6,), (3, 2)))
    return d.laid_out(values.astype(d.dtype.numpy)).requires_grad_(d.values == "smooth")


row("linalg.solve", system, la.solve)
row(
    "linalg.solve_triangular",
    lambda d: [*system(d), {"upper": d.flag()}],
    lambda A, B, upper: la.solve(np.triu(A) if upper else np.tril(A), B),
)
row("inverse linalg.inv", square, la.inv)
row("det linalg.det", square, la.det)
row("slogdet linalg.slogdet", square, lambda A: list(la.slogdet(A)))
row("logdet", square, lambda A: np.log(la.det(A)))
row("matrix_exp linalg.matrix_exp", square, exponential, places=100)  # Padé's denominator cancels by exp(norm)
row("cholesky linalg.cholesky", square, **symmetric(la.cholesky))
row("linalg.cholesky_ex", square, **symmetric(lambda A: without_failure(A, la.cholesky(A))))
row("cholesky_solve", lambda d: system(d)[::-1], lambda B, L: la.solve(product_of_factor(L), B))
row("cholesky_inverse", square, lambda L: la.inv(product_of_factor(L)))
row("qr linalg.qr", rectangular, lambda A: list(la.qr(A)))
row("linalg.lu", rectangular, unpacked)
row("lu linalg.lu_factor", rectangular, eliminated)
row("lu_unpack", rectangular, unpacked, call=lambda f, A: f(*ad.linalg.lu_factor(A)))
row("linalg.lu_solve", system, la.solve, call=lambda f, A, B: f(*ad.linalg.lu_factor(A), B))
row("lu_solve", system, la.solve, call=lambda f, A, B: f(B, *ad.linalg.lu_factor(A)))
row("triangular_solve", system, lambda A, B: la.solve(np.triu(A), B), call=lambda f, A, B: f(B, A).solution)
row("linalg.eigvalsh", square, **symmetric(la.eigvalsh))
row(
    "linalg.eigh",
    square,
    lambda A: [x * x for x in of_symmetric(la.eigh, A)],
    call=lambda f, A: [x * x for x in of_symmetric(f, A)],
)
row(
    "linalg.svd", rectangular, lambda A: free_of_signs(*la.svd(A, False)), call=lambda f, A: free_of_signs(*f(A, False))
)
row("svd", rectangular, lambda A: la.svd(A, False).Vh.mT ** 2, call=lambda f, A: f(A).V ** 2)
row("linalg.svdvals", rectangular, la.svdvals)
row("pinverse linalg.pinv", rectangular, la.pinv)
row("linalg.lstsq", lambda d: system(d, False), lambda A, B: la.pinv(A) @ B, call=lambda f, A, B: f(A, B).solution)
row("linalg.matrix_rank", lambda d: [matrices(d, False, 1), 1.25], lambda A, tol: (la.svdvals(A) > tol).sum(-1))
row("linalg.cond", lambda d: [matrices(d, False, 1)], lambda A: la.svdvals(A)[..., 0] / la.svdvals(A)[..., -1])
row("linalg.inv_ex", square, lambda A: without_failure(A, la.inv(A)))
row("linalg.solve_ex", system, lambda A, B: without_failure(A, la.solve(A, B)))
row("linalg.lu_factor_ex", rectangular, lambda A: without_failure(A, *eliminated(A)))
row("linalg.householder_product", reflectors, reflected)
row("linalg.tensorinv", lambda d: [folded(d)], la.tensorinv)
row("linalg.tensorsolve", lambda d: [folded(d), d.tensor(2, 3)], la.tensorsolve)
row("linalg.vander", lambda d: [d.x(1, 2), d.size(1)], lambda x, N: x[..., None] ** np.arange(N))
