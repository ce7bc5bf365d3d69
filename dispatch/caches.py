"""A bounded cache for values that are compared by identity."""

from __future__ import annotations

import weakref
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class IdentityCache(dict[Key, Value]):
    """When full, it drops the values that nothing else refers to. So a key never has two live values."""

    def __init__(self, spare: int) -> None:
        super().__init__()
        self._spare = self._limit = spare

    def add(self, key: Key, value: Value) -> Value:
        if len(self) >= self._limit:
            in_use = weakref.WeakValueDictionary(self.copy())
            self.clear()
            self.update(in_use)
            self._limit = len(self) + self._spare
        return self.setdefault(key, value)
