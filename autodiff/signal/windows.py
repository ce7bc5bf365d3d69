"""Windows of `M` points. They are symmetric, for filter design, unless `sym=False`, which suits spectral analysis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import numpy as np

from autodiff.fft.windows import taper
from autodiff.functions.creation.filled import Options
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError

__all__ = [
    "bartlett", "blackman", "cosine", "exponential", "gaussian", "general_cosine", "general_hamming", "hamming", "hann",
    "kaiser", "nuttall",
]  # fmt: skip


def _cosines(name: str, weights: Sequence[float], M: int, sym: bool, options: Options) -> Tensor:
    def symmetric(n: int) -> np.ndarray:
        return np.polynomial.chebyshev.chebval(np.cos(np.linspace(-np.pi, np.pi, n)), np.array(weights, float))

    return taper(name, symmetric, M, not sym, options)


def general_cosine(M: int, *, a: Sequence[float], sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """A sum of cosines about the middle, where `a[k]` weighs the one with k periods."""
    if not isinstance(a, list | tuple) or not a:
        raise ArgumentError(f"general_cosine: a must be a list of one or more weights, not {a!r}")
    return _cosines("general_cosine", a, M, sym, options)


def general_hamming(M: int, *, alpha: float = 0.54, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """One period of `alpha - (1 - alpha) * cos`."""
    return _cosines("general_hamming", (alpha, 1 - alpha), M, sym, options)


def hamming(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """One period of `0.54 - 0.46 * cos`."""
    return taper("hamming", np.hamming, M, not sym, options)


def hann(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """One period of a raised cosine."""
    return taper("hann", np.hanning, M, not sym, options)


def blackman(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """A sum of two cosines, with lower side lobes than one has."""
    return taper("blackman", np.blackman, M, not sym, options)


def nuttall(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """The sum of three cosines that has the lowest side lobes."""
    return _cosines("nuttall", (0.3635819, 0.4891775, 0.1365995, 0.0106411), M, sym, options)


def bartlett(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """A triangle."""
    return taper("bartlett", np.bartlett, M, not sym, options)


def cosine(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """Half a period of a sine."""
    return taper("cosine", lambda n: np.sin((np.arange(n) + 0.5) * np.pi / n), M, not sym, options)


def kaiser(M: int, *, beta: float = 12.0, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """A Bessel taper. A larger `beta` gives a wider main lobe and lower side lobes."""
    if not beta >= 0:
        raise ArgumentError(f"kaiser: beta cannot be negative, got {beta}")
    return taper("kaiser", lambda n: np.kaiser(n, beta), M, not sym, options)


def gaussian(M: int, *, std: float = 1.0, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """A bell with a standard deviation of `std` points."""
    if not std > 0:
        raise ArgumentError(f"gaussian: std must be positive, got {std}")
    return taper("gaussian", lambda n: np.exp(-(((np.arange(n) - (n - 1) / 2) / std) ** 2) / 2), M, not sym, options)


def exponential(
    M: int, *, center: float | None = None, tau: float = 1.0, sym: bool = True, **options: Unpack[Options]
) -> Tensor:
    """A peak at `center`, by default the middle, which falls by a factor of e in every `tau` points."""
    if not tau > 0:
        raise ArgumentError(f"exponential: tau must be positive, got {tau}")
    if sym and center is not None:
        raise ArgumentError("exponential: a symmetric window peaks in its middle; pass sym=False with center")

    def decay(n: int) -> np.ndarray:
        return np.exp(-abs(np.arange(n) - ((n - 1) / 2 if center is None else center)) / tau)

    return taper("exponential", decay, M, not sym, options, alone=decay(1)[0])
