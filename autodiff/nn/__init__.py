"""Modules, layers and losses."""

from importlib import import_module as _import_module

from autodiff.base.missing import explain_missing as _explain_missing
from autodiff.nn import attention, common_types, functional, init, modules, parameter, utils
from autodiff.nn.ensemble import Ensemble
from autodiff.nn.modules import *  # noqa: F403
from autodiff.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter

__all__ = ["Buffer", "Ensemble", "Parameter", "UninitializedBuffer", "UninitializedParameter"]
__all__ += ["attention", "common_types", "functional", "init", "modules", "parameter", "utils"]
__all__ += modules.__all__


def __getattr__(name: str) -> object:
    if name in ("parallel", "DataParallel"):  # imported on first use
        parallel = _import_module(f"{__name__}.parallel")
        return parallel if name == "parallel" else parallel.DataParallel
    return _explain_missing(__name__)(name)
