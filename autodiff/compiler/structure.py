"""The trees that compiled functions and saved plans take and give. These have more kinds of container than `trees`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.base import trees
from autodiff.base.variants import is_plain_complex
from autodiff.compiler.guards.locations import slots
from autodiff.nn.modules.module import Module
from autodiff.optim.optimizer import Optimizer
from dispatch.dtypes import ALL
from dispatch.layout import Size

_DTYPE_NAMES = frozenset(dtype.name for dtype in ALL)


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array that a tensor can hold."""
    return isinstance(value, np.ndarray) and value.dtype.name in _DTYPE_NAMES


def children_of(value: Any) -> dict[Any, Any] | None:
    """The contents of a tuple, list, dict, slice, complex tensor, or dataclass that holds no module or optimizer."""
    if is_plain_complex(value):
        return {"pairs": value.pairs}
    if isinstance(value, dict | tuple | list) and not isinstance(value, Size):
        return trees.children_of(value)
    if isinstance(value, slice):
        return dict(enumerate((value.start, value.stop, value.step)))
    if not dataclasses.is_dataclass(value) or isinstance(value, type | Module):
        return None
    children = {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)} | attributes_of(value)
    return None if any(isinstance(child, Module | Optimizer) for child in children.values()) else children


def attributes_of(value: Any) -> dict[str, Any]:
    """An instance's own attributes, in slots or `__dict__`. A dataclass's field may be unset, or a class default."""
    in_slots = {name: getattr(value, name) for name in sorted(slots(value)) if hasattr(value, name)}
    return in_slots | getattr(value, "__dict__", {})


def mapped(value: Any, replace: Callable[[Any], Any]) -> Any:
    return trees.mapped(replace, value, children_of)


def leaves(value: Any, finite: bool = False) -> list[Any]:
    """With `finite`, a container is entered only once, so it may hold itself."""
    return trees.leaves(value, children_of, set() if finite else None)
