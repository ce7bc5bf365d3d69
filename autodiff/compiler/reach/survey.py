"""Finds the places that a function can reach, and what each holds.

It starts from the function and its arguments, and follows globals, closures, attributes and items.
Before a capture it follows everything, so that the function's writes can be found and undone. Afterwards it
follows only the names that the code which ran can have read, and those places become the guards.
"""

from __future__ import annotations

import argparse
import dis
import functools
import gc
import random
import sys
import threading
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Container, Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from autodiff.compiler.reach import marks
from autodiff.compiler.reach.code import Ran
from autodiff.compiler.reach.files import file_of, is_users, package_of
from autodiff.compiler.reach.names import names_in
from autodiff.compiler.reach.places import CONTENTS, MISSING, MOST_ITEMS, Place
from autodiff.compiler.structure import BY_VALUE
from autodiff.nn.members import Members
from autodiff.nn.modules.module import Module
from autodiff.optim.built_in import BuiltInOptimizer
from autodiff.optim.optimizer import Group, Optimizer
from autodiff.tensor_class import Tensor

MOST_PLACES = 200_000
_MOST_ARRAY_BYTES = 1 << 20
_LEAVES = (*BY_VALUE, float)
_WRAPPERS = (MethodType, BuiltinMethodType, functools.partial, staticmethod, classmethod, property)
_WRAPPED = ("__self__", "__func__", "func", "args", "keywords", "fget", "fset")
_NAMESPACES = (SimpleNamespace, argparse.Namespace, threading.local)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
# Objects whose attributes are read by code that is not the user's, and so all count as read.
_OPAQUE_CLASSES = (UserDict, UserList, ChainMap)
_OPAQUE_MODULES = ("autodiff.distributions", "autodiff.optim.lr_scheduler")
_OPTIMIZERS_OWN = ("param_groups", "_state", "_placed", "_epoch", "_revision", "_exposed", "_held")


class Survey:
    """With `ran`, only what that code can have read is followed."""

    def __init__(
        self, roots: Iterable[tuple[str, Any]], ran: Ran | None = None, skipped: Container[Place] = ()
    ) -> None:
        self.values: dict[Place, Any] = {}
        self.announced: set[Place] = set()  # those that move `changes.epoch` when they change
        self.unread: set[Place] = set()  # those that the code can only have written
        self.named: set[Place] = set()  # those that are written only by spelling their names
        self.tensors: list[Tensor] = []
        self.generators: dict[str, Any] = {}
        self.optimizer_state: set[int] = set()  # the ids of a user's optimizer's dicts
        self.visited: dict[int, Any] = {}
        self._namespaces: list[tuple[Any, str, bool, set[Any]]] = []
        self._ran, self._skipped = ran if ran and ran.complete else None, skipped
        self._spelled = {"forward", "backward"}  # without `ran`, the names in the functions found so far
        self._libraries: list[tuple[str, Any]] = []
        self._pending = deque(roots)
        if self._ran:
            for code, variables in self._ran.globals.items():
                self._globals(names_in(code).globals, variables)
            self._pending.extend((name, sys.modules.get(name)) for name in self._ran.names.imported)
        while self._pending and len(self.values) < MOST_PLACES:
            label, value = self._pending.popleft()
            if id(value) not in self.visited and not isinstance(value, _LEAVES):
                self.visited[id(value)] = value
                self._visit(label, value)
            if not self._pending:
                self._enter_libraries()

    def added(self) -> Iterator[Place]:
        """The keys and attributes that have appeared since the survey."""
        for owner, label, attribute, known in self._namespaces:
            for key in list(vars(owner) if attribute else owner):
                if key not in known and not _is_bookkeeping(owner, key):
                    yield Place(owner, key, f"{label}.{key}" if attribute else f"an item of {label}", attribute)

    def _note(self, place: Place, read: bool = True, announced: bool = False) -> None:
        if place not in self._skipped and (place not in self.values or (read and place in self.unread)):
            self.values[place] = value = place.read()
            (self.unread.discard if read else self.unread.add)(place)
            if announced:
                self.announced.add(place)
            if read and place.key is not CONTENTS and not isinstance(value, _LEAVES):
                self._pending.append((place.label, value))

    def _reads(self, owner: Any, name: str, value: Any) -> bool:
        """Whether an attribute can have been read. `trainer.step` is not, just because `optimizer.step()` is."""
        if self._ran is None:
            return True
        names = self._ran.names
        if name in names.attributes or name in names.probed or (name in names.counted and not _is_count(value)):
            return True
        if name in names.doubted and value is MISSING:
            return True
        return names.reflects_on(owner) or (name in names.methods and not isinstance(value, _LEAVES))

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self._tensor(label, value)
        elif isinstance(value, FunctionType):
            self._function(value)
            self._tags(label, value)
        elif isinstance(value, _WRAPPERS):
            self._pending.extend((label, getattr(value, part, None)) for part in _WRAPPED)
        elif isinstance(value, MappingProxyType):
            self._pending.extend((label, mapping) for mapping in gc.get_referents(value))
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _MOST_ARRAY_BYTES and not value.dtype.hasobject:
                self._note(Place(value, CONTENTS, f"the contents of {label}"))
        elif isinstance(value, _GENERATORS):
            self.generators[label] = value
        elif isinstance(value, ModuleType):
            if getattr(value, "__spec__", None) is None or is_users(vars(value).get("__file__") or "<frozen"):
                self._libraries.append((label, value))
        else:
            self._items(label, value)
            self._object(label, value)

    def _tensor(self, label: str, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        if (node := tensor.context.node) is not None and node.hooks:
            self._pending.extend((f"a hook on {label}", hook) for hook in node.hooks.values())
        self._tags(label, tensor)

    def _tags(self, label: str, owner: Any) -> None:
        """The attributes that a user has hung on a parameter or a function."""
        if hasattr(owner, "__dict__"):
            self._namespaces.append((owner, label, True, set(vars(owner))))
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            self._note(Place(owner, name, f"{label}.{name}", True), self._reads(owner, name, value))

    # Code

    def _enter_libraries(self) -> None:
        """Python modules and installed classes, only by names that the code spells: the rest would lead everywhere."""
        names = self._ran and self._ran.names
        spelled = names.attributes | names.methods | names.probed | names.stored if names else self._spelled
        for label, library in self._libraries:
            members = vars(library)
            whole = names and names.reflects_on(library) and not package_of(members.get("__file__") or "")
            for name in list(members) if whole else spelled & members.keys():
                if isinstance(library, type):
                    self._pending.extend([] if id(members[name]) in self.visited else [(label, members[name])])
                elif not name.startswith("__"):
                    self._note(
                        place := Place(members, name, f"{label}.{name}"), self._reads(library, name, members[name])
                    )
                    self.named.add(place)
        self._pending = deque(entry for entry in self._pending if not isinstance(entry[1], _LEAVES))

    def _function(self, function: FunctionType) -> None:
        code, ran = function.__code__, self._ran
        cells = [Place(cell, name, name) for name, cell in zip(code.co_freevars, function.__closure__ or ())]
        if not is_users(code.co_filename):  # such as a decorator's wrapper
            self._pending.extend((place.label, place.read()) for place in cells)
        elif ran is None or code in ran.globals:
            for place in cells:
                self._variable(place)
            defaults = (function.__defaults__, function.__kwdefaults__)
            self._pending.extend((f"a default of {code.co_name}", x) for x in defaults)
            for inner in _nested(code) if ran is None else ():
                self._spelled.update(inner.co_names)
                self._globals(_global_names(inner), function.__globals__)

    def _globals(self, names: Iterable[str], variables: dict[str, Any]) -> None:
        builtins = sys.modules["builtins"]
        for name in names:
            if name in variables or not hasattr(builtins, name):
                self._variable(Place(variables, name, name))

    def _variable(self, place: Place) -> None:
        names = self._ran.names if self._ran else None
        value = place.read()
        read = names is None or place.key in names.variables or (place.key in names.counted and not _is_count(value))
        self.named.add(place)
        if names and read and type(value) is dict and place.key not in names.whole and place not in self._skipped:
            self.values[place] = value  # so `config["weight"]` does not depend on `config["epoch"]`
            for key in (names.constants | names.counted) & value.keys():
                if key in names.constants or not _is_count(value[key]):
                    self._note(Place(value, key, f"{place}[{key!r}]"))
            for key in {key for name, key in names.items if name == place.key} - value.keys():
                self._note(Place(value, key, f"{place}[{key!r}]"))
        else:
            self._note(place, read)

    # Data

    def _items(self, label: str, container: Any, announced: bool = False) -> None:
        if not isinstance(container, tuple | list | dict | set | deque) or isinstance(container, Group):
            return  # a group guards itself
        short = len(container) <= MOST_ITEMS
        if not isinstance(container, tuple):
            self._note(Place(container, CONTENTS, f"the contents of {label}"), announced=announced)
        keys: Iterable[Any] = ()
        if isinstance(container, list):
            keys = range(len(container) * short)
        elif not isinstance(container, dict):
            self._pending.extend((f"{label}[{n}]", item) for n, item in enumerate(list(container) if short else ()))
        elif not short:
            keys = container.keys() & self._ran.names.constants if self._ran else ()
        elif not isinstance(container, Members):  # a member is also an attribute
            keys = list(container)
            self._namespaces.append((container, label, False, set(keys)))
        for key in keys:
            shown = repr(key) if isinstance(key, _LEAVES) else "..."
            self._note(Place(container, key, f"{label}[{shown}]"), announced=announced)

    def _object(self, label: str, owner: Any) -> None:
        kind = owner if isinstance(owner, type) else type(owner)
        classes = [cls for cls in kind.__mro__ if is_users(file_of(cls))]
        opaque = isinstance(owner, _OPAQUE_CLASSES) or any(
            cls.__module__.startswith(_OPAQUE_MODULES) for cls in type(owner).__mro__
        )
        if hasattr(type(owner), "is_compiled"):
            self._pending.append((label, owner.__wrapped__))
            return
        if isinstance(owner, Optimizer):
            self._optimizer(label, owner)
        if isinstance(owner, Module):
            self._module(label, owner)
        elif owner is not kind and (classes or opaque or isinstance(owner, _NAMESPACES)):
            self._attributes(label, owner, classes, opaque)
        for cls in classes:
            self._class(label, owner, cls)

    def _attribute_names(self, label: str, owner: Any) -> list[str]:
        """Those that it has, and those that the code asks whether it has."""
        if not hasattr(owner, "__dict__"):
            return []
        self._namespaces.append((owner, label, True, set(vars(owner))))
        if self._ran and self._ran.names.reflects_on(owner):
            self._note(Place(vars(owner), CONTENTS, f"the attributes of {label}"), announced=isinstance(owner, Module))
        return [*vars(owner), *(self._ran.names.probed | self._ran.names.doubted if self._ran else ())]

    def _attributes(self, label: str, owner: Any, classes: list[type], opaque: bool) -> None:
        slots = [name for cls in classes for name in _slots(cls)]
        for name in self._attribute_names(label, owner) + slots:
            if not _is_bookkeeping(owner, name):
                place = Place(owner, name, f"{label}.{name}", True)
                self._note(place, opaque or self._reads(owner, name, place.read()))

    def _class(self, label: str, owner: Any, cls: type) -> None:
        installed = self._ran is None and package_of(file_of(cls))
        if installed and all(cls is not library for _, library in self._libraries):
            self._libraries.append((label, cls))
        elif cls is owner:
            self._namespaces.append((cls, cls.__name__, True, set(vars(cls))))
        for name, member in list(vars(cls).items()):
            if name.startswith(("__", "_abc")) or name in _slots(cls):
                self._pending.extend([(label, member)] if isinstance(member, FunctionType) else [])
            elif installed and not isinstance(member, _LEAVES):
                continue
            elif self._reads(owner, name, member) or name == "forward":
                self._note(Place(cls, name, f"{cls.__name__}.{name}", True))
                if cls is not owner and hasattr(owner, "__dict__"):  # an attribute of its own would hide the class's
                    self._note(Place(owner, name, f"{label}.{name}", True), announced=isinstance(owner, Module))
            elif isinstance(member, (FunctionType, *_WRAPPERS)):  # the project may have called it
                self._pending.append((label, member))
            elif self._ran and name in self._ran.names.assigned:
                self._note(Place(cls, name, f"{cls.__name__}.{name}", True), read=False)

    def _module(self, label: str, module: Module) -> None:
        used = {"forward", "_hooked", *module._parameters, *module._buffers, *module._modules}
        by_layers = self._ran.layer_names if self._ran else ()
        for name in dict.fromkeys([*self._attribute_names(label, module), "forward", "_hooked"]):
            value = vars(module).get(name, MISSING)
            if isinstance(value, Members) or (name.endswith("_hooks") and isinstance(value, dict)):
                self._items(f"{label}.{name}", value, announced=True)
            elif name != "_non_persistent_buffers_set":
                read = name in used or name in by_layers or self._reads(module, name, value)
                self._note(Place(module, name, f"{label}.{name}", True), read, announced=True)

    def _optimizer(self, label: str, optimizer: Optimizer) -> None:
        groups = getattr(optimizer, "param_groups", [])
        self._note(Place(groups, CONTENTS, f"the groups of {label}"))
        self.visited[id(groups)] = groups
        self._note(Place(optimizer, "param_groups", f"the groups of {label}", True))
        for position, group in enumerate(groups):
            self._note(Place(groups, position, f"a group of {label}"), announced=isinstance(group, Group))
            if isinstance(group, Group):
                self._items(f"the parameters of {label}", params := group["params"], announced=True)
                self.visited[id(params)] = params
                self._note(Place(group, "params", f"the parameters of {label}"), announced=True)
                self.announced.discard(Place(params, CONTENTS, ""))
        if type(optimizer).step is not BuiltInOptimizer.step:
            self._note(Place(optimizer, "_state", f"{label}.state", True))
            self.optimizer_state.update(map(id, getattr(optimizer, "_state", {}).values()))


def _is_bookkeeping(owner: Any, name: Any) -> bool:
    return (
        name.startswith("__") if isinstance(owner, type) else isinstance(owner, Optimizer) and name in _OPTIMIZERS_OWN
    )


def _is_count(value: Any) -> bool:
    """Whether `+= 1` on this value can be replayed without a guard on it. On a tensor or an item it cannot."""
    return type(value) in (int, float) or isinstance(value, marks.Number) or value is MISSING


def _slots(cls: type) -> list[str]:
    slots = vars(cls).get("__slots__", ())
    return [name for name in ([slots] if isinstance(slots, str) else slots) if not name.startswith("__")]


@functools.lru_cache(maxsize=1 << 12)
def _global_names(code: CodeType) -> frozenset[str]:
    """`co_names` has attributes too, and `x.T` must not lead to a global named T."""
    return frozenset(i.argval for i in dis.get_instructions(code) if i.opname.endswith(("_GLOBAL", "_NAME")))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
