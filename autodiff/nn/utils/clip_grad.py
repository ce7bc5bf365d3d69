"""Limiting gradients in place, without reading them. `foreach` is PyTorch's hint about speed."""

from __future__ import annotations

from collections.abc import Iterable

from autodiff.autograd.batching import vmap
from autodiff.functions.creation import zeros
from autodiff.functions.pointwise import maximum, minimum
from autodiff.functions.shapes import stack
from autodiff.nn.parameter import members_of
from autodiff.tape import grads
from autodiff.tape.composites import composite
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError, GradientError, ShapeError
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


def _members(parameters: list[Tensor]) -> int | None:
    """How many norms the parameters have: one for each member of an `Ensemble`, or else None."""
    if len(sizes := set(map(members_of, parameters))) > 1:
        raise ArgumentError("an Ensemble has a norm for each member, so clip its parameters apart from any others")
    return next(iter(sizes), None)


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
        grad.mul_((factor.view(-1, *[1] * (grad.ndim - 1)) if factor.numel() > 1 else factor).to(grad.device))


@composite()
def _clamp(gradients: list[Tensor], limit: float) -> None:
    for grad in gradients:
        grad.copy_(minimum(maximum(grad, -limit), limit))


@no_grad()
def get_total_norm(
    tensors: Tensors, norm_type: float | str = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Tensor:
    """The norm of all the tensors' elements together, in at least float32, on the first one's device."""
    tensors = _listed(tensors)
    return _norm(tensors, _members(tensors), float(norm_type), error_if_nonfinite)


@no_grad()
def _norm(tensors: list[Tensor], members: int | None, order: float, error_if_nonfinite: bool) -> Tensor:
    if members is None:
        total = _total_norm(tensors, order)
    else:
        total = vmap(_total_norm, (0, None))(tensors, order) if tensors else zeros(members)
    if error_if_nonfinite and not total.isfinite().all().item():
        raise GradientError(
            f"the gradients' norm is {total.tolist()}, so they cannot be clipped; lower the learning rate"
        )
    return total


@no_grad()
def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale gradients whose norm is `total_norm` down to `max_norm`, if it is larger."""
    parameters = _listed(parameters)
    if total_norm.numel() != (norms := _members(parameters) or 1):
        raise ShapeError(f"these parameters need {norms} norms, not a {total_norm.layout}; use clip_grad_norm_")
    _scale(_gradients(parameters), minimum(max_norm / (total_norm + 1e-6), 1.0))


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale all gradients together so that their norm is at most `max_norm`. Gives the norm that they had.

    Each member of an `Ensemble` has its own.
    """
    parameters = _listed(parameters)
    total = _norm(_gradients(parameters), _members(parameters), float(norm_type), error_if_nonfinite)
    clip_grads_with_norm_(parameters, max_norm, total)
    return total


@no_grad()
def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Keep each element of each gradient within `clip_value` of zero."""
    if clip_value < 0:
        raise ArgumentError(f"clip_value cannot be negative, got {clip_value}")
    _clamp(_gradients(parameters), clip_value)
