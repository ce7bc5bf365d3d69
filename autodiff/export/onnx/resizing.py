"""ONNX forms of the operations that resize an image. Whatever depends on its size is computed in the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.export.onnx.values import Value, arange, constant, op, require, setting, where
from dispatch.dtypes import float32, float64, int64
from dispatch.layout import Shape

_PAD_MODES = {"constant": None, "reflect": "reflect", "replicate": "edge"}
_RESIZE_MODES = {"linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


def padded(x: Value, pad: Sequence[int], mode: str, value: Any) -> Value:
    require(mode in _PAD_MODES and x.dtype in (float32, float64) and 0 not in x.shape and not isinstance(value, Value))
    if not any(pad) and not setting.get().is_general:
        return x
    others = [0] * (x.ndim - len(pad) // 2)
    pads = [*others, *pad[-2::-2], *others, *pad[::-2]]
    if mode == "constant":
        return op("Pad", x, pads=pads, constant_value=constant(value, x.dtype))
    require(min(pads) >= 0)  # ONNX does not say whether it crops first
    return op("Pad", x, pads=pads, mode=_PAD_MODES[mode])


def resampled(
    x: Value, sizes: Shape, factors: Any, recompute: bool, mode: str, align_corners: bool, antialias: bool
) -> Value:
    counts = [constant([count]) for count in sizes]
    if factors is not None:
        counts = [op("Floor", constant([n], float64) * factor).to(int64) for n, factor in zip(x.shape[2:], factors)]
    stepping = None if recompute else factors
    if mode.startswith("nearest"):
        return _nearest(x, sizes, counts, stepping, 0.5 if mode == "nearest-exact" else 0.0)
    # Runtimes lack float64, round bytes in their own ways, and disagree at the corners when they average.
    require(mode in _RESIZE_MODES and x.dtype.computed is float32 and not (antialias and align_corners))
    attrs: Any = {"mode": _RESIZE_MODES[mode]}
    attrs["coordinate_transformation_mode"] = "align_corners" if align_corners else "half_pixel"
    if antialias:
        attrs |= {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    if stepping is not None and all(_is_a_scale(factor, align_corners) for factor in stepping):
        return _resize(x.to(float32), stepping, None, **attrs).to(x.dtype)
    require(stepping is None or align_corners or [n * f for n, f in zip(x.shape[2:], stepping)] == list(sizes))
    shape = [*x.shape[:2], *sizes] if factors is None else op("Concat", constant(x.shape[:2]), *counts, axis=0)
    return _resize(x.to(float32), None, shape, **attrs).to(x.dtype)


def _is_a_scale(factor: float, align_corners: bool) -> bool:
    """`Resize` finds sizes in float32. Unlike our code, it shifts an image whose size a factor near 1 preserves."""
    return factor % (1 if align_corners else 1 / 64) == 0 and not 1 < factor < 1.5


def _resize(x: Value, factors: Sequence[float] | None, shape: Any, **attrs: Any) -> Value:
    unused = constant([], float32) if setting.get().opset < 13 else None
    return op("Resize", x, unused, constant([1, 1, *factors], float32) if factors else unused, sizes=shape, **attrs)


def _nearest(x: Value, sizes: Shape, counts: list[Value], factors: Any, shift: float) -> Value:
    """`Resize` divides where we multiply, so may pick another pixel at a boundary. It is used only for repeats."""
    times = factors or [count / n for n, count in zip(x.shape[2:], sizes)]
    is_repeat = all(n % 1 == 0 and float(np.float32(1 / n)) >= 1 / n for n in times)
    if is_repeat and x.dtype is float32 and (factors or not setting.get().is_general):
        return _resize(
            x, times, None, mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric"
        )
    for axis, (n, count) in enumerate(zip(x.shape[2:], counts), 2):
        step = constant(1 / factors[axis - 2], float64) if factors else constant(n, float64) / count.to(float64)
        places = op("Range", constant(0), op("Squeeze", count, axes=[0]), constant(1)).to(float32) + shift
        index = (places * step.to(float32)).to(int64)
        x = op("Gather", x, where(index < n, index, n - 1), axis=axis)
    return x


def averaged(x: Value, sizes: Sequence[int | None]) -> Value:
    """Adaptive pooling as products with matrices, whose columns are the windows."""
    result = x.to(x.dtype.computed)
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        if count is not None:
            n, order = x.shape[axis], [*range(x.ndim)]
            order[axis], order[-1] = order[-1], axis
            places, edges = op("Unsqueeze", arange(n), axes=[1]) * count, arange(count) * n
            inside = ((places + count > edges) & (places < edges + n)).to(result.dtype)
            result = (op("MatMul", result.permute(order), inside) / op("ReduceSum", inside, axes=[0])).permute(order)
    return result.to(x.dtype)
