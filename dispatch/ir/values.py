"""Value expressions, and substitution into them.

A value's `op` is an elementwise primitive, or one of the words below. The 16-bit floats are only ever
loaded, stored, selected and cast, so that they keep their bits; arithmetic is on their `computed` dtype.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import DType, Scalar
from dispatch.ir import index as ix
from dispatch.ir.expr import Buffer, Expr, make, walk


def const(value: Scalar, dtype: DType) -> Expr:
    return make("const", (), dtypes.convert_scalar(value, dtype).tobytes(), dtype)  # as bytes, -0.0 is not 0.0


TRUE = const(True, dtypes.bool)


def scalar(number: int, dtype: DType) -> Expr:
    """The kernel's run-time number with this position among the operands."""
    return make("scalar", (), number, dtype)


def load(buffer: Buffer, address: Expr, mask: Expr = TRUE) -> Expr:
    """Gives zero, and touches no memory, where `mask` is false."""
    return make("load", (address, mask), buffer, buffer.dtype)


def value_of(index: ix.Index, dtype: DType = dtypes.int64) -> Expr:
    return make("value_of", (ix.normal(index),), None, dtype)


def below(index: Expr, bound: ix.Index) -> Expr:
    """Whether `0 <= index < bound`."""
    index, limit = ix.normal(index), ix.normal(bound)
    if ix.constant(limit) is not None and index.low >= 0 and index.high < limit.low:
        return TRUE
    return make("below", (index, limit), None, dtypes.bool)


def both(a: Expr, b: Expr) -> Expr:
    return b if a is TRUE else a if b is TRUE else compute(P.bitwise_and, a, b)


def conditions(mask: Expr) -> list[Expr]:
    """The masks that `both` has joined into this one."""
    if mask.op is P.bitwise_and:
        return [condition for part in mask.args for condition in conditions(part)]
    return [] if mask is TRUE else [mask]


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if value.op == "cast" and (value.args[0].dtype, value.dtype, dtype) == (dtypes.int32, dtypes.int64, dtypes.int32):
        return value.args[0]
    if value.op == "value_of" and dtype in (dtypes.int32, dtypes.int64):
        return value_of(value.args[0], dtype)
    narrow = value.dtype.computed is not value.dtype or dtype.computed is not dtype
    if narrow and dtypes.float32 not in (value.dtype, dtype):
        value = cast(value, dtypes.float32)
    return make("cast", (value,), None, dtype)


def widened(value: Expr) -> Expr:
    return cast(value, value.dtype.computed)


def compute(primitive: P.Elementwise, *args: Expr) -> Expr:
    """An elementwise primitive, on arguments of the one dtype that it computes in."""
    if primitive is P.mul and (one := const(1, args[0].dtype)) in args:
        return args[args[0] is one]
    if primitive is P.where and args[0] is TRUE:
        return args[1]
    if primitive.takes is P.Takes.COMPARED and all(
        arg.op == "value_of" and abs(arg.args[0].high) < 2**30 for arg in args
    ):
        args = tuple(cast(arg, dtypes.int32) for arg in args)  # twice the lanes, as in a causal mask
    return make(primitive, args, None, dtypes.bool if primitive.takes is P.Takes.COMPARED else args[-1].dtype)


def high_product(a: Expr, b: Expr) -> Expr:
    """The upper half of the unsigned product of two int64."""
    return make("high_product", (a, b), None, dtypes.int64)


def parameter(position: int, dtype: DType) -> Expr:
    """One of the two values that a user's combining function takes."""
    return make("parameter", (), position, dtype)


def reduce(combine: Any, over: Expr, body: Expr) -> Expr:
    """`combine` is an elementwise primitive, or a user's `Combiner`."""
    return make("reduce", (over, body), combine, body.dtype)


def running(combine: Any, over: Expr, body: Expr) -> Expr:
    """The combination of `body` up to and including the present value of `over`."""
    return make("running", (over, body), combine, body.dtype)


def dot(over: Expr, left: Expr, right: Expr, tf32: bool = False) -> Expr:
    """The sum of products. `left` does not depend on the kernel's last axis, nor `right` on the one before.

    With `tf32`, a device may round both to 11 significant bits first.
    """
    return make("dot", (over, left, right), tf32, left.dtype)


NEIGHBOURS = 4


def neighbour(dot: Expr, distance: int) -> Expr:
    """A matmul's result `distance` columns to the right. Its kernel stores only for every `NEIGHBOURS`-th column."""
    return make("neighbour", (dot,), distance, dot.dtype)


def previous(store: int, unit: Expr, initial: Expr) -> Expr:
    """In a recurrence, what store number `store` wrote for `unit` in the previous step, or `initial` in the first."""
    return make("previous", (ix.normal(unit), initial), store, initial.dtype)


def _rebuilt(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """`expr` with other arguments, simplified again."""
    if expr.op == "sum":
        return ix.linear(zip(args, expr.data[0]), expr.data[1])
    if expr.op == "digit":
        div, mod = expr.data
        return ix.modulo(ix.floordiv(args[0], div), mod) if mod else ix.floordiv(args[0], div)
    if expr.op in _BUILDERS:
        return _BUILDERS[expr.op](*args)
    return make(expr.op, args, expr.data, expr.dtype, expr.low, expr.high)


_BUILDERS: dict[str, Callable[..., Expr]] = {
    "times": ix.mul,
    "over": ix.floordiv,
    "modulo": ix.modulo,
    "least": ix.least,
    "below": below,
}


def rebound(expr: Expr, over: Expr | None) -> Expr:
    """Give a `reduce` or a `dot` its loop variable back, after a substitution has replaced that by an index."""
    if over is None or expr.op not in ("reduce", "dot"):
        return expr
    return make(expr.op, (over, *expr.args[1:]), expr.data, expr.dtype)


def substitute(
    roots: Iterable[Expr], replacements: dict[Expr, Expr], rewrite: Callable[[Expr], Expr] | None = None
) -> dict[Expr, Expr]:
    """Map each expression under `roots` to its new form. `rewrite` may then change each, arguments first."""
    new = dict(replacements)
    for expr in walk(roots, replacements):
        args = tuple([new[arg] for arg in expr.args])
        rebuilt = expr if args == expr.args else _rebuilt(expr, args)
        new[expr] = rewrite(rebuilt) if rewrite else rebuilt
    return new
