"""Functions of each element."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from autodiff.testing.table.drawing import Draw
from autodiff.testing.table.rows import ANY, BITS, FLOATS, INTEGERS, NUMBERS, Accuracy, rows_of
from dispatch import dtypes

exact, equal = rows_of(NUMBERS, Accuracy.BITS), rows_of(ANY, Accuracy.EQUAL)
rounded, close = rows_of(NUMBERS, Accuracy.ROUNDED), rows_of(FLOATS, Accuracy.CLOSE)


def one(low: float = -3, high: float = 3) -> Callable[[Draw], Any]:
    return lambda d: [d.x(low=low, high=high)]


def pair(d: Draw) -> list[Any]:
    x = d.x()
    return [x, d.beside(x)][:: d.pick(1, 1, -1)]


def two(d: Draw) -> list[Any]:
    return pair(d) if d.pick(True, True, False) else [d.x(), d.number()]


def three(d: Draw) -> list[Any]:
    return [x := d.x(), d.beside(x), d.beside(x)]


def division(d: Draw) -> list[Any]:
    if d.dtype.is_floating_point:
        return two(d)
    x = d.x()
    divisors = d.array(x.shape, d.dtype, -3, 3, tame=False)
    return [x, d.pick(d.laid_out(np.where(divisors == 0, 5, divisors)), d.number())]


def power(d: Draw) -> list[Any]:
    x = d.x(low=0.2) if d.dtype.is_floating_point else d.x()
    return [x, d.pick(d.beside(x, low=-3 * d.dtype.is_floating_point, constant=d.dtype in INTEGERS), 2, 3, 0, 1)]


def shift(d: Draw) -> list[Any]:
    return [x := d.x(), d.pick(d.beside(x, low=0, high=2.3, constant=True), 1, 7)]


def each(function: Callable[[float], float]) -> Callable[[Any], Any]:
    """A function of one Python float, for arrays."""
    return np.vectorize(lambda x: x if math.isnan(x) else function(x), otypes=[float])


erf, erfc = each(math.erf), each(math.erfc)
ndtri = each(lambda p: NormalDist().inv_cdf(p) if 0 < p < 1 else {0: -math.inf, 1: math.inf}.get(p, math.nan))  # type: ignore[call-overload]
lgamma = each(lambda x: math.inf if math.isinf(x) or (x <= 0 and x == int(x)) else math.lgamma(x))


def sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def erfinv(y: Any) -> Any:
    return np.where(
        abs(y) < 1e-4,
        math.sqrt(math.pi) / 2 * (y + math.pi / 12 * y**3),
        -np.sign(y) * ndtri((1 - abs(y)) / 2) / 2**0.5,
    )


def digamma(x: Any) -> Any:
    """Of a positive number: the asymptotic series at x + 100, and the recurrence back down."""
    z = x + 100
    return (
        np.log(z)
        - 1 / (2 * z)
        - 1 / (12 * z**2)
        + 1 / (120 * z**4)
        - 1 / (252 * z**6)
        - sum(1 / (x + k) for k in range(100))
    )


def zeta(s: Any, q: Any) -> Any:
    """Of a positive `q`: many terms, and the integral of the rest with its first corrections."""
    z = q + 200
    rest = z / (s - 1) + 1 / 2 + s / (12 * z) - s * (s + 1) * (s + 2) / (720 * z**3)
    return rest * z**-s + sum((q + k) ** -s for k in reversed(range(200)))


def bessel(order: int, scaled: bool) -> Callable[[Any], Any]:
    def reference(x: Any) -> Any:
        terms = ((x / 2) ** (2 * k + order) / float(math.factorial(k) * math.factorial(k + order)) for k in range(40))
        return sum(terms) * np.exp(-abs(x) * scaled)

    return reference


def xlog(log: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: np.where((x == 0) & ~np.isnan(y), 0, x * log(y))


def whole(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


def real(function: Callable[..., Any]) -> Callable[..., Any]:
    """Integers become float32 first."""
    return lambda *xs: function(*[x if np.result_type(x).kind == "f" else np.float32(x).astype(float) for x in xs])


def swapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(y, x)


def divided(x: Any, y: Any, rounding_mode: str) -> Any:
    if rounding_mode == "floor":
        return x // y
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0))).astype(x.dtype)


def cast(x: Any, dtype: Any) -> Any:
    if dtype.is_floating_point:
        return x.astype(float) if dtype.computed is dtype else x.astype(np.float32).astype(float)
    if x.dtype.kind != "f" or dtype is dtypes.bool:
        return x.astype(dtype.numpy)
    least, greatest = dtype.limits
    return np.vectorize(lambda v: 0 if v != v else int(min(max(float(v), least), greatest)), otypes=[dtype.numpy])(x)


def converted(d: Draw, dtype: Any = None) -> list[Any]:
    d.result = dtype or d.pick(*ANY)
    return [d.x(low=-40, high=40), d.result]


for _name, _dtype in zip(
    ["float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool"], ANY, strict=True
):
    exact(f"Tensor.{_name}", lambda d, to=_dtype: converted(d, to)[:1], lambda x, to=_dtype: cast(x, to), dtypes=ANY)
exact("Tensor.to Tensor.type", converted, cast, dtypes=ANY)
exact(
    "Tensor.type_as",
    lambda d: [converted(d)[0], d.x(dtype=d.result)],
    lambda x, y: cast(x, dtypes.as_dtype(y.dtype)),
    dtypes=ANY,
)

exact("neg negative Tensor.__neg__", one(), np.negative)
exact("abs absolute Tensor.__abs__", one(), np.abs)
exact("positive Tensor.__pos__", one(), np.positive)
exact("floor", one(), whole(np.floor))
exact("ceil", one(), whole(np.ceil))
exact("trunc fix", one(), whole(np.trunc))
exact("round special.round", one(), whole(np.rint))
exact("copysign", pair, lambda x, y: np.copysign(x, np.where(np.isnan(y), 1, y)), dtypes=FLOATS)
# Away from zero, whose neighbours are denormal and may be flushed.
exact(
    "nextafter",
    lambda d: [x := d.x(low=0.3, constant=True), d.beside(x)],
    np.nextafter,
    dtypes=FLOATS[1:2],
    gradient=False,
)
exact("where", lambda d: [d.mask(x := d.x()), x, d.pick(d.beside(x), d.number())], np.where, dtypes=ANY)
exact(
    "nan_to_num",
    lambda d: [d.x(), 0.5, 8.0, -8.0],
    lambda x, *v: np.nan_to_num(x, nan=v[0], posinf=v[1], neginf=v[2]),
    dtypes=FLOATS,
)
equal("frac", one(), lambda x: x - np.trunc(x), dtypes=FLOATS)
equal("sign sgn", one(), lambda x: (x > 0).astype(x.dtype) - (x < 0), dtypes=NUMBERS)
equal("relu F.relu F.relu_", one(), lambda x: np.maximum(x, 0), dtypes=NUMBERS)
equal("maximum", pair, np.maximum)
equal("minimum", pair, np.minimum)
equal("fmax", pair, np.fmax)
equal("fmin", pair, np.fmin)
equal("clamp clip", lambda d: d.pick(three(d), [d.x(), 1, 2], [d.x(), None, 1]), np.clip, dtypes=NUMBERS)
equal("clamp_min", two, np.maximum, dtypes=NUMBERS)
equal("clamp_max", two, np.minimum, dtypes=NUMBERS)
equal("heaviside", pair, lambda x, y: np.where(x == 0, y, x > 0), dtypes=NUMBERS, gradient=False)

rounded("add Tensor.__add__ Tensor.__radd__ Tensor.__iadd__", two, np.add, dtypes=ANY)
rounded("sub subtract Tensor.__sub__ Tensor.__isub__", two, np.subtract)
rounded("rsub Tensor.__rsub__", two, swapped(np.subtract))
rounded("mul multiply Tensor.__mul__ Tensor.__rmul__ Tensor.__imul__", two, np.multiply, dtypes=ANY)
rounded("true_divide Tensor.__truediv__ Tensor.__itruediv__", two, real(np.divide), places=3)
rounded("Tensor.__rtruediv__", two, swapped(real(np.divide)), places=3)
rounded("div divide", lambda d: [*division(d), {"rounding_mode": d.pick("floor", "trunc")}], divided, dtypes=INTEGERS)
rounded("floor_divide Tensor.__floordiv__ Tensor.__ifloordiv__", division, np.floor_divide, places=3)
rounded("Tensor.__rfloordiv__", lambda d: [d.x(low=1, constant=True), d.number()], swapped(np.floor_divide))
rounded("remainder Tensor.__mod__ Tensor.__imod__", division, np.remainder)
rounded("Tensor.__rmod__", lambda d: [d.x(low=1, constant=True), d.number()], swapped(np.remainder))
exact("fmod", division, np.fmod)
rounded("square", one(), np.square)
rounded("reciprocal", one(), real(np.reciprocal), places=3)
rounded("sqrt", one(0.1), real(np.sqrt), places=3)

close("pow Tensor.__pow__ Tensor.__ipow__", power, np.power, dtypes=NUMBERS)
close("Tensor.__rpow__", lambda d: [d.x(), d.pick(2, 0.5, 3)], swapped(np.power))
close(
    "addcmul", lambda d: [*three(d), {"value": 0.5}], lambda x, a, b, value: x + value * a * b, accuracy=Accuracy.SUMMED
)
close(
    "addcdiv",
    lambda d: [*pair(d), d.tensor(low=0.5), {"value": 2}],
    lambda x, a, b, value: x + value * a / b,
    accuracy=Accuracy.SUMMED,
)
close("lerp", three, lambda x, end, weight: x + weight * (end - x), special=False, accuracy=Accuracy.SUMMED)
close("rsqrt", one(0.1), lambda x: 1 / np.sqrt(x))
close("exp", one(), real(np.exp), dtypes=ANY)
close("exp2 special.exp2", one(), np.exp2)
close("expm1 special.expm1", one(), np.expm1)
close("log", one(0.1), real(np.log), dtypes=ANY)
close("log1p special.log1p", one(-0.9), np.log1p)
close("log2", one(0.1), np.log2)
close("log10", one(0.1), np.log10)
close("logit special.logit", one(0.05, 0.95), lambda p: np.log(p / (1 - p)))
close("xlogy special.xlogy", lambda d: [x := d.x(), d.beside(x, low=0.1)], xlog(np.log))
close("special.xlog1py", lambda d: [x := d.x(), d.beside(x, low=0.1)], xlog(np.log1p))
close("special.entr", one(0.1), lambda x: np.where(x < 0, -np.inf, -xlog(np.log)(x, x)))
close("hypot", pair, np.hypot)
close("logaddexp", pair, np.logaddexp)
close("logaddexp2", pair, np.logaddexp2)
close("sigmoid special.expit F.sigmoid", one(), sigmoid)
close("sin", one(), real(np.sin), dtypes=ANY)
close("cos", one(), np.cos)
close("tan", one(-1.4, 1.4), np.tan)
close("asin arcsin", one(-0.95, 0.95), np.arcsin)
close("acos arccos", one(-0.95, 0.95), np.arccos)
close("atan arctan", one(), np.arctan)
close("atan2 arctan2", pair, np.arctan2)
close("sinh", one(), np.sinh)
close("cosh", one(), np.cosh)
close("tanh F.tanh", one(), np.tanh)
close("asinh arcsinh", one(), np.arcsinh)
close("acosh arccosh", one(1.1), np.arccosh)
close("atanh arctanh", one(-0.95, 0.95), np.arctanh)
close("sinc special.sinc", one(), np.sinc)
close("deg2rad", one(), np.deg2rad)
close("rad2deg", one(), np.rad2deg)
close("erf special.erf", one(), erf)
close("erfc special.erfc", one(), erfc)
close("special.erfcx", one(), lambda x: np.exp(x * x) * erfc(x), special=False, places=2)
close("erfinv special.erfinv", one(-0.95, 0.95), erfinv)
close("special.ndtr", one(), lambda x: erfc(-x / 2**0.5) / 2)
close(
    "special.log_ndtr",
    one(),
    lambda x: np.log1p(-erfc(x / 2**0.5) / 2),
    special=False,
    accuracy=Accuracy.SUMMED,
    places=4,
)
close("special.ndtri", one(0.05, 0.95), ndtri)
close("lgamma special.gammaln", one(0.1, 9), lgamma, accuracy=Accuracy.SUMMED)
close("digamma special.digamma special.psi", one(0.1, 9), digamma, special=False, accuracy=Accuracy.SUMMED)
close("special.zeta", lambda d: [d.pick(2, 1.5, 4), d.x(low=0.3, high=9)], zeta, special=False)
close("polygamma special.polygamma", lambda d: [2, d.x(low=0.3, high=9)], lambda n, x: -2 * zeta(3, x), special=False)
close("Tensor.polygamma Tensor.polygamma_", lambda d: [d.x(low=0.3), 1], lambda x, n: zeta(2, x), special=False)
close(
    "mvlgamma special.multigammaln",
    lambda d: [d.x(low=0.7, high=9), 2],
    lambda x, p: lgamma(x) + lgamma(x - 0.5) + math.log(math.pi) / 2,
    special=False,
    accuracy=Accuracy.SUMMED,
)
close("i0 special.i0 special.modified_bessel_i0", one(-10, 10), bessel(0, False), special=False)
close("special.i1 special.modified_bessel_i1", one(-10, 10), bessel(1, False), special=False)
close("special.i0e", one(-12, 12), bessel(0, True), special=False, places=2)
close("special.i1e", one(-12, 12), bessel(1, True), special=False, places=2)
close("ldexp", pair, lambda x, y: x * 2**y, special=False)
close("float_power", lambda d: [d.x(low=0.2), d.pick(2, -1.5)], np.float_power, dtypes=FLOATS[1:2])
exact("frexp", one(), np.frexp, dtypes=FLOATS)
rounded("angle", one(), lambda x: np.where(np.isnan(x), x, np.pi * (x < 0)), dtypes=FLOATS)
equal("gcd", pair, np.gcd, dtypes=INTEGERS[::-1], special=False)
equal("lcm", pair, np.lcm, dtypes=INTEGERS[::-1], special=False)

equal("eq Tensor.__eq__", two, np.equal)
equal("ne not_equal Tensor.__ne__", two, np.not_equal)
equal("lt less Tensor.__lt__", two, np.less)
equal("le less_equal Tensor.__le__", two, np.less_equal)
equal("gt greater Tensor.__gt__", two, np.greater)
equal("ge greater_equal Tensor.__ge__", two, np.greater_equal)
for _name in ("isnan", "isinf", "isposinf", "isneginf", "isfinite", "isreal", "logical_not"):
    equal(_name, one(), getattr(np, _name))
for _name in ("and", "or", "xor"):
    equal(f"logical_{_name}", pair, getattr(np, f"logical_{_name}"))
    _operators = " ".join(f"Tensor.__{form}{_name}__" for form in ("", "r", "i"))
    equal(f"bitwise_{_name} {_operators}", two, getattr(np, f"bitwise_{_name}"), dtypes=BITS)
equal("signbit", one(), lambda x: np.signbit(x) & ~np.isnan(x), dtypes=NUMBERS)
equal("isclose", lambda d: [*pair(d), 0, 2**-20, d.flag()], np.isclose, dtypes=FLOATS)
equal("allclose", lambda d: [*pair(d), 0, d.pick(2**-20, 8)], np.allclose, dtypes=FLOATS, compiles=False)
equal("equal", pair, np.array_equal, compiles=False)
equal("bitwise_not Tensor.__invert__", one(), np.invert, dtypes=BITS)
equal("bitwise_left_shift Tensor.__lshift__ Tensor.__ilshift__", shift, operator.lshift, dtypes=INTEGERS)
equal("bitwise_right_shift Tensor.__rshift__ Tensor.__irshift__", shift, operator.rshift, dtypes=INTEGERS)
equal("Tensor.__rlshift__", lambda d: [d.x(low=0, high=2, constant=True), 5], swapped(operator.lshift), dtypes=INTEGERS)
equal(
    "Tensor.__rrshift__", lambda d: [d.x(low=0, high=2, constant=True), 99], swapped(operator.rshift), dtypes=INTEGERS
)
