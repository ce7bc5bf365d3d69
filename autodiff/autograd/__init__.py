"""Reverse-mode gradients."""

from typing import TYPE_CHECKING, Any

from autodiff.autograd import functional
from autodiff.autograd import rules as _rules  # noqa: F401  (declares the gradients)
from autodiff.autograd.function import Function
from autodiff.autograd.functional.checks import GradcheckError, gradcheck, gradgradcheck
from autodiff.autograd.passes import backward, grad
from autodiff.tape.anomaly import detect_anomaly, is_anomaly_enabled, set_detect_anomaly
from autodiff.tape.modes import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)
from dispatch.errors import DTypeError
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

__all__ = [
    "Function",
    "GradcheckError",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "is_anomaly_enabled",
    "is_grad_enabled",
    "is_inference_mode_enabled",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, DispatchTensor)


class Variable(metaclass=_AnyTensor):
    """The older spelling of `data.detach().requires_grad_(requires_grad)`. Every tensor counts as one."""

    def __new__(cls, data: "Tensor", requires_grad: bool = False) -> Any:
        if not isinstance(data, DispatchTensor):
            raise DTypeError(f"Variable takes a tensor, not {type(data).__name__}; use autodiff.tensor()")
        return data.detach().requires_grad_(requires_grad)
