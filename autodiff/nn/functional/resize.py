"""Changing an image's size: padding, resampling, and trading space for channels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autodiff.functions.arguments import as_int
from autodiff.functions.creation import tensor
from autodiff.functions.shapes import cat, pad_dims
from autodiff.nn.functional import pooling
from autodiff.nn.functional.arguments import Sizes, narrowed, per_dim, require_choice, require_images, widened
from autodiff.nn.functional.windows import windows
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, ShapeError, UnsupportedError
from dispatch.layout import Shape, replaced

_SMOOTH_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_AREA = (pooling.adaptive_avg_pool1d, pooling.adaptive_avg_pool2d, pooling.adaptive_avg_pool3d)
_CUBIC_SHARPNESS = -0.75


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` holds (before, after) pairs, from the last dimension back. A negative amount crops."""
    require_choice("pad: mode", mode, ("constant", "reflect", "replicate", "circular"))
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ArgumentError(f"pad takes a (before, after) pair for each of at most {input.ndim} dimensions, not {pad}")
    if value and mode != "constant":
        raise ArgumentError(f"pad: a value has no meaning in mode {mode!r}")
    x, edges = input, [(0, 0, 0)] * input.ndim
    for dim, before, after in zip(reversed(range(input.ndim)), map(as_int, pad[::2]), map(as_int, pad[1::2])):
        if mode in ("constant", "circular"):  # these crop first, and the other modes last
            x, before, after = _cropped(x, dim, before, after), max(before, 0), max(after, 0)
        if mode == "constant":
            edges[dim] = (before, after, 0)
        else:
            x = _cropped(_continued(x, dim, max(before, 0), max(after, 0), mode), dim, before, after)
    x = pad_dims(x, tuple(edges), value or 0)
    return x.clone() if x.storage is input.storage else x


def _cropped(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    start, end = max(-before, 0), x.shape[dim] + min(after, 0)
    if end < start:
        raise ShapeError(f"pad: ({before}, {after}) crops more than dimension {dim} of a {x.layout} has")
    return x if end - start == x.shape[dim] else x.narrow(dim, start, end - start)


def _continued(x: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    """`x` with its own elements added at both ends of `dim`."""
    n, longest = x.shape[dim], max(before, after)
    if longest == 0:
        return x
    if n == 0 or longest > {"reflect": n - 1, "circular": n}.get(mode, longest):
        raise ShapeError(f"pad: dimension {dim} of a {x.layout} is too short for {longest} more in mode {mode!r}")
    if mode == "reflect":
        head, tail = x.narrow(dim, 1, before).flip(dim), x.narrow(dim, n - 1 - after, after).flip(dim)
    elif mode == "circular":
        head, tail = x.narrow(dim, n - before, before), x.narrow(dim, 0, after)
    else:
        head, tail = (x.narrow(dim, i, 1).expand(replaced(x.shape, dim, m)) for i, m in ((0, before), (n - 1, after)))
    return cat([head, x, tail], dim)


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resample (batch, channels, *image) to `size`, or by `scale_factor`."""
    require_choice("interpolate: mode", mode, ("nearest", "nearest-exact", "area", *_SMOOTH_RANKS))
    rank = input.ndim - 2
    if not 1 <= rank <= 3 or rank != _SMOOTH_RANKS.get(mode, rank) or 0 in input.shape[2:]:
        wanted = _SMOOTH_RANKS.get(mode, "1 to 3")
        raise ShapeError(f"interpolate: mode {mode!r} takes (batch, channels, {wanted} more), not a {input.layout}")
    if align_corners is not None and mode not in _SMOOTH_RANKS:
        raise ArgumentError(f"interpolate: align_corners has no meaning in mode {mode!r}; leave it None")
    if antialias:
        raise UnsupportedError("interpolate has no antialias; mode='area' also averages when it shrinks")
    sizes, steps = _sizes_and_steps(input.shape[2:], size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        return _AREA[rank - 1](input, sizes)
    x = widened(input, "interpolate") if mode in _SMOOTH_RANKS else input
    for dim, (count, step) in enumerate(zip(sizes, steps), 2):
        if mode in _SMOOTH_RANKS:
            x = _blend(x, dim, count, step, bool(align_corners), cubic=mode == "bicubic")
        else:
            x = _nearest(x, dim, count, step, 0.5 if mode == "nearest-exact" else 0.0)
    return narrowed(x.contiguous(), input)


def _sizes_and_steps(
    image: Shape, size: Sizes | None, scale_factor: float | Sequence[float] | None, recompute: bool
) -> tuple[Shape, list[float]]:
    """The output's sizes, and how far apart its elements lie in the input."""
    if (size is None) == (scale_factor is None) or (recompute and scale_factor is None):
        raise ArgumentError("interpolate takes either size or scale_factor, and recomputes only a scale_factor")
    if scale_factor is not None:
        factors = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * len(image)
        if len(factors) != len(image):
            raise ArgumentError(f"interpolate: scale_factor must be one number or {len(image)}, not {scale_factor}")
        size = [math.floor(n * factor) for n, factor in zip(image, factors)]
    sizes = per_dim(size, len(image), "interpolate: the output's size")
    if scale_factor is None or recompute:
        return sizes, [n / count for n, count in zip(image, sizes)]
    return sizes, [1 / factor for factor in factors]


def _pick(x: Tensor, dim: int, index: np.ndarray) -> Tensor:
    return x.index_select(dim, tensor(np.clip(index, 0, x.shape[dim] - 1).astype(np.int64), device=x.device))


def _nearest(x: Tensor, dim: int, count: int, step: float, shift: float) -> Tensor:
    # In float32, as PyTorch rounds: a place that falls on a boundary must go to the same side.
    index = np.floor((np.arange(count, dtype=np.float32) + np.float32(shift)) * np.float32(step))
    times = count // x.shape[dim]
    if times > 1 and np.array_equal(index, np.arange(x.shape[dim]).repeat(times)):  # its gradient needs no scatter
        return x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], times, *x.shape[dim + 1 :]).flatten(dim, dim + 1)
    return _pick(x, dim, index)


def _cubic(distance: np.ndarray) -> np.ndarray:
    """Keys' convolution kernel."""
    a, d = _CUBIC_SHARPNESS, np.abs(distance)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


def _blend(x: Tensor, dim: int, count: int, step: float, align_corners: bool, cubic: bool) -> Tensor:
    """Each output is a weighted sum of the two or four inputs around its place."""
    places = np.linspace(0, x.shape[dim] - 1, count) if align_corners else (np.arange(count) + 0.5) * step - 0.5
    if count == x.shape[dim] and not cubic:
        places = np.arange(count, dtype=float)  # a factor too near 1 to change the size shifts nothing
    taps = np.floor(places)[:, None] + (np.arange(-1, 3) if cubic else np.arange(2))
    weights = _cubic(taps - places[:, None]) if cubic else 1 - np.abs(taps - places[:, None])
    near = _pick(x, dim, taps.ravel()).reshape(*x.shape[:dim], *taps.shape, *x.shape[dim + 1 :])
    return (near * tensor(weights.reshape(*taps.shape, *[1] * (x.ndim - dim - 1)), x.dtype, x.device)).sum(dim + 1)


def _regroup(input: Tensor, split: Shape, order: Shape, joined: Shape) -> Tensor:
    moved = input.reshape(math.prod(input.shape[:-3]), *split).permute(0, *order)
    return moved.clone().reshape(*input.shape[:-3], *joined)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """(..., C * r * r, H, W) as (..., C, H * r, W * r)."""
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-3] % (r * r):
        raise ShapeError(f"pixel_shuffle takes (..., C, H, W) with C a multiple of {r * r}, not a {input.layout}")
    c, (h, w) = input.shape[-3] // (r * r), input.shape[-2:]
    return _regroup(input, (c, r, r, h, w), (1, 4, 2, 5, 3), (c, h * r, w * r))


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """(..., C, H * r, W * r) as (..., C * r * r, H, W)."""
    r = downscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-2] % r or input.shape[-1] % r:
        raise ShapeError(f"pixel_unshuffle takes (..., C, H, W) with H and W multiples of {r}, not a {input.layout}")
    c, h, w = input.shape[-3], input.shape[-2] // r, input.shape[-1] // r
    return _regroup(input, (c, h, r, w, r), (1, 3, 5, 2, 4), (c * r * r, h, w))


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """The patches of (batch, channels, height, width) as columns: (batch, channels * kernel area, patches)."""
    require_images("unfold", input, 2)
    edges = tuple((n, n, 0) for n in per_dim(padding, 2, "padding", least=0))
    padded = pad_dims(input, ((0, 0, 0),) * (input.ndim - 2) + edges)
    view = windows(
        padded, per_dim(kernel_size, 2, "kernel_size"), per_dim(stride, 2, "stride"), per_dim(dilation, 2, "dilation")
    )
    return view.permute(*range(input.ndim - 2), -2, -1, -4, -3).clone().flatten(-5, -3).flatten(-2)
