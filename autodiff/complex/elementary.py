"""Exponentials, logarithms, powers, and circular and hyperbolic functions, on their principal branches.

The inverse functions follow W. Kahan's "Branch cuts for complex elementary functions", in which the sign of a zero
says on which side of a cut a number lies.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from autodiff.base.variants import unpaired
from autodiff.complex.operands import common_parts, joined
from autodiff.complex.tensor import paired
from autodiff.functions.pointwise import atan2, copysign, hypot, where
from autodiff.functions.shapes import stack
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor

Parts = tuple[Tensor, Tensor]
Function = Callable[[Tensor], Tensor]

_MOST_MULTIPLIED = 64  # whole powers up to this are products, which are exact where they can be


def _holomorphic(slope: Callable[[Any], Tensor]) -> Callable[[Callable[[Tensor, Tensor], Parts]], Function]:
    """Make a complex function from a function of the real and imaginary parts, and its derivative in `z` or `out`.

    With a gradient of its own, the function is free to branch.
    """

    def pulled_back(g: Tensor, kept: Tensor) -> Tensor:
        return unpaired(paired(g) * slope(paired(kept)).conj())

    keeps_result = "out" in inspect.signature(slope).parameters
    rule = (lambda g, out: pulled_back(g, out)) if keeps_result else (lambda g, pairs: pulled_back(g, pairs))

    def decorate(on_parts: Callable[[Tensor, Tensor], Parts]) -> Function:
        def on_pairs(pairs: Tensor) -> Tensor:
            return stack(on_parts(*pairs.unbind(-1)), -1)

        on_pairs.__name__ = f"complex_{on_parts.__name__}"
        tracked = composite(pairs=rule)(on_pairs)
        return lambda z: paired(tracked(unpaired(z)))

    return decorate


def _times(size: Tensor, factor: Tensor) -> Tensor:
    """A product in which a factor of 0 wins over a size that has overflowed."""
    return where(factor == 0, factor, size * factor)


@_holomorphic(lambda out: out)
def exp(x: Tensor, y: Tensor) -> Parts:
    return x.exp() * y.cos(), _times(x.exp(), y.sin())


@_holomorphic(lambda out: out + 1)
def expm1(x: Tensor, y: Tensor) -> Parts:
    return x.expm1() * y.cos() - 2 * (y / 2).sin().square(), _times(x.exp(), y.sin())


@_holomorphic(lambda z: 1 / z)
def log(x: Tensor, y: Tensor) -> Parts:
    return hypot(x, y).log(), atan2(y, x)


def _log1p(x: Tensor, y: Tensor) -> Parts:
    near = (x * (2 + x) + y * y).log1p() / 2
    return where(hypot(x, y) < 0.5, near, hypot(1 + x, y).log()), atan2(y, 1 + x)


log1p = _holomorphic(lambda z: 1 / (z + 1))(_log1p)


def _sqrt(x: Tensor, y: Tensor) -> Parts:
    size = hypot(x, y)
    larger = where(size < 1, (x.abs() + size) / 2, x.abs() / 2 + size / 2).sqrt()
    smaller = where(larger == 0, 0, where(y.isinf(), math.inf, y.abs() / (2 * larger)))
    return where(x < 0, smaller, larger), copysign(where(x < 0, larger, smaller), y)


sqrt = _holomorphic(lambda out: 0.5 / out)(_sqrt)


@_holomorphic(lambda z: cos(z))
def sin(x: Tensor, y: Tensor) -> Parts:
    return _times(y.cosh(), x.sin()), x.cos() * y.sinh()


@_holomorphic(lambda z: -sin(z))
def cos(x: Tensor, y: Tensor) -> Parts:
    return x.cos() * y.cosh(), -_times(y.sinh(), x.sin())


@_holomorphic(lambda z: cosh(z))
def sinh(x: Tensor, y: Tensor) -> Parts:
    return x.sinh() * y.cos(), _times(x.cosh(), y.sin())


@_holomorphic(lambda z: sinh(z))
def cosh(x: Tensor, y: Tensor) -> Parts:
    return x.cosh() * y.cos(), _times(x.sinh(), y.sin())


def _tanh(x: Tensor, y: Tensor) -> Parts:
    """In terms of `exp(-2|x|)`, which cannot overflow."""
    decay, rest = (-2 * x.abs()).exp(), -(-2 * x.abs()).expm1()
    divisor = rest * rest + 4 * decay * y.cos().square()
    return copysign(rest * (1 + decay) / divisor, x), 4 * decay * y.sin() * y.cos() / divisor


tanh = _holomorphic(lambda out: 1 - out * out)(_tanh)


@_holomorphic(lambda out: 1 + out * out)
def tan(x: Tensor, y: Tensor) -> Parts:
    return _tanh(y, x)[::-1]


@_holomorphic(lambda out: out * (1 - out))
def sigmoid(x: Tensor, y: Tensor) -> Parts:
    decay = exp(joined(-x.abs(), where(x < 0, y, -y)))
    result = where(x < 0, decay, 1) / (1 + decay)
    return result.real, result.imag


def _asin(x: Tensor, y: Tensor) -> Parts:
    (a, b), (c, d) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return atan2(x, a * c - b * d), (a * d - b * c).asinh()


asin = _holomorphic(lambda out: 1 / cos(out))(_asin)


@_holomorphic(lambda out: -1 / sin(out))
def acos(x: Tensor, y: Tensor) -> Parts:
    (a, b), (c, d) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return 2 * atan2(a, c), (c * b - d * a).asinh()


@_holomorphic(lambda out: 1 / cosh(out))
def asinh(x: Tensor, y: Tensor) -> Parts:
    return _asin(y, x)[::-1]


@_holomorphic(lambda out: 1 / sinh(out))
def acosh(x: Tensor, y: Tensor) -> Parts:
    (a, b), (c, d) = _sqrt(x - 1, y), _sqrt(x + 1, y)
    return (a * c + b * d).asinh(), 2 * atan2(b, c)


def _atanh(x: Tensor, y: Tensor) -> Parts:
    (a, b), (c, d) = _log1p(x, y), _log1p(-x, -y)
    return (a - c) / 2, (b - d) / 2


atanh = _holomorphic(lambda z: 1 / (1 - z * z))(_atanh)


@_holomorphic(lambda z: 1 / (1 + z * z))
def atan(x: Tensor, y: Tensor) -> Parts:
    return _atanh(y, x)[::-1]


def _whole_power(z: Tensor, n: int) -> Tensor:
    if n < 0:
        return _whole_power(1 / z, -n)
    return functools.reduce(lambda w, digit: w * w * z if digit == "1" else w * w, bin(n)[3:], z.clone())


def power(base: Any, exponent: Any) -> Tensor:
    if type(exponent) in (int, float) and isinstance(base, Tensor):
        if exponent == 0.5:
            return sqrt(base)
        if 0 < abs(exponent) <= _MOST_MULTIPLIED and exponent % 1 == 0:
            return _whole_power(base, int(exponent))
    z, w = (joined(*parts) for parts in common_parts(base, exponent))
    is_zero = z == 0
    at_zero = where(w == 0, 1, where(w == 1, z, where(w.real > 0, 0, z.new_tensor(complex(math.inf, math.nan)))))
    return where(is_zero, at_zero, exp(w * log(where(is_zero, 1, z))))
