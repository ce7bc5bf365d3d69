"""`ad.compile`: capture a function once, and replay it for as long as it would do the same."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from autodiff.compiler.drawing import DrawnGraph
from autodiff.compiler.function import CompiledFunction
from autodiff.compiler.modules import compiled_module
from autodiff.nn.modules.module import Module
from dispatch.errors import ArgumentError
from dispatch.graph.nodes import Graph
from dispatch.graph.simplify import simplify

__all__ = ["CompiledFunction", "capture", "compile"]

_HINTS = {"backend", "mode", "fullgraph", "dynamic", "options"}  # PyTorch's, none of which changes a result


def compile(function: Any = None, /, *, disable: bool = False, **hints: Any) -> Any:
    """Run a function, a whole training step or a module as a few generated kernels, with the results of eager mode."""
    if unknown := hints.keys() - _HINTS:
        raise ArgumentError(f"compile takes no argument {unknown.pop()!r}")
    if function is None:
        return functools.partial(compile, disable=disable)
    if not callable(function):
        raise ArgumentError(f"compile needs a function or a module, not a {type(function).__name__}")
    if disable or hasattr(type(function), "is_compiled"):
        return function
    return compiled_module(function) if isinstance(function, Module) else CompiledFunction(function)


def capture(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of one call, which is not run. It prints as text, and a notebook draws it."""
    return DrawnGraph(**vars(simplify(CompiledFunction(function).graph(*args, **kwargs))))
