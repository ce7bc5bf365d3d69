"""Losses on classes and probabilities."""

from __future__ import annotations

from typing import Any

from autodiff.functions.creation import arange
from autodiff.functions.pointwise import maximum, where
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.activation import log1p_exp
from autodiff.nn.functional.arguments import require_choice, require_probability, require_shape, widened
from autodiff.nn.functional.loss import Legacy, reduced, reduction_of
from autodiff.nn.functional.vectors import linear
from autodiff.nn.mistakes import takes_tensors
from autodiff.tape.composites import composite
from autodiff.tape.record import apply
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError


def _class_dim(name: str, input: Tensor, weight: Tensor | None) -> int:
    if input.ndim == 0:
        raise ShapeError(f"{name} takes scores (batch, classes, ...) or (classes), not a {input.layout}")
    dim = min(input.ndim - 1, 1)
    require_shape(name, "weight, with an element for each class,", weight, input.shape[dim : dim + 1])
    return dim


def _labels(name: str, scores: Tensor, target: Tensor, dim: int) -> Tensor:
    """`target` as int64, with a dimension of 1 in place of the classes."""
    if target.dtype.category is not dtypes.Category.INTEGER:
        raise DTypeError(f"{name}: class indices must be integers, not a {target.layout}; convert them with .long()")
    expected = scores.shape[:dim] + scores.shape[dim + 1 :]
    if target.shape != expected and (expected, target.shape) != ((), (1,)):
        raise ShapeError(
            f"{name}: scores {scores.layout} need a target of shape {list(expected)}, not {list(target.shape)}. "
            "The classes must be dimension 1; for sequences, flatten both or use .transpose(1, 2)"
        )
    return target.to(dtypes.int64).reshape(*scores.shape[:dim], 1, *scores.shape[dim + 1 :])


def _along(weight: Tensor, scores: Tensor, dim: int) -> Tensor:
    return weight.reshape(-1, *[1] * (scores.ndim - dim - 1))


def _likelihood_loss(
    name: str,
    logs: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    reduction: str,
    dtype: DType,
) -> Tensor:
    """Picks each label's log probability. A product with a one-hot matrix would turn -inf into NaN."""
    dim = _class_dim(name, logs, weight)
    labels = _labels(name, logs, target, dim)
    counts = labels != ignore_index
    labels = where(counts, labels, 0)
    picked, shares = logs.gather(dim, labels), counts
    if weight is not None:
        weight = _along(weight.to(logs.dtype), logs, dim)
        shares = where(counts, weight.expand(logs.shape).gather(dim, labels), 0)
        picked = picked * shares
    if smoothing:
        spread = (logs if weight is None else logs * weight).mean(dim, True)
        picked = picked * (1 - smoothing) + spread * smoothing
    losses = where(counts, -picked, 0)
    if reduction == "none":
        losses = losses.select(dim, 0)
    return reduced(losses, reduction, dtype, shares.sum() if reduction == "mean" else None)


@takes_tensors
@composite()
@checks_settings
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    ignore_index: int = -100,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log probability of each label, from log probabilities (batch, classes, ...)."""
    logs, reduction = widened(input, "nll_loss"), reduction_of(size_average, reduce, reduction)
    return _likelihood_loss("nll_loss", logs, target, weight, ignore_index, 0, reduction, input.dtype)


@takes_tensors
@composite()
@checks_settings
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    ignore_index: int = -100,
    reduce: Legacy = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits (batch, classes, ...) with class indices, or with probabilities of that shape."""
    name, reduction = "cross_entropy", reduction_of(size_average, reduce, reduction)
    require_probability("label_smoothing", label_smoothing)
    dim = _class_dim(name, input, weight)
    logs = widened(input, name).log_softmax(dim)
    if target.shape != input.shape or not target.dtype.is_floating_point:
        return _likelihood_loss(name, logs, target, weight, ignore_index, label_smoothing, reduction, input.dtype)
    if ignore_index >= 0:
        raise ArgumentError("cross_entropy: ignore_index needs class indices as the target, not probabilities")
    shares = widened(target, name)
    if label_smoothing:
        shares = shares * (1 - label_smoothing) + label_smoothing / input.shape[dim]
    if weight is not None:
        shares = shares * _along(weight, logs, dim)
    return reduced(-(logs * shares).sum(dim), reduction, dtypes.promote(input.dtype, target.dtype))


def _binary_operands(name: str, input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if input.shape != target.shape:
        raise ShapeError(f"{name}: the input {input.layout} and the target {target.layout} need one shape; reshape one")
    x = widened(input, name)
    return x, widened(target, f"{name}'s target").to(x.dtype)


def _scaled(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * weight.expand(losses.shape)


@composite(p=lambda g, p, y: g * (p - y) / maximum(p * (1 - p), 1e-12), y=lambda g, p: g * ((-p).log1p() - p.log()))
def _binary_cross_entropy(p: Tensor, y: Tensor) -> Tensor:
    return (y - 1) * maximum((-p).log1p(), -100) - y * maximum(p.log(), -100)


@takes_tensors
@composite()
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of probabilities. Each logarithm stops at -100, so the loss is finite."""
    p, y = _binary_operands("binary_cross_entropy", input, target)
    apply(P.check_probable, ((p >= 0) & (p <= 1) & (y >= 0) & (y <= 1),))
    losses = _scaled(_binary_cross_entropy(p, y), weight)
    return reduced(losses, reduction_of(size_average, reduce, reduction), input.dtype)


@takes_tensors
@composite()
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The cross-entropy of `sigmoid(input)`, exact for large logits. `pos_weight` scales the positive term."""
    x, y = _binary_operands("binary_cross_entropy_with_logits", input, target)
    surprise = log1p_exp(-x)
    if pos_weight is not None:
        surprise = surprise * ((pos_weight.expand(x.shape) - 1) * y + 1)
    losses = _scaled((1 - y) * x + surprise, weight)
    return reduced(losses, reduction_of(size_average, reduce, reduction), input.dtype)


@takes_tensors
@composite()
@checks_settings
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """The divergence of `target` from log probabilities `input`. `"batchmean"` gives it per sample."""
    logs, y = widened(input, "kl_div"), widened(target, "kl_div's target")
    losses = y.exp() * (y - logs) if log_target else y * (where(y == 0, 1, y).log() - logs)
    reduction, dtype = reduction_of(size_average, reduce, reduction), dtypes.promote(input.dtype, target.dtype)
    if reduction == "batchmean":
        return reduced(losses, "mean", dtype, input.shape[0] if input.ndim else 1)
    return reduced(losses, reduction, dtype)


@takes_tensors
@checks_settings
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """How far the label's score is from beating each other by `margin`, to the power `p`, over the classes."""
    name = "multi_margin_loss"
    require_choice(f"{name}: p", p, (1, 2))
    if input.ndim > 2:
        raise ShapeError(f"{name} takes scores (batch, classes), not a {input.layout}")
    x = widened(input if input.ndim else input.unsqueeze(0), name)
    dim = _class_dim(name, x, weight)
    labels = _labels(name, x, target, dim)
    shortfall = (margin - x.gather(dim, labels) + x).relu() ** p
    if weight is not None:
        shortfall = shortfall * weight.expand(x.shape).gather(dim, labels)
    losses = where(labels == arange(x.shape[dim], device=x.device), 0, shortfall).mean(dim)
    return reduced(losses, reduction_of(size_average, reduce, reduction), input.dtype)


@takes_tensors
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """The binary cross-entropy of logits, averaged over the last dimension."""
    x = widened(input, "multilabel_soft_margin_loss")
    losses = binary_cross_entropy_with_logits(x, target.to(x.dtype), weight, reduction="none").mean(-1)
    return reduced(losses, reduction_of(size_average, reduce, reduction), input.dtype)


@takes_tensors
def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: Legacy = None, reduce: Legacy = None, reduction: str = "mean"
) -> Tensor:
    """How far each label's score is from beating each other class's by 1. A sample's labels end at its first -1."""
    name = "multilabel_margin_loss"
    if input.ndim > 2 or input.shape[-1:] == (0,) or input.shape != target.shape:
        raise ShapeError(
            f"{name} takes scores and labels, both (batch, classes), not {input.layout} and {target.layout}"
        )
    x, labels = (x if x.ndim else x.unsqueeze(0) for x in (widened(input, name), target))
    listed = (labels == -1).cumsum(-1) == 0
    labels = where(listed, labels, 0)
    shortfall = (1 - x.gather(-1, labels).unsqueeze(-1) + x.unsqueeze(-2)).relu()
    is_other = labels.new_zeros(labels.shape).scatter_add(-1, labels, listed.to(labels.dtype)) == 0
    losses = where(listed.unsqueeze(-1) & is_other.unsqueeze(-2), shortfall, 0).sum((-2, -1)) / x.shape[-1]
    return reduced(losses, reduction_of(size_average, reduce, reduction), input.dtype)


@takes_tensors
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`cross_entropy` of a linear layer's output, for a `linear_weight` (classes, ..., features)."""
    name, outputs = "linear_cross_entropy", linear_weight.shape[:-1]
    if options is not None:
        raise UnsupportedError(f"{name} does not work in chunks; leave options None")
    if input.ndim not in (1, 2) or not outputs or (input.ndim == 1 and len(outputs) > 1):
        raise ShapeError(
            f"{name} takes (batch, features) and a weight (classes, ..., features), not {input.layout} and "
            f"{linear_weight.layout}"
        )
    require_shape(name, "linear_bias", linear_bias, outputs)
    logits = linear(input, linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten())
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy(logits.unflatten(-1, outputs), target, weight, None, ignored, None, reduction, label_smoothing)
