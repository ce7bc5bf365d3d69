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


class Encoding(NamedTuple):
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


# The encodings, by tag. A subclass is listed before its base, and an unlisted subclass is saved as its base.
FORMS: dict[str, Encoding] = {
    "size": Encoding(Size, list, Size),
    "tuple": Encoding(tuple, list, tuple),
    "set": Encoding(set, list, set),
    "frozenset": Encoding(frozenset, list, frozenset),
    "float": Encoding(float, float.__repr__, float),
    "bytes": Encoding(bytes, _base64, base64.b64decode),
    "dtype": Encoding(DType, lambda dtype: dtype.name, as_dtype),
    "device": Encoding(Device, str, Device),
    "path": Encoding(PurePath, str, Path),
    "int": Encoding(int, hex, lambda text: int(text, 16), 2),
    "complex": Encoding(complex, complex.__repr__, complex, 2),
    "decimal": Encoding(Decimal, Decimal.__str__, Decimal, 2),
    "fraction": Encoding(Fraction, lambda x: [x.numerator, x.denominator], lambda parts: Fraction(*parts), 2),
    "bytearray": Encoding(bytearray, _base64, lambda text: bytearray(base64.b64decode(text)), 2),
    "range": Encoding(range, _bounds, lambda parts: range(*parts), 2),
    "slice": Encoding(slice, _bounds, lambda parts: slice(*parts), 2),
    "datetime": Encoding(datetime, datetime.isoformat, datetime.fromisoformat, 2),
    "date": Encoding(date, date.isoformat, date.fromisoformat, 2),
    "time": Encoding(time, time.isoformat, time.fromisoformat, 2),
    "timedelta": Encoding(timedelta, lambda x: [x.days, x.seconds, x.microseconds], lambda parts: timedelta(*parts), 2),
    "uuid": Encoding(UUID, UUID.__str__, UUID, 2),
    "items": Encoding(np.ndarray, _array_parts, _array, 2),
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
