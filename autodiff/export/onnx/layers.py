"""The composites that ONNX has operators for. A form takes the composite's arguments, with values for tensors.

The composite's own body has checked them already. Where a form raises `NoForm`, that body is what is exported.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from autodiff.export.onnx import resizing
from autodiff.export.onnx.elementwise import arithmetic_dtype
from autodiff.export.onnx.recurrent import recurrent_layers
from autodiff.export.onnx.values import Value, arange, constant, op, require, setting, where
from autodiff.functions.autocasting import without_autocast
from autodiff.functions.creation import sampling
from autodiff.functions.pointwise import comparison
from autodiff.functions.reductions import ordering, scans, totals
from autodiff.nn import functional as F
from autodiff.nn.functional import activation, attention, dropouts
from autodiff.nn.functional.arguments import per_dim
from autodiff.nn.functional.conv import padding_pairs
from autodiff.nn.functional.resize import interpolation, padding
from autodiff.nn.modules import rnn
from dispatch import dtypes
from dispatch.dtypes import DType
from dispatch.layout import Shape

FORMS: dict[Callable[..., Any], Callable[..., Any]] = {
    without_autocast(rnn._recurrent_layers): recurrent_layers,
    interpolation._resampled: resizing.resampled,
    padding._padded: resizing.padded,
}
SHAPED_FORMS = frozenset({without_autocast(rnn._recurrent_layers)})
"""Forms that give their results' shapes, since tracing the body takes time for each step. Callers check arguments."""


def _form_of(*composites: Callable[..., Any]) -> Callable[[Any], Any]:
    def register(form: Any) -> Any:
        FORMS.update(dict.fromkeys(map(without_autocast, composites), form))
        return form

    return register


def _or_filled(vector: Value | None, shape: Shape, fill: float, like: Value) -> Value:
    return vector or op("Expand", constant(fill, like.dtype), shape=shape)


# Products


@_form_of(F.linear)
def _linear(x: Value, weight: Value, bias: Value | None) -> Value:
    require(weight.ndim == 2 and x.dtype.is_floating_point and (bias is None or bias.shape == weight.shape[:1]))
    if x.ndim == 2:
        return op("Gemm", x, weight, bias, transB=1)
    product = op("MatMul", x, weight.permute([1, 0]))
    return product + bias if bias else product


@_form_of(F.embedding)
def _embedding(ids: Value, weight: Value, *options: Any) -> Value:
    return op("Gather", weight, ids)


@_form_of(attention.attention_weights)
def _attention_weights(query: Value, key: Value, mask: Value | None, is_causal: bool, scale: float | None) -> Value:
    """Runtimes add a causal mask to the scores much faster than they apply it with `Where`."""
    require(is_causal and mask is None and key.shape[-2] and query.shape[-1])
    scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = op("MatMul", scaled, key.permute([*range(key.ndim - 2), key.ndim - 1, key.ndim - 2]))
    is_future = arange(key.shape[-2]) > op("Unsqueeze", arange(query.shape[-2]), axes=[1])
    return op("Softmax", scores + where(is_future, -math.inf, constant(0, scores.dtype)), axis=-1)


# Windows


def _in_a_batch(x: Value, rank: int, layer: Callable[[Value], Value]) -> Value:
    return layer(x) if x.ndim == rank + 2 else op("Squeeze", layer(op("Unsqueeze", x, axes=[0])), axes=[0])


@_form_of(F.conv1d, F.conv2d, F.conv3d)
def _conv(x: Value, weight: Value, bias: Value | None, stride: Any, padding: Any, dilation: Any, groups: int) -> Value:
    kernel = weight.shape[2:]
    strides, dilations = per_dim(stride, len(kernel), "stride"), per_dim(dilation, len(kernel), "dilation")
    before, after = zip(*padding_pairs(padding, kernel, strides, dilations))
    attrs: Any = {"kernel_shape": kernel, "strides": strides, "pads": before + after, "dilations": dilations}
    return _in_a_batch(x, len(kernel), lambda x: op("Conv", x, weight, bias, group=groups, **attrs))


@_form_of(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def _conv_transpose(x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    (stride, padding, extra, groups, dilation), rank = options, weight.ndim - 2
    strides, pads, extra, dilations = (per_dim(n, rank, "", least=0) for n in (stride, padding, extra, dilation))
    require(all(more < step for more, step in zip(extra, strides)))
    attrs: Any = {"strides": strides, "pads": pads * 2, "output_padding": extra, "dilations": dilations}
    return _in_a_batch(x, rank, lambda x: op("ConvTranspose", x, weight, bias, group=groups, **attrs))


def _sliding(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> dict[str, Any]:
    """Opsets and runtimes disagree on the last window of `ceil_mode`, so it becomes more padding at the end."""
    kernel, pads, gaps = (per_dim(n, rank, "", least=0) for n in (kernel, padding, dilation))
    strides = kernel if stride in (None, (), []) else per_dim(stride, rank, "stride")
    settings = zip(kernel, strides, pads, gaps)
    ends = tuple(min(pad + step - 1, gap * (size - 1)) if ceil_mode else pad for size, step, pad, gap in settings)
    require(all(end < size for end, size in zip(ends, kernel)))
    return {
        "kernel_shape": kernel,
        "strides": strides,
        "pads": pads + ends,
        "dilations": gaps if max(gaps) > 1 else None,
    }


def _register_pools(rank: int) -> None:
    @_form_of(getattr(F, f"max_pool{rank}d"))
    def max_pool(x: Value, kernel: Any, stride: Any, padding: Any, gaps: Any, ceil_mode: bool, indices: bool) -> Value:
        require(not indices and x.dtype.is_floating_point)
        attrs = _sliding(rank, kernel, stride, padding, gaps, ceil_mode)
        return _in_a_batch(x, rank, lambda x: op("MaxPool", x, **attrs))

    @_form_of(getattr(F, f"avg_pool{rank}d"))
    def avg_pool(x: Value, kernel: Any, stride: Any, padding: Any, ceil_mode: bool, *divisor: Any) -> Value:
        attrs, (counts_padding, override) = _sliding(rank, kernel, stride, padding, 1, ceil_mode), divisor
        counts_padding = counts_padding and any(attrs["pads"][:rank])
        require(override is None and not (counts_padding and ceil_mode))
        return _in_a_batch(x, rank, lambda x: op("AveragePool", x, count_include_pad=int(counts_padding), **attrs))

    @_form_of(getattr(F, f"adaptive_avg_pool{rank}d"))
    def adaptive_avg_pool(x: Value, output_size: Any) -> Value:
        sizes = list(output_size) if isinstance(output_size, tuple | list) else [output_size] * rank
        if sizes == [1] * rank:
            return _in_a_batch(x, rank, lambda x: op("GlobalAveragePool", x))
        if setting.get().is_general:
            return resizing.averaged(x, sizes)
        require(len(sizes) == rank and all(size and n % size == 0 for n, size in zip(x.shape[-rank:], sizes)))
        kernel = [n // size for n, size in zip(x.shape[-rank:], sizes)]
        return _in_a_batch(x, rank, lambda x: op("AveragePool", x, kernel_shape=kernel, strides=kernel))


for _rank in (1, 2, 3):
    _register_pools(_rank)


# Norms


def _affine_vectors(x: Value, weight: Value | None, bias: Value | None, channels: int) -> tuple[Value, Value]:
    return _or_filled(weight, (channels,), 1, x), _or_filled(bias, (channels,), 0, x)


@_form_of(F.batch_norm)
def _batch_norm(x: Value, mean: Value, variance: Value, weight: Value | None, bias: Value | None, *rest: Any) -> Value:
    training, _, eps = rest
    require(not training)
    return op(
        "BatchNormalization", x, *_affine_vectors(x, weight, bias, x.shape[1]), mean, variance, epsilon=float(eps)
    )


@_form_of(F.instance_norm)
def _instance_norm(x: Value, mean: Value, variance: Value, weight: Value, bias: Value, *rest: Any) -> Value:
    measures, momentum, eps = rest
    if not measures:
        return _batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    require(x.ndim > 2)
    return op("InstanceNormalization", x, *_affine_vectors(x, weight, bias, x.shape[1]), epsilon=float(eps))


@_form_of(F.group_norm)
def _group_norm(x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float) -> Value:
    """`GroupNormalization` changed its meaning between opsets, and few runtimes have it."""
    grouped = x.reshape((x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    ones_and_zeros, by_channel = _affine_vectors(x, None, None, groups), (x.shape[1], *[1] * (x.ndim - 2))
    result = op("InstanceNormalization", grouped, *ones_and_zeros, epsilon=float(eps)).reshape(x.shape)
    result = result * weight.reshape(by_channel) if weight else result
    return result + bias.reshape(by_channel) if bias else result


def _rank_of(normalized_shape: Any) -> int:
    return len(normalized_shape) if isinstance(normalized_shape, tuple | list) else 1


@_form_of(F.layer_norm)
def _layer_norm(x: Value, normalized_shape: Any, weight: Value | None, bias: Value | None, eps: float) -> Value:
    axis = -_rank_of(normalized_shape)
    require(x.dtype is not dtypes.float64)  # the operator would compute the moments in float32
    return op("LayerNormalization", x, _or_filled(weight, x.shape[axis:], 1, x), bias, axis=axis, epsilon=float(eps))


@_form_of(F.rms_norm)
def _rms_norm(x: Value, normalized_shape: Any, weight: Value | None, eps: float | None) -> Value:
    axis, eps = -_rank_of(normalized_shape), 2.0**-23 if eps is None else float(eps)
    require(x.dtype is not dtypes.float64)
    return op("RMSNormalization", x, _or_filled(weight, x.shape[axis:], 1, x), axis=axis, epsilon=eps)


# Activations


def _softmax(name: str, x: Value, dim: int) -> Value:
    require(x.ndim and (setting.get().opset >= 13 or dim % x.ndim == x.ndim - 1))  # older opsets flatten from `dim`
    return op(name, x, axis=dim)


def _relu(x: Value) -> Value:
    require(x.dtype.is_floating_point)
    return op("Relu", x)


def _leaky_relu(x: Value, slope: float | Value) -> Value:
    return op("PRelu", x, slope) if isinstance(slope, Value) else op("LeakyRelu", x, alpha=float(slope))


def _hardtanh(x: Value, low: float, high: float) -> Value:
    require(x.dtype.is_floating_point)
    return op("Clip", x, constant(low, x.dtype), constant(high, x.dtype))


def _elu(x: Value, alpha: float, width: float, scale: float) -> Value:
    require(width == 1)
    return op("Elu", x, alpha=float(alpha)) if scale == 1 else op("Selu", x, alpha=float(alpha), gamma=float(scale))


FORMS |= {
    comparison._relu: _relu,
    activation._leaky_relu: _leaky_relu,
    activation._hardtanh: _hardtanh,
    activation._elu: _elu,
    activation._gelu: lambda x: op("Gelu", x),
    activation._tanh_gelu: lambda x: op("Gelu", x, approximate="tanh"),
    totals._softmax: lambda x, dim: _softmax("Softmax", x, dim),
    totals._log_softmax: lambda x, dim: _softmax("LogSoftmax", x, dim),
    scans._cumsum: lambda x, dim: op("CumSum", x.to(x.dtype if x.dtype.is_floating_point else dtypes.int64), axis=dim),
}


@_form_of(ordering._leaders)
def _leaders(rows: Value, count: int, descending: bool) -> Value:
    keys = rows.to(arithmetic_dtype(rows.dtype))
    if keys.dtype.is_floating_point:  # NaN counts as greatest
        keys = where(op("IsNaN", keys, dtype=dtypes.bool), math.inf, keys)
    require(count)
    return op("TopK", keys, K=[count], largest=int(descending)).output(1, dtypes.int64)


# Random draws, which the runtime's generator makes


def _draw(name: str, shape: Shape, dtype: DType, generator: Any) -> Value:
    require(generator is None)
    return op(name, op("Expand", constant(0, dtype), shape=shape))


@_form_of(dropouts._dropped)
def _dropped(x: Value, p: float, shared: int, alpha: bool) -> Value:
    require(not alpha and p < 1)
    draws = _draw("RandomUniformLike", x.shape[: x.ndim - shared] + (1,) * shared, x.dtype, None)
    return x * (~(draws < p)).to(x.dtype) * (1 / (1 - p))


FORMS |= {
    sampling._uniform: lambda shape, dtype, _, generator: _draw("RandomUniformLike", shape, dtype, generator),
    sampling._normal: lambda shape, dtype, _, generator: _draw("RandomNormalLike", shape, dtype.computed, generator),
}
