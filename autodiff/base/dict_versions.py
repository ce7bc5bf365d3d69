"""Tells in one step whether any of many dicts has changed, by the version that CPython keeps in each (PEP 509).

Python code cannot ask for a version, so they are gathered from memory, where the dicts are kept alive. Python 3.13 does
not count every store to an attribute, and 3.14 has no versions. There no dict is followed.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Iterable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

ARE_KEPT = sys.implementation.name == "cpython" and sys.version_info < (3, 13) and sys.maxsize > 2**32

# Word `id(d) // 8` of this array is a dict's version, which follows the object's header and its length.
_OFFSET = object.__basicsize__ + 8
_INTERFACE = {"data": (_OFFSET, True), "shape": (sys.maxsize // 16,), "typestr": "=u8", "version": 3}
_VERSIONS = np.asarray(SimpleNamespace(__array_interface__=_INTERFACE)) if ARE_KEPT else np.zeros(0, np.uint64)


def dict_behind(namespace: Mapping[Any, Any]) -> Any:
    """A dict itself, or the one that a class's `__dict__` shows."""
    return gc.get_referents(namespace)[0] if type(namespace) is MappingProxyType else namespace


def live_version(namespace: dict[Any, Any]) -> ctypes.c_uint64 | None:
    """A live view of a dict's version: `.value` reads the current one. The caller must keep the dict alive."""
    return ctypes.c_uint64.from_address(id(namespace) + _OFFSET) if ARE_KEPT else None


class DictVersions:
    """The versions that some dicts have now. What is not a dict is not followed."""

    def __init__(self, candidates: Iterable[Any]) -> None:
        self.followed = {id(x): x for x in candidates if ARE_KEPT and issubclass(type(x), dict)}
        self._places = np.array(list(self.followed), np.intp) // 8
        self._seen = _VERSIONS[self._places].tobytes()

    def are_unchanged(self) -> bool:
        return _VERSIONS[self._places].tobytes() == self._seen

    def unchanged(self) -> list[Any]:
        is_same = _VERSIONS[self._places] == np.frombuffer(self._seen, np.uint64)
        return [x for x, same in zip(self.followed.values(), is_same) if same]
