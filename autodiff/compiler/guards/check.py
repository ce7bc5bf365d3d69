"""What must still hold for a call's Python to do the same again.

Everything is compared by value at every call, so no change can go round the guards. To make that cheap, they are
written out as one Python expression of identity tests. Only if it fails are they gone through with more care.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any, NamedTuple

from autodiff.tape.graph import DataAlias
from autodiff.tape.record import alias_of

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()


class Location(NamedTuple):
    """Somewhere that holds one value: a global, a closure's cell or an attribute."""

    label: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]  # `MISSING` deletes
    shortcut: tuple[Any, ...] = ()  # a quicker way to read it: an expression with `{}` for each object, and those


class Extent(NamedTuple):
    """A container's items, or if `items` is None only their number."""

    label: str
    view: Any  # which has a length, can be iterated, and follows the container
    items: list[Any] | None
    restore: Callable[[], Any] = lambda: None
    is_counted: bool = True  # false if another extent has the same length
    names: frozenset[str] | None = None  # if the items are an object's attributes
    is_ours: bool = False  # whether that object is one of the project's classes
    lookups: list[tuple[Any, Any, Any]] | None = None  # a quicker way to the items: the container, a key and the item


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
        context = tensor.autodiff
        is_plain_leaf = tensor.is_leaf and not (context.enabled and context.node.hooks)
        return cls(tensor.storage, tensor.layout, tensor.offset, alias_of(tensor), context.checkpointing, is_plain_leaf)


class Guards:
    def __init__(self) -> None:
        self._locations: list[tuple[Location, Any]] = []
        self._extents: list[tuple[Extent, int]] = []
        self._facts: list[tuple[str, Any, _Facts]] = []
        self.aliases: dict[DataAlias, int] = {}  # of those tensors, each with its count of writes when it was found
        self.size = 0

    def add_location(self, location: Location) -> Any:
        self._locations.append((location, value := location.read()))
        self.size += 1
        return value

    def add_extent(self, extent: Extent) -> None:
        self._extents.append((extent, len(extent.view)))
        self.size += 1 + len(extent.items or ())

    def add_tensor(self, label: str, tensor: Any) -> None:
        self._facts.append((label, tensor, facts := _Facts.of(tensor)))
        if facts.alias is not None:
            self.aliases.setdefault(facts.alias, facts.alias.writes)

    @property
    def tensors(self) -> dict[Any, str]:
        """Each with its label."""
        return {tensor: label for label, tensor, _ in self._facts}

    def changes(self) -> Iterator[str]:
        """The labels of all that is not as it was."""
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
        return next(self.changes(), None) is None

    def seal(self) -> None:
        """Write the expression, while the guards hold. It names objects by number, and has no text of the user's."""
        variables: dict[str, Any] = {}

        def named(value: Any) -> str:
            variables[name := f"x{len(variables)}"] = value
            return name

        tests = [form.format(*map(named, objects)) for form, *objects in self._tests()]
        self._are_identical: Callable[[], bool] = eval(f"lambda: {' and '.join(tests) or True}", variables)

    def _tests(self) -> Iterator[tuple[Any, ...]]:
        for location, value in self._locations:
            has_shortcut = location.shortcut and value is not MISSING
            form, *objects = location.shortcut if has_shortcut else ("{}()", location.read)
            yield f"{form} is {{}}", *objects, value
        views, items = [], []
        for extent, length in self._extents:
            if extent.names and extent.is_ours:  # a class of ours has many and loses none, and a new one comes last
                names = extent.view.keys()
                yield "len({0}) == {1} and next(reversed({0})) is {2}", names, length, next(reversed(names))
            elif extent.names:
                yield "[*{}] == {}", extent.view, [*extent.view]
            elif extent.is_counted:
                yield ("len({}) == {}", extent.view, length) if length else ("not {}", extent.view)
            if extent.lookups is not None:
                yield from (("{}[{}] is {}", *lookup) for lookup in extent.lookups)
            elif extent.items:
                views.append(extent.view)
                items += extent.items
        if views:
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
        """Put back all that a dry run has changed in Python."""
        for extent, _ in self._extents:
            extent.restore()
        for location, value in self._locations:
            if not same(location.read(), value):
                location.write(value)
        for _, tensor, facts in self._facts:
            if _Facts.of(tensor)[4:] != facts[4:]:
                tensor.detach_().requires_grad_(facts.strategy is not None, checkpointing=facts.strategy)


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
