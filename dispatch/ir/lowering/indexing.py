"""Gathers and scatters. A scatter uses no atomics: one thread owns each element of the result, so its bits never vary.

There are three ways for an owner to find the indices that land on its elements. It may compare every index with its
own position, which suits a small scatter on a GPU. It may go through the indices in order, as a CPU always does. Or
the indices are sorted first, which makes the scatter a segmented reduction. A *turn* is a position along the index,
and a *line* is one set of indices along the scattered dimension.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from dispatch import primitives as P
from dispatch.dtypes import int32, int64
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import Form, Kernel, Store
from dispatch.ir.lowering import algorithms
from dispatch.ir.lowering.site import Site
from dispatch.ir.values import TRUE, below, both, cast, compute, const, load, widened
from dispatch.layout import Shape, ceil_div

# A GPU sort's cost, in comparisons of an output position with an index: a fixed part, and a part for each index.
_SORT_COST, _SORT_COST_EACH = 1 << 25, 256
# Taking the indices in order beats a sort if they are this few, or if this many lines have indices of their own.
_FEW_TURNS, _MANY_LINES = 512, 256


def around(shape: Shape, dim: int, outer: Expr, along: Expr, inner: Expr) -> list[tuple[Expr, Iterable[int]]]:
    return [(outer, range(dim)), (along, [dim]), (inner, range(dim + 1, len(shape)))]


def _split_at(site: Site, at: Expr) -> list[Expr]:
    (dim,), shape = site.call.attrs, site.call.result.shape
    return ix.unravel(at, [math.prod(shape[:dim]), site.size(shape[dim]), site.size(math.prod(shape[dim + 1 :]))])


def _read(site: Site, position: int, outer: Expr, along: Expr, inner: Expr) -> Expr:
    return site.read(position, *around(site.call.result.shape, site.call.attrs[0], outer, along, inner))


def _index(site: Site, outer: Expr, turn: Expr, inner: Expr) -> tuple[Expr, Expr]:
    """An index counted from the front, and whether it is in range."""
    index, length = _read(site, 1, outer, turn, inner), site.layout(0).shape[site.call.attrs[0]]
    bound, zero = values.value_of(site.size(length), index.dtype), const(0, index.dtype)
    index = compute(P.where, compute(P.lt, index, zero), compute(P.add, index, bound), index)
    return index, both(compute(P.le, zero, index), compute(P.lt, index, bound))


def gather_element(site: Site, at: Expr) -> Expr:
    outer, along, inner = _split_at(site, at)
    index, valid = _index(site, outer, along, inner)
    inside = compute(P.where, valid, index, const(0, index.dtype))  # a mask would keep a CPU from loading vectors
    return _read(site, 0, outer, ix.lookup(inside, site.layout(0).shape[site.call.attrs[0]]), inner)


def _plus(a: Expr, b: Expr) -> Expr:
    return cast(compute(P.add, widened(a), widened(b)), a.dtype)


def _lands(site: Site, outer: Expr, turn: Expr, inner: Expr, along: Expr) -> Expr:
    index, _ = _index(site, outer, turn, inner)
    return compute(P.eq, index, values.value_of(along, index.dtype))


def _source_if(site: Site, wanted: Expr, outer: Expr, turn: Expr, inner: Expr) -> Expr:
    """An element of the source, ready to be summed, or else zero."""
    source = widened(_read(site.where(wanted), 2, outer, turn, inner))
    return compute(P.where, wanted, source, const(0, source.dtype))


def scatter_element(site: Site, at: Expr) -> Expr:
    """One element of a scatter's result, with the loop over its few indices unrolled."""
    value, (outer, along, inner) = site.whole(at), _split_at(site, at)
    for turn in map(ix.as_index, range(site.layout(1).shape[site.call.attrs[0]])):
        source = _read(site, 2, outer, turn, inner)
        arrived = _plus(value, source) if site.call.primitive is P.scatter_add else source
        value = compute(P.where, _lands(site, outer, turn, inner, along), arrived, value)
    return value


def scatter(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    (dim,), index = site.call.attrs, site.layout(1)
    turns, lines = index.shape[dim], _index_lines(site)
    compares_cheaply = out.size * turns <= _SORT_COST + _SORT_COST_EACH * lines * turns
    if gpu and site.call.primitive is P.scatter_add and compares_cheaply:
        return [site.rows(out, turns, _by_comparing)]
    if gpu and turns > _FEW_TURNS and lines < _MANY_LINES:
        return _Sorted(site).kernels(out)
    return [site.map(out, site.whole), in_order(site, out, site.call.result.strides, gpu)]


def _index_lines(site: Site) -> int:
    """How many lines have indices of their own. A row that moves whole, as in an embedding, counts once."""
    (dim,), index = site.call.attrs, site.layout(1)
    inner = math.prod(index.shape[dim + 1 :])
    shared = all(n == 1 or not stride for n, stride in zip(index.shape[dim + 1 :], index.strides[dim + 1 :]))
    return math.prod(index.shape[:dim]) * (1 if shared else inner)


def _by_comparing(site: Site, at: Expr, turn: Expr) -> Expr:
    """One element of a `scatter_add`, as a reduction that compares every index with the element's position."""
    outer, along, inner = _split_at(site, at)
    arriving = _source_if(site, _lands(site, outer, ix.normal(turn), inner, along), outer, ix.normal(turn), inner)
    return compute(P.add, widened(site.whole(at)), values.reduce(P.add, turn, arriving))


def in_order(site: Site, out: Buffer, strides: Shape, gpu: bool) -> Kernel:
    """Scatters into `out`, which has these strides and already holds the first operand.

    A line's output positions are divided round-robin among threads, each of which scans all the indices in order.
    """
    (dim,), shape = site.call.attrs, site.call.result.shape
    owners = max(1, min(shape[dim], (1 << 16) // (out.size // shape[dim]))) if gpu else 1
    owner, outer = site.var("owner", owners), site.var("outer", math.prod(shape[:dim]))
    inner, turn = site.var("inner", math.prod(shape[dim + 1 :])), site.var("turn", site.layout(1).shape[dim])
    place = [ix.normal(x) for x in (outer, turn, inner)]
    index, valid = _index(site, *place)
    target = ix.lookup(index, shape[dim])
    mine = both(valid, below(ix.sub(ix.modulo(target, owner.args[0]), owner), 1))
    address = site.address(shape, strides, around(shape, dim, place[0], target, place[2]))
    value = _read(site.where(mine), 2, *place)
    if site.call.primitive is P.scatter_add:
        value = _plus(load(out, address, mine), value)
    return Kernel(Form.SERIAL, (owner, outer, inner), (Store(out, address, value, mine),), turn, amends=True)


class _Sorted:
    """Sorts the turns by their indices, so that the turns for one output position form a run of consecutive ranks."""

    def __init__(self, site: Site) -> None:
        (dim,), shape = site.call.attrs, site.call.result.shape
        self.site, self.places, self.turns = site, shape[dim], site.layout(1).shape[dim]
        self.outers, self.inners, self.lines = math.prod(shape[:dim]), math.prod(shape[dim + 1 :]), _index_lines(site)
        self.outer, self.inner = site.var("outer", self.outers), site.var("inner", self.inners)
        self.order = Buffer(int64, self.lines * self.turns)
        rows_share = self.lines == self.outers
        self.line = ix.ravel([self.outer] if rows_share else [self.outer, self.inner])

    def kernels(self, out: Buffer) -> list[Kernel]:
        site = self.site
        sorting = algorithms.merge_sort(self._key, self.lines, self.turns, self.order, site.size)
        if site.call.primitive is P.scatter:
            return [*sorting, site.map(out, site.whole), self._last_of_each_run(out)]
        # Ranks are summed in chunks of about half the root of their number, so that no run has a long loop.
        length = 1 << max(self.turns.bit_length() // 2 - 1, 0)
        starts = Buffer(int32 if self.turns < 2**31 else int64, self.lines * (self.places + 1))
        subtotals = Buffer(out.dtype.computed, self.outers * ceil_div(self.turns, length) * self.inners)
        return [
            *sorting,
            self._starts(starts),
            self._subtotals(subtotals, length),
            self._sums(out, starts, subtotals, length),
        ]

    def _key(self, line: Expr, turn: Expr, mask: Expr) -> Expr:
        outer, inner = ix.unravel(line, [self.outers, self.site.size(self.lines // self.outers)])
        return _index(self.site.where(mask), outer, turn, inner)[0]

    def _turn(self, line: Expr, rank: ix.Index, mask: Expr = TRUE) -> Expr:
        return ix.lookup(load(self.order, ix.add(ix.mul(line, self.site.size(self.turns)), rank), mask), self.turns)

    def _address(self, along: Expr, length: int) -> Expr:
        """An address in a row-major buffer shaped like the result, but with `length` along the scattered dimension."""
        size = self.site.size
        return ix.add(ix.mul(ix.add(ix.mul(self.outer, size(length)), along), size(self.inners)), self.inner)

    def _last_of_each_run(self, out: Buffer) -> Kernel:
        site, rank = self.site, self.site.var("rank", self.turns)
        place = ix.normal(self.outer), self._turn(self.line, rank), ix.normal(self.inner)
        (index, valid), has_next = _index(site, *place), below(ix.add(rank, 1), site.size(self.turns))
        following = self._key(self.line, self._turn(self.line, ix.add(rank, 1), has_next), has_next)
        wins = compute(P.where, has_next, both(valid, compute(P.ne, index, following)), valid)
        store = Store(out, self._address(ix.lookup(index, self.places), self.places), _read(site, 2, *place), wins)
        return Kernel(Form.MAP, (self.outer, rank, self.inner), (store,), amends=True)

    def _starts(self, starts: Buffer) -> Kernel:
        """The first rank of each place's run, and of one more place, where the last run ends."""
        line, place = self.site.var("line", self.lines), self.site.var("place", self.places + 1)

        def is_earlier(rank: Expr) -> Expr:
            exists = below(rank, self.site.size(self.turns))
            key = self._key(ix.normal(line), self._turn(ix.normal(line), rank, exists), exists)
            return both(exists, compute(P.lt, key, values.value_of(place, key.dtype)))

        start = values.value_of(algorithms.search(is_earlier, self.turns), starts.dtype)
        return Kernel(Form.MAP, (line, place), (Store(starts, ix.ravel((line, place)), start),))

    def _source(self, rank: Expr, wanted: Expr) -> Expr:
        turn = self._turn(self.line, rank, wanted)
        return _source_if(self.site, wanted, ix.normal(self.outer), turn, ix.normal(self.inner))

    def _subtotals(self, subtotals: Buffer, length: int) -> Kernel:
        chunk, member = self.site.var("chunk", ceil_div(self.turns, length)), self.site.var("member", length)
        axes, rank = (self.outer, chunk, self.inner), ix.ravel((chunk, member))
        total = values.reduce(P.add, member, self._source(rank, below(rank, self.site.size(self.turns))))
        return Kernel(Form.ROWS, axes, (Store(subtotals, ix.ravel(axes), total),), member)

    def _sums(self, out: Buffer, starts: Buffer, subtotals: Buffer, length: int) -> Kernel:
        """A run is a head of single ranks, whole chunks, and a tail. Each step adds one rank and one chunk."""
        site, count = self.site, ceil_div(self.turns, length)
        place, step, each = site.var("place", self.places), site.var("step", max(2 * length, count)), site.size(length)
        at = ix.add(ix.mul(self.line, site.size(self.places + 1)), place)
        start, end = (ix.lookup(load(starts, ix.add(at, n)), self.turns + 1) for n in (0, 1))
        first_chunk, last_chunk = ix.floordiv(ix.add(start, each, -1), each), ix.floordiv(end, each)
        chunks = ix.sub(last_chunk, ix.least(first_chunk, last_chunk))
        singles = ix.sub(ix.sub(end, start), ix.mul(chunks, each))
        in_head = below(ix.add(start, step), ix.mul(first_chunk, each))
        skipped = compute(P.where, in_head, const(0, int64), values.value_of(ix.mul(chunks, each)))
        single = self._source(ix.add(start, step, ix.lookup(skipped, self.turns + 1)), below(step, singles))
        chunk = load(subtotals, self._address(ix.add(first_chunk, step), count), below(step, chunks))
        axes = self.outer, place, self.inner
        total = _plus(site.whole(ix.ravel(axes)), values.reduce(P.add, step, compute(P.add, single, chunk)))
        return Kernel(Form.SERIAL, axes, (Store(out, ix.ravel(axes), total),), step, ix.greatest(singles, chunks))
