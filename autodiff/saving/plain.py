"""The plain values that JSON lacks: each one's tag in a file, what is stored for it, and how it is made again."""

from __future__ import annotations

import base64
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from dispatch.devices import Device
from dispatch.dtypes import DType, as_dtype
from dispatch.layout import Size

# The only callables that a loaded value can hold, as a `defaultdict` does.
FACTORIES: dict[str, type] = {
    kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict, OrderedDict, Counter, deque)
}


class Form(NamedTuple):
    """A value is stored as its `parts`, which are values too, and is `made` from them. It needs format `since`."""

    kind: type
    parts: Callable[[Any], Any]
    made: Callable[[Any], Any]
    since: int = 1


def object_array(items: list[Any]) -> np.ndarray:
    """A vector of the items themselves, where `numpy.array` would unpack those that are sequences."""
    return np.fromiter(items, object, len(items))


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _bounds(value: range | slice) -> list[Any]:
    return [value.start, value.stop, value.step]


def _array_parts(array: np.ndarray) -> list[Any]:
    return ["T" if array.dtype.kind == "T" else array.dtype.str, list(array.shape), array.ravel().tolist()]


def _array(parts: list[Any]) -> np.ndarray:
    dtype, shape, items = parts
    return object_array(items).astype(dtype).reshape(shape)


# By tag. A subclass comes before its base, and any other subclass is saved as its base.
FORMS: dict[str, Form] = {
    "size": Form(Size, list, Size),
    "tuple": Form(tuple, list, tuple),
    "set": Form(set, list, set),
    "frozenset": Form(frozenset, list, frozenset),
    "float": Form(float, float.__repr__, float),
    "bytes": Form(bytes, _base64, base64.b64decode),
    "dtype": Form(DType, lambda dtype: dtype.name, as_dtype),
    "device": Form(Device, str, Device),
    "path": Form(PurePath, str, Path),
    "int": Form(int, hex, lambda text: int(text, 16), 2),
    "complex": Form(complex, complex.__repr__, complex, 2),
    "decimal": Form(Decimal, Decimal.__str__, Decimal, 2),
    "fraction": Form(Fraction, lambda x: [x.numerator, x.denominator], lambda parts: Fraction(*parts), 2),
    "bytearray": Form(bytearray, _base64, lambda text: bytearray(base64.b64decode(text)), 2),
    "range": Form(range, _bounds, lambda parts: range(*parts), 2),
    "slice": Form(slice, _bounds, lambda parts: slice(*parts), 2),
    "datetime": Form(datetime, datetime.isoformat, datetime.fromisoformat, 2),
    "date": Form(date, date.isoformat, date.fromisoformat, 2),
    "time": Form(time, time.isoformat, time.fromisoformat, 2),
    "timedelta": Form(timedelta, lambda x: [x.days, x.seconds, x.microseconds], lambda parts: timedelta(*parts), 2),
    "uuid": Form(UUID, UUID.__str__, UUID, 2),
    "items": Form(np.ndarray, _array_parts, _array, 2),
}
# These are made from their tags as well, but the writer takes them apart itself, to name tensors by key or position.
CONTAINERS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "ordered": OrderedDict,
    "defaultdict": lambda parts: defaultdict(FACTORIES[parts[0]], parts[1]),
    "namespace": lambda pairs: with_attributes(Namespace(), dict(pairs)),
    "simplenamespace": lambda pairs: with_attributes(SimpleNamespace(), dict(pairs)),
    "deque": lambda parts: deque(parts[1], parts[0]),
}


def with_attributes(owner: Any, attributes: dict[str, Any] | None) -> Any:
    """`owner`, given the attributes directly, so that no setter runs."""
    vars(owner).update(attributes or {})
    return owner
