"""What a primitive is: a name, a rule for its result, and its meaning in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.errors import DTypeError
from dispatch.layout import Layout, Shape, layout_of

Operand = Layout | type
"""What a check knows of an operand: a tensor's layout, or a Python number's type."""

TABLE: dict[str, Primitive] = {}
"""The primitives that a backend implements, by name."""


@dataclass(slots=True, weakref_slot=True, eq=False)
class Call:
    """A primitive, checked against its operands' layouts."""

    primitive: Primitive
    operands: tuple[Operand, ...]
    attrs: tuple[Any, ...]
    dtypes: tuple[DType, ...]  # what each operand is converted to first
    result: Layout
    launch: Callable[[Any], Any] | None = None  # the backend's prepared function, set on the first run
    is_large: bool = False  # whether eager mode may give it a plan of its own

    def layout(self, position: int) -> Layout:
        """The layout of an operand that is known to be a tensor."""
        layout = self.operands[position]
        assert isinstance(layout, Layout)
        return layout

    def __repr__(self) -> str:
        operands = [str(x) if isinstance(x, Layout) else x.__name__ for x in self.operands]
        attrs = [f"{name}={value}" for name, value in zip(self.primitive.attrs, self.attrs)]
        shown = operands if len(operands) <= 4 else [operands[0], f"and {len(operands) - 1} more"]
        return f"{self.primitive}({', '.join(shown + attrs)})"


@dataclass(frozen=True)
class Result:
    """What a primitive's rule answers."""

    shape: Shape
    dtype: DType
    operand_dtypes: tuple[DType, ...] | None = None  # by default, tensors stay as they are and numbers take `dtype`
    device: Device | None = None  # by default, the operands'


class Primitive:
    """An operation that backends implement. Everything else is composed from these.

    `rule(*operands, *attrs)` checks the arguments, and `numpy(*arrays, *attrs)` defines the answer.
    Attributes are part of cache keys, where `1 == 1.0`, so a fill value is an operand and never an attribute.
    """

    raises = False  # whether it may reject its operands' values, so it is never dropped and state writes wait for it

    def __init__(
        self,
        name: str,
        operands: str,
        attrs: str,
        rule: Callable[..., Result],
        numpy: Any,
        *,
        numbers: str = "",
    ) -> None:
        self.name = name
        self.operands = tuple(operands.split())
        self.attrs = tuple(attrs.split())
        self.numbers = tuple(numbers.split())  # the operands that may be Python numbers
        self.rule = rule
        self.numpy = numpy
        if numpy is not None:
            TABLE[name] = self

    def operand_name(self, position: int) -> str:
        return self.operands[min(position, len(self.operands) - 1)]

    def check(self, operands: tuple[Operand, ...], attrs: tuple[Any, ...]) -> Call:
        for position, x in enumerate(operands):
            if not isinstance(x, Layout) and self.operand_name(position) not in self.numbers:
                raise DTypeError(f"{self.name}: expected a tensor, got {x.__name__}; use autodiff.tensor()")
        device = next((x.device for x in operands if isinstance(x, Layout)), None)
        result = self.rule(*operands, *attrs)
        if (device := result.device or device) is None:
            raise DTypeError(f"{self.name}: at least one operand must be a tensor; use autodiff.tensor()")
        dtypes = result.operand_dtypes or tuple(x.dtype if isinstance(x, Layout) else result.dtype for x in operands)
        return Call(self, operands, attrs, dtypes, layout_of(tuple(result.shape), result.dtype, device))

    def __repr__(self) -> str:
        return self.name
