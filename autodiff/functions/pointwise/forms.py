"""Turns a primitive into a function, and a function into one of Python's operators."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.base.variants import SparseBase
from autodiff.functions.conversion.facts import result_type
from autodiff.functions.decorators import keywords, stored
from autodiff.tape.record import apply
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.devices import CPU
from dispatch.dtypes import DType
from dispatch.errors import DTypeError
from dispatch.tensor import DispatchTensor
from dispatch.wording import conversion_hint, is_from_torch, type_name

if TYPE_CHECKING:
    from autodiff.functions.arguments import Operand
    from autodiff.tensor_class import Tensor

_OPERANDS = (DispatchTensor, float, int, np.generic, numbers.Complex)


def _named(function: Any, name: str, doc: str) -> Any:
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def unary(primitive: P.Primitive, meaning: str) -> Callable[..., Tensor]:
    """The function that applies a primitive of one operand."""

    def function(input: Tensor, *, out: Tensor | None = None) -> Tensor:
        result = apply(primitive, (input,))
        return result if out is None else stored(result, out)

    return _named(function, primitive.name, f"The {meaning} of each element.")


def binary(primitive: P.Primitive, meaning: str) -> Callable[..., Tensor]:
    """The function that applies a primitive of two operands."""

    def function(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
        result = apply(primitive, (input, other))
        return result if out is None else stored(result, out)

    return _named(function, primitive.name, f"{meaning}, element by element.")


def operator(
    operation: P.Primitive | Callable[..., Tensor], reflected: bool = False, in_place: bool = False
) -> Callable[[Any, Any], Tensor]:
    """A binary operator. It leaves a type that it does not know to that type's own operator."""
    direct = isinstance(operation, P.Primitive)  # which saves a call on the hottest path
    function: Any = operation

    def method(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERANDS):
            if in_place and isinstance(other, SparseBase):  # or Python would quietly rebind the name instead
                return function(self, other.to_dense())
            if not isinstance(other, np.ndarray):
                return _declined(other)
            other = self.new_tensor(other, dtype=other.dtype, device=CPU)
        operands = (other, self) if reflected else (self, other)
        return apply(function, operands) if direct else function(*operands)

    return method


def _declined(other: Any) -> Any:
    """`NotImplemented`, except for PyTorch's tensor, where Python would then speak of 'Tensor' and 'Tensor'."""
    if hasattr(type(other), "__dlpack__") and is_from_torch(other):
        raise DTypeError(f"an autodiff tensor cannot be combined with a {type_name(other)}; {conversion_hint(other)}")
    return NotImplemented


def promoted(*operands: Operand, dtype: DType | None = None) -> list[Tensor]:
    """The operands as tensors of one dtype: their common one, unless it is given."""
    devices = [x.device for x in operands if isinstance(x, DispatchTensor)]
    if not devices:
        raise DTypeError("at least one operand must be a tensor; use autodiff.tensor()")
    dtype, home = dtype or result_type(*operands), next((device for device in devices if device is not CPU), CPU)
    return [x.to(dtype) if isinstance(x, DispatchTensor) else apply(P.full, (x,), ((), dtype, home)) for x in operands]


def floating_pair(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Run a function on two operands as tensors of float32 or float64, and give the result their common dtype."""

    @keywords
    @functools.wraps(function)
    def call(input: Operand, other: Operand) -> Tensor:
        dtype = result_type(input, other)
        dtype = dtype if dtype.is_floating_point else dtypes.default_float()
        return function(*promoted(input, other, dtype=dtype.computed)).to(dtype)

    return call
