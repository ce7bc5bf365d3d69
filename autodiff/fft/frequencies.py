"""Which frequency each term of a spectrum stands for."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from autodiff.functions.arguments import Dims, as_int, as_ints, require_tensors
from autodiff.functions.creation import tensor
from autodiff.functions.creation.filled import Options, finished, placement
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.errors import ArgumentError, DTypeError


def from_table(name: str, values: np.ndarray, options: Options) -> Tensor:
    """A new floating tensor of numbers that were worked out on the host, in float64."""
    dtype, device = placement(options, dtypes.default_float())
    if dtype.category < dtypes.Category.FLOAT:
        raise DTypeError(f"{name} needs a floating dtype, not {dtype.name}")
    return finished(tensor(values, dtype, device), options)


def _checked(name: str, n: int, d: float) -> int:
    if as_int(n) < 0 or not d:
        raise ArgumentError(f"{name}: n cannot be negative, nor d zero; got {n} and {d}")
    return as_int(n)


def fftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequencies of `fft`'s terms, for `n` samples that lie `d` apart."""
    return from_table("fftfreq", np.fft.fftfreq(n, float(d)) if _checked("fftfreq", n, d) else np.empty(0), options)


def rfftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequencies of `rfft`'s terms, for `n` samples that lie `d` apart."""
    return from_table("rfftfreq", np.fft.rfftfreq(n, float(d)) if _checked("rfftfreq", n, d) else np.empty(0), options)


def _shifted(name: str, input: Tensor, dim: Dims, direction: int) -> Tensor:
    require_tensors(name, input)
    dims = tuple(range(input.ndim)) if dim is None else as_ints((dim,))
    return input.roll([direction * (input.size(d) // 2) for d in dims], dims) if dims else input.clone()


def fftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """Put the terms of a spectrum in order of frequency, with 0 in the middle."""
    return _shifted("fftshift", input, dim, 1)


def ifftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", input, dim, -1)
