"""Reads the arguments that many functions share: dimensions, shapes and devices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from dispatch.devices import CPU, Device, DeviceLike
from dispatch.errors import ArgumentError, DTypeError, IndexingError
from dispatch.layout import Shape

Dims = int | Sequence[int] | None


def as_dim(dim: int, ndim: int) -> int:
    """A dimension counted from the front. A 0-d tensor answers to 0 and -1."""
    dim, count = as_int(dim), max(ndim, 1)
    if not -count <= dim < count:
        raise IndexingError(f"dimension {dim} is out of range for {ndim} dimensions; use {-count} to {count - 1}")
    return dim % count


def as_dims(dims: Dims, ndim: int) -> Shape:
    """Sorted dimensions; all of them for None or an empty sequence."""
    given = () if dims is None else dims if isinstance(dims, tuple | list) else (dims,)
    found = sorted({as_dim(dim, ndim) for dim in given})  # type: ignore[arg-type]
    if len(found) != len(given):
        raise ArgumentError(f"dimensions {list(given)} name one dimension twice")
    return tuple(found) if found and ndim else tuple(range(ndim))


def as_int(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise DTypeError(f"expected an integer, got {value!r}") from None


def as_ints(values: Sequence[Any]) -> Shape:
    """The integers of `f(2, 3)` or of `f((2, 3))`."""
    if len(values) == 1 and isinstance(values[0], tuple | list):
        values = values[0]
    return tuple([n if type(n) is int else as_int(n) for n in values])


def as_device(device: DeviceLike | None) -> Device:
    return CPU if device is None else Device(device)
