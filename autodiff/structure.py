"""Takes the arguments and results of compiled functions and saved plans apart, and puts them together again."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.complex import is_plain_complex
from autodiff.nn.modules.module import Module
from autodiff.optim.optimizer import Optimizer
from autodiff.tensor_class import Tensor
from dispatch.devices import Device
from dispatch.dtypes import ALL, DType
from dispatch.layout import Size

BY_VALUE = (type(None), bool, int, str, bytes, range, type(...), Size, DType, Device, enum.Enum, np.generic, frozenset)
_DTYPE_NAMES = frozenset(dtype.name for dtype in ALL)


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array that a tensor can hold."""
    return isinstance(value, np.ndarray) and value.dtype.name in _DTYPE_NAMES


def children_of(value: Any) -> dict[Any, Any] | None:
    """The contents of a tuple, list, dict, slice, dataclass or complex tensor, unless it holds a model."""
    if is_plain_complex(value):
        return {"pairs": value.pairs}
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
    if isinstance(value, tuple):
        return tuple.__new__(type(value), children.values())  # a subclass's constructor may take other arguments
    if isinstance(value, list):
        return type(value)(children.values())
    result = copy.copy(value) if isinstance(value, dict) else object.__new__(type(value))
    for key, child in children.items():
        result.__setitem__(key, child) if isinstance(value, dict) else object.__setattr__(result, key, child)
    return result


def mapped(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value` with each leaf replaced, in order."""
    if (children := children_of(value)) is None:
        return replace(value)
    return rebuilt(value, {key: mapped(child, replace) for key, child in children.items()})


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
