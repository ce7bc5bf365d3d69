"""Notices when a user has replaced one of the tensor's methods.

A composite's body calls those methods, and its cached decomposition does not. So while there is a patch, no
decomposition is made or used.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

_NEVER_CALLED = frozenset({"__repr__", "__str__", "__format__"})  # by a composite, and often patched for debugging


class _TensorMethods:
    def trust(self, cls: type) -> None:
        """Take the class's present members for the project's own."""
        self._members = vars(cls)
        self._own = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
        self._look()

    def are_patched(self) -> bool:
        """Most methods are inherited, so a patch adds a member. The few others are compared together."""
        try:
            if len(self._members) == self._count and self._read(self._members) == self._seen:
                return self._answer
        except KeyError:
            pass
        self._look()
        return self._answer

    def _look(self) -> None:
        known = {name: x for name, x in self._members.items() if name in self._own and name not in _NEVER_CALLED}
        self._answer = any(x is not self._own[name] for name, x in known.items() if _is_method(self._own[name]))
        self._read: Callable[[Any], Any] = itemgetter(*(name for name in known if _is_method(self._own[name])))
        self._seen, self._count = self._read(self._members), len(self._members)


def _is_method(member: Any) -> bool:
    return callable(member) or isinstance(member, property)


tensor_methods = _TensorMethods()
