"""Takes values out of a file's JSON. Nothing gets through that is of the wrong type or out of range."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from dispatch import dtypes
from dispatch.devices import Device
from dispatch.errors import DeviceError, FileFormatError
from dispatch.layout import Layout, Shape, layout_of

T = TypeVar("T")

MOST_ELEMENTS = 1 << 40
INT64 = (-(2**63), 2**63 - 1)
_MOST_DIMS, _MOST_DEPTH = 64, 64
_DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}


def require(holds: object, problem: str) -> None:
    if not holds:
        raise FileFormatError(problem)


@contextmanager
def within(part: str) -> Iterator[None]:
    """Say in which part of the file a problem lies."""
    try:
        yield
    except FileFormatError as error:
        raise FileFormatError(f"{part}: {error}") from error.__cause__


class Field:
    """A JSON value, and where it is in the file."""

    def __init__(self, value: Any, path: str = "plan") -> None:
        self.value, self.path = value, path

    def wrong(self, wanted: str) -> FileFormatError:
        return FileFormatError(f"{self.path} should be {wanted}, but is {reprlib.repr(self.value)}")

    def of_type(self, kind: type[T]) -> T:
        if type(self.value) is not kind:
            raise self.wrong(f"of type {kind.__name__}")
        return self.value

    def __contains__(self, key: str) -> bool:
        return type(self.value) is dict and key in self.value

    def __getitem__(self, key: str) -> Field:
        require(key in self.of_type(dict), f"{self.path} has no {key!r}")
        return Field(self.value[key], f"{self.path}.{key}")

    def items(self, count: int | None = None) -> list[Field]:
        found = self.of_type(list)
        if count not in (None, len(found)):
            raise self.wrong(f"a list of {count}")
        return [Field(item, f"{self.path}[{n}]") for n, item in enumerate(found)]

    def integer(self, least: int = 0, most: int = MOST_ELEMENTS) -> int:
        if not least <= self.of_type(int) <= most:
            raise self.wrong(f"from {least} to {most}")
        return self.value

    def one_of(self, choices: Mapping[str, T]) -> T:
        if self.of_type(str) not in choices:
            raise self.wrong(f"one of {', '.join(choices)}")
        return choices[self.value]

    def among(self, choices: list[T]) -> T:
        return choices[self.integer(0, len(choices) - 1)]

    def dtype(self) -> dtypes.DType:
        return self.one_of(_DTYPES)

    def device(self) -> Device:
        try:
            return Device(self.of_type(str))
        except DeviceError:
            raise self.wrong("the name of a device") from None

    def shape(self) -> Shape:
        shape = tuple(n.integer() for n in self.items())
        if len(shape) > _MOST_DIMS or math.prod(max(n, 1) for n in shape) > MOST_ELEMENTS:
            raise self.wrong("a shape that some device can hold")
        return shape

    def placed(self, shape: Shape, owner: Layout) -> tuple[Layout, int]:
        """A view's layout and offset, from the fields "strides" and "offset". The view must lie inside `owner`."""
        strides = tuple(stride.integer(-MOST_ELEMENTS) for stride in self["strides"].items(len(shape)))
        offset, reaches = self["offset"].integer(), [(n - 1) * stride for n, stride in zip(shape, strides)]
        first, last = offset + sum(min(x, 0) for x in reaches), offset + sum(max(x, 0) for x in reaches)
        if not all(shape):
            return layout_of(shape, owner.dtype, owner.device), 0
        require(first >= 0 and last < owner.size, f"{self.path} reaches elements {first} to {last} of a {owner}")
        return layout_of(shape, owner.dtype, owner.device, strides), offset

    def view(self, owner: Layout) -> tuple[Layout, int]:
        return self.placed(self["shape"].shape(), owner)

    def number(self) -> dtypes.Scalar:
        if type(found := self.tree()) not in (bool, int, float):
            raise self.wrong("a number")
        return found

    def real(self) -> float:
        if type(found := self.tree()) is not float:
            raise self.wrong("a float")
        return found

    def key(self) -> Any:
        """What a dict can be indexed by."""
        try:
            hash(found := self.tree())
        except TypeError:
            raise self.wrong("a key") from None
        return found

    def tree(self, tensor: Callable[[Field], Any] | None = None) -> Any:
        """Plain values in containers. `tensor` reads a tensor, where there may be one."""
        require(self.path.count("[") < _MOST_DEPTH, "a value is nested too deeply")
        if type(self.value) is list:
            return [item.tree(tensor) for item in self.items()]
        if type(self.value) is not dict:
            return self.value
        readers: dict[str, Callable[[Field], Any]] = {
            "float": lambda x: x.one_of({"inf": math.inf, "-inf": -math.inf, "nan": math.nan}),
            "dtype": Field.dtype,
            "device": Field.device,
            "tuple": lambda x: tuple(item.tree(tensor) for item in x.items()),
            "dict": lambda x: {key.key(): item.tree(tensor) for key, item in x.pairs()},
            **({"tensor": tensor} if tensor else {}),
        }
        if len(self.value) != 1 or (tag := next(iter(self.value))) not in readers:
            raise self.wrong(f"tagged as one of {', '.join(readers)}")
        return readers[tag](self[tag])

    def pairs(self) -> list[list[Field]]:
        return [pair.items(2) for pair in self.items()]
