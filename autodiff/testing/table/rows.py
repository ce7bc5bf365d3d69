"""What a row of the table is."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from random import Random
from typing import Any

from autodiff.base import trees
from autodiff.tensor_class import Tensor
from autodiff.testing.table.drawing import HERE, Draw
from dispatch import dtypes
from dispatch.devices import Device
from dispatch.dtypes import DType

FLOATS = (dtypes.float32, dtypes.float64, dtypes.float16, dtypes.bfloat16)
INTEGERS = (dtypes.int64, dtypes.int32, dtypes.int16, dtypes.int8, dtypes.uint8)
NUMBERS, BITS = FLOATS + INTEGERS, (*INTEGERS, dtypes.bool)
ANY = (*NUMBERS, dtypes.bool)
MODULES = {"": "autodiff", "linalg": "autodiff.linalg", "special": "autodiff.special", "F": "autodiff.nn.functional"}
MODULES |= {"fft": "autodiff.fft", "sparse": "autodiff.sparse", "signal.windows": "autodiff.signal.windows"}


class Accuracy(Enum):
    """How near the reference a floating result must be. Integers are always exact."""

    BITS = "the same bits, with the sign of a zero; any NaN stands for any other"
    EQUAL = "equal"
    ROUNDED = "within a rounding of the result"
    CLOSE = "within a few last places of the result, and of what a last place of each operand moves it by"
    SUMMED = "within a few last places of the largest terms, and more for a longer reduction"


@dataclass(frozen=True, eq=False)
class Row:
    """One operation. `reference` takes the drawn arguments with arrays for tensors, floats widened to float64."""

    names: tuple[str, ...]
    arguments: Callable[[Draw], Sequence[Any]]  # a last dict holds keywords
    reference: Callable[..., Any]
    dtypes: tuple[DType, ...]
    accuracy: Accuracy
    special: bool = True  # whether it has one right answer for NaN and infinities
    places: float = 1  # scales the tolerance
    biased: bool = False  # a 16-bit result is rounded before its last operand is added, as well as after
    compiles: bool = True
    random: bool = False  # if so, the reference first takes the generator's seed
    gradient: bool = True  # False where a result is constant by definition though its values follow an operand
    call: Callable[..., Any] | None = None  # given the function and the arguments, if calling it is not enough

    @property
    def name(self) -> str:
        return self.names[0]

    def spellings(self) -> list[str]:
        """The operation's names, the methods of the same names, and their in-place forms."""
        methods = [name.removeprefix("Tensor.") for name in self.names if name.split(".")[0] in (name, "Tensor")]
        implied = [f"Tensor.{name}{end}" for end in ("", "_") for name in methods if name not in _NOT_METHODS]
        return list(dict.fromkeys([*self.names, *(name for name in implied if hasattr(Tensor, name[7:]))]))

    def draw(self, source: Random, dtype: DType | None = None, values: str | None = None) -> Example:
        odd = ("special", "special" if self.accuracy is Accuracy.SUMMED else "far") * self.special
        dtype = dtype or source.choice(self.dtypes[:1] * 2 + self.dtypes)
        wanted = values or source.choice(("smooth", "smooth", "ties", *odd))
        draw = Draw(
            source, dtype, wanted if wanted in ("smooth", *odd) else odd[0] if wanted == "far" and odd else "ties"
        )
        args = list(self.arguments(draw))
        keywords = args.pop() if args and isinstance(args[-1], dict) else {}
        return Example(self, (args, keywords), draw.dtype, draw.result, draw.seed)


_NOT_METHODS = {"where", "normal", "polygamma"}  # the methods of these names take other arguments


def function_named(name: str) -> Callable[..., Any]:
    owner, _, last = name.rpartition(".")
    found = getattr(Tensor if owner == "Tensor" else importlib.import_module(MODULES[owner]), last)
    return found.__get__ if isinstance(found, property) else found


@dataclass(frozen=True, repr=False, eq=False)
class Example:
    """A row's arguments, with their tensors on the CPU."""

    row: Row
    arguments: tuple[list[Any], dict[str, Any]]
    dtype: DType
    result: DType
    seed: int

    @property
    def tensors(self) -> list[Tensor]:
        return trees.tensors(self.arguments)

    def given(self, values: Sequence[Any], device: Device | None) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with other values in the tensors' places."""
        rest = iter(values)
        return trees.mapped(
            lambda x: next(rest) if isinstance(x, Tensor) else device if x is HERE else x, self.arguments
        )

    def run(self, tensors: Sequence[Tensor], device: Device, spelling: str | None = None) -> list[Any]:
        (args, keywords), function = self.given(tensors, device), function_named(spelling or self.row.name)
        return trees.leaves(
            self.row.call(function, *args, **keywords) if self.row.call else function(*args, **keywords)
        )

    def __repr__(self) -> str:
        shown = [f"{x.layout}" + f" with strides {x.layout.strides}" * (not x.layout.contiguous) for x in self.tensors]
        args, keywords = self.given([_Text(text) for text in shown], None)
        listed = [*map(repr, args), *(f"{key}={value!r}" for key, value in keywords.items() if key != "device")]
        return f"{self.row.name}({', '.join(listed)})"


class _Text(str):
    __repr__ = str.__str__


ROWS: dict[str, Row] = {}


def rows_of(dtypes: tuple[DType, ...], accuracy: Accuracy, prefix: str = "", **shared: Any) -> Callable[..., None]:
    """A function that adds rows with these defaults. A row's names are separated by spaces."""

    def add(names: str, arguments: Callable[[Draw], Any], reference: Callable[..., Any], **own: Any) -> None:
        options: dict[str, Any] = {"dtypes": dtypes, "accuracy": accuracy} | shared | own
        row = Row(tuple(prefix + name for name in names.split()), arguments, reference, **options)
        ROWS[row.name] = row

    return add
