"""A compiled module: the same module in every way, except for how it is called."""

from __future__ import annotations

import copy
from typing import Any

from autodiff.compiler.function import CompiledFunction
from autodiff.compiler.guards.locations import slots
from autodiff.nn.modules.module import Module, twins


class _Unregistered:
    """Keeps a model's own `__init_subclass__` from hearing of the subclass below."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def compiled_module(module: Module, numpy_arguments: str | None = None) -> Module:
    """An instance of a subclass that shares the module's `__dict__`, so that a change to either is a change to both."""
    twin: Module = object.__new__(_compiled_class(module, CompiledFunction(module, numpy_arguments)))
    object.__setattr__(twin, "__dict__", vars(module))
    return twins.setdefault(id(twin), twin)


def _compiled_class(module: Module, compiled: CompiledFunction) -> type[Module]:
    numpy_arguments, base = compiled._numpy_arguments, type(module)

    class Compiled(_Unregistered, base, metaclass=_forwarding(base)):  # type: ignore[misc, metaclass, valid-type]
        is_compiled = True
        _guarded = ("__wrapped__",)
        __wrapped__ = property(lambda self: module)
        __class__ = _forwarded(module, "__class__")

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return type(module)(*args, **kwargs)  # `type(model)(...)` is another model

        def __copy__(self) -> Module:
            return compiled_module(copy.copy(module), numpy_arguments)

        def __eq__(self, other: object) -> bool:
            return other is self or module == other  # hooks are given the module, and may look it up

        def __hash__(self) -> int:
            return hash(module)

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return compiled(*args, **kwargs)

        def _follow_class(self) -> None:
            if type(module) is not base:
                successor = _compiled_class(module, compiled)
                for name in vars(Compiled).keys() - vars(successor).keys():  # what `torch.compile` has added
                    type.__setattr__(successor, name, vars(Compiled)[name])
                vars(object)["__class__"].__set__(self, successor)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return compiled_module, (module, numpy_arguments)

    for name in slots(module):
        type.__setattr__(Compiled, name, _forwarded(module, name))
    for name in ("plan", "explain", "many"):
        if not hasattr(module, name):
            type.__setattr__(Compiled, name, staticmethod(getattr(compiled, name)))
    for name in ("__name__", "__qualname__"):
        type.__setattr__(Compiled, name, type(module).__name__)
    return Compiled


def _forwarded(module: Module, slot: str) -> property:
    return property(lambda _: getattr(module, slot), lambda _, value: object.__setattr__(module, slot, value))


def _forwarding(base: type) -> type:
    """A metaclass that sets attributes on `base`, where `forward`, which runs on the module itself, will read them."""
    metaclass: Any = type(base)

    class Forwarding(metaclass):
        def __setattr__(cls, name: str, value: Any) -> None:
            setattr(base, name, value)

    return Forwarding
