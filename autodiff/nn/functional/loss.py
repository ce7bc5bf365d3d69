"""Losses on values and distances, and the reduction that all losses share.

`size_average` and `reduce` are PyTorch's older way to say `reduction`.
"""

from __future__ import annotations

import math
import warnings

from autodiff.autograd.composites import composite
from autodiff.functions.pointwise import minimum, where
from autodiff.nn.functional.activation import log1p_exp
from autodiff.nn.functional.arguments import require_choice, require_shape, widened
from autodiff.nn.functional.vectors import pairwise_distance
from autodiff.nn.mistakes import takes_tensors
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.dtypes import DType, promote
from dispatch.errors import ArgumentError, ShapeError

Legacy = bool | None


def reduction_of(size_average: Legacy, reduce: Legacy, reduction: str) -> str:
    """The reduction that the three arguments mean together."""
    if size_average is None and reduce is None:
        return reduction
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
        warnings.warn(
            f"{name}: the input {input.layout} and the target {target.layout} differ in shape and will be "
            "broadcast, which is seldom meant; reshape one to match the other",
            stacklevel=5,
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
    if delta <= 0:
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
    if beta < 0:
        raise ArgumentError(f"smooth_l1_loss: beta cannot be negative, got {beta}")
    errors, dtype = _errors("smooth_l1_loss", input, target)
    losses = _huber(errors, beta) / beta if beta else errors.abs()
    return reduced(losses, reduction_of(size_average, reduce, reduction), dtype)


@takes_tensors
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
    x = widened(input, "poisson_nll_loss")
    losses = x.exp() - target * x if log_input else x - target * (x + eps).log()
    if full:
        n = where(target > 1, target, 1).to(x.dtype)
        losses = losses + where(target > 1, n * n.log() - n + 0.5 * (2 * math.pi * n).log(), 0)
    return reduced(losses, reduction_of(size_average, reduce, reduction), input.dtype)


def hinge(x: Tensor) -> Tensor:
    """`max(x, 0)`. Unlike `relu` it has a slope of 1 at zero, as PyTorch's margin losses do."""
    return where(x < 0, 0, x)


@takes_tensors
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
    losses = hinge(margin - target * (widened(input1, "margin_ranking_loss") - input2))
    return reduced(losses, reduction_of(size_average, reduce, reduction), input1.dtype)


@takes_tensors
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
    a, b = widened(input1, "cosine_embedding_loss"), widened(input2, "cosine_embedding_loss")
    cosine = (a * b).sum(-1) / (((a**2).sum(-1) + 1e-12) * ((b**2).sum(-1) + 1e-12)).sqrt()
    losses = where(target == 1, 1 - cosine, 0) + where(target == -1, hinge(cosine - margin), 0)
    return reduced(losses, reduction_of(size_average, reduce, reduction), input1.dtype)


@takes_tensors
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
    if margin <= 0:
        raise ArgumentError(f"triplet_margin_loss: margin must be positive, not {margin}")
    if not anchor.ndim == positive.ndim == negative.ndim:
        raise ShapeError(
            f"triplet_margin_loss: {anchor.layout}, {positive.layout} and {negative.layout} need one shape"
        )
    a, near, far = (widened(x, "triplet_margin_loss") for x in (anchor, positive, negative))
    apart = pairwise_distance(a, far, p, eps)
    if swap:
        apart = minimum(apart, pairwise_distance(near, far, p, eps))
    losses = hinge(margin + pairwise_distance(a, near, p, eps) - apart)
    return reduced(losses, reduction_of(size_average, reduce, reduction), anchor.dtype)
