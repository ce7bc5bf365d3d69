"""TorchScript's decorators. A scripted or traced function is the function itself, which gives the same results."""

from __future__ import annotations

import builtins
import typing
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Final

from autodiff.compat.overlays.inert import block, never, nothing, unchanged
from autodiff.compat.unsupported import refuse
from autodiff.nn import Module

__all__ = [
    "Attribute", "Final", "ScriptModule", "_overload", "_overload_method", "_script_if_tracing", "annotate",
    "enable_onednn_fusion", "export", "fork", "freeze", "ignore", "interface", "is_scripting", "is_tracing",
    "isinstance", "load", "optimize_for_inference", "optimized_execution", "save", "script", "script_if_tracing",
    "script_method", "set_fusion_strategy", "trace", "trace_module", "unused", "wait",
]  # fmt: skip

ignore = script_if_tracing = _script_if_tracing = _overload = _overload_method = unchanged
is_scripting = is_tracing = never
enable_onednn_fusion = set_fusion_strategy = nothing
optimized_execution = block


def script(obj: Any, *args: Any, **kwargs: Any) -> Any:
    """`obj` itself."""
    return obj


trace_module = freeze = optimize_for_inference = script_method = export = interface = unused = script


def trace(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`func` itself, whose Python runs at every call."""
    return func


class ScriptModule(Module):
    """An ordinary module."""


def save(*args: Any, **kwargs: Any) -> None:
    """Refused, since there is no TorchScript to write."""
    refuse("torch.jit.save", "save the state dict, or use torch.onnx.export")


def load(*args: Any, **kwargs: Any) -> None:
    """Refused, since TorchScript cannot run here."""
    refuse("torch.jit.load", "build the model in Python, and load its state dict")


def annotate(the_type: Any, the_value: Any) -> Any:
    """The value."""
    return the_value


def Attribute(value: Any, type: Any) -> Any:
    """The value."""
    return value


def isinstance(obj: Any, target_type: Any) -> bool:
    """Python's `isinstance`, which also looks inside `List[...]`, `Dict[...]`, `Tuple[...]` and `Optional[...]`."""
    container, parts = typing.get_origin(target_type), typing.get_args(target_type)
    if builtins.isinstance(target_type, tuple) or container not in (None, list, dict, tuple):
        return any(isinstance(obj, choice) for choice in parts or target_type)
    if container is None or not builtins.isinstance(obj, container):
        return container is None and (target_type is Any or builtins.isinstance(obj, target_type))
    if container is tuple:
        return len(obj) == len(parts) and all(map(isinstance, obj, parts))
    return all(isinstance(x, parts[0]) and (container is list or isinstance(obj[x], parts[1])) for x in obj)


def fork(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
    """Call `func` now, and return a finished future for `wait` to read."""
    future: Future[Any] = Future()
    future.set_result(func(*args, **kwargs))
    return future


def wait(future: Future[Any]) -> Any:
    """The result of a `fork`."""
    return future.result()
