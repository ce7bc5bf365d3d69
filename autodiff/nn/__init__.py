"""Modules, layers and losses."""

from autodiff.missing import explain_missing as _explain_missing
from autodiff.nn import attention, common_types, functional, init, modules, parameter, utils
from autodiff.nn.modules import *  # noqa: F403
from autodiff.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter

__all__ = ["Buffer", "Parameter", "UninitializedBuffer", "UninitializedParameter"]
__all__ += ["attention", "common_types", "functional", "init", "modules", "parameter", "utils"]
__all__ += modules.__all__

__getattr__ = _explain_missing(__name__)
