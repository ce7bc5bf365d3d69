"""Limiting gradients in place, without reading them. `foreach` is PyTorch's hint about speed."""

from __future__ import annotations

import math
from collections.abc import Iterable

from autodiff.autograd import grads
from autodiff.autograd.composites import composite
from autodiff.autograd.modes import no_grad
from autodiff.functions.creation import zeros
from autodiff.functions.pointwise import maximum, minimum
from autodiff.functions.shapes import stack
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError, GradientError
from dispatch.wording import type_name

Tensors = Tensor | Iterable[Tensor]


def _listed(tensors: Tensors) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    try:
        items = iter(tensors)
    except TypeError:
        raise DTypeError(f"expected tensors, got a {type_name(tensors)}; pass model.parameters()") from None
    return list(items)


def _gradients(parameters: Tensors) -> list[Tensor]:
    return [grad for parameter in _listed(parameters) if (grad := grads.elements(parameter)) is not None]


@composite()
def _total_norm(tensors: list[Tensor], order: float) -> Tensor:
    parts = [x.abs() if x.is_complex() else x.to(x.dtype.computed) for x in tensors if x.numel()]
    if not parts:
        return zeros(())
    norms = [(x * x).sum() if order == 2 else x.norm(order) for x in parts]
    joined = stack([norm.to(parts[0].device) for norm in norms])
    return joined.sum().sqrt() if order == 2 else joined.norm(order)


@composite()
def _scale(gradients: list[Tensor], factor: Tensor) -> None:
    for grad in gradients:
        grad.mul_(factor.to(grad.device))


@composite()
def _clamp(gradients: list[Tensor], limit: float) -> None:
    for grad in gradients:
        grad.copy_(minimum(maximum(grad, -limit), limit))


@no_grad()
def get_total_norm(
    tensors: Tensors, norm_type: float | str = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Tensor:
    """The norm of all the tensors' elements together, in at least float32, on the first one's device."""
    total = _total_norm(_listed(tensors), float(norm_type))
    if error_if_nonfinite and not math.isfinite(total.item()):
        raise GradientError(
            f"the gradients' norm is {total.item()}, so they cannot be clipped; lower the learning rate"
        )
    return total


@no_grad()
def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale gradients whose norm is `total_norm` down to `max_norm`, if it is larger."""
    _scale(_gradients(parameters), minimum(max_norm / (total_norm + 1e-6), 1.0))


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale all gradients together so that their norm is at most `max_norm`. Gives the norm that they had."""
    parameters = _listed(parameters)
    total = get_total_norm(_gradients(parameters), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(parameters, max_norm, total)
    return total


@no_grad()
def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Keep each element of each gradient within `clip_value` of zero."""
    if clip_value < 0:
        raise ArgumentError(f"clip_value cannot be negative, got {clip_value}")
    _clamp(_gradients(parameters), clip_value)
