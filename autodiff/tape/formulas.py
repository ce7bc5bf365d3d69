"""Lets a short run of elementwise work be one eager operation, wherever no gradient of it is wanted."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from autodiff.tape.composites.patches import tensor_methods
from autodiff.tape.modes import Function, mode
from dispatch import execute
from dispatch.devices import Device
from dispatch.dtypes import DType, float32, float64
from dispatch.layout import Layout
from dispatch.primitives.formulas import Formula
from dispatch.registry import backend_for
from dispatch.tensor import DispatchTensor


def formula(function: Function) -> Function:
    """For gradient rules, optimizers and the insides of a `composite`. The result has the same bits either way.

    The function takes its arguments by position, and each of its steps must have a tensor among its operands.
    """

    @functools.cache
    def primitive_for(dtype: DType, device: Device) -> Formula | None:
        backend = backend_for(device)
        runs = backend.runs_formulas and not backend.missing_primitives
        return Formula(function, dtype) if runs and dtype in (float32, float64) else None

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        active = execute.active
        capture, watcher = active.capture, active.watcher
        if mode.enabled or (capture is not None and not capture.keeps_formulas) or (watcher and watcher.stepwise):
            return function(*arguments)
        layout = None if tensor_methods.are_patched() else _shared_kind(arguments)
        primitive = None if layout is None else primitive_for(layout.dtype, layout.device)
        return function(*arguments) if primitive is None else execute.run(primitive, arguments)

    return call  # type: ignore[return-value]


def _shared_kind(arguments: Sequence[Any]) -> Layout | None:
    """A layout with every tensor's dtype and device, if they agree, override no method, and all else is numbers."""
    found = None
    for x in arguments:
        if isinstance(x, DispatchTensor):
            if type(x) is not tensor_methods.cls and tensor_methods.are_overridden(type(x)):
                return None
            if found is not None and (x.layout.dtype is not found.dtype or x.layout.device is not found.device):
                return None
            found = x.layout
        elif type(x) is not float and type(x) is not int and not execute.varies(x):
            return None
    return found
