"""How to read, and for a dry run to restore, each kind of location. No reader runs any of the user's Python."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict, deque
from collections.abc import Iterator
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from autodiff.base.dict_versions import dict_behind
from autodiff.compiler.guards import kinds
from autodiff.compiler.guards.check import MISSING, Extent, Location, same

_BASES = (OrderedDict, dict, list, set, deque, tuple, frozenset)
_PATTERN_FLAGS = 1 << 5 | 1 << 6  # Py_TPFLAGS_SEQUENCE and Py_TPFLAGS_MAPPING, which an ABC's `register` sets
DESCRIPTIONS = frozenset({"__name__", "__qualname__", "__module__", "__doc__"})
_OWN_FIELDS = ("__bases__", "__class__", "__code__", "__defaults__", "__dict__", "__kwdefaults__", "cell_contents")


def entry(label: str, namespace: dict[str, Any], key: str) -> Location:
    shortcut = ("{}[{}]", namespace, key) if type(namespace) is dict else ()

    def write(value: Any) -> None:
        dict.pop(namespace, key) if value is MISSING else dict.__setitem__(namespace, key, value)

    return Location(label, partial(dict.get, namespace, key, MISSING), write, shortcut, namespace)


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
    if name in DESCRIPTIONS and isinstance(owner, type | FunctionType):
        return Location(label, partial(getattr, owner, name), partial(setattr, owner, name), (f"{{}}.{name}", owner))
    if isinstance(owner, type):
        return entry(label, dict_behind(vars(owner)), name)._replace(write=partial(_set_on_class, owner, name))
    return field(label, owner, name) if name in slots(owner) else entry(label, vars(owner), name)


def _set_on_class(cls: type, name: str, value: Any) -> None:
    type.__delattr__(cls, name) if value is MISSING else type.__setattr__(cls, name, value)


def identity(label: str, owner: Any) -> list[Location]:
    """The locations that decide attribute lookup on `owner`, and whether `match` sees a sequence or a mapping."""
    if isinstance(owner, type):
        pattern = Location(label, lambda: owner.__flags__ & _PATTERN_FLAGS, lambda flags: None)
        return [field(label, owner, "__bases__"), *([] if kinds.is_own_module(owner.__module__) else [pattern])]
    names = ["__class__", "__dict__"] if hasattr(owner, "__dict__") else ["__class__"]
    is_fixed = type(owner) is ModuleType or (kinds.is_own_definition(owner) and not vars(owner))
    return [] if is_fixed else [field(label, owner, name) for name in names]


def slots(owner: Any) -> frozenset[str]:
    cls: Any = type(owner)
    return _slots_of(cls)


@functools.lru_cache(maxsize=1 << 10)
def _slots_of(cls: type) -> frozenset[str]:
    own = [x for x in cls.__mro__ if kinds.is_written_in_python(x) and x.__module__.partition(".")[0] != "dispatch"]
    return frozenset(name for base in own for name, x in vars(base).items() if type(x) is MemberDescriptorType)


def attribute_count(label: str, owner: Any) -> Extent:
    members, known = dict_behind(vars(owner)), set(vars(owner))

    def restore() -> None:
        for name in members.keys() - known:
            attribute(label, owner, name).write(MISSING)

    return Extent(label, members, None, restore, members, frozenset(known))


class Items:
    """A container as its base class shows it, whatever methods its own class has."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self.base: Any = next(base for base in _BASES if isinstance(container, base))

    def __len__(self) -> int:
        return self.base.__len__(self._container)

    def __iter__(self) -> Iterator[Any]:
        return self.base.__iter__(self._container)


def extents(label: str, container: Any) -> list[Extent]:
    """For a dict, its values and then its keys."""
    base = Items(container).base
    views: list[Any]
    if issubclass(base, dict):
        views = [dict.values(container), dict.keys(container)] + [Items(container)] * (base is OrderedDict)
    else:
        views = [container if type(container) is base else Items(container)]
    contents = [list(view) for view in views]
    old = [(key, dict.__getitem__(container, key)) for key in contents[-1]] if issubclass(base, dict) else contents[0]

    def restore() -> None:
        if any(len(view) != len(items) or not all(map(same, view, items)) for view, items in zip(views, contents)):
            base.clear(container)
            (base.extend if base in (list, deque) else base.update)(container, old)

    homes = container, container, None  # reordering an `OrderedDict` leaves its version as it was
    return [Extent(label, view, items, restore, home) for view, items, home in zip(views, contents, homes)]


def item_labels(label: str, container: Any) -> Iterator[str]:
    keys = dict.keys(container) if isinstance(container, dict) else range(len(Items(container)))
    return (f"{label}[{key!r}]" if type(key) in (int, str) else f"{label}[...]" for key in keys)
