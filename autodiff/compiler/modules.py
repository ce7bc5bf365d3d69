"""A compiled module: the same module in every way, except for how it is called."""

from __future__ import annotations

from typing import Any

from autodiff.compiler.function import CompiledFunction
from autodiff.nn.modules.module import Module


def compiled_module(module: Module, numpy_arguments: str | None = None) -> Module:
    """An instance of a subclass that shares the module's `__dict__`, so that a change to either is a change to both."""
    compiled = CompiledFunction(module, numpy_arguments)

    class Compiled(type(module)):  # type: ignore[misc]
        is_compiled = True
        _guarded = ("__wrapped__",)
        __wrapped__ = property(lambda self: module)

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return compiled(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return compiled_module, (module, numpy_arguments)

    for name in ("plan", "explain"):
        if not hasattr(module, name):
            setattr(Compiled, name, staticmethod(getattr(compiled, name)))
    Compiled.__name__ = Compiled.__qualname__ = type(module).__name__
    twin: Module = object.__new__(Compiled)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
