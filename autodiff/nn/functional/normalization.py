"""Batch, instance, layer, group and RMS normalisation."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from autodiff.autograd import Function
from autodiff.functions.arguments import as_ints
from autodiff.functions.creation import tensor
from autodiff.functions.shapes import pad_dim
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.arguments import Sizes, narrowed, require_shape, widened
from autodiff.tape.composites import composite
from autodiff.tape.formulas import formula
from autodiff.tape.modes import mode, no_grad
from autodiff.tensor_class import Tensor
from dispatch.dtypes import float_facts
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.layout import Shape

_FEW = 4  # up to this many values often lie close together by chance, and then the rounding of their mean shows


class _Moments(NamedTuple):
    mean: Tensor
    deviations: Tensor
    variance: Tensor


def _mean(x: Tensor, dims: Shape) -> Tensor:
    return x.sum(dims, True) / max(math.prod([x.shape[dim] for dim in dims]), 1)


def _moments(x: Tensor, dims: Shape) -> _Moments:
    """In two passes, since the mean of squares less the squared mean cancels badly."""
    mean = _mean(x, dims)
    deviations = x - mean
    if math.prod([x.shape[dim] for dim in dims]) <= _FEW:
        deviations = deviations - _mean(deviations, dims)
    return _Moments(mean, deviations, _mean(deviations * deviations, dims))


@formula
def _reciprocal_root(variance: Tensor, eps: float) -> Tensor:
    return 1 / (variance + eps).sqrt()


@formula
def _less_projections(g: Tensor, out: Tensor, scale: Tensor, mean: Tensor, along_out: Tensor) -> Tensor:
    return scale * (g - mean - out * along_out)


def _standardize_gradient(g: Tensor, x: Tensor, out: Tensor, scale: Tensor, dims: Shape, eps: float) -> Tensor:
    if mode.enabled:  # for a second derivative, the scale has to be a function of x
        scale = _reciprocal_root(_moments(x, dims).variance, eps)
    return _less_projections(g, out, scale, _mean(g, dims), _mean(g * out, dims))


@composite(x=_standardize_gradient)
def _standardize(x: Tensor, deviations: Tensor, scale: Tensor, dims: Shape, eps: float) -> Tensor:
    return deviations * scale


def _standardized(x: Tensor, dims: Shape, eps: float) -> tuple[Tensor, _Moments]:
    """`x` with a mean of 0 and a variance of 1 over `dims`, and its moments as constants."""
    moments = _moments(x.detach(), dims)
    return _standardize(x, moments.deviations, _reciprocal_root(moments.variance, eps), dims, eps), moments


def _require_dtype(name: str, input: Tensor, *vectors: Tensor | None) -> None:
    """As in PyTorch, only 16-bit floats mix with float32."""
    for vector in vectors:
        if vector is not None and input.dtype.is_floating_point and vector.dtype.computed is not input.dtype.computed:
            raise DTypeError(f"{name}: the input {input.layout} meets a {vector.layout}; convert one with .to(dtype)")


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, input: Tensor) -> Tensor:
    if weight is None and bias is None:
        return x.to(input.dtype, copy=x.requires_grad)  # the gradient needs `x`, and an in-place layer may follow
    x = x if weight is None else x * weight
    return narrowed(x if bias is None else x + bias, input)


def _by_channel(name: str, input: Tensor, **vectors: Tensor | None) -> list[Tensor | None]:
    """Vectors with an element for each channel, shaped to broadcast against `input`."""
    if input.ndim < 2:
        raise ShapeError(f"{name} takes (batch, channels, ...), not a {input.layout}")
    _require_dtype(name, input, *vectors.values())
    shaped: list[Tensor | None] = []
    for role, vector in vectors.items():
        require_shape(name, f"for the channels of a {input.layout}, {role}", vector, input.shape[1:2])
        shaped.append(None if vector is None else vector.reshape(input.shape[1], *[1] * (input.ndim - 2)))
    return shaped


@no_grad()
def _follow(running: Tensor | None, observed: Tensor, momentum: float | Tensor) -> None:
    if running is not None:
        per_channel = observed.mean(0) if observed.shape[0] > 1 else observed
        running.copy_(running * (1 - momentum) + per_channel.reshape(running.shape) * momentum)


def _channel_norm(
    name: str,
    input: Tensor,
    dims: Shape,
    running: tuple[Tensor | None, Tensor | None],
    weight: Tensor | None,
    bias: Tensor | None,
    measure: bool,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """Normalise by moments over `dims` if `measure`, and else by the running ones."""
    mean, variance, weight, bias = _by_channel(
        name, input, running_mean=running[0], running_var=running[1], weight=weight, bias=bias
    )
    x, count = widened(input, name), math.prod([input.shape[dim] for dim in dims])
    if not measure:
        if mean is None or variance is None:
            raise ArgumentError(f"{name} needs running_mean and running_var unless it measures the input")
        return _affine((x - mean) * _reciprocal_root(widened(variance, name), eps), weight, bias, input)
    if count == 1:
        raise ShapeError(
            f"{name} needs more than 1 value per channel when training, but got a {input.layout}; "
            "call model.eval() to predict, or pass drop_last=True to the DataLoader"
        )
    x, moments = _standardized(x, dims, eps)
    if input.numel() and (mean is not None or variance is not None):
        _follow(running[0], moments.mean, momentum)
        _follow(running[1], moments.variance * (count / (count - 1)), momentum)
    return _affine(x, weight, bias, input)


@composite()
@checks_settings
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel over the batch. Training updates the running statistics, and evaluation uses them."""
    if not eps >= 0:
        raise ArgumentError(f"batch_norm: eps must be at least 0, not {eps}")
    dims, running = (0, *range(2, input.ndim)), (running_mean, running_var)
    return _channel_norm("batch_norm", input, dims, running, weight, bias, training, momentum, eps)


def has_other_ranks() -> bool:
    from autodiff import distributed  # which imports the layers

    return distributed.get_world_size() > 1


class _SumOverRanks(Function):
    """Every rank's loss depends on the sum, so its gradient is summed over the ranks too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        from autodiff import distributed

        distributed.all_reduce(total := x.clone())
        return total

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return _SumOverRanks.apply(g)


def batch_norm_across_ranks(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """`batch_norm` in training, of all the ranks' batches as one. They may differ in size, or be empty."""
    name, dims = "SyncBatchNorm", (0, *range(2, input.ndim))
    weight, bias, _ = _by_channel(name, input, weight=weight, bias=bias, running_mean=running_mean)
    x = widened(input, name)
    count = _SumOverRanks.apply(tensor(math.prod([x.shape[dim] for dim in dims]), device="cpu")).item()
    if count < 2:
        raise ShapeError(f"{name} needs more than 1 value per channel when training, but all ranks have {count}")
    mean = _SumOverRanks.apply(x.sum(dims, True)) / count
    deviations = x - mean
    variance = _SumOverRanks.apply((deviations * deviations).sum(dims, True)) / count
    _follow(running_mean, mean, momentum)
    _follow(running_var, variance * (count / (count - 1)), momentum)
    return _affine(deviations * _reciprocal_root(variance, eps), weight, bias, input)


@composite()
@checks_settings
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample."""
    dims, running = tuple(range(2, input.ndim)), (running_mean, running_var)
    return _channel_norm("instance_norm", input, dims, running, weight, bias, use_input_stats, momentum, eps)


@composite()
@checks_settings
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each group of channels of each sample."""
    weight, bias = _by_channel("group_norm", input, weight=weight, bias=bias)
    if num_groups < 1 or input.shape[1] % num_groups:
        raise ShapeError(f"group_norm: {num_groups} groups do not divide the channels of a {input.layout}")
    groups = widened(input, "group_norm").reshape(input.shape[0], num_groups, math.prod(input.shape[1:]) // num_groups)
    return _affine(_standardized(groups, (2,), eps)[0].reshape(input.shape), weight, bias, input)


@composite()
@checks_settings
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """`x / (k + alpha * m) ** beta`, where `m` is the mean square over `size` neighbouring channels."""
    if input.ndim < 3 or size < 1:
        raise ShapeError(
            f"local_response_norm takes (batch, channels, ...) and a positive size, not a {input.layout} and {size}"
        )
    x = widened(input, "local_response_norm")
    squares = pad_dim(x * x, 1, size // 2, (size - 1) // 2).unfold(1, size, 1).sum(-1)
    return narrowed(x / (squares * (alpha / size) + k) ** beta, input)


def _trailing_dims(name: str, input: Tensor, normalized_shape: Sizes, *affine: Tensor | None) -> Shape:
    shape = as_ints((normalized_shape,))
    if not shape or input.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name}: the input's shape must end with {list(shape)}, but it is a {input.layout}")
    for vector in affine:
        require_shape(name, "the weight and the bias", vector, shape)
    return tuple(range(input.ndim - len(shape), input.ndim))


@composite()
@checks_settings
def layer_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise over the last dimensions, which have `normalized_shape`."""
    dims = _trailing_dims("layer_norm", input, normalized_shape, weight, bias)
    _require_dtype("layer_norm", input, weight, bias)
    return _affine(_standardized(widened(input, "layer_norm"), dims, eps)[0], weight, bias, input)


@composite()
@checks_settings
def rms_norm(input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Divide by the root mean square over the last dimensions. `eps` defaults to the arithmetic's precision."""
    dims, x = _trailing_dims("rms_norm", input, normalized_shape, weight), widened(input, "rms_norm")
    eps = float(float_facts(x.dtype).eps) if eps is None else eps
    x = x * _reciprocal_root(_mean(x**2, dims), eps)
    return narrowed(x if weight is None else x * weight, input)
