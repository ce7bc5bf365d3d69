"""The spectra of a signal's overlapping frames, and the way back."""

from __future__ import annotations

from autodiff.autograd.rules import overlap_add
from autodiff.fft.transforms import fft, ifft, irfft, rfft
from autodiff.functions.arguments import as_int, require, require_ndim, require_tensors
from autodiff.functions.autocasting import follow_autocast
from autodiff.functions.conversion import view_as_real
from autodiff.functions.creation import ones
from autodiff.functions.shapes import pad_dim
from autodiff.nn.functional import pad
from autodiff.tensor_class import Tensor
from dispatch.dtypes import Category
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.layout import layout_of


def _framing(
    name: str, input: Tensor, n_fft: int, hop_length: int | None, win_length: int | None, window: Tensor | None
) -> tuple[int, int, Tensor]:
    """The hop, the window's own length, and the window in the middle of a frame."""
    hop = as_int(n_fft) // 4 if hop_length is None else as_int(hop_length)
    width = as_int(n_fft if win_length is None else win_length)
    if hop < 1 or not 0 < width <= n_fft:
        raise ArgumentError(f"{name} needs hop_length > 0 and 0 < win_length <= n_fft, got {hop}, {width} and {n_fft}")
    window = ones(width, dtype=input.dtype.to_real(), device=input.device) if window is None else window
    require_tensors(name, window)
    if window.shape != (width,):
        raise ShapeError(f"{name}: the window must be a vector of win_length={width}, not a {window.layout}")
    before = (n_fft - width) // 2
    return hop, width, pad_dim(window, 0, before, n_fft - width - before)


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """The short-time Fourier transform of a signal or a batch, as (..., frequencies, frames)."""
    require_ndim("stft", input, 1, 2)
    if input.dtype.category < Category.FLOAT:
        raise DTypeError(f"stft needs a floating or complex signal, not a {input.layout}; convert it with .float()")
    hop, width, taper = _framing("stft", input, n_fft, hop_length, win_length, window)
    is_complex = input.is_complex() or taper.is_complex()
    if return_complex is None and not is_complex:
        raise ArgumentError("stft of a real signal needs return_complex=True, or False for pairs of real numbers")
    if (onesided and is_complex) or (center and align_to_window is not None):
        raise ArgumentError("stft: onesided needs a real signal and window, and align_to_window needs center=False")
    if center:
        input = pad(input.unsqueeze(-2), (n_fft // 2, n_fft // 2), pad_mode).squeeze(-2)
    elif align_to_window:
        input = pad_dim(input, input.ndim - 1, (n_fft - width) // 2, (n_fft - width + 1) // 2)
    if n_fft > input.shape[-1]:
        raise ShapeError(f"stft: a frame of n_fft={n_fft} does not fit in a {input.layout}")
    transform = fft if is_complex or (onesided is not None and not onesided) else rfft
    spectra = transform(input.unfold(-1, n_fft, hop) * taper, norm="ortho" if normalized else None).mT
    return spectra if return_complex is None or return_complex else view_as_real(spectra)


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    *batch, count, size = frames.shape
    signal = layout_of((*batch, size + hop * (count - 1)), frames.dtype.to_real(), frames.device)
    return overlap_add(frames, signal, len(batch), size, hop)


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft` is nearest to `input`. It is cut, or padded with zeros, to `length`."""
    require_ndim("istft", input, 2, 3)
    if not input.is_complex():
        raise DTypeError(f"istft needs complex spectra, not a {input.layout}; use view_as_complex")
    hop, width, taper = _framing("istft", input, n_fft, hop_length, win_length, window)
    onesided = input.shape[-2] != n_fft if onesided is None else onesided
    if input.shape[-2] != (rows := n_fft // 2 + 1 if onesided else n_fft) or not input.numel():
        raise ShapeError(f"istft needs frames of {rows} frequencies for n_fft={n_fft}, not a {input.layout}")
    if hop > width or (length is not None and as_int(length) < 1):
        raise ArgumentError(f"istft needs hop_length <= win_length and length > 0, got {hop}, {width} and {length}")
    if onesided if return_complex else taper.is_complex():
        raise ArgumentError("istft: a complex window needs return_complex=True, and that needs both sides of spectra")
    frames = (ifft if return_complex else irfft)(input.mT, n_fft, norm="ortho" if normalized else None)
    signal = _overlapped(frames * taper, hop)
    envelope = _overlapped((taper * taper).expand(input.shape[-1], n_fft), hop)
    start = n_fft // 2 if center else 0
    kept = slice(start, len(envelope) - start if length is None else start + length)
    require(envelope[kept].abs() >= 1e-11, "istft: the windows leave a gap; use center=True, or a shorter hop")
    signal = signal[..., kept] / envelope[kept]
    return signal if length is None else pad_dim(signal, signal.ndim - 1, 0, length - signal.shape[-1])


follow_autocast(__name__)
