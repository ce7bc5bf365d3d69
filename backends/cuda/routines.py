"""Factorisations by cuSOLVER and Fourier transforms by cuFFT, both through CuPy.

The functions here are spelled in NumPy, which hands a call on CuPy's arrays to CuPy. Each host routine stays the
definition. cuSOLVER is given only finite matrices, and is believed only if it reports no failure and gives no
NaN. Any other call is made again on the host, so every device raises the same errors and gives the same NaN.
"""

from __future__ import annotations

import importlib
import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from backends.cuda import toolkit
from dispatch.backend import VendorRoutine
from dispatch.layout import Shape
from dispatch.primitives import Call, fourier, lapack

if TYPE_CHECKING:
    from backends.cuda.backend import CudaBackend

Array = Any


def _scipy() -> Any:
    return importlib.import_module("cupyx.scipy.linalg")


def _solve_triangular(a: Array, b: Array, upper: bool, unit: bool) -> Array:
    if not (unit or a.diagonal(0, -2, -1).all()):  # which cuBLAS does not check
        raise np.linalg.LinAlgError
    return _scipy().solve_triangular(a, b, lower=not upper, unit_diagonal=unit)


def _lu(a: Array, checks: bool) -> Array:
    with warnings.catch_warnings(action="ignore"):  # about a singular matrix
        both, pivots = _scipy().lu_factor(a, check_finite=False)
    if not both.diagonal().all():
        raise np.linalg.LinAlgError
    return lapack.packed(a, [both, pivots + 1])


def _cofactors(a: Array) -> Array:
    return np.linalg.det(a)[..., None, None] * np.linalg.inv(a).swapaxes(-2, -1)


def _expm(a: Array) -> Array:
    if not np.isfinite(result := _scipy().expm(a)).all():  # CuPy's scaling may overflow where the result does not
        raise OverflowError
    return result


class _Solver(NamedTuple):
    """A cuSOLVER routine. Below `least` elements, going through the host is faster than the checks and CuPy's Python.

    That was measured for the first three solvers, on an H200. The other limits are estimates.
    """

    function: Callable[..., Array]
    least: int  # elements in one call of the library
    most_batched: float = 0  # the longest side for which one call takes a whole batch

    def takes_batch(self, shape: Shape) -> bool:
        return math.prod(shape[:-2]) > 1 and max(shape[-2:]) <= self.most_batched

    def repays(self, shapes: Sequence[Shape]) -> bool:
        sizes = [math.prod(shape if self.takes_batch(shapes[0]) else shape[-2:]) for shape in shapes]
        return min(sizes) > 0 and max(sizes) >= self.least


_SOLVERS = {
    lapack.solve: _Solver(np.linalg.solve, 1 << 15, 256),
    lapack.solve_triangular: _Solver(_solve_triangular, 1 << 14, 512),
    lapack.inv: _Solver(lambda a, _: np.linalg.inv(a), 1 << 15, 256),
    lapack.det: _Solver(np.linalg.det, 1 << 15, math.inf),
    lapack.slogdet: _Solver(lambda a: np.stack(np.linalg.slogdet(a), -1), 1 << 15, math.inf),
    lapack.cofactors: _Solver(_cofactors, 1 << 15, 256),
    lapack.cholesky: _Solver(np.linalg.cholesky, 1 << 15, 512),
    lapack.partial_cholesky: _Solver(np.linalg.cholesky, 1 << 15, 512),
    lapack.lu: _Solver(_lu, 1 << 15),
    lapack.qr: _Solver(lapack.qr.function, 1 << 14),
    lapack.svd: _Solver(lambda a, full: lapack.packed(a, np.linalg.svd(a, full)), 1 << 15, 32),
    lapack.svdvals: _Solver(partial(np.linalg.svd, compute_uv=False), 1 << 15, 32),
    lapack.eigh: _Solver(lambda a: lapack.packed(a, np.linalg.eigh(a)), 1 << 14, 32),
    lapack.eigvalsh: _Solver(np.linalg.eigvalsh, 1 << 15, 32),
    lapack.matrix_exp: _Solver(_expm, 1 << 14),
}


def _solved(solver: _Solver, attrs: tuple[Any, ...], *operands: Array) -> Array | None:
    """Solve in float64, as the host does, or return None. The result has one batch dimension, or none."""
    batches = [x.astype(np.float64, order="C").reshape(-1, *x.shape[-2:]) for x in operands]
    if not all(np.isfinite(x).all() for x in batches):
        return None
    try:
        with importlib.import_module("cupyx").errstate(linalg="raise"):
            if solver.takes_batch(operands[0].shape):
                result = solver.function(*batches, *attrs)
            else:
                each = [solver.function(*matrices, *attrs) for matrices in zip(*batches)]
                result = np.stack(each) if len(each) > 1 else each[0]
    except (np.linalg.LinAlgError, OverflowError):
        return None
    return None if np.isnan(result).any() else result


def _transformed(function: Callable[..., Array], attrs: tuple[Any, ...], a: Array) -> Array:
    """cuFFT needs even a real signal to be aligned as a complex number is."""
    return function(a if a.flags.c_contiguous and a.data.ptr % (2 * a.itemsize) == 0 else a.copy(), *attrs)


def _irfft(a: Array, dims: Shape, length: int) -> Array:
    """A real signal's zero and Nyquist terms are real. NumPy ignores their imaginary parts, and cuFFT may not."""
    *others, last = dims
    numbers = fourier.as_complex(a)
    half = np.fft.ifftn(numbers, axes=others, norm="forward") if others else numbers.copy()
    np.moveaxis(half, last, -1).imag[..., :: length if length % 2 else length // 2] = 0
    return np.fft.irfft(half, length, last, "forward")


_TRANSFORMS = {fourier.fft: fourier.fft.function, fourier.rfft: fourier.rfft.function, fourier.irfft: _irfft}


@cache
def _is_installed(library: str) -> bool:
    return next(toolkit.libraries(library.lower()), None) is not None


def routine_for(backend: CudaBackend, call: Call) -> VendorRoutine | None:
    """See `Backend.vendor_routine`."""
    primitive: Any = call.primitive
    layouts = [call.layout(n) for n in range(len(call.operands))]
    if primitive in _TRANSFORMS and layouts[0].size:
        library, function = "cuFFT", partial(_transformed, _TRANSFORMS[primitive], call.attrs)
    elif primitive in _SOLVERS and _SOLVERS[primitive].repays([x.shape for x in layouts]):
        library, function = "cuSOLVER", partial(_solved, _SOLVERS[primitive], call.attrs)
    else:
        return None

    def launch(places: Sequence[Any]) -> Any:
        with backend.ordered_cupy() as cupy:
            result = function(*map(backend.export, places, layouts))
            return None if result is None else backend.adopt(cupy.ascontiguousarray(result, call.result.dtype.numpy))

    return VendorRoutine(library, launch) if call.result.size and _is_installed(library) else None
