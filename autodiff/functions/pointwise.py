"""Functions of each element."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from autodiff.autograd.record import apply, composite
from dispatch import primitives as P
from dispatch.dtypes import Scalar
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

    Operand = Tensor | Scalar


def _unary(primitive: P.Primitive) -> Callable[[Tensor], Tensor]:
    def function(input: Tensor) -> Tensor:
        return apply(primitive, (input,))

    function.__name__ = function.__qualname__ = primitive.name
    return function


def _binary(primitive: P.Primitive) -> Callable[[Operand, Operand], Tensor]:
    def function(input: Operand, other: Operand) -> Tensor:
        return apply(primitive, (input, other))

    function.__name__ = function.__qualname__ = primitive.name
    return function


neg, abs, sqrt, exp, expm1, log = map(_unary, (P.neg, P.abs, P.sqrt, P.exp, P.expm1, P.log))
tanh, erf, sigmoid = map(_unary, (P.tanh, P.erf, P.sigmoid))
mul, div, maximum, minimum = map(_binary, (P.mul, P.div, P.maximum, P.minimum))
eq, ne, lt, le = map(_binary, (P.eq, P.ne, P.lt, P.le))
bitwise_and, bitwise_or = map(_binary, (P.bitwise_and, P.bitwise_or))


def add(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    return apply(P.add, (input, other if type(alpha) is int and alpha == 1 else other * alpha))


def sub(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    return apply(P.sub, (input, other if type(alpha) is int and alpha == 1 else other * alpha))


def gt(input: Operand, other: Operand) -> Tensor:
    return lt(other, input)


def ge(input: Operand, other: Operand) -> Tensor:
    return le(other, input)


def bitwise_not(input: Tensor) -> Tensor:
    return eq(input, False) if input.dtype.name == "bool" else apply(P.bitwise_not, (input,))


def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    return apply(P.where, (condition, input, other))


@composite(input=lambda g: g.new_zeros(g.shape))
def sign(input: Tensor) -> Tensor:
    return (input > 0).to(input.dtype) - (input < 0).to(input.dtype)


@composite(input=lambda g, out: where(out <= 0, 0, g))
def _relu(input: Tensor) -> Tensor:
    return maximum(input, 0)


def relu(input: Tensor) -> Tensor:
    return _relu(input)


def pow(input: Operand, exponent: Operand) -> Tensor:
    if isinstance(input, DispatchTensor) and not isinstance(exponent, DispatchTensor) and input.dtype.is_floating_point:
        # The common powers, without the cost of the general one.
        if exponent == 1:
            return input.clone()
        if exponent == 2:
            return _square(input)
        if exponent == 3:
            return _square(input) * input
        if exponent == 0.5:
            return sqrt(input)
    return apply(P.pow, (input, exponent))


@composite(input=lambda g, input: g * (2 * input))
def _square(input: Tensor) -> Tensor:
    return input * input
