"""Comparisons, logic and bits, and choosing between values."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from autodiff.functions.arguments import as_float, require_tensors
from autodiff.functions.conversion.complexes import view_as_complex, view_as_real
from autodiff.functions.conversion.facts import finfo, result_type
from autodiff.functions.decorators import keywords
from autodiff.functions.pointwise.forms import binary, promoted
from autodiff.tape.composites import composite
from autodiff.tape.record import apply
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import Category
from dispatch.errors import ArgumentError, DTypeError

if TYPE_CHECKING:
    from autodiff.functions.arguments import Operand
    from autodiff.tensor_class import Tensor

eq = binary(P.eq, "`input == other`")
ne = binary(P.ne, "`input != other`")
lt = binary(P.lt, "`input < other`")
le = binary(P.le, "`input <= other`")
maximum = binary(P.maximum, "The greater operand, or NaN if either is")
minimum = binary(P.minimum, "The lesser operand, or NaN if either is")
bitwise_and = binary(P.bitwise_and, "`input & other`")
bitwise_or = binary(P.bitwise_or, "`input | other`")
bitwise_xor = binary(P.bitwise_xor, "`input ^ other`")
bitwise_left_shift = binary(P.shift_left, "`input << other`")
bitwise_right_shift = binary(P.shift_right, "`input >> other`")


def gt(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input > other`, element by element."""
    return lt(other, input, out=out)


def ge(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input >= other`, element by element."""
    return le(other, input, out=out)


not_equal, less, less_equal, greater, greater_equal = ne, lt, le, gt, ge


def bitwise_not(input: Tensor) -> Tensor:
    """`~input`: every bit flipped, or a mask negated."""
    require_tensors("bitwise_not", input)
    return eq(input, False) if input.dtype is dtypes.bool else apply(P.bitwise_not, (input,))


def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
    return eq(input, False)


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether both are non-zero."""
    require_tensors("logical_and", input, other)
    return input.bool() & other.bool()


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Whether either is non-zero."""
    require_tensors("logical_or", input, other)
    return input.bool() | other.bool()


def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Whether exactly one is non-zero."""
    require_tensors("logical_xor", input, other)
    return input.bool() ^ other.bool()


def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return ne(input, input)


def isreal(input: Tensor) -> Tensor:
    """Whether each element is real."""
    require_tensors("isreal", input)
    return input.imag == 0 if input.dtype.is_complex else input.new_ones(input.shape, dtype=dtypes.bool)


def isposinf(input: Tensor) -> Tensor:
    """Whether each element is positive infinity."""
    require_tensors("isposinf", input)
    return eq(input, math.inf) if input.dtype.is_floating_point else isnan(input)


def isneginf(input: Tensor) -> Tensor:
    """Whether each element is negative infinity."""
    require_tensors("isneginf", input)
    return eq(input, -math.inf) if input.dtype.is_floating_point else isnan(input)


def isinf(input: Tensor) -> Tensor:
    """Whether each element is infinite."""
    require_tensors("isinf", input)
    if input.dtype.is_complex:
        return isinf(input.real) | isinf(input.imag)
    return isposinf(input.detach().abs() if input.dtype.is_floating_point else input)


def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    require_tensors("isfinite", input)
    if input.dtype.is_complex:
        return isfinite(input.real) & isfinite(input.imag)
    return input.detach().abs() < math.inf if input.dtype.is_floating_point else eq(input, input)


def signbit(input: Tensor) -> Tensor:
    """Whether each element is negative or -0. A NaN counts as positive."""
    require_tensors("signbit", input)
    return (input < 0) | (1 / input.detach() < 0) if input.dtype.is_floating_point else input < 0


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `|input - other| <= atol + rtol * |other|`."""
    require_tensors("isclose", input, other)
    if input.dtype is not other.dtype:
        raise DTypeError(f"isclose: {input.layout} and {other.layout} must have one dtype; convert one with .to(dtype)")
    if rtol < 0 or atol < 0:
        raise ArgumentError(f"isclose: tolerances cannot be negative, got rtol={rtol} and atol={atol}")
    a, b = as_float(input.detach()), as_float(other.detach())
    distance = (a - b).abs()
    close = (input == other) | (isfinite(distance) & (distance <= atol + rtol * b.abs()))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and values."""
    require_tensors("equal", input, other)
    return input.shape == other.shape and bool(eq(input, other).all())


def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """`input` where `condition` holds and `other` elsewhere. Alone, the positions where it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return apply(P.where, (condition, input, other))


def fmax(input: Tensor, other: Tensor) -> Tensor:
    """The greater operand, passing over a NaN."""
    require_tensors("fmax", input)
    return where(ge(input, other) | isnan(other), input, other)


def fmin(input: Tensor, other: Tensor) -> Tensor:
    """The lesser operand, passing over a NaN."""
    require_tensors("fmin", input)
    return where(le(input, other) | isnan(other), input, other)


def _between(input: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    if low is None or high is None:
        return input >= low if high is None else input <= high
    return (input >= low) & (input <= high)


@composite(
    input=lambda g, input, low, high: where(_between(input, low, high), g, 0),
    low=lambda g, input, low, high: where((input < low) if high is None else (input < low) & (low < high), g, 0),
    high=lambda g, input, low, high: where((input > high) if low is None else (input > high) | (high < low), g, 0),
)
def _clamp(input: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    raised = input if low is None else maximum(input, low)
    return raised if high is None else minimum(raised, high)


@keywords
@composite()
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Each element, brought within the bounds. Where they cross, `max` wins."""
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        raise ArgumentError("clamp needs min, max or both")
    dtype = result_type(input, *bounds)
    for bound in bounds if dtype.category is Category.INTEGER else ():
        if isinstance(bound, int) and not dtype.limits[0] <= bound <= dtype.limits[1]:
            raise ArgumentError(f"clamp: the bound {bound} does not fit in {dtype.name}; convert with .long() first")
    return _clamp(input.to(dtype), min, max)


clip = clamp


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """`clamp` from below only."""
    return clamp(input, min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """`clamp` from above only."""
    return clamp(input, None, max)


@composite(input=lambda g, out: where(out <= 0, 0, g))
def _relu(input: Tensor) -> Tensor:
    return maximum(input, 0)


def relu(input: Tensor) -> Tensor:
    """Each element, or 0 if it is negative."""
    return _relu(input)


def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """0 below zero, 1 above it, and `values` at it."""
    x, at_zero = promoted(input, values)
    return where(x == 0, at_zero, (x > 0).to(x.dtype))


@composite()
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN, and the infinities, which by default become the dtype's finite extremes."""
    require_tensors("nan_to_num", input)
    if input.dtype.is_complex:
        return view_as_complex(nan_to_num(view_as_real(input), nan, posinf, neginf))
    if not input.dtype.is_floating_point:
        return input.clone()
    greatest = finfo(input.dtype).max
    result = where(isposinf(input), greatest if posinf is None else posinf, input)
    result = where(isneginf(input), -greatest if neginf is None else neginf, result)
    return where(isnan(input), 0.0 if nan is None else nan, result)
