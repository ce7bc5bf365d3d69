"""The ONNX form of each elementwise primitive."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from autodiff.export.onnx.values import NoForm, Value, constant, op, where
from dispatch import dtypes
from dispatch.dtypes import DType
from dispatch.primitives import Call

Translation = Callable[..., Value]


def arithmetic_dtype(dtype: DType) -> DType:
    """Runtimes have few kernels for narrow types, so arithmetic takes 32 bits at least, as it does in C."""
    return dtype.computed if dtype.is_floating_point or dtype.itemsize >= 4 else dtypes.int32


def elementwise(call: Call, operands: list[Value]) -> Value:
    name = call.primitive.name
    if all(x.dtype is dtypes.bool for x in operands) and name in _OF_BOOLS:
        return _OF_BOOLS[name](*operands)
    operands = [x if (name, n) == ("where", 0) else x.to(arithmetic_dtype(x.dtype)) for n, x in enumerate(operands)]
    forms = _OF_FLOATS if operands[-1].dtype.is_floating_point else _OF_INTEGERS
    if name not in forms:
        raise NoForm
    return forms[name](*operands)


def _same_names(names: str) -> dict[str, Translation]:
    return {name.lower(): functools.partial(op, name) for name in names.split()}


def _is_negative(a: Value) -> Value:
    """True of -0.0 too."""
    return (a < 0) | (op("Reciprocal", a) < 0)


def _atan2(a: Value, b: Value) -> Value:
    rise, run = op("Abs", a), op("Abs", b)
    angle = where(rise.equals(run), op("Sign", rise) * (math.pi / 4), op("Atan", rise / run))
    angle = where(_is_negative(b), -angle + math.pi, angle)
    return where(_is_negative(a), -angle, angle)


def _log1p(a: Value) -> Value:
    """The quotient makes up for what adding 1 rounded away."""
    rounded = a + 1
    return where(rounded.equals(1) | rounded.equals(math.inf), a, op("Log", rounded) * (a / (rounded - 1)))


def _remainder(a: Value, b: Value) -> Value:
    rest = op("Mod", a, b, fmod=1)
    return where(~rest.equals(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _floor_divide(a: Value, b: Value) -> Value:
    rest = op("Mod", a, b, fmod=1)
    is_one_over = ~rest.equals(0) & ((rest < 0) ^ (b < 0))
    return where(b.equals(0), a / b, op("Round", (a - rest) / b) - is_one_over.to(a.dtype))


def _dividing(form: Translation) -> Translation:
    """The primitive gives 0 for a divisor of 0, which `gcd` relies on and a runtime would stop at."""
    return lambda a, b: where(b.equals(0), 0, form(a, where(b.equals(0), 1, b)))


def _integer_power(a: Value, b: Value) -> Value:
    """By squaring, since `Pow` may go through floats and lose the low bits."""
    result, base, rest = constant(1, a.dtype), a, op("Abs", b)
    for _ in range(8 * a.dtype.itemsize - 1):
        result, base, rest = (
            where(op("Mod", rest, constant(2, a.dtype)) > 0, result * base, result),
            base * base,
            rest / 2,
        )
    return where((b < 0) & ~op("Abs", a).equals(1), 0, result)


_OF_NUMBERS: dict[str, Translation] = {
    **_same_names("Neg Abs Add Sub Mul"),
    "eq": Value.equals,
    "ne": lambda a, b: ~a.equals(b),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: (a < b) | a.equals(b),
    "where": where,
}
_OF_FLOATS: dict[str, Translation] = {
    **_OF_NUMBERS,
    **_same_names("Floor Ceil Round Sqrt Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Erf Sigmoid Div Pow"),
    "maximum": functools.partial(op, "Max"),
    "minimum": functools.partial(op, "Min"),
    "trunc": lambda a: where(a < 0, op("Ceil", a), op("Floor", a)),
    "expm1": lambda a: op("Tanh", a * 0.5) * (op("Exp", a) + 1),  # which cancels nothing near 0
    "log1p": _log1p,
    "atan2": _atan2,
    "fmod": functools.partial(op, "Mod", fmod=1),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
}
_OF_INTEGERS: dict[str, Translation] = {
    **_OF_NUMBERS,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda a: a),
    **{f"bitwise_{name.lower()}": functools.partial(op, f"Bitwise{name}") for name in ("And", "Or", "Xor")},
    "bitwise_not": lambda a: -a - 1,
    "maximum": lambda a, b: where(a > b, a, b),
    "minimum": lambda a, b: where(a < b, a, b),
    "pow": _integer_power,
    "fmod": _dividing(lambda a, b: a - a / b * b),
    "remainder": _dividing(functools.partial(op, "Mod")),
    "floor_divide": _dividing(lambda a, b: (a - op("Mod", a, b)) / b),
}
_OF_BOOLS: dict[str, Translation] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}
_OF_BOOLS |= {"mul": operator.and_, "add": operator.or_, "ne": operator.xor, "where": where}
