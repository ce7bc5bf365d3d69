"""Takes arguments and results apart into tensors, floats and a hashable description of the rest, and back."""

from __future__ import annotations

import copy
import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import numpy as np

from autodiff.functions.creation import as_tensor
from autodiff.nn.modules.module import Module
from autodiff.optim.optimizer import Optimizer
from autodiff.tensor_class import Tensor
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.layout import Size
from dispatch.tensor import DISABLED

BY_VALUE = (type(None), bool, int, str, bytes, range, type(...), Size, DType, Device, enum.Enum, np.generic, frozenset)
_PLAIN = frozenset({type(None), bool, int, str, Size, DType, Device})


class Parts:
    """What has been found in some values. A tensor that occurs twice is listed once."""

    __slots__ = ("floats", "objects", "tensors")

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.floats: list[float] = []
        self.objects: list[Any] = []  # described by their ids, so whoever keeps a description keeps these too

    def describe(self, values: Iterable[Any]) -> tuple[Any, ...]:
        """A description that is equal for values which differ only in their floats and their tensors' contents."""
        found: list[Any] = []
        tensors = self.tensors
        for value in values:  # every call passes through this loop, so tensors are dealt with in it
            if type(value) is not Tensor:
                found.append(self._describe_other(value))
                continue
            for earlier in tensors:
                if earlier is value:
                    found.append((itertools.repeat, [x is value for x in tensors].index(True)))
                    break
            else:
                tensors.append(value)
                layout = value.layout
                tracking = None if value.context is DISABLED and value.origin is None else _tracking(value)
                found.append((Tensor, layout.shape, layout.dtype, layout.device, tracking))
        return tuple(found)

    def _describe_other(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return kind, value
        if kind is tuple or kind is list:
            return kind, *self.describe(value)
        if isinstance(value, float):
            self.floats.append(value)
            return (float,)
        if isinstance(value, BY_VALUE):
            return kind, repr(value) if isinstance(value, np.generic) else value
        if is_array(value):
            return np.ndarray, *self.describe([as_tensor(value)])
        if (children := children_of(value)) is not None:
            self.objects += [kind] * dataclasses.is_dataclass(kind)  # for the attributes of its class
            return kind, tuple(children), *self.describe(children.values())
        self.objects.append(value)
        if kind is MethodType:  # a new one is made each time that it is looked up
            return object, kind, id(value.__self__), id(value.__func__)
        return object, kind, id(value)


def _tracking(tensor: Tensor) -> tuple[bool, bool, str | None] | None:
    """What a backward pass inside the function would meet at this argument."""
    context = tensor.autodiff
    return (tensor.is_leaf, bool(context.node.hooks), context.checkpointing) if context.node else None


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array that a tensor can hold."""
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSUMmc"


def children_of(value: Any) -> dict[Any, Any] | None:
    """The contents of a tuple, list, dict, slice or dataclass. One that holds a model is never taken apart."""
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list) and not isinstance(value, Size):
        return dict(enumerate(value))
    if isinstance(value, slice):
        return dict(enumerate((value.start, value.stop, value.step)))
    if not dataclasses.is_dataclass(value) or isinstance(value, type | Module):
        return None
    children = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    children |= getattr(value, "__dict__", {})
    return None if any(isinstance(child, Module | Optimizer) for child in children.values()) else children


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


def with_tensors(value: Any) -> Any:
    """`value` with tensors for its arrays. A container without any stays itself, since the function may change it."""
    if (children := children_of(value)) is None:
        return as_tensor(value) if is_array(value) else value
    converted = {key: with_tensors(child) for key, child in children.items()}
    return value if all(converted[key] is child for key, child in children.items()) else rebuilt(value, converted)


def leaves(value: Any) -> list[Any]:
    children = children_of(value)
    return [value] if children is None else [leaf for child in children.values() for leaf in leaves(child)]


def is_input(value: Any) -> bool:
    """Whether `Parts.describe` takes a leaf as a tensor. A parameter is known by its identity instead."""
    return type(value) is Tensor or is_array(value)


def builder(
    value: Any, leaf: Callable[[Any], Callable[[Any], Any]], is_leaf: Callable[[Any], bool]
) -> Callable[[Any], Any]:
    """A function that makes a value like this one from one call's data. `leaf` gives that function for a leaf."""
    if is_leaf(value) or (children := children_of(value)) is None:
        return leaf(value)
    parts = {key: builder(child, leaf, is_leaf) for key, child in children.items()}
    if type(value) is tuple:
        return lambda data: tuple([part(data) for part in parts.values()])
    empty = rebuilt(value, dict.fromkeys(children))  # holds none of the captured tensors
    return lambda data: rebuilt(empty, {key: part(data) for key, part in parts.items()})


def members(value: Any) -> list[tuple[Any, Any]]:
    """Everything inside `value`, containers too, each with its key."""
    return [pair for key, child in (children_of(value) or {}).items() for pair in ((key, child), *members(child))]


def difference(old: Any, new: Any) -> str:
    """In words, the first thing in which two descriptions differ."""
    alike = isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new) and old[0] is new[0]
    if alike and isinstance(old[0], type) and old[0] not in (Tensor, object) and not issubclass(old[0], BY_VALUE):
        return next(difference(a, b) for a, b in zip(old, new) if a != b)
    return f"{_shown(old)} became {_shown(new)}"


def _shown(description: Any) -> str:
    if not (isinstance(description, tuple) and description and isinstance(description[0], type)):
        return repr(description)
    kind, *rest = description
    if kind is Tensor:
        return f"a {rest[1].name}{list(rest[0])} on {rest[2]}" + " that requires grad" * bool(rest[3])
    if kind is object:
        return f"the {rest[0].__name__} at {rest[1]:#x}"
    if issubclass(kind, BY_VALUE):
        return repr(rest[0])
    return f"a {kind.__name__}" + f" of {len(rest)}" * (kind in (tuple, list))
