"""Notices when a user has replaced one of the tensor's methods.

A composite's body calls those methods, and its cached decomposition does not. So while there is a patch, no
decomposition is made or used. The same goes for an operand whose class overrides a method, and for formulas.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Any

from autodiff.base.dict_versions import dict_behind, live_version

# No composite calls these, and they are often patched for debugging or overridden.
_NEVER_CALLED = frozenset({
    "__repr__", "__str__", "__format__", "__new__", "__init__", "__copy__", "__deepcopy__", "__reduce__",
    "__reduce_ex__", "__getstate__", "__setstate__", "__init_subclass__",
})  # fmt: skip


class _TensorMethods:
    def trust(self, cls: type) -> None:
        """Record the class's present members as the unpatched originals."""
        self.cls, self._members = cls, dict_behind(vars(cls))
        self._version = live_version(self._members)
        self._first_names = set(self._members)
        self._own = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
        methods = {name for name, x in self._own.items() if _is_method(x)}
        self._lacks_methods = (methods - _NEVER_CALLED).isdisjoint
        self._look()

    def are_overridden(self, subclass: type) -> bool:
        return not all(map(self._lacks_methods, _names_added(subclass, self.cls)))

    def are_patched(self) -> bool:
        """Without a dict version, it counts members, since patching an inherited method adds one, and compares the
        class's own methods."""
        members = self._members
        if self._version is not None:
            if self._version.value != self._seen_version:
                self._look()
            return self._answer
        try:
            if len(members) == self._count and members.keys() >= self._added and self._read(members) == self._seen:
                return self._answer
        except KeyError:
            pass
        self._look()
        return self._answer

    def _look(self) -> None:
        version = None if self._version is None else self._version.value
        known = {name: x for name, x in self._members.items() if name in self._own and name not in _NEVER_CALLED}
        self._answer = any(x is not self._own[name] for name, x in known.items() if _is_method(self._own[name]))
        self._read: Callable[[Any], Any] = itemgetter(*(name for name in known if _is_method(self._own[name])))
        self._seen, self._count = self._read(self._members), len(self._members)
        self._added = self._members.keys() - self._first_names  # deleting one could hide a patch from the count
        self._seen_version = version  # last, so that another thread never takes the old answer for the new one


@lru_cache(maxsize=1 << 8)
def _names_added(subclass: type, cls: type) -> list[Iterable[str]]:
    """The names that each class below `cls` defines, as live dict views, so that they show a later patch."""
    return [vars(base).keys() for base in subclass.__mro__[: subclass.__mro__.index(cls)]]


def _is_method(member: Any) -> bool:
    return callable(member) or isinstance(member, property)


tensor_methods = _TensorMethods()
