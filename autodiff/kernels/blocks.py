"""The values inside a kernel while it is traced: one for each program, or a block of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from dispatch import dtypes
from dispatch import primitives as P
from dispatch.devices import CPU
from dispatch.dtypes import DType
from dispatch.errors import AutodiffError, KernelDefinitionError, MissingAttributeError
from dispatch.execute import as_number
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Expr
from dispatch.layout import layout_of
from dispatch.wording import user_line

_LARGEST_INDEX = 2**31 - 1
_REFLECTED = {
    "add": "__radd__", "subtract": "__rsub__", "multiply": "__rmul__", "divide": "__rtruediv__", "power": "__rpow__",
    "floor_divide": "__rfloordiv__", "remainder": "__rmod__", "equal": "__eq__", "not_equal": "__ne__",
    "less": "__gt__", "less_equal": "__ge__", "greater": "__lt__", "greater_equal": "__le__",
}  # fmt: skip


def mistake(problem: str) -> KernelDefinitionError:
    return KernelDefinitionError(f"{user_line()}: {problem}")


def computed(primitive: P.Elementwise, *operands: Any) -> Block:
    """An elementwise primitive, with the dtypes that it would have on tensors."""
    try:
        given = [x if isinstance(x, Block) else as_number(x, primitive.name) for x in operands]
        if not any(isinstance(x, Block) for x in given):
            given[-1] = Block(values.const(given[-1], dtypes.of_scalar(type(given[-1]))))  # type: ignore[arg-type]
        call = primitive.check(
            tuple(layout_of((1,), x.dtype, CPU) if isinstance(x, Block) else type(x) for x in given), ()
        )
    except AutodiffError as error:
        raise mistake(str(error)) from None
    args = [
        values.cast(x.value, to) if isinstance(x, Block) else values.const(x, to) for x, to in zip(given, call.dtypes)
    ]
    if primitive is not P.where:
        args = [values.cast(arg, arg.dtype.computed) for arg in args]
    return Block(values.cast(values.compute(primitive, *args), call.result.dtype), any_lanes(*operands))


def any_lanes(*operands: Any) -> bool:
    return any(isinstance(x, Block) and x.has_lanes for x in operands)


def index_of(x: Any) -> Expr | None:
    """An integer that depends only on the program and the lane. The generator can then see where it points."""
    if isinstance(x, Block):
        return x.value.args[0] if x.value.op == "value_of" and x.dtype is dtypes.int64 else None
    return ix.as_index(x) if type(x) is int and abs(x) < 2**62 else None


def _on_indices(primitive: P.Elementwise, a: Expr, b: Expr) -> Expr | None:
    """The operation as index arithmetic, or None. Indices never wrap as values do, so the result must fit int32."""
    if primitive is P.lt:
        return values.below(a, b) if a.low >= 0 else None
    if primitive in (P.add, P.sub):
        index = ix.add(a, b) if primitive is P.add else ix.sub(a, b)
    elif primitive is P.mul and (ix.constant(a), ix.constant(b)) != (None, None):
        index = ix.mul(a, b)
    elif primitive in (P.floor_divide, P.remainder) and (ix.constant(b) or 0) > 0:
        index = (ix.floordiv if primitive is P.floor_divide else ix.modulo)(a, b)
    else:
        return None
    return values.value_of(index) if max(-index.low, index.high) <= _LARGEST_INDEX else None


def _operator(primitive: P.Elementwise, reflected: bool = False) -> Callable[[Any, Any], Block]:
    def method(self: Block, other: Any) -> Block:
        operands = (other, self) if reflected else (self, other)
        a, b = map(index_of, operands)
        simple = None if a is None or b is None else _on_indices(primitive, a, b)
        return computed(primitive, *operands) if simple is None else Block(simple, any_lanes(*operands))

    return method


class Block:
    """A run-time value. Arithmetic follows the tensors' rules, except that an integer divided by zero gives zero."""

    __slots__ = ("has_lanes", "value")

    def __init__(self, value: Expr, has_lanes: bool = False) -> None:
        self.value = value
        self.has_lanes = has_lanes  # `value` cannot tell, since a mask that always holds simplifies to a constant

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def to(self, dtype: DType) -> Block:
        """The same values in another dtype."""
        if not isinstance(dtype, DType):
            raise mistake(f".to() takes a dtype inside a kernel, not {dtype!r}")
        return Block(values.cast(self.value, dtype), self.has_lanes)

    def __neg__(self) -> Block:
        return computed(P.neg, self)

    def __pos__(self) -> Block:
        return self

    def __abs__(self) -> Block:
        return computed(P.abs, self)

    def __invert__(self) -> Block:
        return computed(P.eq, self, False) if self.dtype is dtypes.bool else computed(P.bitwise_not, self)

    def __bool__(self) -> NoReturn:
        raise mistake("Python's if, and, or and not cannot see a run-time value; use where(), a mask, & or |")

    def __index__(self) -> NoReturn:
        raise mistake("a loop's bounds must be known when the kernel is built; loop to the largest, and mask")

    def _not_on_a_device(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise mistake("this function does not exist on a device; use the one in autodiff.kernels, such as kl.exp")

    __float__ = __int__ = __array__ = __iter__ = __len__ = __getitem__ = __round__ = _not_on_a_device
    __hash__ = None  # type: ignore[assignment]

    def __array_ufunc__(self, function: Any, method: str, *operands: Any) -> Any:
        """A NumPy scalar on the left of an operator comes here, as does every other NumPy function."""
        if method != "__call__" or not isinstance(operands[0], np.generic | np.ndarray) or operands[0].ndim:
            self._not_on_a_device()
        reflected = getattr(self, _REFLECTED.get(function.__name__, "_not_on_a_device"))
        return reflected(operands[0].item())

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise MissingAttributeError(name)
        raise mistake(f"a block has no .{name} on a device; the functions of blocks are in autodiff.kernels")

    __add__, __radd__ = _operator(P.add), _operator(P.add, True)
    __sub__, __rsub__ = _operator(P.sub), _operator(P.sub, True)
    __mul__, __rmul__ = _operator(P.mul), _operator(P.mul, True)
    __truediv__, __rtruediv__ = _operator(P.div), _operator(P.div, True)
    __floordiv__, __rfloordiv__ = _operator(P.floor_divide), _operator(P.floor_divide, True)
    __mod__, __rmod__ = _operator(P.remainder), _operator(P.remainder, True)
    __pow__, __rpow__ = _operator(P.pow), _operator(P.pow, True)
    __lshift__, __rlshift__ = _operator(P.shift_left), _operator(P.shift_left, True)
    __rshift__, __rrshift__ = _operator(P.shift_right), _operator(P.shift_right, True)
    __and__ = __rand__ = _operator(P.bitwise_and)
    __or__ = __ror__ = _operator(P.bitwise_or)
    __xor__ = __rxor__ = _operator(P.bitwise_xor)
    __eq__, __ne__ = _operator(P.eq), _operator(P.ne)  # type: ignore[assignment]
    __lt__, __gt__ = _operator(P.lt), _operator(P.lt, True)
    __le__, __ge__ = _operator(P.le), _operator(P.le, True)
