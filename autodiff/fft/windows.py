"""Tapers for the frames of `stft`. A `periodic` one is the symmetric one of one more point, without its last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Unpack

import numpy as np

from autodiff.fft.frequencies import from_table
from autodiff.functions.arguments import as_int
from autodiff.functions.creation.filled import Options
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError


def taper(
    name: str, symmetric: Callable[[int], np.ndarray], length: int, periodic: bool, options: Options, alone: float = 1
) -> Tensor:
    """A window made from its symmetric form. A window of a single point has the value `alone`."""
    if (length := as_int(length)) < 0:
        raise ArgumentError(f"{name}: the length cannot be negative, got {length}")
    values = np.full(length, alone, float) if length < 2 else symmetric(length + bool(periodic))[:length]
    return from_table(name, values, options)


def hann_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """One period of a raised cosine."""
    return taper("hann_window", np.hanning, window_length, periodic, options)


def hamming_window(
    window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Unpack[Options]
) -> Tensor:
    """One period of `alpha - beta * cos`."""
    return taper("hamming_window", lambda n: alpha + beta * (2 * np.hanning(n) - 1), window_length, periodic, options)


def blackman_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """A sum of two cosines, with lower side lobes than one has."""
    return taper("blackman_window", np.blackman, window_length, periodic, options)


def bartlett_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """A triangle."""
    return taper("bartlett_window", np.bartlett, window_length, periodic, options)


def kaiser_window(window_length: int, periodic: bool = True, beta: float = 12.0, **options: Unpack[Options]) -> Tensor:
    """A Bessel taper. A larger `beta` gives a wider main lobe and lower side lobes."""
    return taper("kaiser_window", lambda n: np.kaiser(n, beta), window_length, periodic, options)
