"""Checks a call of a loaded plan against the call that was saved."""

from __future__ import annotations

from typing import Any

import numpy as np

from autodiff.compiler import structure
from autodiff.functions.creation import as_tensor
from autodiff.plans.contents import Contents, Slot
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DeviceError, DTypeError, ShapeError


def tensors_of(contents: Contents, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The call's tensors, in the order of the graph's arguments."""
    if len(args) != len(contents.args) or kwargs.keys() != contents.kwargs.keys():
        raise DTypeError(
            f"the loaded plan takes {len(contents.args)} arguments by position and {list(contents.kwargs)} by name, "
            f"but was given {len(args)} and {list(kwargs)}"
        )
    found: dict[int, Tensor] = {}
    for position, saved in enumerate(contents.args):
        _match(saved, args[position], f"the loaded plan's argument {position}", found)
    for name, saved in contents.kwargs.items():
        _match(saved, kwargs[name], f"the loaded plan's argument {name}", found)
    return [found[position] for position in range(len(found))]


def _match(saved: Any, given: Any, where: str, found: dict[int, Tensor]) -> None:
    if isinstance(saved, Slot):
        tensor = _tensor(saved, given, where)
        if found.setdefault(saved.position, tensor) is not tensor:
            raise ArgumentError(f"{where} must be the same tensor as an earlier one, as it was when the plan was made")
    elif (parts := structure.children_of(saved)) is not None:
        children = dict(enumerate(given)) if isinstance(given, tuple) else structure.children_of(given)
        if children is None or children.keys() != parts.keys():
            raise DTypeError(f"{where} must be a {type(saved).__name__} with the items {list(parts)}")
        for key, part in parts.items():
            _match(part, children[key], f"{where}[{key!r}]", found)
    elif isinstance(given, Tensor) or repr(given.item() if isinstance(given, np.generic) else given) != repr(saved):
        raise ArgumentError(
            f"{where} is fixed at {saved!r}, but was given {given!r}; to vary a number, save a plan that takes a tensor"
        )


def _tensor(saved: Slot, given: Any, where: str) -> Tensor:
    layout = saved.layout
    tensor = as_tensor(given, device=layout.device) if structure.is_array(given) else given
    if not isinstance(tensor, Tensor):
        raise DTypeError(f"{where} must be a {layout} tensor, not a {type(given).__name__}")
    if tensor.shape != layout.shape:
        raise ShapeError(f"{where} must be a {layout}, not a {tensor.layout}; a plan is for one shape")
    if tensor.dtype is not layout.dtype:
        raise DTypeError(f"{where} must be a {layout}, not a {tensor.layout}; convert it with .to(dtype)")
    if tensor.device is not layout.device:
        raise DeviceError(f"{where} is on {tensor.device}; move it with .to('{layout.device}')")
    return tensor
