"""Reverse-mode gradients."""

from autodiff.autograd import rules as _rules  # noqa: F401  (declares the gradients)
from autodiff.autograd.engine import backward, grad
from autodiff.autograd.modes import enable_grad, is_grad_enabled, no_grad, set_grad_enabled

__all__ = ["backward", "enable_grad", "grad", "is_grad_enabled", "no_grad", "set_grad_enabled"]
