"""A bfloat16 matmul on AVX-512's `vdpbf16ps`, which adds two products to each float32 lane in one instruction.

Two neighbours along K share 32 bits. The matmul template is simply given operands of such pairs, as if they were
floats, and half of K. A pair that is adjacent in memory is loaded whole, and any other is put together in packing.
"""

from __future__ import annotations

from backends.codegen.writer import Unit
from dispatch import primitives as P
from dispatch.dtypes import bfloat16, float32
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr

PAIR = P.Elementwise("pair", "a b", P.Takes.FLOATS, None, "return as_float(as_uint(a) >> 16 | as_uint(b));")


def in_pairs(left: Expr, right: Expr, ks: list[Expr], unit: Unit) -> tuple[Expr, Expr, list[Expr]] | None:
    """The paired operands and the K loops. None unless both are widened from bfloat16 and a K extent is even."""
    k = next((k for k in reversed(ks) if ix.extent(k) % 2 == 0), None)
    if k is None or not all(x.op == "cast" and x.args[0].dtype is bfloat16 for x in (left, right)):
        return None
    half = ix.var(k.data, ix.extent(k) // 2)
    even, odd = (values.substitute([left, right], {k: ix.add(ix.mul(half, 2), n)}) for n in (0, 1))
    left, right = (_pair(even[x], odd[x], unit) for x in (left, right))
    return left, right, [half if other is k else other for other in ks]


def _pair(low: Expr, high: Expr, unit: Unit) -> Expr:
    first, second = low.args[0], high.args[0]
    if first.op == "load" and first.args[1] is values.TRUE:
        atoms, offset = ix.terms(first.args[0])
        if ix.terms(second.args[0]) == (atoms, offset + 1) and not any(n % 2 for n in (*atoms.values(), offset)):
            words = Buffer(float32, first.data.size // 2)
            unit.views[words] = f"((const float *){unit.buffers[first.data]})"
            return values.load(words, ix.linear([(atom, n // 2) for atom, n in atoms.items()], offset // 2))
    return values.compute(PAIR, low, high)
