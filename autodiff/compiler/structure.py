"""Takes arguments and results apart into tensors, floats and a hashable description of the rest, and back."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.functions.creation import as_tensor
from autodiff.tensor_class import Tensor
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.layout import Size

BY_VALUE = (type(None), bool, int, str, bytes, range, type(...), Size, DType, Device, enum.Enum, np.generic, frozenset)
_PLAIN = frozenset({type(None), bool, int, str, Size, DType, Device})


class Same:
    """An object that is compared by identity."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value

    def __repr__(self) -> str:
        return f"a {type(self.value).__name__} at {id(self.value):#x}"


class Parts:
    """What has been found in some values. A tensor that occurs twice is listed once."""

    __slots__ = ("floats", "objects", "tensors")

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.floats: list[float] = []
        self.objects: list[Same] = []

    def describe(self, value: Any) -> Any:
        """A description that is equal for values which differ only in their floats and their tensors' contents."""
        kind = type(value)
        if kind is Tensor:
            for position, earlier in enumerate(self.tensors):
                if earlier is value:
                    return Same, position
            self.tensors.append(value)
            layout = value.layout
            return Tensor, layout.shape, layout.dtype, layout.device, value.autodiff.checkpointing
        if kind in _PLAIN:
            return kind, value
        if kind is tuple or kind is list:
            return kind, *map(self.describe, value)
        return self._describe_rare(value)

    def _describe_rare(self, value: Any) -> Any:
        if isinstance(value, float):
            self.floats.append(value)
            return (float,)
        if isinstance(value, BY_VALUE):
            return type(value), repr(value) if isinstance(value, np.generic) else value
        if _is_data(value):
            return np.ndarray, self.describe(as_tensor(value))
        if (children := children_of(value)) is not None:
            return type(value), tuple(children), *map(self.describe, children.values())
        self.objects.append(Same(value))
        return self.objects[-1]


def _is_data(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSUMmc"


def children_of(value: Any) -> dict[Any, Any] | None:
    """The contents of a tuple, list, dict, slice or dataclass. A module is never taken apart."""
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list) and not isinstance(value, Size):
        return dict(enumerate(value))
    if isinstance(value, slice):
        return dict(enumerate((value.start, value.stop, value.step)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not hasattr(value, "_parameters"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuilt(value: Any, children: dict[Any, Any]) -> Any:
    """A container like `value`, with other contents."""
    if isinstance(value, slice):
        return slice(*children.values())
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(list(children.values()))
    result = copy.copy(value)
    for key, child in children.items():
        result.__setitem__(key, child) if isinstance(value, dict) else object.__setattr__(result, key, child)
    return result


def mapped(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value` with each leaf replaced, in the order that `Parts.describe` meets them."""
    if (children := children_of(value)) is None:
        return replace(value)
    return rebuilt(value, {key: mapped(child, replace) for key, child in children.items()})


def leaves(value: Any) -> list[Any]:
    children = children_of(value)
    return [value] if children is None else [leaf for child in children.values() for leaf in leaves(child)]


def is_input(value: Any) -> bool:
    """Whether `Parts.describe` takes a leaf as a tensor. A parameter is known by its identity instead."""
    return type(value) is Tensor or _is_data(value)


def builder(value: Any, leaf: Callable[[Any], Callable[[Any], Any]]) -> Callable[[Any], Any]:
    """A function that makes a value like this one from one call's data. `leaf` gives that function for a leaf."""
    if (children := children_of(value)) is None:
        return leaf(value)
    parts = {key: builder(child, leaf) for key, child in children.items()}
    if type(value) is tuple:
        return lambda data: tuple([part(data) for part in parts.values()])
    empty = rebuilt(value, dict.fromkeys(children))  # holds none of the captured tensors
    return lambda data: rebuilt(empty, {key: part(data) for key, part in parts.items()})


def difference(old: Any, new: Any) -> str:
    """In words, the first thing in which two descriptions differ."""
    if not (isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new) and old and old[0] is new[0]):
        return f"{_shown(old)} became {_shown(new)}"
    if old[0] is Tensor or issubclass(old[0], BY_VALUE):
        return f"{_shown(old)} became {_shown(new)}"
    return next((difference(a, b) for a, b in zip(old[1:], new[1:]) if a != b), "nothing")


def _shown(description: Any) -> str:
    if not (isinstance(description, tuple) and description and isinstance(description[0], type)):
        return repr(description)
    kind, *rest = description
    if kind is Tensor:
        return f"a {rest[1].name}{list(rest[0])} on {rest[2]}" + " that requires grad" * bool(rest[3])
    return (
        repr(rest[0])
        if issubclass(kind, BY_VALUE)
        else f"a {kind.__name__}" + f" of {len(rest)}" * (kind in (tuple, list))
    )
