"""Discrete Fourier transforms, under the names of `torch.fft`."""

from typing import TYPE_CHECKING

from autodiff.base.missing import explain_missing
from autodiff.fft.frequencies import fftfreq, fftshift, ifftshift, rfftfreq
from autodiff.fft.transforms import *  # noqa: F403
from autodiff.functions.autocasting import follow_autocast as _follow_autocast

__all__ = [  # noqa: F405
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "hfft2", "hfftn", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "ihfft2", "ihfftn", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)


_follow_autocast(__name__)
