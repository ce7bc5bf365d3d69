"""The dictionaries in which a module keeps its parameters, buffers and submodules."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from typing import Any


class Members(dict[str, Any]):
    """Repeats each entry in its owner's `__dict__`, so that `module.weight` is an ordinary attribute read.

    Every edit passes through here, even one made on `module._parameters` itself.
    """

    __slots__ = ("_owner",)
    _guarded = ()  # a compiled step guards its items, but no attribute; see `compiler.guards.discovery`

    def __init__(self, owner: object) -> None:
        self._owner = weakref.ref(owner)  # a cycle would keep a dropped model's device memory until a collection

    def _attributes(self) -> dict[str, Any]:
        return getattr(self._owner(), "__dict__", {})

    def __setitem__(self, name: str, member: Any) -> None:
        super().__setitem__(name, member)
        self._attributes()[name] = member

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        self._attributes().pop(name, None)

    def pop(self, name: str, *default: Any) -> Any:
        if name not in self:
            return super().pop(name, *default)
        member = self[name]
        del self[name]
        return member

    # `dict`'s own versions of these would go round the methods above.
    update: Any = MutableMapping.update
    setdefault: Any = MutableMapping.setdefault
    popitem: Any = MutableMapping.popitem
    clear: Any = MutableMapping.clear

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())
