"""Places in Python that hold a value: a global, a closure's cell, an attribute or an item."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from types import CellType, MemberDescriptorType
from typing import Any

import numpy as np

from autodiff.compiler.structure import BY_VALUE
from autodiff.nn.modules.module import Module
from dispatch.tensor import DispatchTensor

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
MOST_ITEMS = 1024
"""Of a longer container, only the length and the keys that the code spells out are watched."""
CONTENTS = object()
"""The key of a list's length, a dict's keys, a set's or a deque's members, or an array's bytes."""


class Place:
    """`owner` is a dict, a list, a cell, or with `attribute` any object."""

    __slots__ = ("attribute", "identity", "key", "label", "owner", "read")

    def __init__(self, owner: Any, key: Any, label: str, attribute: bool = False) -> None:
        self.owner, self.key, self.label, self.attribute = owner, key, label, attribute
        self.identity = (id(owner), attribute, (id(key),) if isinstance(key, DispatchTensor) else key)
        self.read: Callable[[], Any] = self._reader()

    def _reader(self) -> Callable[[], Any]:
        """Built from C functions where it can be, since guards call it at every replay."""
        owner, key = self.owner, self.key
        if key is CONTENTS:
            if isinstance(owner, np.ndarray):
                return owner.tobytes
            return partial(len if isinstance(owner, list) or len(owner) > MOST_ITEMS else tuple, owner)
        if self.attribute:
            in_slot = isinstance(getattr(type(owner), key, None), MemberDescriptorType)
            if hasattr(owner, "__dict__") and not in_slot and not isinstance(owner, threading.local):
                return partial(vars(owner).get, key, MISSING)  # which runs no property
            return partial(getattr, owner, key, MISSING)
        if isinstance(owner, dict):
            return partial(dict.get, owner, key, MISSING)
        if isinstance(owner, list):
            return lambda: owner[key] if key < len(owner) else MISSING

        def cell_contents() -> Any:
            try:
                return owner.cell_contents
            except ValueError:
                return MISSING

        return cell_contents

    def write(self, value: Any) -> None:
        """Put a value here. `MISSING` deletes."""
        owner, in_cell = self.owner, isinstance(self.owner, CellType)
        key = "cell_contents" if in_cell else self.key
        if value is MISSING:
            if self.read() is not MISSING:
                delattr(owner, key) if self.attribute or in_cell else owner.__delitem__(key)
        elif in_cell or (self.attribute and isinstance(owner, Module | type | threading.local)):
            setattr(owner, key, value)
        elif self.attribute:
            object.__setattr__(owner, key, value)
        else:
            owner[key] = value

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self.identity == other.identity

    def __repr__(self) -> str:
        return self.label


class NewBuffer(Place):
    """A module's attribute that `register_buffer` has just made, as a plain assignment would not."""

    __slots__ = ("_persistent",)

    def __init__(self, place: Place) -> None:
        super().__init__(place.owner, place.key, place.label, attribute=True)
        self._persistent = place.key not in place.owner._non_persistent_buffers_set

    def write(self, value: Any) -> None:
        self.owner.register_buffer(self.key, value, self._persistent)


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
