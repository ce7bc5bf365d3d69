"""Discrete Fourier transforms, from NumPy. None is scaled, and a complex array is a real one with a last size of 2.

`dims` count back from the signal's last dimension, as -1, so that any number of batch dimensions may come first.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dispatch.layout import Layout, Shape, replaced
from dispatch.primitives.base import Result
from dispatch.primitives.routines import HostRoutine

Array = np.ndarray[Any, Any]


class _Transform(HostRoutine):
    takes_batches = True


def as_complex(pairs: Array) -> Array:
    return pairs.astype(pairs.dtype, order="C", copy=False).view(f"c{2 * pairs.itemsize}")[..., 0]


def as_pairs(numbers: Array) -> Array:
    return numbers[..., None].view(numbers.real.dtype)


def _fft(a: Array, dims: Shape, inverse: bool) -> Array:
    numbers = as_complex(a)
    return as_pairs(np.fft.ifftn(numbers, axes=dims, norm="forward") if inverse else np.fft.fftn(numbers, axes=dims))


def _irfft(a: Array, dims: Shape, length: int) -> Array:
    return np.fft.irfftn(as_complex(a), [*(a.shape[dim - 1] for dim in dims[:-1]), length], dims, "forward")


def _rfft_rule(a: Layout, dims: Shape) -> Result:
    return Result((*replaced(a.shape, a.ndim + dims[-1], a.shape[dims[-1]] // 2 + 1), 2), a.dtype)


def _irfft_rule(a: Layout, dims: Shape, length: int) -> Result:
    return Result(replaced(a.shape[:-1], a.ndim - 1 + dims[-1], length), a.dtype)


fft = _Transform("fft", "a", "dims inverse", lambda a, *_: Result(a.shape, a.dtype), _fft)

# A real signal's spectrum is Hermitian, so these two keep only its first half along the last of `dims`.
rfft = _Transform("rfft", "a", "dims", _rfft_rule, lambda a, dims: as_pairs(np.fft.rfftn(a, axes=dims)))
irfft = _Transform("irfft", "a", "dims length", _irfft_rule, _irfft)
