"""Modules, layers and losses."""

from autodiff.missing import explain_missing as _explain_missing
from autodiff.nn import functional, init, modules, parameter, utils
from autodiff.nn.modules import *  # noqa: F403
from autodiff.nn.parameter import Buffer, Parameter

__all__ = ["Buffer", "Parameter", "functional", "init", "modules", "parameter", "utils"]
__all__ += modules.__all__

__getattr__ = _explain_missing(__name__)
