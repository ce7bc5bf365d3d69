"""Facts about dtypes and tensors."""

from __future__ import annotations

import math
from functools import cache
from typing import TYPE_CHECKING, Any

from autodiff.base.variants import SparseBase, complex_form
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.dtypes import Category, DType, Scalar
from dispatch.errors import ArgumentError, ComplexError, DTypeError
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.functions.arguments import Operand
    from autodiff.tensor_class import Tensor


class finfo:
    """The range and precision of a floating dtype, by default the default one."""

    def __init__(self, type: DType | None = None) -> None:
        dtype = dtypes.as_dtype(type or dtypes.default_float()).to_real()
        if not dtype.is_floating_point:
            raise DTypeError(f"finfo needs a floating dtype, not {dtype.name}; use iinfo")
        facts = dtypes.float_facts(dtype)
        self.dtype, self.bits = dtype.name, 8 * dtype.itemsize
        self.eps, self.min, self.max = float(facts.eps), float(facts.min), float(facts.max)
        self.tiny = self.smallest_normal = float(facts.tiny)
        self.resolution = 10.0 ** -int(facts.precision)

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, eps={self.eps:g}, tiny={self.tiny:g}, dtype={self.dtype})"


@cache
def _greatest(dtype: DType) -> float:
    return finfo(dtype).max


class iinfo:
    """The range of an integer dtype."""

    def __init__(self, type: DType) -> None:
        dtype = dtypes.as_dtype(type)
        if dtype.category is not Category.INTEGER:
            raise DTypeError(f"iinfo needs an integer dtype, not {dtype.name}; use finfo for a floating one")
        self.dtype, self.bits = dtype.name, 8 * dtype.itemsize
        self.min, self.max = map(int, dtype.limits)

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"


def promote_types(type1: DType, type2: DType) -> DType:
    """The smallest dtype that holds both."""
    return dtypes.promote(dtypes.as_dtype(type1), dtypes.as_dtype(type2))


def can_cast(from_: DType, to: DType) -> bool:
    """Whether a result of one dtype may be stored in a tensor of the other."""
    return from_.category <= to.category


def result_type(*operands: Operand) -> DType:
    """The dtype that an elementwise operation brings these operands to."""
    try:
        return P.common_dtype(*map(_as_checked, operands))
    except ComplexError:
        return complex_form("result_type", *operands)


def _as_checked(x: Operand) -> P.Operand:
    if isinstance(x, DispatchTensor):
        return x.layout
    return float if isinstance(x, float) else type(execute.as_number(x, "operand"))  # a varying float is not read


def fitting(operation: str, value: Any, dtype: DType) -> Scalar:
    """A number that is to be stored in `dtype`. One that would wrap or overflow is refused."""
    number = execute.as_number(value, operation)
    if dtype.category is Category.INTEGER:
        least, greatest = dtype.limits
        if not (least or -greatest) <= number <= greatest:  # as in C, -1 may stand for an unsigned 255
            raise ArgumentError(f"{operation}: {number} does not fit in {dtype.name}; use a wider or a floating dtype")
    elif dtype.is_floating_point and _greatest(dtype) < abs(number) < math.inf:
        raise ArgumentError(f"{operation}: {number} overflows {dtype.name}; use inf, or finfo(dtype).min or .max")
    return number


def is_tensor(obj: Any) -> bool:
    """Whether `obj` is a tensor, dense or sparse."""
    return isinstance(obj, DispatchTensor | SparseBase)


def is_floating_point(input: Tensor) -> bool:
    """Whether a tensor's dtype is a floating one."""
    return input.dtype.is_floating_point


def is_complex(input: Tensor) -> bool:
    """Whether a tensor's dtype is a complex one."""
    return input.dtype.is_complex


def is_signed(input: Tensor) -> bool:
    """Whether a tensor's dtype has negative numbers."""
    return input.dtype not in (dtypes.bool, dtypes.uint8)


def is_nonzero(input: Tensor) -> bool:
    """Whether the one element of a tensor is not zero."""
    return bool(input)


def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have one shape."""
    return input.shape == other.shape


def numel(input: Tensor) -> int:
    """How many elements a tensor has."""
    return input.layout.size
