"""The attributes that the project's own code reads without spelling them as attributes.

A user's function is never replayed if it calls `getattr` or `vars`. The project's code may, so what it reads
that way is worked out here, to be guarded.
"""

from __future__ import annotations

import functools
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from autodiff.compiler.guards import kinds
from autodiff.compiler.guards.names import nested
from autodiff.nn.modules.module import Module
from autodiff.optim.optimizer import Optimizer

_REFLECTION = frozenset({"getattr", "setattr", "vars"})
_COPYING = frozenset({"copy", "deepcopy", "replace"})


@functools.lru_cache(maxsize=1 << 12)
def spelled_by_own(code: CodeType) -> frozenset[str]:
    """The attribute names that one of the project's functions may read.

    Its string constants count if it calls `getattr`, `setattr` or `vars`. Those that start with an underscore always
    count, since it may pass them to a function that does.
    """
    constants = [x for constant in code.co_consts for x in (constant if type(constant) is tuple else [constant])]
    reflects = not _REFLECTION.isdisjoint(code.co_names)
    return frozenset([*code.co_names, *(x for x in constants if type(x) is str and (reflects or x.startswith("_")))])


def always_read(value: Any) -> list[str]:
    """The attributes that are read without being named: by code in C, or by a computed name in a built-in layer."""
    if isinstance(value, SimpleNamespace):
        return list(vars(value))
    cls: Any = value if isinstance(value, type) else type(value)
    if isinstance(value, Module):
        public = [name for name in vars(value) if not name.startswith("_")] if _computes_names(cls) else []
        weights = [name for name in vars(value) if name.startswith(("weight", "bias"))]
        return [*value._parameters, *value._buffers, *value._modules, *weights, *public]
    if Module in cls.__mro__ and _computes_names(cls):  # a layer's class, which may hold settings too
        return [name for name, x in vars(value).items() if not name.startswith("_") and not kinds.functions_in(x)]
    return []


@functools.lru_cache(maxsize=1 << 10)
def readers_of_all(cls: type) -> list[FunctionType]:
    """The project's methods that may read or write any attribute of an instance, as a schedule's `state_dict` does.

    A layer's other methods read only what `always_read` gives, and an optimizer refuses to be saved or printed.
    """
    if issubclass(cls, Module):
        return [function for function in _own_methods(cls) if function.__name__ in ("extra_repr", "__getattr__")]
    methods = [] if issubclass(cls, Optimizer) else _own_methods(cls)
    return [function for function in methods if _uses(function, _REFLECTION | _COPYING)]


@functools.lru_cache(maxsize=1 << 10)
def _computes_names(cls: type) -> bool:
    return any(_uses(function, _REFLECTION) for function in _own_methods(cls, apart_from=Module))


def _own_methods(cls: type, apart_from: type | None = None) -> list[FunctionType]:
    own = [base for base in cls.__mro__ if kinds.is_own_module(base.__module__) and base is not apart_from]
    return [function for base in own for member in vars(base).values() for function in kinds.functions_in(member)]


def _uses(function: FunctionType, names: frozenset[str]) -> bool:
    return any(not names.isdisjoint(code.co_names) for code in nested(function.__code__))
