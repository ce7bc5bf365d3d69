"""Sorting, searching and random numbers, written in the kernel IR."""

from __future__ import annotations

from collections.abc import Callable

from dispatch import primitives as P
from dispatch.dtypes import int32, int64
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import Form, Kernel, Store
from dispatch.ir.values import TRUE, below, both, cast, compute, const, load, value_of
from dispatch.layout import round_up

Key = Callable[[Expr, Expr, Expr], Expr]
"""From a row, a position in it and a mask to the value there."""

_FIRST_RUN = 64
_PHILOX_MULTIPLIERS = (0xD2E7470EE14C6C93, 0xCA5A826395121157)
_PHILOX_KEY_STEPS = (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)


def _precedes(a: Expr, b: Expr, a_is_earlier: Expr) -> Expr:
    """The stable order, with NaN last."""

    def less(x: Expr, y: Expr) -> Expr:
        return compute(P.bitwise_or, compute(P.lt, x, y), both(compute(P.eq, x, x), compute(P.ne, y, y)))

    return compute(P.where, a_is_earlier, compute(P.eq, less(b, a), const(False, TRUE.dtype)), less(a, b))


def merge_sort(key: Key, rows: int, length: int, out: Buffer, size: Callable[[int], ix.Index]) -> list[Kernel]:
    """A stable argsort. Each element is ranked in a short run by counting, then in each merge by binary search."""
    row, at, bound = ix.var("row", size(rows)), ix.var("at", size(length)), size(length)
    widths = [_FIRST_RUN << n for n in range(max((length - 1) // _FIRST_RUN, 0).bit_length())]
    orders = [*(Buffer(int64, out.size) for _ in widths), out]

    def place(position: ix.Index) -> Expr:
        return ix.add(ix.mul(row, bound), position)

    column, start = ix.var("column", _FIRST_RUN), ix.mul(ix.floordiv(at, _FIRST_RUN), _FIRST_RUN)
    other = ix.add(start, column)
    exists = below(other, bound)
    ahead = _precedes(key(ix.normal(row), other, exists), key(ix.normal(row), ix.normal(at), TRUE), below(other, at))
    rank = ix.lookup(values.reduce(P.add, column, cast(both(exists, ahead), int32)), _FIRST_RUN)
    counting = Kernel(Form.ROWS, (row, at), (Store(orders[0], place(ix.add(start, rank)), value_of(at)),), column)

    def merge(run: int, source: Buffer, merged: Buffer) -> Kernel:
        width, pair = size(run), size(2 * run)
        start = ix.mul(ix.floordiv(at, pair), pair)
        second = ix.floordiv(ix.modulo(at, pair), width)
        other_start = ix.add(start, ix.mul(ix.sub(1, second), width))
        mine = load(source, place(at))
        my_key = key(ix.normal(row), ix.lookup(mine, length), TRUE)

        def is_ahead(probe: Expr) -> Expr:
            exists = both(below(probe, width), below(ix.add(other_start, probe), bound))
            theirs = ix.lookup(load(source, place(ix.add(other_start, probe)), exists), length)
            return both(exists, _precedes(key(ix.normal(row), theirs, exists), my_key, below(ix.sub(second, 1), 1)))

        store = Store(merged, place(ix.add(start, ix.modulo(at, width), search(is_ahead, run))), mine)
        return Kernel(Form.MAP, (row, at), (store,))

    return [counting, *map(merge, widths, orders, orders[1:])]


def search(holds: Callable[[Expr], Expr], length: int) -> Expr:
    """Binary search for the length of the prefix on which `holds` is true. `holds` must be false from `length` on."""
    passed = ix.as_index(0)
    for bit in reversed(range(round_up(length.bit_length(), 8))):  # rounded up, so that eager searches share kernels
        probe = ix.add(passed, (1 << bit) - 1)
        passed = ix.lookup(compute(P.where, holds(probe), value_of(ix.add(probe, 1)), value_of(passed)), length + 1)
    return passed


def philox(seed: Expr, counter: Expr, block: Expr, out: Buffer) -> Kernel:
    """Philox4x64-10, as NumPy's: one iteration stores the eight 32-bit words of one counter."""

    def word(bits: int) -> Expr:
        return const(bits - (bits >> 63 << 64), int64)

    def xor(a: Expr, b: Expr, c: Expr) -> Expr:
        return compute(P.bitwise_xor, compute(P.bitwise_xor, a, b), c)

    first, second = map(word, _PHILOX_MULTIPLIERS)
    state, keys = [compute(P.add, counter, value_of(ix.add(block, 1))), word(0), word(0), word(0)], [seed, word(0)]
    for _ in range(10):
        state = [
            xor(values.high_product(second, state[2]), state[1], keys[0]),
            compute(P.mul, second, state[2]),
            xor(values.high_product(first, state[0]), state[3], keys[1]),
            compute(P.mul, first, state[0]),
        ]
        keys = [compute(P.add, key, word(step)) for key, step in zip(keys, _PHILOX_KEY_STEPS)]
    halves = [half for bits in state for half in (bits, compute(P.shift_right, bits, word(32)))]
    stores = (Store(out, ix.add(ix.mul(block, 8), n), cast(half, int32)) for n, half in enumerate(halves))
    return Kernel(Form.MAP, (block,), tuple(stores))
