"""The classes and functions that the user has declared safe for any checkpoint to call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from autodiff.saving.pytorch import allowed, layers
from autodiff.saving.pytorch.records import full_name
from dispatch.errors import DTypeError

Vouched = Callable[..., Any] | tuple[Callable[..., Any], str]

_entries: list[Vouched] = []


def _checked(entries: Iterable[Vouched]) -> list[Vouched]:
    if not isinstance(entries, Iterable) or isinstance(entries, type | str):
        raise DTypeError(f"safe globals come in a list, such as [{entries!r}]")
    listed = list(entries)
    for entry in listed:
        if not all(map(isinstance, _named(entry), (Callable, str))):  # type: ignore[arg-type]
            raise DTypeError(f"a safe global is a class, a function, or a pair of one and its full name, not {entry!r}")
    return listed


def _named(entry: Any) -> tuple[Any, Any]:
    if isinstance(entry, tuple) and len(entry) == 2:
        return entry
    name = getattr(entry, "__qualname__", None)
    return entry, name and full_name(str(getattr(entry, "__module__", None)), name)


def add_safe_globals(safe_globals: Iterable[Vouched]) -> None:
    """Let PyTorch checkpoints use these classes and functions. A pair `(class, "module.Name")` renames one."""
    _entries.extend([entry for entry in _checked(safe_globals) if entry not in _entries])


def get_safe_globals() -> list[Vouched]:
    """What has been declared safe."""
    return list(_entries)


def clear_safe_globals() -> None:
    """Forget all that has been declared safe."""
    _entries.clear()


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Vouched]) -> Iterator[None]:
    """`add_safe_globals` for the length of a `with` block."""
    added = [entry for entry in _checked(safe_globals) if entry not in _entries]
    add_safe_globals(added)
    try:
        yield
    finally:
        _entries[:] = [entry for entry in _entries if entry not in added]


def find(name: str) -> Any:
    """What a name in a file was declared to be, or None. The allow-list's own, more careful, makers come first."""
    if not _entries or allowed.knows(name):
        return None
    module, _, last = name.rpartition(".")
    ours = layers.stand_in(module, last)
    return next((value for value, known in map(_named, _entries) if known == name or value is ours), None)


def restore(made: Any, state: Any) -> None:
    """Give a new object its state, as pickle does."""
    if hasattr(made, "__setstate__"):
        made.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(made).update(attributes)
    for name, value in (slots or {}).items():
        setattr(made, name, value)
