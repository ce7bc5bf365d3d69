"""Finds the places that a function can reach, and what each holds.

It starts from the function and its arguments, and follows globals, closures, attributes and items.
Before a capture it follows everything, so that the function's writes can be found and undone. Afterwards it
follows only the names that the code which ran can have read, and those places become the guards.
"""

from __future__ import annotations

import argparse
import functools
import random
from collections import deque
from collections.abc import Container, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from autodiff.compiler.code import Ran, is_users, is_users_class, reads_of
from autodiff.compiler.places import KEYS, MOST_ITEMS, Place
from autodiff.compiler.structure import BY_VALUE
from autodiff.nn.members import Members
from autodiff.nn.modules.module import Module
from autodiff.optim.built_in import BuiltInOptimizer
from autodiff.optim.optimizer import Group, Optimizer
from autodiff.tensor_class import Tensor

_MOST_ARRAY_BYTES = 1 << 20
_MOST_PLACES = 200_000


class Survey:
    def __init__(
        self, roots: Iterable[tuple[str, Any]], ran: Ran | None = None, skipped: Container[Place] = ()
    ) -> None:
        self.values: dict[Place, Any] = {}
        self.announced: set[Place] = set()  # those that move `changes.epoch` when they change
        self.unread: set[Place] = set()  # those that the code can only have written
        self.tensors: list[Tensor] = []
        self.generators: dict[str, Any] = {}
        self.optimizer_state: set[int] = set()  # the ids of a user's optimizer's dicts
        self.visited: dict[int, Any] = {}
        self._namespaces: list[tuple[Any, str, bool, set[Any]]] = []
        self._ran, self._skipped = ran, skipped
        self._spelled: set[Any] = set()  # the names in the functions found so far
        self._pending = deque(roots)
        for code, variables in ran.globals.items() if ran else ():
            self._globals(code, variables)
        while self._pending and len(self.values) < _MOST_PLACES:
            label, value = self._pending.popleft()
            if id(value) not in self.visited and not isinstance(value, (*BY_VALUE, float)):
                self.visited[id(value)] = value
                self._visit(label, value)

    def added(self) -> Iterator[Place]:
        """The keys and attributes that have appeared since the survey."""
        for owner, label, attribute, known in self._namespaces:
            for key in list(vars(owner) if attribute else owner):
                if key not in known and not (isinstance(owner, Optimizer) and key in _OPTIMIZERS_OWN):
                    yield Place(owner, key, f"{label}.{key}" if attribute else f"an item of {label}", attribute)

    def _read(self, name: Any) -> bool:
        return self._ran is None or name in self._ran.names

    def _note(self, place: Place, read: bool = True, announced: bool = False) -> None:
        if place not in self._skipped and (place not in self.values or (read and place in self.unread)):
            self.values[place] = value = place.read()
            (self.unread.discard if read else self.unread.add)(place)
            if announced:
                self.announced.add(place)
            if read and place.key is not KEYS:
                self._pending.append((place.label, value))

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType | functools.partial | staticmethod | classmethod | property):
            parts = ("__self__", "__func__", "func", "args", "keywords", "fget")
            self._pending.extend((label, getattr(value, part, None)) for part in parts)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _MOST_ARRAY_BYTES and not value.dtype.hasobject:
                self._note(Place(value, KEYS, f"the contents of {label}"))
        elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            self.generators[label] = value
        elif isinstance(value, ModuleType):
            if is_users(getattr(value, "__file__", None) or "<frozen") or value.__spec__ is None:
                self._python_module(label, value)
        else:
            self._items(label, value)
            self._attributes(label, value)

    def _python_module(self, label: str, module: ModuleType) -> None:
        """Only by names that the code spells out: all of a package's globals would lead everywhere."""
        for name in list(vars(module)):
            if name in (self._ran.names if self._ran else self._spelled):
                self._note(Place(vars(module), name, f"{label}.{name}"))

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        own = is_users(code.co_filename)
        if own and self._ran is not None and code not in self._ran.globals:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            place = Place(cell, name, name)
            self._note(place, self._read(name)) if own else self._pending.append((name, place.read()))
        if own:
            self._pending.extend(
                (f"a default of {code.co_name}", x) for x in (function.__defaults__, function.__kwdefaults__)
            )
            for inner in _nested(code) if self._ran is None else ():
                self._globals(inner, function.__globals__)

    def _globals(self, code: CodeType, variables: dict[str, Any]) -> None:
        self._spelled.update(code.co_names)
        for name in reads_of(code, code.co_filename).variables:
            self._note(Place(variables, name, name), self._read(name))

    def _items(self, label: str, container: Any, announced: bool = False) -> None:
        if isinstance(container, tuple | deque) and len(container) <= MOST_ITEMS:
            self._pending.extend((f"{label}[{n}]", item) for n, item in enumerate(container))
        if not isinstance(container, dict | list | set) or isinstance(container, Group):  # a group guards itself
            return
        self._note(Place(container, KEYS, f"the contents of {label}"), announced=announced)
        if isinstance(container, set | Members):  # a member is also an attribute
            return
        keys: Any = list(container) if isinstance(container, dict) else range(len(container))
        if isinstance(container, dict) and len(keys) <= MOST_ITEMS:
            self._namespaces.append((container, label, False, set(keys)))
        if len(keys) > MOST_ITEMS:
            keys = (
                [name for name in self._ran.names if name in container]
                if self._ran and isinstance(container, dict)
                else []
            )
        for key in keys:
            shown = "..." if isinstance(key, Tensor) else repr(key)
            self._note(Place(container, key, f"{label}[{shown}]"), announced=announced)

    def _attributes(self, label: str, owner: Any) -> None:
        classes = [cls for cls in (owner if isinstance(owner, type) else type(owner)).__mro__ if is_users_class(cls)]
        if isinstance(owner, Optimizer):
            self._optimizer(label, owner)
        if hasattr(type(owner), "is_compiled"):
            self._pending.append((label, owner.__wrapped__))
            return
        entered = classes or isinstance(owner, Module | SimpleNamespace | argparse.Namespace)
        if entered and hasattr(owner, "__dict__") and not isinstance(owner, type):
            self._namespaces.append((owner, label, True, set(vars(owner))))
        if isinstance(owner, Module):
            self._module(label, owner)
        elif entered:
            slots = [name for cls in classes for name in getattr(cls, "__slots__", ()) if not name.startswith("__")]
            for name in [*getattr(owner, "__dict__", ()), *slots] if not isinstance(owner, type) else ():
                if not (isinstance(owner, Optimizer) and name in _OPTIMIZERS_OWN):
                    self._note(Place(owner, name, f"{label}.{name}", True), self._read(name))
        for cls in classes:
            for name, member in list(vars(cls).items()):
                if callable(member) or isinstance(member, property | staticmethod | classmethod):
                    self._pending.append((f"{label}.{name}", member))
                elif (
                    self._read(name)
                    and not name.startswith(("__", "_abc"))
                    and name not in getattr(cls, "__slots__", ())
                ):
                    self._note(Place(cls, name, f"{cls.__name__}.{name}", True))
                    if cls is not owner and hasattr(owner, "__dict__"):  # an attribute of the instance would hide it
                        self._note(Place(owner, name, f"{label}.{name}", True), announced=isinstance(owner, Module))

    def _module(self, label: str, module: Module) -> None:
        members = {name for group in (module._parameters, module._buffers, module._modules) for name in group}
        for name in dict.fromkeys([*vars(module), "forward", "_hooked"]):
            place = Place(module, name, f"{label}.{name}", True)
            if isinstance(value := place.read(), Members) or name.endswith("_hooks"):
                self._items(place.label, value, announced=True)
            elif name != "_non_persistent_buffers_set":
                self._note(place, name in members or name in ("forward", "_hooked") or self._read(name), announced=True)

    def _optimizer(self, label: str, optimizer: Optimizer) -> None:
        for group in getattr(optimizer, "param_groups", ()):
            params = dict.get(group, "params", [])
            self._note(Place(params, KEYS, f"the parameters of {label}"))
            self.tensors.extend(params)
        self._note(Place(getattr(optimizer, "param_groups", []), KEYS, f"the groups of {label}"))
        if type(optimizer).step is not BuiltInOptimizer.step:
            self._note(Place(optimizer, "_state", f"{label}.state", True))
            self.optimizer_state.update(map(id, getattr(optimizer, "_state", {}).values()))


_OPTIMIZERS_OWN = ("param_groups", "_state", "_placed", "_epoch", "_revision")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
