"""What must still hold for a call's Python to do the same again.

Everything is checked at every call. Most guards read from a dict, their `home`, and hold while CPython's version of
that dict is the same. The others, and those whose dict has since changed, are compiled into one Python expression of
identity tests. Only if that fails is each guard compared by value.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterator
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple

from autodiff.base.dict_versions import DictVersions
from autodiff.compiler.guards.kinds import is_plain_leaf
from autodiff.tape.graph import DataAlias
from autodiff.tape.record import alias_of
from dispatch.tensor import shown_by

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()


class Location(NamedTuple):
    """Somewhere that holds one value: a global, a closure's cell or an attribute."""

    label: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]  # `MISSING` deletes
    shortcut: tuple[Any, ...] = ()  # a quicker read: an expression with `{}` fields, then the objects that fill them
    home: Any = None


class Extent(NamedTuple):
    """A container's items, or if `items` is None only their number."""

    label: str
    view: Any  # a live view of the container, which has a length and can be iterated
    items: list[Any] | None
    restore: Callable[[], Any] = lambda: None
    home: Any = None
    names: frozenset[str] | None = None  # if the items are an object's attributes


class _Facts(NamedTuple):
    """All about a tensor but its values."""

    storage: Any
    layout: Any
    offset: int
    alias: DataAlias | None
    strategy: str | None
    is_plain_leaf: bool

    @classmethod
    def of(cls, tensor: Any) -> _Facts:
        return cls(*shown_by(tensor), alias_of(tensor), tensor.autodiff.checkpointing, is_plain_leaf(tensor))


class Guards:
    def __init__(self) -> None:
        self._locations: list[tuple[Location, Any]] = []
        self._extents: list[tuple[Extent, int]] = []
        self._facts: list[tuple[str, Any, _Facts]] = []
        self.tensors: dict[Any, str] = {}  # each with its label
        self.aliases: dict[DataAlias, int] = {}  # those tensors' `.data` aliases, with write counts when found
        self.size = 0
        self._versions: DictVersions | None = None
        self._are_identical: Callable[[], bool] = lambda: False

    def add_location(self, location: Location) -> Any:
        self._locations.append((location, value := location.read()))
        self.size += 1
        return value

    def add_extent(self, extent: Extent) -> None:
        self._extents.append((extent, len(extent.view)))
        self.size += 1 + len(extent.items or ())

    def add_tensor(self, label: str, tensor: Any) -> None:
        self._facts.append((label, tensor, facts := _Facts.of(tensor)))
        self.tensors[tensor] = label
        if facts.alias is not None:
            self.aliases.setdefault(facts.alias, facts.alias.writes)

    def change(self) -> str | None:
        """The label of the first thing that is not as it was."""
        return next(self._changes(), None)

    def _changes(self) -> Iterator[str]:
        yield from (location.label for location, value in self._locations if not same(location.read(), value))
        for extent, length in self._extents:
            if extent.names is not None:
                yield from (f"{extent.label}.{name}" for name in sorted(extent.names ^ {*extent.view}))
            elif len(extent.view) != length or not all(map(same, extent.view, extent.items or ())):
                yield extent.label
        yield from (label for label, tensor, facts in self._facts if _Facts.of(tensor) != facts)

    def hold(self) -> bool:
        try:
            if self._are_identical():
                return True
        except (LookupError, AttributeError, ValueError):  # something has been deleted
            pass
        if (holds := self.change() is None) and not (self._versions and self._versions.are_unchanged()):
            self._write_expression()
        return holds

    def _write_expression(self) -> None:
        homes = [x.home for x, _ in self._locations] + [x.home for x, _ in self._extents]
        versions = DictVersions(self._versions.unchanged() if self._versions else homes)
        expression = _conjunction(self._tests(versions))
        if self.change() is None:  # again, or the versions might vouch for what another thread has just done
            self._versions, self._are_identical = versions, expression

    def _tests(self, versions: DictVersions) -> Iterator[tuple[Any, ...]]:
        """Each test is a format string, followed by the objects that fill its fields."""
        yield "{}()", versions.are_unchanged
        for location, value in (x for x in self._locations if id(x[0].home) not in versions.followed):
            has_shortcut = location.shortcut and value is not MISSING
            form, *objects = location.shortcut if has_shortcut else ("{}()", location.read)
            yield f"{form} is {{}}", *objects, value
        extents = [x for x in self._extents if id(x[0].home) not in versions.followed]
        for x, length in extents:
            counted = ("len({}) == {}", x.view, length) if length else ("not {}", x.view)
            yield ("[*{}] == {}", x.view, [*x.view]) if x.names else counted
        if views := [x.view for x, _ in extents if x.items]:
            items = [item for x, _ in extents for item in x.items or ()]
            yield "all(map({}, {}({}), {}))", is_, itertools.chain.from_iterable, views, items
        for _, x, facts in self._facts:
            yield "{0}.storage is {1} and {0}.layout is {2} and {0}.offset == {3}", x, *facts[:3]
            yield "{0}.context is {1} and {0}.origin is {2}", x, x.context, x.origin
            if x.context.enabled:
                yield "not {}.hooks", x.context.node
            elif x.origin is not None:  # a view is enabled when its base is
                yield "{}.context is {}", x.origin.base, x.origin.base.context

    def outlived(self) -> bool:
        """Whether a tensor has moved to other memory, so that these guards only keep the old memory alive."""
        return any(tensor.storage is not facts.storage for _, tensor, facts in self._facts)

    def restore(self) -> None:
        """Put back all that a dry run has changed in Python. An import stays, since other modules may hold it."""
        for extent, _ in self._extents:
            extent.restore()
        for location, value in self._locations:
            if not (same(now := location.read(), value) or (value is MISSING and isinstance(now, ModuleType))):
                location.write(value)
        for _, tensor, facts in self._facts:
            if _Facts.of(tensor)[4:] != facts[4:]:
                tensor.detach_().requires_grad_(facts.strategy is not None, checkpointing=facts.strategy)


def _conjunction(tests: Iterator[tuple[Any, ...]]) -> Callable[[], bool]:
    """A function that says whether all the tests pass. Its source holds no text of the user's."""
    variables: dict[str, Any] = {}

    def named(value: Any) -> str:
        variables[name := f"x{len(variables)}"] = value
        return name

    return eval("lambda: " + " and ".join(form.format(*map(named, objects)) for form, *objects in tests), variables)


def same(new: Any, old: Any) -> bool:
    """By identity, or by type and value for numbers and strings, so that 1 is not 1.0 and 0.0 is not -0.0."""
    if new is old:
        return True
    kind = type(old)
    if type(new) is not kind:
        return False
    if kind is tuple:
        return len(new) == len(old) and all(map(same, new, old))
    return kind in (int, float, complex, str) and pickle.dumps(new) == pickle.dumps(old)
