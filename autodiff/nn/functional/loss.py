"""Losses on values and distances, and the reduction that all losses share.

`size_average` and `reduce` are PyTorch's older way to say `reduction`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from autodiff.functions.arguments import as_float, require
from autodiff.functions.pointwise import minimum, where
from autodiff.nn.checks import checks_settings, require_flag, require_number
from autodiff.nn.functional.activation import log1p_exp
from autodiff.nn.functional.arguments import require_choice, require_shape, widened
from autodiff.nn.functional.vectors import pairwise_distance
from autodiff.nn.mistakes import takes_tensors
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.dtypes import DType, promote
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.wording import is_from_torch, type_name, warn_user

Legacy = bool | None
Distance = Callable[[Tensor, Tensor], Tensor]


def reduction_of(size_average: Legacy, reduce: Legacy, reduction: str) -> str:
    """The reduction that the three arguments mean together."""
    if size_average is None and reduce is None:
        return reduction
    for name, flag in (("size_average", size_average), ("reduce", reduce)):
        if flag in ("none", "mean", "sum"):
            raise ArgumentError(f"{name} is an older flag that comes before reduction; write reduction={flag!r}")
        require_flag(name, flag)
    return "none" if reduce not in (None, True) else "sum" if size_average not in (None, True) else "mean"


def reduced(losses: Tensor, reduction: str, dtype: DType, total_weight: Tensor | int | None = None) -> Tensor:
    """The losses, their sum, or their sum over `total_weight`, which by default is their number."""
    require_choice("reduction", reduction, ("none", "mean", "sum"))
    if reduction != "none":
        count = losses.numel() if total_weight is None else total_weight
        losses = losses.sum() / count if reduction == "mean" else losses.sum()
    return losses.to(dtype)


def _errors(name: str, input: Tensor, target: Tensor) -> tuple[Tensor, DType]:
    """`input - target`, widened, and the dtype of the loss."""
    if input.shape != target.shape:
        if not execute.is_dry_run():
            execute.refuse_capture("a warning", "give the input and the target one shape")
        warn_user(
            f"{name}: the input {input.layout} and the target {target.layout} differ in shape and will be "
            "broadcast, which is seldom meant; reshape one to match the other"
        )
    dtype = promote(input.dtype, target.dtype)
    return widened(input.to(dtype), name) - target, dtype


def _weighted(name: str, losses: Tensor, weight: Tensor | None, reduction: str, dtype: DType) -> Tensor:
    if weight is None:
        return reduced(losses, reduction, dtype)
    require_shape(name, "weight", weight, losses.shape)
    return reduced(losses * weight, reduction, dtype, weight.sum(dtype=losses.dtype))


@takes_tensors
@composite()
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error."""
    errors, dtype = _errors("mse_loss", input, target)
    return _weighted("mse_loss", errors**2, weight, reduction_of(size_average, reduce, reduction), dtype)


@takes_tensors
@composite()
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error."""
    errors, dtype = _errors("l1_loss", input, target)
    return _weighted("l1_loss", errors.abs(), weight, reduction_of(size_average, reduce, reduction), dtype)


def _huber(errors: Tensor, delta: float) -> Tensor:
    size = errors.abs()
    is_small = size < delta
    return where(is_small, 0.5 * where(is_small, errors, 0) ** 2, delta * (size - 0.5 * delta))


@takes_tensors
@composite()
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared error up to `delta`, and a straight line after."""
    require_number("huber_loss: delta", delta)
    if not delta > 0:
        raise ArgumentError(f"huber_loss: delta must be positive, not {delta}")
    errors, dtype = _errors("huber_loss", input, target)
    require_shape("huber_loss", "weight", weight, errors.shape)
    losses = _huber(errors, delta)
    return reduced(losses if weight is None else losses * weight, reduction, dtype)


@takes_tensors
@composite()
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The absolute error, rounded off within `beta` of zero."""
    require_number("smooth_l1_loss: beta", beta)
    if not beta >= 0:
        raise ArgumentError(f"smooth_l1_loss: beta cannot be negative, got {beta}")
    errors, dtype = _errors("smooth_l1_loss", input, target)
    losses = _huber(errors, beta) / beta if beta else errors.abs()
    return reduced(losses, reduction_of(size_average, reduce, reduction), dtype)


@takes_tensors
@checks_settings
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: Legacy = None,
    eps: float = 1e-8,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """The negative log likelihood of counts. `full` adds Stirling's estimate of `log(target!)`."""
    input = as_float(input)
    x = widened(input, "poisson_nll_loss")
    losses = x.exp() - target * x if log_input else x - target * (x + eps).log()
    if full:
        n = where(target > 1, target, 1).to(x.dtype)
        losses = losses + where(target > 1, n * n.log() - n + 0.5 * (2 * math.pi * n).log(), 0)
    return reduced(losses, reduction_of(size_average, reduce, reduction), input.dtype)


@takes_tensors
@composite()
@checks_settings
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """The negative log likelihood of `target` under normal distributions. `full` adds its constant term.

    `var` may be one number, lack the last dimension, or have a size of 1 in one. It counts as at least `eps`.
    """
    name = "gaussian_nll_loss"
    x = widened(input, name)
    variance = _variance_for(x, var) if isinstance(var, Tensor) else x.new_full((), var)
    require(~(variance < 0), f"{name}: var cannot be negative; predict it through softplus or exp")
    variance = where(variance < eps, variance - variance.detach() + eps, variance)  # a clamp that keeps the gradient
    losses = 0.5 * (variance.log() + (x - target) ** 2 / variance)
    dtype = promote(promote(input.dtype, target.dtype), var.dtype if isinstance(var, Tensor) else input.dtype)
    return reduced(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction, dtype)


def _variance_for(x: Tensor, var: Tensor) -> Tensor:
    shaped = var.unsqueeze(-1) if x.ndim and var.shape == x.shape[:-1] else var
    if shaped.ndim != x.ndim or [m for m, n in zip(shaped.shape, x.shape) if m != n] not in ([], [1]):
        raise ShapeError(
            f"gaussian_nll_loss: var must have the shape of the {x.layout}, lack its last dimension, or differ by a "
            f"size of 1 in one; got a {var.layout}"
        )
    return shaped.to(var.dtype.computed)


def hinge(x: Tensor) -> Tensor:
    """`max(x, 0)`. Unlike `relu` it has a slope of 1 at zero, as PyTorch's margin losses do."""
    return where(x < 0, 0, x)


@takes_tensors
@checks_settings
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """How far `input1` is from beating `input2` by `margin`, or the reverse where `target` is -1."""
    if not input1.ndim == input2.ndim == target.ndim:
        raise ShapeError(f"margin_ranking_loss: {input1.layout}, {input2.layout} and {target.layout} need one shape")
    input1 = as_float(input1)
    losses = hinge(margin - target * (widened(input1, "margin_ranking_loss") - input2))
    return reduced(losses, reduction_of(size_average, reduce, reduction), input1.dtype)


@takes_tensors
@checks_settings
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """The distance `input` where `target` is 1, and its shortfall from `margin` where it is -1."""
    x = widened(input, "hinge_embedding_loss")
    losses = where(target != -1, x, 0) + where(target != 1, hinge(margin - x), 0)
    return reduced(losses, reduction_of(size_average, reduce, reduction), input.dtype)


@takes_tensors
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: Legacy = None, reduce: Legacy = None, reduction: str = "mean"
) -> Tensor:
    """`log(1 + exp(-target * input))`, for targets of 1 and -1."""
    losses = log1p_exp(-widened(input, "soft_margin_loss") * target.expand(input.shape))
    return reduced(losses, reduction_of(size_average, reduce, reduction), input.dtype)


@takes_tensors
@checks_settings
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """`1 - cosine` where `target` is 1, and the cosine's excess over `margin` where it is -1."""
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        raise ShapeError(
            "cosine_embedding_loss takes inputs (batch, features) and a target (batch), "
            f"not {input1.layout}, {input2.layout} and {target.layout}"
        )
    input1 = as_float(input1)
    a, b = widened(input1, "cosine_embedding_loss"), widened(as_float(input2), "cosine_embedding_loss")
    cosine = (a * b).sum(-1) / (((a**2).sum(-1) + 1e-12) * ((b**2).sum(-1) + 1e-12)).sqrt()
    losses = where(target == 1, 1 - cosine, 0) + where(target == -1, hinge(cosine - margin), 0)
    return reduced(losses, reduction_of(size_average, reduce, reduction), input1.dtype)


@takes_tensors
@checks_settings
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """How far `anchor` is from being nearer to `positive` than to `negative` by `margin`."""
    anchor = as_float(anchor)
    a, near, far = (widened(as_float(x), "triplet_margin_loss") for x in (anchor, positive, negative))
    losses = _triplet("triplet_margin_loss", a, near, far, partial(pairwise_distance, p=p, eps=eps), margin, swap)
    return reduced(losses, reduction_of(size_average, reduce, reduction), anchor.dtype)


@takes_tensors
@checks_settings
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Distance | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_loss` with any distance, by default the Euclidean one."""
    if distance_function is None:
        return triplet_margin_loss(anchor, positive, negative, margin, swap=swap, reduction=reduction)
    name = "triplet_margin_with_distance_loss"
    if not callable(distance_function) or is_from_torch(distance_function):
        given = type_name(distance_function)
        raise DTypeError(f"{name}: distance_function must be a function of two autodiff tensors, not a {given}")
    losses = _triplet(name, anchor, positive, negative, distance_function, margin, swap)
    return reduced(widened(losses, name), reduction, losses.dtype)


def _triplet(
    name: str, anchor: Tensor, near: Tensor, far: Tensor, distance: Distance, margin: float, swap: bool
) -> Tensor:
    if margin <= 0:
        raise ArgumentError(f"{name}: margin must be positive, not {margin}")
    if not anchor.ndim == near.ndim == far.ndim:
        raise ShapeError(f"{name}: {anchor.layout}, {near.layout} and {far.layout} need one shape")
    apart = minimum(distance(anchor, far), distance(near, far)) if swap else distance(anchor, far)
    return hinge(margin + distance(anchor, near) - apart)
