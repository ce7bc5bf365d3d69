"""The six transforms, each in one, two and any number of dimensions.

Each routine is linear, and its gradient is another of them, so there are derivatives of any order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from autodiff.base.variants import unpaired
from autodiff.complex.tensor import paired
from autodiff.functions.arguments import Dims, as_dim, as_float, as_ints, require_ndim
from autodiff.functions.creation import arange
from autodiff.functions.decorators import stored
from autodiff.functions.shapes import pad_dim
from autodiff.tape.record import apply, gradient
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.layout import Layout, Shape
from dispatch.primitives import fourier

__all__ = [
    "fft", "fft2", "fftn", "hfft", "hfft2", "hfftn", "ifft", "ifft2", "ifftn", "ihfft", "ihfft2", "ihfftn", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftn",
]  # fmt: skip


def _multiplicity(half: Tensor, dim: int, length: int) -> Tensor:
    """How often each term of half a spectrum occurs in the whole: once if it is its own mirror image, else twice."""
    k = arange(half.shape[dim - 1], device=half.device).reshape(-1, *[1] * -dim)
    return 1 + ((k > 0) & (2 * k < length)).to(half.dtype)


def _rfft_gradient(g: Tensor, a_layout: Layout, dims: Shape) -> Tensor:
    length = a_layout.shape[dims[-1]]
    return apply(fourier.irfft, (g / _multiplicity(g, dims[-1], length),), (dims, length))


def _irfft_gradient(g: Tensor, dims: Shape, length: int) -> Tensor:
    half = apply(fourier.rfft, (g,), (dims,))
    return half * _multiplicity(half, dims[-1], length)


gradient(fourier.fft, a=lambda g, dims, inverse: apply(fourier.fft, (g,), (dims, not inverse)))
gradient(fourier.rfft, a=_rfft_gradient)
gradient(fourier.irfft, a=_irfft_gradient)


class _Kind(NamedTuple):
    inverse: bool
    meaning: str
    from_real: bool = False
    to_real: bool = False


def _extent(name: str, x: Tensor, s: Any, dim: Dims, to_real: bool) -> tuple[Shape, Shape]:
    """The dimensions to transform, and the signal's length along each."""
    sizes = None if s is None else as_ints((s,))
    chosen = range(-len(x.shape if sizes is None else sizes), 0) if dim is None else as_ints((dim,))
    dims = tuple(as_dim(d, x.ndim) for d in chosen)
    if len(set(dims)) < len(dims) or (sizes is not None and len(sizes) != len(dims)):
        raise ArgumentError(f"{name}: dim={dim} must name each dimension once, and s={s} give a length for each")
    implied = [2 * (x.shape[d] - 1) if to_real and d == dims[-1] else x.shape[d] for d in dims]
    lengths = tuple(implied if sizes is None else (own if n == -1 else n for n, own in zip(sizes, implied)))
    if min(lengths, default=1) < 1:
        raise ShapeError(f"{name}: a signal needs at least one point, but a {x.layout} gives {list(lengths)}")
    return dims, lengths


def _resized(x: Tensor, dims: Shape, lengths: Shape) -> Tensor:
    for dim, n in zip(dims, lengths):
        if n != x.shape[dim]:
            x = x.narrow(dim, 0, n) if n < x.shape[dim] else pad_dim(x, dim, 0, n - x.shape[dim])
    return x


def _scale(name: str, norm: str | None, inverse: bool, points: int) -> float:
    if norm not in (None, "backward", "forward", "ortho"):
        raise ArgumentError(f"{name}: norm must be 'backward', 'forward' or 'ortho', not {norm!r}")
    return points**-0.5 if norm == "ortho" else 1 / points if inverse != (norm == "forward") else 1


def _unscaled(kind: _Kind, x: Tensor, dims: Shape, lengths: Shape) -> Tensor:
    from_end = tuple(dim - x.ndim for dim in dims)
    if kind.from_real:
        half = paired(apply(fourier.rfft, (_resized(x, dims, lengths),), (from_end,)))
        return half.conj() if kind.inverse else half
    z = x.to(x.dtype.to_complex())
    if kind.to_real:
        half = _resized(unpaired(z if kind.inverse else z.conj()), dims, (*lengths[:-1], lengths[-1] // 2 + 1))
        return apply(fourier.irfft, (half,), (from_end, lengths[-1]))
    whole = _resized(unpaired(z), dims, lengths)
    return paired(apply(fourier.fft, (whole,), (from_end, kind.inverse))) if dims else z.clone()


def _transformed(name: str, kind: _Kind, input: Tensor, s: Any, dim: Dims, norm: str | None) -> Tensor:
    require_ndim(name, input, 1)
    x = as_float(input)
    if x.itemsize == 2 or (kind.from_real and x.is_complex()):
        remedy = f"use {name.replace('rfft', 'fft').replace('hfft', 'fft')}" if x.is_complex() else "use .float()"
        raise DTypeError(f"{name} does not take a {x.layout}; {remedy}")
    dims, lengths = _extent(name, x, s, dim, kind.to_real)
    if not dims and (kind.from_real or kind.to_real):
        raise ArgumentError(f"{name} needs at least one dimension to transform")
    scale, result = _scale(name, norm, kind.inverse, math.prod(lengths)), _unscaled(kind, x, dims, lengths)
    if scale == 1:
        return result
    return paired(unpaired(result) * scale) if result.is_complex() else result * scale


def _family(name: str, kind: _Kind) -> tuple[Callable[..., Tensor], ...]:
    def one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None, *, out: Any = None) -> Tensor:
        if n is not None and as_ints((n,)) == (-1,):
            raise ShapeError(f"{name}: a signal needs at least one point, but n is {n}")
        return stored(_transformed(name, kind, input, None if n is None else (n,), (dim,), norm), out)

    def two(
        input: Tensor, s: Sequence[int] | None = None, dim: Dims = (-2, -1), norm: str | None = None, *, out: Any = None
    ) -> Tensor:
        return stored(_transformed(f"{name}2", kind, input, s, dim, norm), out)

    def many(
        input: Tensor, s: Sequence[int] | None = None, dim: Dims = None, norm: str | None = None, *, out: Any = None
    ) -> Tensor:
        return stored(_transformed(f"{name}n", kind, input, s, dim, norm), out)

    for function, suffix, along in ((one, "", "one dimension"), (two, "2", "two"), (many, "n", "several, or all")):
        function.__name__ = function.__qualname__ = name + suffix
        function.__doc__ = f"{kind.meaning if function is one else f'`{name}`'}, along {along}."
    return one, two, many


fft, fft2, fftn = _family("fft", _Kind(False, "The discrete Fourier transform"))
ifft, ifft2, ifftn = _family("ifft", _Kind(True, "The inverse of `fft`"))
rfft, rfft2, rfftn = _family("rfft", _Kind(False, "Half the spectrum of a real signal", from_real=True))
irfft, irfft2, irfftn = _family("irfft", _Kind(True, "The inverse of `rfft`", to_real=True))
hfft, hfft2, hfftn = _family("hfft", _Kind(False, "The real spectrum of half a Hermitian signal", to_real=True))
ihfft, ihfft2, ihfftn = _family("ihfft", _Kind(True, "The inverse of `hfft`", from_real=True))
