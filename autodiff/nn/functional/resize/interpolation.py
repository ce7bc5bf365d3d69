"""Resampling an image to another size, one dimension at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.functions.creation import tensor
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional import pooling
from autodiff.nn.functional.arguments import Sizes, narrowed, per_dim, require_choice, widened
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.errors import ArgumentError, ShapeError
from dispatch.layout import Shape

_SMOOTH_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}
_AREA = (pooling.adaptive_avg_pool1d, pooling.adaptive_avg_pool2d, pooling.adaptive_avg_pool3d)

Factors = list[float] | None
Taps = tuple[np.ndarray, np.ndarray]
"""For each output, the places of the inputs that it sums, and their weights."""


@checks_settings
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resample (batch, channels, *image) to `size`, or by `scale_factor`. `antialias` averages as it shrinks."""
    require_choice("interpolate: mode", mode, ("nearest", "nearest-exact", "area", *_SMOOTH_RANKS))
    rank = input.ndim - 2
    if not 1 <= rank <= 3 or rank != _SMOOTH_RANKS.get(mode, rank) or 0 in input.shape[2:]:
        wanted = _SMOOTH_RANKS.get(mode, "1 to 3")
        raise ShapeError(f"interpolate: mode {mode!r} takes (batch, channels, {wanted} more), not a {input.layout}")
    if align_corners is not None and mode not in _SMOOTH_RANKS:
        raise ArgumentError(f"interpolate: align_corners has no meaning in mode {mode!r}; leave it None")
    if (antialias and mode not in _FILTERS) or (mode == "lanczos" and (align_corners or not antialias)):
        raise ArgumentError(
            "interpolate: antialias is for modes 'bilinear', 'bicubic' and 'lanczos', the last of which needs it and "
            f"cannot align corners; got mode={mode!r}, antialias={antialias} and align_corners={align_corners}"
        )
    sizes, factors = _sizes_and_factors(input.shape[2:], size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        return _AREA[rank - 1](input, sizes)
    return _resampled(input, sizes, factors, bool(recompute_scale_factor), mode, bool(align_corners), bool(antialias))


@composite()
def _resampled(
    input: Tensor, sizes: Shape, factors: Factors, recompute: bool, mode: str, align_corners: bool, antialias: bool
) -> Tensor:
    if factors is None or recompute:
        steps = [n / count for n, count in zip(input.shape[2:], sizes)]  # output spacing, in input pixels
    else:
        steps = [1 / factor for factor in factors]
    if mode in _SMOOTH_RANKS:
        return _smooth(input, sizes, steps, mode, align_corners, antialias)
    for dim, (count, step) in enumerate(zip(sizes, steps), 2):
        input = _nearest(input, dim, count, step, 0.5 if mode == "nearest-exact" else 0.0)
    return input.contiguous()


def upsample(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """An older name for `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(
    input: Tensor, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None
) -> Tensor:
    """An older name for `interpolate` in mode `"nearest"`."""
    return interpolate(input, size, scale_factor)


def upsample_bilinear(
    input: Tensor, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None
) -> Tensor:
    """An older name for `interpolate` in mode `"bilinear"`, with aligned corners."""
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)


def _sizes_and_factors(
    image: Shape, size: Sizes | None, scale_factor: float | Sequence[float] | None, recompute: bool
) -> tuple[Shape, Factors]:
    if (size is None) == (scale_factor is None) or (recompute and scale_factor is None):
        raise ArgumentError("interpolate takes either size or scale_factor, and recomputes only a scale_factor")
    factors = None
    if scale_factor is not None:
        factors = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * len(image)
        if len(factors) != len(image) or not all(0 < factor < math.inf for factor in factors):
            raise ArgumentError(
                f"interpolate: scale_factor must be one positive number or {len(image)}, not {scale_factor}"
            )
        size = [math.floor(n * factor) for n, factor in zip(image, factors)]
    return per_dim(size, len(image), "interpolate: the output's size"), factors


def _pick(x: Tensor, dim: int, index: np.ndarray) -> Tensor:
    return x.index_select(dim, tensor(np.clip(index, 0, x.shape[dim] - 1).astype(np.int64), device=x.device))


def _nearest(x: Tensor, dim: int, count: int, step: float, shift: float) -> Tensor:
    # In float32, as PyTorch rounds: a place that falls on a boundary must go to the same side.
    index = np.floor((np.arange(count, dtype=np.float32) + np.float32(shift)) * np.float32(step))
    times = count // x.shape[dim]
    if times > 1 and np.array_equal(index, np.arange(x.shape[dim]).repeat(times)):  # its gradient needs no scatter
        return x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], times, *x.shape[dim + 1 :]).flatten(dim, dim + 1)
    return _pick(x, dim, index)


def _smooth(input: Tensor, sizes: Shape, steps: list[float], mode: str, align_corners: bool, antialias: bool) -> Tensor:
    is_bytes = input.dtype is dtypes.uint8 and mode in _FILTERS
    x = input if is_bytes else widened(input, "interpolate")
    for dim in reversed(range(2, x.ndim)):  # the width first, which matters for bytes, as each pass rounds them
        n, count, step = x.shape[dim], sizes[dim - 2], steps[dim - 2]
        if count == n and (antialias or is_bytes or mode != "bicubic"):
            continue  # a factor too near 1 to change the size shifts nothing
        if align_corners:
            step = (n - 1) / (count - 1) if count > 1 else 0.0
        taps = _filtered_taps(n, count, step, mode) if antialias else _taps(n, count, step, mode, align_corners)
        x = _blend_bytes(x, dim, *taps) if is_bytes else _blend(x, dim, *taps, x.dtype)
    return x.clone() if x is input else narrowed(x.contiguous(), input)


def cubic_near(distance: Any, sharpness: float = -0.75) -> Any:
    """Keys' convolution kernel, for a distance of up to 1."""
    return ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1


def cubic_far(distance: Any, sharpness: float = -0.75) -> Any:
    """Keys' convolution kernel, for a distance from 1 to 2."""
    return sharpness * (((distance - 5) * distance + 8) * distance - 4)


def _cubic(distance: np.ndarray, sharpness: float) -> np.ndarray:
    return np.where(distance <= 1, cubic_near(distance, sharpness), cubic_far(distance, sharpness))


def _taps(n: int, count: int, step: float, mode: str, align_corners: bool) -> Taps:
    """The two or four inputs around each output's place. Those beyond an edge repeat it."""
    centres = np.linspace(0, n - 1, count) if align_corners else (np.arange(count) + 0.5) * step - 0.5
    places = np.floor(centres)[:, None] + (np.arange(-1, 3) if mode == "bicubic" else np.arange(2))
    distance = np.abs(places - centres[:, None])
    return places, _cubic(distance, -0.75) if mode == "bicubic" else 1 - distance


# For antialiasing, each filter's radius and its value within that. The cubic is Pillow's, which is less sharp.
_FILTERS: dict[str, tuple[int, Any]] = {
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, lambda distance: _cubic(distance, -0.5)),
    "lanczos": (3, lambda distance: np.sinc(distance) * np.sinc(distance / 3)),
}


def _filtered_taps(n: int, count: int, step: float, mode: str) -> Taps:
    """The inputs under a filter that widens as the image shrinks. Those beyond an edge are left out."""
    (radius, value_at), width = _FILTERS[mode], max(step, 1)
    centres = (np.arange(count)[:, None] + 0.5) * step
    starts, ends = (np.clip(np.floor(centres + side * radius * width + 0.5), 0, n) for side in (-1, 1))
    places = starts + np.arange(max((ends - starts).max(), 1))
    distance = np.abs(places + 0.5 - centres) / width
    weights = np.where((places < ends) & (distance < radius), value_at(distance), 0)
    total = weights.sum(1, keepdims=True)
    return np.minimum(places, ends - 1), weights / np.where(total == 0, 1, total)


def _blend(x: Tensor, dim: int, places: np.ndarray, weights: np.ndarray, dtype: dtypes.DType) -> Tensor:
    # The taps go before the outputs, so that the sum runs along long rows.
    near = _pick(x, dim, places.T.ravel()).unflatten(dim, places.T.shape)
    weights = weights.T.reshape(*places.T.shape, *[1] * (x.ndim - dim - 1))
    return (near * tensor(weights, dtype, x.device)).sum(dim, dtype=dtype)


def _blend_bytes(x: Tensor, dim: int, places: np.ndarray, weights: np.ndarray) -> Tensor:
    """`_blend` for uint8 images, in fixed point with 16-bit weights, which gives PyTorch's bytes exactly."""
    places, weights = _merged_at_edges(places, weights, x.shape[dim])
    bits = max(bits for bits in range(23) if math.floor(weights.max() * 2**bits + 0.5) < 2**15)
    total = _blend(x, dim, places, np.trunc(weights * 2**bits + np.copysign(0.5, weights)), dtypes.int32)
    return ((total + 2 ** (bits - 1)) >> bits).clamp(0, 255).to(dtypes.uint8)


def _merged_at_edges(places: np.ndarray, weights: np.ndarray, n: int) -> Taps:
    """The same sums with one weight for each input, so that it is rounded once."""
    inside = np.clip(places, 0, n - 1).astype(np.int64)
    merged = np.zeros_like(weights)
    np.add.at(merged, (np.arange(len(places))[:, None], inside - inside[:, :1]), weights)
    return inside[:, :1] + np.arange(places.shape[1]), merged
