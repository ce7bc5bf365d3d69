"""Modules, layers and losses."""

# This file only gathers names to export.
# ruff: noqa: F401

from autodiff.missing import explain_missing
from autodiff.nn import functional, init, modules, parameter, utils
from autodiff.nn.modules import *  # noqa: F403
from autodiff.nn.parameter import Buffer, Parameter

__getattr__ = explain_missing(__name__)
