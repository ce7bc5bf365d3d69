"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from autodiff.functions import pointwise
from autodiff.functions.creation import arange, zeros_like
from autodiff.functions.decorators import rounded_once
from autodiff.functions.pointwise import maximum, minimum, where
from autodiff.functions.updates import in_place
from autodiff.nn.checks import checks_settings, require_flag, require_number
from autodiff.nn.functional.arguments import narrowed, require_choice, widened
from autodiff.tape.composites import composite
from autodiff.tape.formulas import formula
from autodiff.tensor_class import Tensor
from dispatch.dtypes import Category, DType
from dispatch.errors import ArgumentError, ShapeError

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_ROOT_HALF, _NORMAL_PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)
_TANH_LINEAR, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)


def _activate(function: Callable[..., Tensor], input: Tensor, inplace: bool, *settings: Any) -> Tensor:
    if inplace:
        require_flag("inplace", inplace)
        return _activate_in_place(input, function, *settings)
    return _activate_copy(input, function, *settings)


def _activate_copy(input: Tensor, function: Callable[..., Tensor], *settings: Any) -> Tensor:
    if function in (_threshold, _hardtanh) and input.dtype.category is Category.INTEGER:  # both are exact on integers
        low, high = input.dtype.limits
        if not all(low <= setting <= high for setting in settings):
            raise ArgumentError(f"{list(settings)} are outside the range of a {input.layout}; convert it with .float()")
        return function(input, *map(int, settings))
    return narrowed(function(widened(input, function.__name__.strip("_")), *settings), input)


_activate_in_place = in_place(_activate_copy)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`."""
    if not inplace:
        return pointwise.relu(input)
    require_flag("inplace", inplace)
    return input.relu_()


def relu_(input: Tensor) -> Tensor:
    """`relu`, in place."""
    return input.relu_()


@composite()
def _leaky_relu(x: Tensor, slope: float | Tensor) -> Tensor:
    return where(x > 0, x, x * slope)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` above zero, and `negative_slope * x` below."""
    return _activate(_leaky_relu, input, inplace, negative_slope)


@checks_settings
def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """Leaky ReLU. In training each element draws its slope from `lower` to `upper`, and otherwise takes their mean."""
    if lower > upper:
        raise ArgumentError(f"rrelu: lower {lower} is above upper {upper}")
    slope = (
        zeros_like(input, dtype=widened(input, "rrelu").dtype).uniform_(lower, upper)
        if training
        else (lower + upper) / 2
    )
    return _activate(_leaky_relu, input, inplace, slope)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """Leaky ReLU with one learned slope, or one for each channel."""
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise ShapeError(f"prelu: a {input.layout} needs 1 or {channels} slopes, not a {weight.layout}")
    return _leaky_relu(input, weight.reshape([-1, *[1] * (input.ndim - 2)] if input.ndim > 1 else []))


def _threshold(x: Tensor, limit: float, value: float) -> Tensor:
    return where(x <= limit, value, x)


@checks_settings
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`x` above `threshold`, and `value` elsewhere."""
    return _activate(_threshold, input, inplace, threshold, value)


@composite(x=lambda g, x, low, high: where((x <= low) | (x >= high), 0, g))
def _hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    return minimum(maximum(x, low), high)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """`x`, kept between two limits."""
    require_number("hardtanh: min_val", min_val)
    require_number("hardtanh: max_val", max_val)
    if min_val > max_val:
        raise ArgumentError(f"hardtanh: min_val {min_val} is above max_val {max_val}")
    return _activate(_hardtanh, input, inplace, min_val, max_val)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`x`, kept between 0 and 6."""
    return hardtanh(input, 0.0, 6.0, inplace)


@composite()
def _hardsigmoid(x: Tensor) -> Tensor:
    return _hardtanh(x + 3, 0.0, 6.0) / 6


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return _activate(_hardsigmoid, input, inplace)


@composite()
def _hardswish(x: Tensor) -> Tensor:
    return x * _hardsigmoid(x)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return _activate(_hardswish, input, inplace)


@composite()
def _elu(x: Tensor, alpha: float, width: float = 1, scale: float = 1) -> Tensor:
    positive = x > 0
    rest = where(positive, 0, x)  # or the unused branch would overflow, and its gradient be NaN
    result = where(positive, x, alpha * (rest if width == 1 else rest / width).expm1())
    return result if scale == 1 else result * scale


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` above zero, and `alpha * (exp(x) - 1)` below."""
    return _activate(_elu, input, inplace, alpha)


@checks_settings
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` above zero, and `alpha * (exp(x / alpha) - 1)` below."""
    if alpha == 0:
        raise ArgumentError("celu: alpha cannot be 0")
    return _activate(_elu, input, inplace, alpha, alpha)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """The scaled ELU of self-normalising networks."""
    return _activate(_elu, input, inplace, _SELU_ALPHA, 1, _SELU_SCALE)


def _normal_cdf(x: Tensor) -> Tensor:
    return (x * _ROOT_HALF).erf() * 0.5 + 0.5


@formula
def _gelu_gradient(g: Tensor, x: Tensor) -> Tensor:
    return g * (_normal_cdf(x) + x * ((x * x * -0.5).exp() * _NORMAL_PEAK))


@composite(x=_gelu_gradient)
@formula
def _gelu(x: Tensor) -> Tensor:
    return x * _normal_cdf(x)


def _tanh_cdf(x: Tensor) -> Tensor:
    return (x * (x * x * _TANH_CUBIC + _TANH_LINEAR)).tanh() * 0.5 + 0.5


@formula
def _tanh_gelu_gradient(g: Tensor, x: Tensor) -> Tensor:
    cdf = _tanh_cdf(x)
    return g * (cdf + cdf * (1 - cdf) * x * (x * x * (6 * _TANH_CUBIC) + 2 * _TANH_LINEAR))


@composite(x=_tanh_gelu_gradient)
@formula
def _tanh_gelu(x: Tensor) -> Tensor:
    return x * _tanh_cdf(x)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, exact or with `approximate="tanh"`."""
    require_choice("gelu: approximate", approximate, ("none", "tanh"))
    return _activate_copy(input, _gelu if approximate == "none" else _tanh_gelu)


@formula
def _silu_gradient(g: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return g * (gate * (1 + x * (1 - gate)))


@composite(x=_silu_gradient)
@formula
def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return _activate(_silu, input, inplace)


@composite(x=lambda g, x: g * x.sigmoid())
def log1p_exp(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without overflow and with the right slope at zero."""
    return maximum(x, 0) + (-x.abs()).exp().log1p()


@composite()
def _softplus(x: Tensor, beta: float, limit: float) -> Tensor:
    scaled = x * beta
    return where(scaled > limit, x, log1p_exp(scaled) / beta)


@checks_settings
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above `threshold`."""
    if beta == 0:
        raise ArgumentError("softplus: beta cannot be 0")
    return _activate_copy(input, _softplus, beta, threshold)


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`."""
    return narrowed(-log1p_exp(-widened(input, "logsigmoid")), input)


def _mish(x: Tensor) -> Tensor:
    return x * log1p_exp(x).tanh()


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return _activate(_mish, input, inplace)


@rounded_once
def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)`."""
    return input / (input.abs() + 1)


@rounded_once
def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)`."""
    return input - input.tanh()


@composite()
@checks_settings
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Zero within `lambd` of zero, and `x` elsewhere."""
    return where(input.abs() <= lambd, 0, input)


@composite()
@checks_settings
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`x` moved towards zero by `lambd`, but not past it."""
    if lambd < 0:
        raise ArgumentError(f"softshrink: lambd cannot be negative, got {lambd}")
    return where(input.abs() <= lambd, 0, input - input.detach().sign() * lambd)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of `dim` times the sigmoid of the second."""
    half, odd = divmod(input.size(dim), 2)
    if odd:
        raise ShapeError(f"glu: dimension {dim} of a {input.layout} must have an even size")
    return input.narrow(dim, 0, half) * input.narrow(dim, half, half).sigmoid()


def _softmax_dim(input: Tensor, dim: int | None) -> int:
    """Without a `dim`, PyTorch takes the channels of images, which come first when there is no batch."""
    return dim if dim is not None else 0 if input.ndim in (0, 1, 3) else 1


def softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """Exponentials that sum to one along `dim`."""
    return input.to(dtype).softmax(_softmax_dim(input, dim))


def softmin(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """`softmax(-x)`."""
    return softmax(-input, dim, dtype=dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return input.to(dtype).log_softmax(_softmax_dim(input, dim))


@checks_settings
def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, *, dim: int = -1) -> Tensor:
    """A differentiable draw from `softmax(logits)`. With `hard` it is one-hot, with the soft draw's gradient."""
    if not isinstance(tau, Tensor) and not tau > 0:
        raise ArgumentError(f"gumbel_softmax: tau must be positive, not {tau}")
    x = widened(logits, "gumbel_softmax")
    uniform = maximum(zeros_like(x).uniform_(), 1e-30)
    soft = ((x - (-uniform.log()).log()) / tau).softmax(dim)
    if hard:
        classes = arange(x.size(dim), device=x.device)
        one_hot = (soft.movedim(dim, -1).argmax(-1, True) == classes).movedim(-1, dim)
        soft = one_hot + (soft - soft.detach())
    return narrowed(soft, logits)


def _in_place_form(function: Any) -> Callable[..., Tensor]:
    def update(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return function(input, *args, **kwargs, inplace=True)

    update.__name__ = update.__qualname__ = f"{function.__name__}_"
    update.__doc__ = f"`{function.__name__}`, in place."
    return update


celu_, elu_, hardtanh_, leaky_relu_ = map(_in_place_form, (celu, elu, hardtanh, leaky_relu))
rrelu_, selu_, threshold_ = map(_in_place_form, (rrelu, selu, threshold))
