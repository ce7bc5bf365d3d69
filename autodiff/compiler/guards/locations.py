"""How to read, and for a dry run to restore, each kind of location. No reader runs any of the user's Python."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict, deque
from collections.abc import Iterator
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from autodiff.compiler.guards import kinds
from autodiff.compiler.guards.check import MISSING, Extent, Location, same

_BASES = (OrderedDict, dict, list, set, deque, tuple, frozenset)
_FEW = 8
_PATTERN_FLAGS = 1 << 5 | 1 << 6  # Py_TPFLAGS_SEQUENCE and Py_TPFLAGS_MAPPING, which an ABC's `register` sets
_ENTRY = "{}[{}]"  # the shortcut to a name in a namespace
_DESCRIPTIONS = frozenset({"__name__", "__qualname__", "__module__", "__doc__"})
_OWN_FIELDS = ("__bases__", "__class__", "__code__", "__defaults__", "__dict__", "__kwdefaults__", "cell_contents")


def entry(label: str, namespace: dict[str, Any], key: str) -> Location:
    shortcut = (_ENTRY, namespace, key) if type(namespace) is dict else ()

    def write(value: Any) -> None:
        dict.pop(namespace, key) if value is MISSING else dict.__setitem__(namespace, key, value)

    return Location(label, partial(dict.get, namespace, key, MISSING), write, shortcut)


def field(label: str, owner: Any, name: str) -> Location:
    """An attribute that C keeps, such as a slot."""

    def write(value: Any) -> None:
        object.__delattr__(owner, name) if value is MISSING else object.__setattr__(owner, name, value)

    shortcut = (f"{{}}.{name}", owner) if name in _OWN_FIELDS else ()
    return Location(label, partial(getattr, owner, name, MISSING), write, shortcut)


def cell(label: str, closure: CellType) -> Location:
    def read() -> Any:
        with contextlib.suppress(ValueError):
            return closure.cell_contents
        return MISSING

    return field(label, closure, "cell_contents")._replace(read=read)


def attribute(label: str, owner: Any, name: str) -> Location:
    if name in _DESCRIPTIONS and isinstance(owner, type | FunctionType):
        return Location(label, partial(getattr, owner, name), partial(setattr, owner, name), (f"{{}}.{name}", owner))
    if isinstance(owner, type):
        read, write = partial(vars(owner).get, name, MISSING), partial(_set_on_class, owner, name)
        return Location(label, read, write, (_ENTRY, vars(owner), name))
    return field(label, owner, name) if name in slots(owner) else entry(label, vars(owner), name)


def _set_on_class(cls: type, name: str, value: Any) -> None:
    type.__delattr__(cls, name) if value is MISSING else type.__setattr__(cls, name, value)


def identity(label: str, owner: Any) -> list[Location]:
    """What decides where its attributes are found, and whether `match` takes a class for a sequence or a mapping."""
    if isinstance(owner, type):
        pattern = Location(label, lambda: owner.__flags__ & _PATTERN_FLAGS, lambda flags: None)
        return [] if kinds.is_own_module(owner.__module__) else [field(label, owner, "__bases__"), pattern]
    names = ["__class__", "__dict__"] if hasattr(owner, "__dict__") else ["__class__"]
    return [] if type(owner) in (FunctionType, ModuleType) else [field(label, owner, name) for name in names]


def fields(owner: Any) -> frozenset[str]:
    """The attributes that it keeps outside its `__dict__`."""
    return _DESCRIPTIONS if isinstance(owner, type | FunctionType) else slots(owner)


def slots(owner: Any) -> frozenset[str]:
    cls: Any = type(owner)
    return _slots_of(cls)


@functools.lru_cache(maxsize=1 << 10)
def _slots_of(cls: type) -> frozenset[str]:
    own = [x for x in cls.__mro__ if kinds.is_written_in_python(x) and x.__module__.partition(".")[0] != "dispatch"]
    return frozenset(name for base in own for name, x in vars(base).items() if type(x) is MemberDescriptorType)


def attribute_count(label: str, owner: Any) -> Extent:
    members, known = vars(owner), set(vars(owner))

    def restore() -> None:
        for name in members.keys() - known:
            attribute(label, owner, name).write(MISSING)

    is_ours = isinstance(owner, type) and kinds.is_own_module(owner.__module__)
    return Extent(label, members, None, restore, names=frozenset(known), is_ours=is_ours)


def _base(container: Any) -> Any:
    return next(base for base in _BASES if isinstance(container, base))


def length(container: Any) -> int:
    return _base(container).__len__(container)


def items_of(container: Any) -> Iterator[Any]:
    return _base(container).__iter__(container)


class _Items:
    """A container as its base class shows it, whatever methods its own class has."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __len__(self) -> int:
        return length(self._container)

    def __iter__(self) -> Iterator[Any]:
        return items_of(self._container)


def extents(label: str, container: Any) -> list[Extent]:
    """For a dict, its values and then its keys."""
    base = _base(container)
    views: list[Any]
    if issubclass(base, dict):
        views = [dict.values(container), dict.keys(container)] + [_Items(container)] * (base is OrderedDict)
    else:
        views = [container if type(container) is base else _Items(container)]
    contents = [list(view) for view in views]
    old = [(key, dict.__getitem__(container, key)) for key in contents[-1]] if issubclass(base, dict) else contents[0]

    def restore() -> None:
        if any(len(view) != len(items) or not all(map(same, view, items)) for view, items in zip(views, contents)):
            base.clear(container)
            (base.extend if base in (list, deque) else base.update)(container, old)

    found = [Extent(label, view, items, restore, n == 0) for n, (view, items) in enumerate(zip(views, contents))]
    if type(container) in (dict, list) and len(container) <= _FEW:
        pairs = old if base is dict else enumerate(old)
        found[0] = found[0]._replace(lookups=[(container, key, item) for key, item in pairs])
    return found


def item_labels(label: str, container: Any) -> Iterator[str]:
    keys = dict.keys(container) if isinstance(container, dict) else range(length(container))
    return (f"{label}[{key!r}]" if type(key) in (int, str) else f"{label}[...]" for key in keys)
