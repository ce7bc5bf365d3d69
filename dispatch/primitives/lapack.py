"""Factorisations and solvers for batches of real matrices, from the LAPACK that NumPy and SciPy bring.

The callers check shapes and dtypes. A primitive has one result, so several factors are laid end to end in the last
dimension. Both libraries are given float64, which is all that NumPy's `linalg` computes in.
"""

from __future__ import annotations

import bisect
import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dispatch import dtypes
from dispatch.errors import ArgumentError, LinAlgError
from dispatch.layout import Layout, Shape
from dispatch.primitives.base import Result
from dispatch.primitives.fourier import as_complex, as_pairs
from dispatch.primitives.routines import HostRoutine

Array = np.ndarray[Any, Any]

_BLOCK = 32  # the largest triangle that is solved whole
_SINGULAR = "is singular; for a least-squares answer use lstsq or pinv"


class _Lapack(HostRoutine):
    takes_batches = True


def _failure(operation: str, element: Any, problem: str) -> LinAlgError:
    index = [int(n) for n in element]
    subject = f"batch element {index[0] if len(index) == 1 else tuple(index)}" if index else "the matrix"
    return LinAlgError(f"{operation}: {subject} {problem}")


def _reject(operation: str, bad: Any, problem: str) -> None:
    """`bad` has a flag for each matrix."""
    if bad.any():
        raise _failure(operation, np.argwhere(bad)[0], problem)


def _is_finite(a: Array) -> Any:
    return np.isfinite(a).all((-2, -1))


def _located(operation: str, problem: str, function: Callable[..., Any], *arrays: Array) -> Any:
    """NumPy does not say which matrix of a batch has failed, so they are then tried one by one."""
    try:
        return function(*arrays)
    except np.linalg.LinAlgError:
        pass
    for element in np.ndindex(arrays[0].shape[:-2]):
        try:
            function(*(x[element] for x in arrays))
        except np.linalg.LinAlgError:
            break
    raise _failure(operation, element, problem)


def _iterated(operation: str, function: Callable[..., Any], a: Array) -> Any:
    """Given an infinity, LAPACK's iterations may never end."""
    _reject(operation, ~_is_finite(a), "holds NaN or an infinity")
    return _located(operation, "did not converge; it may be too ill-conditioned", function, a)


def _nan_unless_finite(function: Callable[[Array], Array], a: Array) -> Array:
    """Apply `function` to the finite square matrices of a batch. A matrix with NaN or an infinity gives NaN."""
    if (finite := _is_finite(a)[..., None, None]).all():
        return function(a)
    return np.where(finite, function(np.where(finite, a, np.eye(a.shape[-1]))), np.nan)


def packed(a: Array, factors: Any) -> Array:
    """The factors of each matrix of `a`, end to end."""
    batch = a.shape[:-2]
    return np.concatenate([np.reshape(x, (*batch, math.prod(x.shape[len(batch) :]))) for x in factors], -1)


def _packing(shapes: Callable[..., list[Shape]]) -> Callable[..., Result]:
    return lambda a, *attrs: Result((*a.shape[:-2], sum(map(math.prod, shapes(*a.shape[-2:], *attrs)))), a.dtype)


def _like(a: Layout, *attrs: Any) -> Result:
    return Result(a.shape, a.dtype)


def _like_second(a: Layout, b: Layout, *attrs: Any) -> Result:
    return Result(b.shape, b.dtype)


def _needs_scipy(operation: str, rule: Callable[..., Result]) -> Callable[..., Result]:
    """A rule runs at the user's call, which is where a missing package should show."""

    def checked(*arguments: Any) -> Result:
        try:
            _scipy()
        except ImportError as error:
            error.add_note(f"{operation} needs SciPy: pip install 'autodiff-dispatch[linalg]'")
            raise
        return rule(*arguments)

    return checked


def _scipy() -> Any:
    return importlib.import_module("scipy.linalg")


# Solvers


def _substituted(a: Array, b: Array) -> Array:
    """NumPy has no triangular solver. On an upper triangle its general solver has nothing to pivot or eliminate, and
    so does back substitution. Halving large triangles recursively avoids nearly all of the wasted factorisation."""
    if a.shape[-1] <= _BLOCK:
        return _nan_unless_finite(lambda finite: np.linalg.solve(finite, b), a)
    half = a.shape[-1] // 2
    last = _substituted(a[..., half:, half:], b[..., half:, :])
    first = _substituted(a[..., :half, :half], b[..., :half, :] - a[..., :half, half:] @ last)
    return np.concatenate([first, last], -2)


def _solve_triangular(a: Array, b: Array, upper: bool, unit: bool) -> Array:
    a = np.triu(a if upper else a[..., ::-1, ::-1]).astype(np.float64, copy=False)
    diagonal = np.einsum("...ii->...i", a)
    if unit:
        diagonal[...] = 1
    _reject("solve_triangular", (diagonal == 0).any(-1), "is singular, with a zero on its diagonal")
    return _substituted(a, b) if upper else _substituted(a, b[..., ::-1, :])[..., ::-1, :]


def _solve(a: Array, b: Array) -> Array:
    return _nan_unless_finite(lambda finite: _located("solve", _SINGULAR, np.linalg.solve, finite, b), a)


def _inv(a: Array, operation: str) -> Array:
    return _nan_unless_finite(lambda finite: _located(operation, _SINGULAR, np.linalg.inv, finite), a)


solve = _Lapack("solve", "a b", "", _like_second, _solve, raises=True)
solve_triangular = _Lapack("solve_triangular", "a b", "upper unit", _like_second, _solve_triangular, raises=True)
inv = _Lapack("inv", "a", "operation", _like, _inv, raises=True)


# Determinants


def _cofactors(a: Array) -> Array:
    a = a.astype(np.float64)
    if np.all(determinant := np.linalg.det(a)):
        return determinant[..., None, None] * np.linalg.inv(a).mT
    u, s, vh = np.linalg.svd(a)
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return np.linalg.det(u @ vh)[..., None, None] * (u * others[..., None, :]) @ vh


det = _Lapack("det", "a", "", lambda a: Result(a.shape[:-2], a.dtype), np.linalg.det)
slogdet = _Lapack(
    "slogdet", "a", "", lambda a: Result((*a.shape[:-2], 2), a.dtype), lambda a: np.stack(np.linalg.slogdet(a), -1)
)
cofactors = _Lapack("cofactors", "a", "", _like, functools.partial(_nan_unless_finite, _cofactors))
"""The gradient of the determinant, which a singular matrix has too."""


# Cholesky


def _factor_or_none(a: Array) -> Array | None:
    try:
        factor = np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        return None
    return None if np.isnan(np.diagonal(factor, 0, -2, -1)).any() else factor  # OpenBLAS does not reject NaN


def _factor_of_part(a: Array) -> Array:
    """The factor of one matrix's largest positive definite leading block, and NaN in the rows below it."""
    if (factor := _factor_or_none(a)) is not None:
        return factor
    order = bisect.bisect(range(1, len(a)), False, key=lambda k: _factor_or_none(a[:k, :k]) is None)
    factor = np.tril(np.full(a.shape, np.nan))
    factor[:order, :order] = np.linalg.cholesky(a[:order, :order])
    return factor


def _partial_cholesky(a: Array) -> Array:
    if (factor := _factor_or_none(a)) is not None:
        return factor
    return np.reshape([_factor_of_part(a[element]) for element in np.ndindex(a.shape[:-2])], a.shape)


def _cholesky(a: Array) -> Array:
    factor = _partial_cholesky(a)
    if (failed := np.isnan(np.diagonal(factor, 0, -2, -1))).any():
        *element, row = np.argwhere(failed)[0]
        remedy = "add a little to its diagonal, or use float64" if _is_finite(a[*element]) else "it is not finite"
        raise _failure(
            "cholesky", element, f"is not positive definite, from its leading minor of order {row + 1}; {remedy}"
        )
    return factor


cholesky = _Lapack("cholesky", "a", "", _like, _cholesky, raises=True)
partial_cholesky = _Lapack("partial_cholesky", "a", "", _like, _partial_cholesky)


# LU


def lu_shapes(m: int, n: int, *attrs: Any) -> list[Shape]:
    """Both triangles in one matrix, and the row that each step swaps with, counted from 1."""
    return [(m, n), (min(m, n),)]


def _lu(a: Array, checks: bool) -> Array:
    getrf, both = _scipy().lapack.dgetrf, np.empty(a.shape)
    pivots, info = np.empty((*a.shape[:-2], min(a.shape[-2:]))), np.empty(a.shape[:-2])
    for element in np.ndindex(info.shape):
        both[element], pivots[element], info[element] = getrf(a[element])
    _reject("lu_factor", (info > 0) & checks, "is singular; linalg.lu factors any matrix")
    return packed(a, [both, pivots + 1])


def _row_order(pivots: Array, rows: int) -> Array:
    if ((pivots < 1) | (pivots > rows)).any():
        raise ArgumentError(f"pivots must lie between 1 and {rows}, as lu_factor gives them")
    swaps = pivots.reshape(math.prod(pivots.shape[:-1]), pivots.shape[-1]) - 1
    order, each = np.tile(np.arange(rows), (len(swaps), 1)), np.arange(len(swaps))
    for row, others in enumerate(swaps.T):
        order[each, row], order[each, others] = order[each, others], order[each, row]
    return order.reshape(*pivots.shape[:-1], rows)


lu = _Lapack("lu", "a", "checks", _needs_scipy("an LU factorisation", _packing(lu_shapes)), _lu, raises=True)
row_order = _Lapack(
    "row_order", "a", "rows", lambda a, rows: Result((*a.shape[:-1], rows), dtypes.int64), _row_order, raises=True
)
"""The rows of a matrix in the order that its pivots leave them in."""


# Orthogonal factorisations


def qr_shapes(m: int, n: int, complete: bool) -> list[Shape]:
    k = m if complete else min(m, n)
    return [(m, k), (k, n)]


def svd_shapes(m: int, n: int, full: bool) -> list[Shape]:
    k = min(m, n)
    return [(m, m if full else k), (k,), (n if full else k, n)]


def eigh_shapes(m: int, n: int) -> list[Shape]:
    return [(n,), (n, n)]


def _qr(a: Array, complete: bool) -> Array:
    return packed(a, np.linalg.qr(a, "complete" if complete else "reduced"))


def _svd(a: Array, full: bool) -> Array:
    return packed(a, _iterated("svd", functools.partial(np.linalg.svd, full_matrices=full), a))


def _spectrum(a: Layout) -> Result:
    return Result((*a.shape[:-2], min(a.shape[-2:])), a.dtype)


qr = _Lapack("qr", "a", "complete", _packing(qr_shapes), _qr)
svd = _Lapack("svd", "a", "full", _packing(svd_shapes), _svd, raises=True)
svdvals = _Lapack("svdvals", "a", "", _spectrum, lambda a: _iterated("svdvals", np.linalg.svdvals, a), raises=True)

# These two read the lower triangle.
eigh = _Lapack(
    "eigh",
    "a",
    "",
    _packing(eigh_shapes),
    lambda a: packed(a, _iterated("eigh", np.linalg.eigh, np.tril(a))),
    raises=True,
)
eigvalsh = _Lapack(
    "eigvalsh", "a", "", _spectrum, lambda a: _iterated("eigvalsh", np.linalg.eigvalsh, np.tril(a)), raises=True
)


def _eig(a: Array, is_complex: bool) -> Array:
    values, vectors = _iterated("eig", np.linalg.eig, as_complex(a) if is_complex else a)
    return as_pairs(np.concatenate([values[..., None, :], vectors], -2).astype(complex))


def _eig_rule(a: Layout, is_complex: bool) -> Result:
    *batch, m, n = a.shape[:-1] if is_complex else a.shape
    return Result((*batch, m + 1, n, 2), a.dtype)


eig = _Lapack("eig", "a", "is_complex", _eig_rule, _eig, raises=True)
"""Each eigenvalue above its eigenvector, as pairs of real and imaginary parts. With `is_complex`, `a` is pairs too."""

matrix_exp = _Lapack(
    "matrix_exp",
    "a",
    "",
    _needs_scipy("matrix_exp", _like),
    lambda a: _nan_unless_finite(_scipy().expm, a.astype(np.float64)),
)
