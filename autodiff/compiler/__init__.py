"""`ad.compile`: lazy mode for one function, plus replay, which skips its Python where that is provably right."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from autodiff.compiler.function import CompiledFunction, running
from autodiff.compiler.modules import compiled_module
from autodiff.nn.modules.module import Module
from autodiff.tape.modes import mode
from dispatch import execute
from dispatch.errors import ArgumentError
from dispatch.graph.drawing import DrawnGraph
from dispatch.graph.nodes import Graph
from dispatch.graph.simplify import simplify

__all__ = ["CompiledFunction", "capture", "compile", "disable", "is_compiling"]

_HINTS = {"backend", "mode", "fullgraph", "dynamic", "options"}  # torch.compile's; none changes a result


def compile(function: Any = None, /, *, disable: bool = False, numpy_arguments: str | None = None, **hints: Any) -> Any:
    """Run a function, a whole training step or a module as a few generated kernels, with the results of eager mode."""
    if unknown := hints.keys() - _HINTS:
        raise ArgumentError(f"compile takes no argument {unknown.pop()!r}")
    if numpy_arguments not in (None, "tensors", "arrays"):
        raise ArgumentError(f"compile: numpy_arguments must be 'tensors' or 'arrays', not {numpy_arguments!r}")
    if function is None:
        return functools.partial(compile, disable=disable, numpy_arguments=numpy_arguments)
    if not callable(function):
        raise ArgumentError(f"compile needs a function or a module, not a {type(function).__name__}")
    if disable or hasattr(type(function), "is_compiled"):
        return function
    return (compiled_module if isinstance(function, Module) else CompiledFunction)(function, numpy_arguments)


def capture(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of one call, which is not run. It prints as text, and a notebook draws it."""
    return DrawnGraph(**vars(simplify(CompiledFunction(function).graph(*args, **kwargs))))


def is_compiling() -> bool:
    """Whether this code runs inside a compiled function, captured or lazy."""
    return mode.is_compiling


def disable(fn: Callable[..., Any] | None = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """Make a function run eagerly, with all that it calls, even inside a compiled one. That one is then lazy."""
    if not recursive:
        raise ArgumentError("disable: recursive=False is not supported, since laziness belongs to a thread")
    if fn is None:
        return functools.partial(disable, reason=reason)
    name = getattr(fn, "__name__", type(fn).__name__)

    @functools.wraps(fn, updated=())
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        execute.refuse_capture(f"{name}, which is disabled,", reason or "call it outside")
        with running(is_compiling=False):
            return fn(*args, **kwargs)

    return eagerly
