"""The ONNX form of each view, and of each primitive that is not elementwise.

A form takes the operands as values, then the attributes. Sizes go in as constants, and `sizes.py` later finds
which of them follow a dynamic axis. So a form must have the same operators at every size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from autodiff.export.onnx.elementwise import Translation, arithmetic_dtype, elementwise
from autodiff.export.onnx.values import NoForm, Value, arange, constant, op, where
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.layout import Shape, replaced
from dispatch.primitives.movement import Padding

_PAST_THE_END = 2**62


def of_primitive(call: P.Call, operands: list[Any]) -> Value:
    pairs = zip(operands, call.dtypes)
    values = [x.to(dtype) if isinstance(x, Value) else constant(x, dtype) for x, dtype in pairs]
    if isinstance(call.primitive, P.Elementwise):
        return elementwise(call, values).to(call.result.dtype)
    if call.primitive not in _PRIMITIVES:
        raise NoForm
    values = [x.shaped(getattr(layout, "shape", ())) for x, layout in zip(values, call.operands)]
    return _PRIMITIVES[call.primitive](*values, *call.attrs).to(call.result.dtype)


def of_view(view: P.View, a: Value, attrs: tuple[Any, ...], bounds: slice | None) -> Value:
    """ONNX's `Slice` stops at a tensor's ends as Python's does, so it takes the `bounds` as the model wrote them."""
    if view not in _VIEWS:
        raise NoForm
    if bounds is None:
        return _VIEWS[view](a, *attrs)
    (dim, _, _, step), ends = attrs, ((bounds.start, 0), (bounds.stop, _PAST_THE_END))
    start, end = (max(-_PAST_THE_END, min(_PAST_THE_END, int(absent if n is None else n))) for n, absent in ends)
    return op("Slice", a, starts=[start], ends=[end], axes=[dim], steps=None if step == 1 else [step])


def _wide(a: Value) -> Value:
    return a.to(arithmetic_dtype(a.dtype)).shaped(a.shape)


def _accumulated(a: Value) -> Value:
    return _wide(a) if a.dtype.is_floating_point else a.to(dtypes.int64)


# Views


def _expand(a: Value, shape: Shape) -> Value:
    """`Expand` keeps a dimension whose target is 1. Using that leaves an unchanged dimension free to be dynamic."""
    before = (1,) * (len(shape) - a.ndim) + a.shape
    return op("Expand", a, shape=tuple(1 if old == new else new for old, new in zip(before, shape)))


def _slice(a: Value, dim: int, start: int, count: int, step: int) -> Value:
    end = start + count * step if count else start
    if count and not 0 <= end < a.shape[dim]:  # so that the end does not depend on the size
        end = _PAST_THE_END if step > 0 else -_PAST_THE_END
    return op("Slice", a, starts=[start], ends=[end], axes=[dim], steps=None if step == 1 else [step])


def _unfold(a: Value, dim: int, size: int, step: int) -> Value:
    starts = op("Range", constant(0), constant(a.shape[dim] - size + 1), constant(step))
    windows = op("Gather", a, op("Unsqueeze", starts, axes=[1]) + arange(size), axis=dim)
    return windows.permute([*range(dim + 1), *range(dim + 2, a.ndim + 1), dim + 1])


def _diagonal(a: Value) -> Value:
    size = a.shape[-1]
    return op("Gather", a.reshape((*a.shape[:-2], size * size)), arange(size) * (size + 1), axis=-1)


_VIEWS: dict[P.View, Translation] = {
    P.reshape: Value.reshape,
    P.permute: Value.permute,
    P.expand: _expand,
    P.slice: _slice,
    P.select: lambda a, dim, index: op("Gather", a, constant(index), axis=dim),
    P.unfold: _unfold,
    P.diagonal: _diagonal,
}


# Movement


def _pad(a: Value, value: Value, padding: Padding) -> Value:
    x, fill = _wide(a), _wide(value)
    for dim, (_, _, between) in enumerate(padding):
        if between and x.shape[dim]:
            x = _spread_out(x, fill, dim, between)
    edges = [sides[0] for sides in padding] + [sides[1] for sides in padding]
    return op("Pad", x, pads=edges, constant_value=fill) if any(edges) else x


def _spread_out(a: Value, fill: Value, dim: int, between: int) -> Value:
    edges, length = [0] * (2 * a.ndim + 2), a.shape[dim] * (between + 1)
    edges[a.ndim + dim + 2] = between
    followed = op("Pad", op("Unsqueeze", a, axes=[dim + 1]), pads=edges, constant_value=fill)
    joined = followed.reshape(replaced(a.shape, dim, length))
    return op("Slice", joined, starts=[0], ends=[-between], axes=[dim]).shaped(replaced(a.shape, dim, length - between))


def _gather(a: Value, index: Value, dim: int) -> Value:
    """An index that is only repeated along the other dimensions takes whole slices, which is much quicker."""
    row: Any = index.inputs[0] if index.kind == "Expand" else index
    if row.known_shape == replaced([1] * a.ndim, dim, index.shape[dim]):
        return op("Gather", a, row.reshape((index.shape[dim],)), axis=dim)
    return op("GatherElements", a, index, axis=dim)


def _scatter(reduction: str | None, a: Value, index: Value, source: Value, dim: int) -> Value:
    return op("ScatterElements", _wide(a), index, _wide(source), axis=dim, reduction=reduction)


# Reductions


def _reduction(name: str, prepared: Callable[[Value], Value]) -> Translation:
    return lambda a, dims: op(name, prepared(a), axes=dims) if dims else a


def _first_true(a: Value, dims: Shape) -> Value:
    kept, length = [dim for dim in range(a.ndim) if dim not in dims], math.prod(a.shape[dim] for dim in dims)
    rows = a.to(dtypes.int32).permute([*kept, *dims]).reshape([*(a.shape[dim] for dim in kept), length])
    first = op("ArgMax", rows, axis=-1, dtype=dtypes.int64)
    found = where(op("ReduceMax", rows, axes=[-1]) > 0, first, length - 1)
    return found.reshape(1 if dim in dims else n for dim, n in enumerate(a.shape))


def _cummax(a: Value, dim: int) -> Value:
    """ONNX has no such operator, so this is a Hillis-Steele scan. Indices before the start are clamped to 0."""
    x, stride = _wide(a), 1
    while stride < a.shape[dim]:
        x = op("Max", x, op("Gather", x, op("Max", arange(a.shape[dim]) - stride, constant(0)), axis=dim))
        stride *= 2
    return x


def _argsort(a: Value) -> Value:
    def order_of(keys: Value) -> Value:
        return op("TopK", keys, K=[a.shape[-1]], largest=0).output(1, dtypes.int64)

    if not a.dtype.is_floating_point:
        return order_of(_wide(a))
    # `TopK` keeps ties in order but does not say where NaN goes, so a second sort moves NaNs to the end.
    is_nan = op("IsNaN", _wide(a), dtype=dtypes.bool)
    order = order_of(where(is_nan, 0, _wide(a)))
    return op("GatherElements", order, order_of(op("GatherElements", is_nan.to(dtypes.int32), order, axis=-1)), axis=-1)


_PRIMITIVES: dict[P.Primitive, Translation] = {
    P.cast: lambda a, dtype: a,
    P.transfer: lambda a, device: a,
    P.full: lambda value, shape, dtype, device: op("Expand", value, shape=shape) if shape else value,
    P.arange: lambda size, device: arange(size),
    P.pad: _pad,
    P.concat: lambda *arguments: op("Concat", *arguments[:-1], axis=arguments[-1]),
    P.gather: _gather,
    P.scatter: functools.partial(_scatter, None),
    P.scatter_add: functools.partial(_scatter, "add"),
    P.sum: _reduction("ReduceSum", _accumulated),
    P.prod: _reduction("ReduceProd", _accumulated),
    P.amax: _reduction("ReduceMax", _wide),
    P.amin: _reduction("ReduceMin", _wide),
    P.first_true: _first_true,
    P.cumsum: lambda a, dim: op("CumSum", _accumulated(a), axis=dim),
    P.cummax: _cummax,
    P.argsort: _argsort,
    P.matmul: lambda a, b: op("MatMul", _wide(a), _wide(b)),
}
