"""Reverse-mode gradients."""

import importlib
from typing import TYPE_CHECKING, Any

from autodiff.autograd import rules as _rules  # noqa: F401  (declares the gradients)
from autodiff.autograd.function import Function
from autodiff.autograd.passes import backward, grad
from autodiff.base.missing import explain_missing as _explain_missing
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
    from autodiff.autograd import functional
    from autodiff.autograd.functional.checks import GradcheckError, gradcheck, gradgradcheck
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


def __getattr__(name: str) -> Any:
    """Jacobians and the checks of gradients are imported on first use."""
    if name == "functional":
        return importlib.import_module(f"{__name__}.functional")
    if name in ("GradcheckError", "gradcheck", "gradgradcheck"):
        return getattr(importlib.import_module(f"{__name__}.functional.checks"), name)
    return _explain_missing(__name__)(name)


def __dir__() -> list[str]:
    return list(__all__)


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, DispatchTensor)


class Variable(metaclass=_AnyTensor):
    """The older spelling of `data.detach().requires_grad_(requires_grad)`. Every tensor counts as one."""

    def __new__(cls, data: "Tensor", requires_grad: bool = False) -> Any:
        if not isinstance(data, DispatchTensor):
            raise DTypeError(f"Variable takes a tensor, not {type(data).__name__}; use autodiff.tensor()")
        return data.detach().requires_grad_(requires_grad)
