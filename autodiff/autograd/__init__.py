"""Reverse-mode gradients."""

from autodiff.autograd import rules as _rules  # noqa: F401  (declares the gradients)
from autodiff.autograd.engine import backward, grad
from autodiff.autograd.modes import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)

__all__ = [
    "backward",
    "enable_grad",
    "grad",
    "inference_mode",
    "is_grad_enabled",
    "is_inference_mode_enabled",
    "no_grad",
    "set_grad_enabled",
]
