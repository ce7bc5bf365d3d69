"""Kernels: what to store, for every value of some loop variables.

A kernel is a list of stores, whose addresses and values are expressions of its parallel `axes` and of at most one
`inner` variable, over which it reduces. It has no statements and no schedule. Fusion is substitution in those
expressions, and the generator chooses the loops, tiles and threads from the kernel's `Form`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from dispatch import dtypes
from dispatch.ir import index as ix
from dispatch.ir.expr import Buffer, Expr, walk
from dispatch.ir.values import TRUE, load, substitute
from dispatch.primitives import Call

FAULT = Buffer(dtypes.int32, 1)
"""The sticky word where a kernel reports a bad index or a zero divisor."""

ROW_GROUP = "row_group"
"""In a stage of a row chain, the variable that says which rows the block has."""


@dataclass(frozen=True)
class Target:
    """What the planner knows of a device."""

    gpu: bool  # many slow threads, as opposed to a few with vector registers
    units: int  # cores or multiprocessors
    packs: bool  # whether launches cost enough that independent kernels should share one
    most_buffers: int = 120  # that one launch may take
    routine_for: Callable[[Kernel], str | None] = lambda kernel: None
    """Names the vendor's routine that runs a kernel in place of generated code. Such a kernel is left as it is."""
    leaves: Callable[[Call], bool] = lambda call: False
    """Whether a plan leaves a call to the eager backend, whose library does it faster than a generated kernel."""
    widens: bool = False  # whether 16-bit temporaries may take twice the memory, to be faster


class Store(NamedTuple):
    buffer: Buffer
    address: Expr
    value: Expr
    mask: Expr = TRUE
    atomic: Any = None  # the elementwise primitive that combines the value with the element, in one step
    label: str | None = None  # print the value after this, instead of storing it

    def through(self, new: dict[Expr, Expr]) -> Store:
        return self._replace(address=new[self.address], value=new[self.value], mask=new[self.mask])


def roots_of(stores: Iterable[Store]) -> list[Expr]:
    return [expr for store in stores for expr in (store.value, store.address, store.mask)]


class Form(Enum):
    MAP = "elementwise"  # no inner loop
    ROWS = "reduce"  # `reduce` expressions over `inner`, and stores that depend on it, in any order
    SERIAL = "serial"  # like ROWS, but `inner` runs in order, as `running` totals and repeated indices need
    MATMUL = "matmul"  # one `dot` over `inner`; the last two axes are the matrix's
    PRODUCT = MATMUL  # the released name, which users' fusion providers may use
    ATTENTION = "attention"  # a `dot` over `inner`, whose left operand is made from other dots; the axes are a matmul's
    RECURRENT = "recurrence"  # `inner` runs in order, and a step reads what the `previous` one stored at any unit

    @property
    def is_template(self) -> bool:
        """Whether its kernels are whole layers, which nothing fuses with."""
        return self in (Form.ATTENTION, Form.RECURRENT)


class Clock(NamedTuple):
    """Makes a launch repeat `ticks` times. Its pointer to `buffer` advances each time, to the step's number."""

    buffer: Buffer
    ticks: int


class Pass(NamedTuple):
    """One loop over the inner variable."""

    reductions: list[Expr]
    stores: list[Store]


@dataclass(frozen=True, eq=False)
class Kernel:
    """The iterations of `axes` are independent. `limit` ends the inner loop early, and may depend on data or be 0."""

    form: Form
    axes: tuple[Expr, ...]
    stores: tuple[Store, ...]
    inner: Expr | None = None
    limit: Expr | None = None
    amends: bool = False  # whether it overwrites parts of a buffer that earlier kernels wrote, as a scatter does
    guarded: frozenset[Buffer] = frozenset()  # state, which must not be written while a fault is pending
    row_groups: int = 0  # for a stage of a row chain, how many blocks run it, each for its own `ROW_GROUP`
    follows: bool = False  # whether it is such a stage, and runs after the kernel before it in its launch
    clock: Clock | None = None

    @classmethod
    def of_copy(cls, source: Buffer, destination: Buffer) -> Kernel:
        i = ix.var("i", source.size)
        return cls(Form.MAP, (i,), (Store(destination, ix.normal(i), load(source, ix.normal(i))),))

    @property
    def packing_key(self) -> str:
        """Only kernels that agree in this may share a launch.

        Attention or a recurrence takes so many registers and so much shared memory that other kernels would lose
        occupancy, and a launch that repeats would repeat them too.
        """
        return self.form.value if self.form.is_template else f"{self.clock.ticks} ticks" if self.clock else ""

    @property
    def roots(self) -> list[Expr]:
        return roots_of(self.stores) + ([] if self.limit is None else [self.limit])

    @cached_property
    def exprs(self) -> list[Expr]:
        return walk(self.roots)

    @cached_property
    def loads(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "load"]

    @cached_property
    def dot(self) -> Expr:
        """A matmul's one sum of products."""
        return next(expr for expr in self.exprs if expr.op == "dot")

    @property
    def tf32(self) -> bool:
        """Whether a matmul may round its operands to TF32."""
        return bool(self.dot.data)

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.data for load in self.loads))

    @cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    @property
    def accesses(self) -> list[tuple[Buffer, Expr]]:
        """The buffer and the address of each load and store."""
        return [(load.data, load.args[0]) for load in self.loads] + [store[:2] for store in self.stores]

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
        """The inner loops in order. Each reduction or store is in the first loop after the reductions that it needs."""
        waits: dict[Expr, int] = {}
        passes: dict[int, Pass] = {}
        for expr in self.exprs:
            waits[expr] = max([waits[arg] for arg in expr.args], default=0)
            if expr.op == "reduce":
                passes.setdefault(waits[expr], Pass([], [])).reductions.append(expr)
                waits[expr] += 1
        for store in self.stores:
            if store not in self.outer_stores:
                passes.setdefault(max(map(waits.__getitem__, roots_of([store]))), Pass([], [])).stores.append(store)
        finished = {expr for expr in waits if expr.op == "reduce"}
        for step in passes.values() if self.form is Form.SERIAL else ():  # each pass makes the running totals it needs
            inside = walk([total.args[1] for total in step.reductions] + roots_of(step.stores), finished)
            step.reductions[:0] = [expr for expr in inside if expr.op == "running"]
        return [passes[level] for level in sorted(passes)]

    @cached_property
    def outer_stores(self) -> list[Store]:
        """The stores that come after the inner loops."""
        if self.form is Form.SERIAL and self.amends and any(buffer in self.writes for buffer in self.reads):
            return []  # each iteration adds to what the previous iteration stored
        inner = frozenset() if self.inner is None else self.inner.free
        return [store for store in self.stores if all(inner.isdisjoint(root.free) for root in roots_of([store]))]

    @cached_property
    def across(self) -> bool:
        """Whether the inner loops' accesses are mostly contiguous along the last axis, as in a sum down columns.

        Sliding windows lie along both, and count as across, since the rows are long and the windows short.
        """
        return self.inner is not None and 3 * self.traffic_along(self.axes[-1]) > 2 * self.traffic_along(self.inner)

    def traffic_along(self, variable: Expr) -> int:
        """The inner loops' loads and stores that step through neighbouring elements with `variable`.

        Each access is weighted by its buffer's size, so that small per-row operands do not decide the total.
        """
        inside = [(buffer, at) for buffer, at in self.accesses if self.inner is None or self.inner.free & at.free]
        return sum(buffer.size for buffer, place in inside if ix.stride(place, variable) in (1, 2))

    def substituted(self, replacements: dict[Expr, Expr], rewrite: Callable[[Expr], Expr] | None = None) -> Kernel:
        new = substitute(self.roots, replacements, rewrite)
        stores = tuple(store.through(new) for store in self.stores)
        return replace(self, stores=stores, limit=None if self.limit is None else new[self.limit])
