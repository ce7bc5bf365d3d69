"""A compiled module: the same module in every way, except for how it is called."""

from __future__ import annotations

from typing import Any

from autodiff.compiler.function import CompiledFunction
from autodiff.nn.modules.module import Module


def compiled_module(module: Module) -> Module:
    """An instance of a subclass that shares the module's `__dict__`, so that a change to either is a change to both."""
    compiled = CompiledFunction(module)

    class Compiled(type(module)):  # type: ignore[misc]
        is_compiled = True
        __wrapped__ = property(lambda self: module)

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return compiled(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return compiled_module, (module,)

    if not hasattr(module, "plan"):
        Compiled.plan = staticmethod(compiled.plan)
    Compiled.__name__ = Compiled.__qualname__ = type(module).__name__
    twin: Module = object.__new__(Compiled)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
