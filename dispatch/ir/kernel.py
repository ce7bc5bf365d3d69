"""Kernels: what to store, for every value of some loop variables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from dispatch import dtypes
from dispatch.ir import index as ix
from dispatch.ir.expr import Buffer, Expr, walk
from dispatch.ir.values import TRUE, substitute

FAULT = Buffer(dtypes.int32, 1)
"""The sticky word where a kernel reports a bad index or a zero divisor."""


@dataclass(frozen=True)
class Target:
    """What the planner knows of a device."""

    gpu: bool  # many slow threads, as opposed to a few with vector registers
    units: int  # cores or multiprocessors
    packs: bool  # whether launches cost enough that independent kernels should share one
    most_buffers: int = 120


class Store(NamedTuple):
    buffer: Buffer
    address: Expr
    value: Expr
    mask: Expr = TRUE


def roots_of(stores: Iterable[Store]) -> list[Expr]:
    return [expr for store in stores for expr in (store.value, store.address, store.mask)]


class Form(Enum):
    MAP = "elementwise"  # no inner loop
    ROWS = "reduce"  # `reduce` expressions over `inner`, and stores that depend on it, in any order
    SERIAL = "serial"  # every store happens for each value of `inner`, in order
    PRODUCT = "matmul"  # one `dot` over `inner`; the last two axes are the matrix's


class Pass(NamedTuple):
    """One loop over the inner variable."""

    reductions: list[Expr]
    stores: list[Store]


@dataclass(frozen=True, eq=False)
class Kernel:
    """The iterations of `axes` are independent. `limit` ends the inner loop early."""

    form: Form
    axes: tuple[Expr, ...]
    stores: tuple[Store, ...]
    inner: Expr | None = None
    limit: Expr | None = None
    amends: bool = False  # it overwrites part of what earlier kernels stored in its buffer
    guarded: frozenset[Buffer] = frozenset()  # state, which must not be written while a fault is pending

    @property
    def roots(self) -> list[Expr]:
        return roots_of(self.stores) + ([] if self.limit is None else [self.limit])

    @cached_property
    def exprs(self) -> list[Expr]:
        return list(walk(self.roots))

    @cached_property
    def loads(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "load"]

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.data for load in self.loads))

    @cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys([*self.writes, *self.reads, *([FAULT] if self.guarded else [])]))

    @property
    def rows(self) -> int:
        return math.prod(map(ix.extent, self.axes))

    @property
    def columns(self) -> int:
        return 1 if self.inner is None else ix.extent(self.inner)

    @cached_property
    def passes(self) -> list[Pass]:
        """The inner loops, each doing all that the reductions of the earlier ones allow."""
        waits: dict[Expr, int] = {}
        passes: dict[int, Pass] = {}
        for expr in self.exprs:
            waits[expr] = max([waits[arg] for arg in expr.args], default=0)
            if expr.op in ("reduce", "running_sum"):
                passes.setdefault(waits[expr], Pass([], [])).reductions.append(expr)
                waits[expr] += expr.op == "reduce"
        for store in self.stores:
            if store not in self.outer_stores:
                passes.setdefault(waits[store.value], Pass([], [])).stores.append(store)
        return [passes[level] for level in sorted(passes)]

    @cached_property
    def outer_stores(self) -> list[Store]:
        """The stores that come after the inner loops."""
        if self.form is Form.SERIAL:
            return []
        return [store for store in self.stores if self.inner is None or not self.inner.free & store.address.free]

    def contiguous_along(self, variable: Expr) -> int:
        """How many of the inner loops' loads and stores step through neighbouring elements with `variable`."""
        places = [load.args[0] for load in self.loads] + [store.address for store in self.stores]
        inside = [place for place in places if self.inner is None or self.inner.free & place.free]
        return sum(ix.stride(place, variable) in (1, 2) for place in inside)

    def substituted(self, replacements: dict[Expr, Expr], rewrite: Callable[[Expr], Expr] | None = None) -> Kernel:
        new = substitute(self.roots, replacements, rewrite)
        stores = tuple(Store(s.buffer, new[s.address], new[s.value], new[s.mask]) for s in self.stores)
        return replace(self, stores=stores, limit=None if self.limit is None else new[self.limit])
