"""Primitives that compute each element from the operands' elements at the same place.

The C text is valid in all three dialects. Its operands are `a`, `b` and `c`, of type `T`; `U` is an
unsigned type at least as wide, since signed overflow is undefined. Text with `return` is a function's body.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np

from dispatch import dtypes
from dispatch.dtypes import Category, DType
from dispatch.errors import DTypeError
from dispatch.layout import Layout, broadcast_shapes
from dispatch.primitives import numpy_forms
from dispatch.primitives.base import Operand, Primitive, Result


class Takes(Enum):
    """Which dtypes a primitive takes, and what it gives."""

    ANY = auto()
    NUMBERS = auto()  # no bool
    FLOATS = auto()  # others become the default float
    BITS = auto()  # no floats
    INTEGERS = auto()  # neither floats nor bool
    COMPARED = auto()  # any, and gives bool


_REFUSED = {
    Takes.NUMBERS: (Category.BOOL,),
    Takes.BITS: (Category.FLOAT,),
    Takes.INTEGERS: (Category.BOOL, Category.FLOAT),
}


def common_dtype(*operands: Operand) -> DType:
    return dtypes.promote_ranked(
        (2 if x.ndim else 1, x.dtype) if isinstance(x, Layout) else (0, dtypes.of_scalar(x)) for x in operands
    )


class Elementwise(Primitive):
    """`c` serves every dtype, unless `c_int` is given for integers and bool. `costly` ones are not recomputed."""

    def __init__(
        self,
        name: str,
        operands: str,
        takes: Takes,
        numpy: Callable[..., Any] | None,
        c: str,
        c_int: str | None = None,
        *,
        costly: bool = False,
    ) -> None:
        super().__init__(name, operands, "", self._rule, numpy, numbers=operands)
        self.takes, self.c, self.c_int, self.costly = takes, c, c_int or c, costly

    def _rule(self, *operands: Operand) -> Result:
        shape = broadcast_shapes(*(x.shape for x in operands if isinstance(x, Layout)), operation=self.name)
        common = common_dtype(*operands)
        if self.takes is Takes.FLOATS and not common.is_floating_point:
            common = dtypes.default_float()
        if common.category in _REFUSED.get(self.takes, ()):
            raise DTypeError(f"{self.name} does not take {common.name} operands; convert them with .to(dtype)")
        if self.takes is Takes.COMPARED:
            exact = dtypes.int64 if int in operands and not common.is_floating_point else common  # 300 is not uint8 44
            return Result(shape, dtypes.bool, (exact,) * len(operands))
        # A number or a 0-d tensor keeps float32's precision beside a 16-bit float.
        wide = [isinstance(x, Layout) and x.ndim > 0 for x in operands]
        return Result(shape, common, tuple(common if is_wide else common.computed for is_wide in wide))


class _Where(Elementwise):
    def _rule(self, *operands: Operand) -> Result:
        condition, *choices = operands
        if not isinstance(condition, Layout) or condition.dtype is not dtypes.bool:
            raise DTypeError(f"where: the condition must be a bool tensor, not {condition}; compare it, as in x != 0")
        shape = broadcast_shapes(*(x.shape for x in operands if isinstance(x, Layout)), operation=self.name)
        common = common_dtype(*choices)
        return Result(shape, common, (dtypes.bool, common, common))


def _math(name: str, numpy: Callable[..., Any], c: str | None = None) -> Elementwise:
    return Elementwise(name, "a", Takes.FLOATS, numpy, c or f"{name}(a)", costly=True)


def _rounding(name: str, numpy: Callable[..., Any], c: str) -> Elementwise:
    return Elementwise(name, "a", Takes.NUMBERS, lambda a: numpy(a) if a.dtype.kind == "f" else a.copy(), c, "a")


neg = Elementwise("neg", "a", Takes.NUMBERS, np.negative, "-a", "0 - (U)a")
abs = Elementwise("abs", "a", Takes.NUMBERS, np.abs, "fabs(a)", "a < 0 ? 0 - (U)a : (U)a")
bitwise_not = Elementwise("bitwise_not", "a", Takes.INTEGERS, np.invert, "~a")
floor = _rounding("floor", np.floor, "floor(a)")
ceil = _rounding("ceil", np.ceil, "ceil(a)")
trunc = _rounding("trunc", np.trunc, "trunc(a)")
round = _rounding("round", np.rint, "rint(a)")

sqrt = _math("sqrt", np.sqrt)
exp = _math("exp", np.exp)
expm1 = _math("expm1", np.expm1)
log = _math("log", np.log)
log1p = _math("log1p", np.log1p)
sin = _math("sin", np.sin)
cos = _math("cos", np.cos)
tan = _math("tan", np.tan)
asin = _math("asin", np.arcsin)
acos = _math("acos", np.arccos)
atan = _math("atan", np.arctan)
sinh = _math("sinh", np.sinh)
cosh = _math("cosh", np.cosh)
tanh = _math("tanh", np.tanh)
erf = _math("erf", numpy_forms.erf)
sigmoid = _math("sigmoid", numpy_forms.sigmoid, "1 / (1 + exp(-a))")

add = Elementwise("add", "a b", Takes.ANY, np.add, "a + b", "(U)a + (U)b")
sub = Elementwise("sub", "a b", Takes.NUMBERS, np.subtract, "a - b", "(U)a - (U)b")
mul = Elementwise("mul", "a b", Takes.ANY, np.multiply, "a * b", "(U)a * (U)b")
div = Elementwise("div", "a b", Takes.FLOATS, np.divide, "a / b")
atan2 = Elementwise("atan2", "a b", Takes.FLOATS, np.arctan2, "atan2(a, b)", costly=True)
maximum = Elementwise("maximum", "a b", Takes.ANY, np.maximum, "(a > b) | (a != a) ? a : b", "a > b ? a : b")
minimum = Elementwise("minimum", "a b", Takes.ANY, np.minimum, "(a < b) | (a != a) ? a : b", "a < b ? a : b")

pow = Elementwise(
    "pow",
    "a b",
    Takes.NUMBERS,
    numpy_forms.power,
    "pow(a, b)",
    """
    if (b < 0) return a == 1 ? 1 : a == -1 ? (b & 1 ? -1 : 1) : 0;
    U result = 1;
    for (U base = a; b; b >>= 1, base *= base) if (b & 1) result *= base;
    return result;
    """,
    costly=True,
)

# A divisor of 0 is reported by `check_divisor`. Here x / 0 and INT_MIN / -1 need only avoid a trap.
fmod = Elementwise("fmod", "a b", Takes.NUMBERS, np.fmod, "fmod(a, b)", "b == 0 || b == -1 ? 0 : a % b", costly=True)
remainder = Elementwise(
    "remainder",
    "a b",
    Takes.NUMBERS,
    np.remainder,
    """
    T rest = fmod(a, b);
    return rest == 0 ? copysign(rest, b) : (rest < 0) != (b < 0) ? rest + b : rest;
    """,
    """
    T rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
    """,
    costly=True,
)
floor_divide = Elementwise(
    "floor_divide",
    "a b",
    Takes.NUMBERS,
    np.floor_divide,
    """
    if (b == 0) return a / b;
    T rest = fmod(a, b);
    T whole = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
    if (whole == 0) return copysign(whole, a / b);
    return whole - floor(whole) > (T)0.5f ? floor(whole) + 1 : floor(whole);
    """,
    """
    if (b == 0 || b == -1) return b ? 0 - (U)a : 0;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
    """,
    costly=True,
)

eq = Elementwise("eq", "a b", Takes.COMPARED, np.equal, "a == b")
ne = Elementwise("ne", "a b", Takes.COMPARED, np.not_equal, "a != b")
lt = Elementwise("lt", "a b", Takes.COMPARED, np.less, "a < b")
le = Elementwise("le", "a b", Takes.COMPARED, np.less_equal, "a <= b")

bitwise_and = Elementwise("bitwise_and", "a b", Takes.BITS, np.bitwise_and, "a & b")
bitwise_or = Elementwise("bitwise_or", "a b", Takes.BITS, np.bitwise_or, "a | b")
bitwise_xor = Elementwise("bitwise_xor", "a b", Takes.BITS, np.bitwise_xor, "a ^ b")
shift_left = Elementwise("shift_left", "a b", Takes.INTEGERS, np.left_shift, "(U)b < 8 * sizeof(T) ? (U)a << b : 0")
shift_right = Elementwise(
    "shift_right", "a b", Takes.INTEGERS, np.right_shift, "(U)b < 8 * sizeof(T) ? a >> b : a < 0 ? -1 : 0"
)

where = _Where("where", "condition a b", Takes.ANY, numpy_forms.where, "condition ? a : b")

cast = Primitive("cast", "a", "dtype", lambda a, dtype: Result(a.shape, dtype, (dtype,)), numpy_forms.copy)
"""A row-major copy. With the operand's own dtype it keeps every bit."""
