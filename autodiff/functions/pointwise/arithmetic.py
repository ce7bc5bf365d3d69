"""Sums, products, quotients, powers and rounding."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.base.variants import SparseBase, complex_form
from autodiff.functions.arguments import require_floating, require_tensors
from autodiff.functions.conversion import clone
from autodiff.functions.conversion.facts import result_type
from autodiff.functions.decorators import floating, keywords, stored
from autodiff.functions.pointwise.comparison import signbit, where
from autodiff.functions.pointwise.forms import binary, floating_pair, promoted, unary
from autodiff.tape.composites import composite
from autodiff.tape.record import apply
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, DivisionByZeroError, DTypeError
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.functions.arguments import Operand
    from autodiff.tensor_class import Tensor

neg = negative = unary(P.neg, "negation")
abs = absolute = unary(P.abs, "absolute value")
floor = unary(P.floor, "floor")
ceil = unary(P.ceil, "ceiling")
trunc = fix = unary(P.trunc, "whole part")
sqrt = unary(P.sqrt, "square root")
mul = multiply = binary(P.mul, "`input * other`")
true_divide = binary(P.div, "`input / other`")


def _scaled(input: Operand, other: Operand, alpha: Operand) -> Operand:
    if type(alpha) is int and alpha == 1:
        return other
    if isinstance(other, DispatchTensor) and other.dtype is getattr(input, "dtype", None) is dtypes.float32:
        return apply(P.mul, (other, alpha))  # the optimizers' case, which needs no check
    dtype = result_type(input, other)
    if not isinstance(alpha, DispatchTensor) and result_type(alpha).category > dtype.category:
        raise DTypeError(f"alpha={alpha} cannot scale {dtype.name} operands; convert them with .float()")
    if isinstance(other, DispatchTensor):
        return other.to(dtype if other.ndim else dtype.computed) * alpha
    return other * alpha


def add(input: Operand, other: Operand, *, alpha: Operand = 1, out: Tensor | None = None) -> Tensor:
    """`input + alpha * other`."""
    if isinstance(other, SparseBase):
        other = other.to_dense()
    return stored(apply(P.add, (input, _scaled(input, other, alpha))), out)


def sub(input: Operand, other: Operand, *, alpha: Operand = 1, out: Tensor | None = None) -> Tensor:
    """`input - alpha * other`."""
    if isinstance(other, SparseBase):
        other = other.to_dense()
    return stored(apply(P.sub, (input, _scaled(input, other, alpha))), out)


subtract = sub


def rsub(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """`other - alpha * input`."""
    return sub(other, input, alpha=alpha)


def positive(input: Tensor) -> Tensor:
    """`+input`, which is `input` itself."""
    require_tensors("positive", input)
    if input.dtype is dtypes.bool:
        raise DTypeError("unary + does not take bool operands; convert them with .to(dtype)")
    return input


def _divided(primitive: P.Primitive, input: Operand, other: Operand) -> Tensor:
    """The divisor is checked in the dtype that divides, where 256 may be 0."""
    if not (dtype := result_type(input, other)).is_floating_point:
        if isinstance(other, DispatchTensor):
            apply(P.check_divisor, (other.to(dtype),))
        elif dtypes.convert_scalar(execute.as_number(other, primitive.name), dtype) == 0:
            raise DivisionByZeroError(
                f"integer division by zero ({other} as {dtype.name}); divide floats to get inf or NaN"
            )
    return apply(primitive, (input, other))


def floor_divide(input: Operand, other: Operand) -> Tensor:
    """`input // other`, rounded down."""
    return _divided(P.floor_divide, input, other)


def remainder(input: Operand, other: Operand) -> Tensor:
    """`input % other`, with the sign of `other`."""
    return _divided(P.remainder, input, other)


def fmod(input: Operand, other: Operand) -> Tensor:
    """The remainder with the sign of `input`."""
    return _divided(P.fmod, input, other)


def _flat(g: Tensor) -> Tensor:
    return g.new_zeros(g.shape)


@composite(input=_flat, other=_flat)  # a zero gradient; taken through the division, 0 / 0 would make it NaN
def _truncated_quotient(input: Operand, other: Operand) -> Tensor:
    return trunc(true_divide(input, other))


def div(input: Operand, other: Operand, *, rounding_mode: str | None = None, out: Tensor | None = None) -> Tensor:
    """`input / other`, rounded down for `"floor"` and towards zero for `"trunc"`."""
    if rounding_mode is None:
        return true_divide(input, other, out=out)
    if rounding_mode == "floor":
        return stored(floor_divide(input, other), out)
    if rounding_mode != "trunc":
        raise ArgumentError(f"div: rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    if result_type(input, other).is_floating_point:
        return stored(_truncated_quotient(input, other), out)
    return stored(apply(P.floor_divide, (input - fmod(input, other), other)), out)


divide = div


@composite(input=lambda g, out: -g * (out * out))
def _reciprocal(input: Tensor) -> Tensor:
    return 1 / input


def reciprocal(input: Tensor) -> Tensor:
    """`1 / input`."""
    require_tensors("reciprocal", input)
    return _reciprocal(input)


@floating
@composite(input=lambda g, out: -0.5 * g * (out * out * out))
def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(input)`."""
    return 1 / sqrt(input)


@composite(input=lambda g, input: g * (2 * input))
def _square(input: Tensor) -> Tensor:
    return input * input


@composite()
def _cube(input: Tensor) -> Tensor:
    return mul(_square(input), input)


def square(input: Tensor) -> Tensor:
    """`input ** 2`."""
    require_tensors("square", input)
    return _square(input.long() if input.dtype is dtypes.bool else input)


_NOT_REAL = (DispatchTensor, complex, np.complexfloating)

# The common powers, without the cost of the general one.
_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    1: clone,
    2: _square,
    3: _cube,
    0.5: sqrt,
    -0.5: rsqrt,
    -1: _reciprocal,
}


def pow(input: Operand, exponent: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input ** exponent`."""
    if isinstance(input, DispatchTensor) and not isinstance(exponent, _NOT_REAL) and not execute.varies(exponent):
        exponent = execute.as_number(exponent, "pow")
        if input.dtype.is_floating_point and exponent in _POWERS:
            return stored(_POWERS[exponent](input), out)
        if input.dtype.category < dtypes.Category.FLOAT and isinstance(exponent, int) and exponent < 0:
            raise ArgumentError(f"pow: a {input.layout} cannot take the power {exponent}; convert it with .float()")
    return stored(apply(P.pow, (input, exponent)), out)


@composite(input=_flat)
def _sign(input: Tensor) -> Tensor:
    return (input > 0).to(input.dtype) - (input < 0).to(input.dtype)


def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1. NaN gives 0."""
    require_tensors("sign", input)
    return input.clone() if input.dtype is dtypes.bool else _sign(input)


def sgn(input: Tensor) -> Tensor:
    """`sign`, or of a complex number the one of size 1 in its direction."""
    require_tensors("sgn", input)
    return complex_form("sgn", input) if input.dtype.is_complex else sign(input)


@floating_pair
@composite()
def copysign(input: Tensor, other: Tensor) -> Tensor:
    """The size of `input` with the sign of `other`."""
    return abs(input) * (1 - 2 * signbit(other).to(input.dtype))


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """The nearest number with so many decimals. Halves go to the even one."""
    if not decimals:
        return apply(P.round, (input,))
    require_floating("round with decimals", input)
    x, scale = input.to(input.dtype.computed), 10.0 ** builtins.abs(decimals)
    return (round(x * scale) / scale if decimals > 0 else round(x / scale) * scale).to(input.dtype)


@composite(input=lambda g: g)
def _fraction(input: Tensor) -> Tensor:
    return input - trunc(input)


def frac(input: Tensor) -> Tensor:
    """What is left after the whole part."""
    require_floating("frac", input)
    return _fraction(input)


def _widened(*operands: Operand) -> tuple[DType, list[Any]]:
    dtype = result_type(*operands)
    return dtype, [x.to(dtype.computed) if isinstance(x, DispatchTensor) else x for x in operands]


@keywords
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    dtype, (x, a, b) = _widened(input, tensor1, tensor2)
    return (x + _scaled(x, a, value) * b).to(dtype)


@keywords
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    if result_type(tensor1, tensor2).category < dtypes.Category.FLOAT:
        raise DTypeError(f"addcdiv cannot divide a {tensor1.layout} by a {tensor2.layout}; convert one with .float()")
    dtype, (x, a, b) = _widened(input, tensor1, tensor2)
    return (x + _scaled(x, a, value) / b).to(dtype)


@composite()
def _from_nearer_end(start: Tensor, stop: Tensor, share: Tensor) -> Tensor:
    span = stop - start
    return where(abs(share) < 0.5, start + span * share, stop - span * (1 - share))


@keywords
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`, exact at both ends."""
    require_floating("lerp", input)
    dtype, (start, stop, share) = _widened(input, end, weight)
    if isinstance(share, DispatchTensor):
        return _from_nearer_end(start, stop, share).to(dtype)  # type: ignore[arg-type]
    span = stop - start
    return (start + span * share if -0.5 < share < 0.5 else stop - span * (1 - share)).to(dtype)


@keywords
def gcd(input: Tensor, other: Tensor) -> Tensor:
    """The greatest common divisor."""
    if (dtype := result_type(input, other)).category is not dtypes.Category.INTEGER:
        raise DTypeError(f"gcd and lcm need integers, not {dtype.name}; convert them with .long()")
    return _euclid(*promoted(input, other))


@composite()
def _euclid(a: Tensor, b: Tensor) -> Tensor:
    """Euclid's algorithm. No value is read, so it always takes the steps of its worst case, Fibonacci numbers."""
    for _ in range(12 * a.dtype.itemsize + 1):
        a, b = where(b == 0, a, b), apply(P.fmod, (a, b))
    return abs(a)


@keywords
def lcm(input: Tensor, other: Tensor) -> Tensor:
    """The least common multiple."""
    divisor = gcd(input, other)
    return abs(apply(P.floor_divide, (input, divisor)) * other)
