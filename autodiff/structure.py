"""Takes the arguments and results of compiled functions and saved plans apart, and puts them together again."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from autodiff.functions.creation import as_tensor
from autodiff.nn.modules.module import Module
from autodiff.optim.optimizer import Optimizer
from autodiff.tensor_class import Tensor
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.layout import Size

BY_VALUE = (type(None), bool, int, str, bytes, range, type(...), Size, DType, Device, enum.Enum, np.generic, frozenset)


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
    """`value` with each leaf replaced, in order."""
    if (children := children_of(value)) is None:
        return replace(value)
    return rebuilt(value, {key: mapped(child, replace) for key, child in children.items()})


def with_tensors(value: Any, made: dict[int, tuple[Any, Any]]) -> Any:
    """`value` with tensors for its arrays. `made` gets each array and container by its id, with what stands for it."""
    if id(value) not in made:
        if (children := children_of(value)) is None and not is_array(value):
            return value
        made[id(value)] = value, value  # for a container that holds itself
        if children is None:
            made[id(value)] = value, as_tensor(value)
        else:
            new = {key: with_tensors(child, made) for key, child in children.items()}
            made[id(value)] = value, value if _same_children(new, children) else rebuilt(value, new)
    return made[id(value)][1]


@contextmanager
def converted(value: Any) -> Iterator[Any]:
    """`with_tensors` for a block. Containers of arrays are copied, and changes to the copies are copied back."""
    made: dict[int, tuple[Any, Any]] = {}
    result = with_tensors(value, made)
    originals = {id(new): old for old, new in made.values() if new is not old}
    copies = [(old, new, dict(children_of(new) or {})) for old, new in made.values() if id(new) in originals]
    try:
        yield result
    finally:
        for old, new, before in copies:
            if before and not _same_children(after := _members(new), before):
                _refill(old, {key: originals.get(id(child), child) for key, child in after.items()})


def _members(container: Any) -> dict[Any, Any]:
    children = children_of(container)
    return vars(container) if children is None else children


def _same_children(new: dict[Any, Any], old: dict[Any, Any]) -> bool:
    return list(new) == list(old) and all(new[key] is child for key, child in old.items())


def _refill(container: Any, children: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = children.values()
    elif isinstance(container, dict):
        container.clear()
        container.update(children)
    else:
        for name in _members(container).keys() - children.keys():
            object.__delattr__(container, name)
        for name, child in children.items():
            object.__setattr__(container, name, child)


def leaves(value: Any, finite: bool = False, seen: set[int] | None = None) -> list[Any]:
    """With `finite`, a container is entered only once, so it may hold itself."""
    if (children := children_of(value)) is None:
        return [value]
    if finite:
        seen = set() if seen is None else seen
        if id(value) in seen:
            return []
        seen.add(id(value))
    return [leaf for child in children.values() for leaf in leaves(child, finite, seen)]


def is_input(value: Any) -> bool:
    """Whether a plan takes a leaf as an argument. A parameter is known by its identity instead."""
    return type(value) is Tensor or is_array(value)
