"""Places in Python that hold a value: a global, a closure's cell, an attribute or an item."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CellType
from typing import Any

import numpy as np

from autodiff.compiler.structure import BY_VALUE, Same
from autodiff.nn.modules.module import Module
from dispatch.tensor import DispatchTensor

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
MOST_ITEMS = 256
"""Of a longer container, only the length and the keys that the code spells out are watched."""
KEYS = object()
"""The key of a container's set of keys, or its length, or an array's bytes."""


class Place:
    """`owner` is a dict, a list, a cell, or with `attribute` any object."""

    __slots__ = ("attribute", "identity", "key", "label", "owner", "read")

    def __init__(self, owner: Any, key: Any, label: str, attribute: bool = False) -> None:
        self.owner, self.key, self.label, self.attribute = owner, key, label, attribute
        self.identity = (id(owner), attribute, Same(key) if isinstance(key, DispatchTensor) else key)
        self.read: Callable[[], Any] = self._reader()

    def _reader(self) -> Callable[[], Any]:
        owner, key = self.owner, self.key
        if key is KEYS:
            return functools.partial(_keys, owner)
        if self.attribute:
            if hasattr(owner, "__dict__") and not inspect.ismemberdescriptor(getattr(type(owner), key, None)):
                return functools.partial(vars(owner).get, key, MISSING)  # which runs no property
            return functools.partial(getattr, owner, key, MISSING)
        if isinstance(owner, CellType):
            return functools.partial(_cell_contents, owner)
        if isinstance(owner, dict):
            return functools.partial(dict.get, owner, key, MISSING)
        return lambda: owner[key] if key < len(owner) else MISSING

    def write(self, value: Any) -> None:
        owner, key = self.owner, "cell_contents" if isinstance(self.owner, CellType) else self.key
        if not self.attribute and not isinstance(owner, CellType):
            owner.pop(key, None) if value is MISSING else owner.__setitem__(key, value)
        elif value is MISSING:
            delattr(owner, key)
        else:
            (setattr if isinstance(owner, Module | type) else object.__setattr__)(owner, key, value)

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self.identity == other.identity

    def __repr__(self) -> str:
        return self.label


def _keys(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.tobytes()
    if isinstance(container, list) or len(container) > MOST_ITEMS:
        return len(container)
    return tuple(container)


def _cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def same(old: Any, new: Any) -> bool:
    """By type and value for plain values, so that 1 is not 1.0 and 0.0 is not -0.0. Else by identity."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, float | np.generic):
        return repr(old) == repr(new)
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(same, old, new))
    return isinstance(old, BY_VALUE) and old == new
