"""Attention and its three gradients, each as one kernel that never stores the weights, as in FlashAttention.

Each is a `dot` over the columns, whose left operand is computed from other dots. For the output and
the query's gradient the rows are queries and the columns keys, and for the other two gradients it is the reverse. So
every result has one owner, and nothing needs atomics.
"""

from __future__ import annotations

import math
from functools import reduce

from dispatch import dtypes
from dispatch import primitives as P
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import Form, Kernel, Store
from dispatch.ir.lowering.site import Site
from dispatch.ir.values import below, compute, const, widened
from dispatch.primitives.templates import HASH_FACTORS, HASH_SHIFT, AttentionSettings, least_kept

_QUERY, _KEY, _VALUE, _COTANGENT, _SHIFT, _INVERSE, _DELTA = range(7)


class _Scores:
    """The loops of one kernel, and what is known of query `i` and key `j` in them."""

    def __init__(self, site: Site, rows_are_keys: bool) -> None:
        (*lead, queries, width), (*_, keys, channels) = site.layout(_QUERY).shape, site.layout(_VALUE).shape
        self.site, self.rows_are_keys, self.rank, self.dtype = site, rows_are_keys, len(lead), site.call.result.dtype
        self.settings: AttentionSettings = site.call.attrs[0]
        rows, columns = (keys, queries) if rows_are_keys else (queries, keys)
        self.batch = site.var("batch", math.prod(lead))
        self.row, self.column = site.var("m", rows), site.var("n", columns)
        self.feature, self.channel = ix.var("feature", width), ix.var("channel", channels)
        if rows_are_keys:  # counted from the end, so that a causal row still sees only the first columns
            self.j, self.i = (ix.sub(x.args[0], ix.add(x, 1)) for x in (self.row, self.column))
        else:
            self.i, self.j = ix.normal(self.row), ix.normal(self.column)
        self.query, self.key = self.read(_QUERY, self.i, self.feature), self.read(_KEY, self.j, self.feature)
        self.value = self.read(_VALUE, self.j, self.channel)

    def read(self, position: int, *coordinates: Expr) -> Expr:
        own = [(ix.normal(x), [dim]) for dim, x in enumerate(coordinates, self.rank)]
        return widened(self.site.read(position, (ix.normal(self.batch), range(self.rank)), *own))

    def number(self, value: float) -> Expr:
        return const(value, self.dtype)

    def dot(self, over: Expr, left: Expr, right: Expr) -> Expr:
        return values.dot(over, left, right, self.site.tf32)

    def pairwise(self, over: Expr, of_query: Expr, of_key: Expr) -> Expr:
        return self.dot(over, of_key, of_query) if self.rows_are_keys else self.dot(over, of_query, of_key)

    def score(self) -> Expr:
        settings, forbidden = self.settings, self.number(-math.inf)
        score = compute(P.mul, self.pairwise(self.feature, self.query, self.key), self.number(settings.scale))
        if settings.is_causal:
            score = compute(P.where, below(self.j, ix.add(self.i, 1)), score, forbidden)
        if not settings.has_mask:
            return score
        mask = self.read(-3 if settings.dropout else -1, self.i, self.j)
        if mask.dtype is dtypes.bool:
            return compute(P.where, mask, score, forbidden)
        return compute(P.add, score, values.cast(mask, self.dtype))

    def dropped(self, value: Expr) -> Expr:
        if not (p := self.settings.dropout):
            return value
        first, second, shift, least = (const(n, dtypes.int32) for n in (*HASH_FACTORS, HASH_SHIFT, least_kept(p)))
        bits = compute(P.mul, compute(P.bitwise_xor, self.read(-2, self.i), self.read(-1, self.j)), first)
        bits = compute(P.mul, compute(P.bitwise_xor, bits, compute(P.shift_right, bits, shift)), second)
        factor = compute(P.where, compute(P.le, least, bits), self.number(1 / (1 - p)), self.number(0))
        return compute(P.mul, value, factor)

    def kernel(self, last_axis: Expr, stores: list[Store]) -> Kernel:
        rows, columns = self.row.args[0], self.column.args[0]
        seen = ix.add(self.row, 1, ix.sub(columns, rows) if self.rows_are_keys else 0)
        limit = ix.least(columns, seen) if self.settings.is_causal else None
        return Kernel(Form.ATTENTION, (self.batch, self.row, last_axis), tuple(stores), self.column, limit)


def attention(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    at = _Scores(site, rows_are_keys=False)
    score, zero = at.score(), at.number(0)
    peak = values.reduce(P.maximum, at.column, score)
    shift = compute(P.where, compute(P.eq, peak, at.number(-math.inf)), zero, peak)
    weight = compute(P.exp, compute(P.sub, score, shift))
    total = values.reduce(P.add, at.column, weight)
    inverse = compute(P.div, at.number(1), total)
    if at.settings.has_mask:  # a query with no key allowed gets zeros
        inverse = compute(P.where, compute(P.eq, total, zero), zero, inverse)
    output = compute(P.mul, at.dot(at.column, at.dropped(weight), at.value), inverse)
    query, queries = ix.ravel((at.batch, at.row)), ix.mul(at.batch.args[0], at.row.args[0])
    stores = [Store(out, ix.ravel((at.batch, at.row, at.channel)), output)]
    for n, value in enumerate((shift, inverse), ix.extent(at.channel)):
        stores.append(Store(out, ix.add(ix.mul(queries, n), query), value))
    return [at.kernel(at.channel, stores)]


def attention_gradient(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    position = site.call.attrs[1]
    at = _Scores(site, rows_are_keys=position != _QUERY)
    shift, inverse, delta = (at.read(n, at.i) for n in (_SHIFT, _INVERSE, _DELTA))
    weight = compute(P.mul, compute(P.exp, compute(P.sub, at.score(), shift)), inverse)
    cotangent = at.read(_COTANGENT, at.i, at.channel)
    if position == _VALUE:
        axis, total = at.channel, at.dot(at.column, at.dropped(weight), cotangent)
    else:
        slope = compute(P.sub, at.dropped(at.pairwise(at.channel, cotangent, at.value)), delta)
        of_score = reduce(lambda a, b: compute(P.mul, a, b), [weight, slope, at.number(at.settings.scale)])
        axis, total = at.feature, at.dot(at.column, of_score, at.key if position == _QUERY else at.query)
    address = ix.add(
        ix.mul(ix.add(ix.mul(at.batch, at.row.args[0]), at.i if position == _QUERY else at.j), axis.args[0]), axis
    )
    return [at.kernel(axis, [Store(out, address, total)])]
