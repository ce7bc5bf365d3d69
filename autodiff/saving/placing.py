"""Puts loaded values on the device that `map_location` picks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from autodiff.functions.creation import from_numpy
from autodiff.tensor_class import Tensor
from dispatch.devices import Device
from dispatch.errors import DeviceUnavailableError, DTypeError

Placer = Callable[[np.ndarray, str], Tensor]


class MapLocationFailed(Exception):
    """Carries an error of the user's function past the readers, which would take it for damage to the file."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _ask(map_location: Callable[[Tensor, str], Any], tensor: Tensor, saved: str) -> Tensor | None:
    try:
        placed = map_location(tensor, saved)
        if placed is not None and not isinstance(placed, Tensor):
            raise DTypeError(f"load: map_location must return a tensor or None, not a {type(placed).__name__}")
    except Exception as error:
        raise MapLocationFailed(error) from None
    return placed


def placer(map_location: Any, name: str) -> Placer:
    """A function from an array and the device that it was saved from to a tensor."""
    if isinstance(map_location, Mapping):
        map_location = {str(Device(old)): Device(new) for old, new in map_location.items()}
    elif map_location is not None and not callable(map_location):
        map_location = Device(map_location)

    def place(array: np.ndarray, saved: str) -> Tensor:
        tensor = from_numpy(array)
        if isinstance(map_location, Device):
            return tensor.to(map_location)
        if callable(map_location) and (placed := _ask(map_location, tensor, saved)) is not None:
            return placed
        try:
            return tensor.to(map_location.get(saved, saved) if isinstance(map_location, dict) else saved)
        except DeviceUnavailableError as error:
            raise DeviceUnavailableError(
                f"{name} holds a tensor from {saved}; load it with map_location='cpu', since {error}"
            ) from None

    return place
