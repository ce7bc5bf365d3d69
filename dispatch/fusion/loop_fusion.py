"""Loop fusion: makes one kernel of two, if the second reads each element just where the first computes it.

One kernel keeps its loops, and the other's loop variables are solved for in terms of those, so that the address of a
load equals that of the store. The load is then replaced by the stored value. This gives a matmul its epilogue, and
joins the passes of a softmax. `grouping` chooses the pairs to try.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dispatch.ir import index as ix
from dispatch.ir.expr import Buffer, Expr, walk
from dispatch.ir.kernel import FAULT, Form, Kernel, Store
from dispatch.ir.values import TRUE

_MOST_EXPRESSIONS = 600
_MOST_BUFFERS = 48


def merged(first: Kernel, second: Kernel) -> Kernel | None:
    """One kernel that stores all that the two do, or None if their loops cannot be matched."""
    if first.form is not second.form and Form.MAP not in (first.form, second.form):
        return None
    if not (_mergeable(first) and _mergeable(second)) or len(first.exprs) + len(second.exprs) > _MOST_EXPRESSIONS:
        return None
    if len({*first.buffers, *second.buffers}) > _MOST_BUFFERS:
        return None
    stored = {store.buffer: store for store in first.stores}
    shared = [load for load in second.loads if load.data in stored]
    if second.form is Form.MATMUL:
        factors = set(walk(expr for expr in second.exprs if expr.op == "dot"))
        if any(load in factors for load in shared):
            return None
    for host, producer, consumer in _alignments(first, second, shared, stored):
        ready = {(store.buffer, store.address): store.value for store in producer.stores}

        def forward(expr: Expr, ready: dict[tuple[Buffer, Expr], Expr] = ready) -> Expr:
            return ready.get((expr.data, expr.args[0]), expr) if expr.op == "load" and expr.args[1] is TRUE else expr

        consumer = consumer.substituted({}, forward) if shared else consumer
        if not any(buffer in stored for buffer in consumer.reads):
            return replace(host, stores=producer.stores + consumer.stores)
    return None


def _mergeable(kernel: Kernel) -> bool:
    """Each iteration must store to a place of its own that does not depend on data."""
    if kernel.form is Form.SERIAL or kernel.form.is_template or kernel.amends or FAULT in kernel.writes:
        return False
    return not any(expr.op == "lookup" for expr in walk(store.address for store in kernel.stores))


def _alignments(
    first: Kernel, second: Kernel, shared: list[Expr], stored: dict[Buffer, Store]
) -> Iterator[tuple[Kernel, Kernel, Kernel]]:
    """Ways to put two kernels in one loop nest, as (the kernel that keeps its loops, the producer, the consumer)."""
    if first.form is second.form is not Form.MATMUL and (first.axes, first.inner) == (second.axes, second.inner):
        yield first, first, second
    if second.form is Form.MAP:
        for load in [load for load in shared if load.data.size == second.rows][:2]:
            address = stored[load.data].address
            solution = ix.solve(load.args[0], second.axes, address) if _covers(first, address, load.data) else None
            if solution is not None:
                yield first, first, second.substituted(solution)
        if first.form is Form.ROWS and len(second.axes) == 1 and second.rows == first.rows * first.columns and shared:
            for position in _positions(first):
                yield first, first, second.substituted({second.axes[0]: position})
    elif first.form is Form.MAP and shared and shared[0].data.size == first.rows:
        address, wanted = stored[shared[0].data].address, shared[0].args[0]
        if _covers(second, wanted, shared[0].data) and (solution := ix.solve(address, first.axes, wanted)) is not None:
            yield second, first.substituted(solution), second


def _covers(kernel: Kernel, address: Expr, buffer: Buffer) -> bool:
    """Whether `address` visits each place of the buffer once, as the kernel runs through its axes or all its loops."""
    loops = kernel.axes
    if kernel.form is Form.ROWS and kernel.inner is not None and kernel.inner.free & address.free:
        loops += (kernel.inner,)
    return address.high + 1 == buffer.size and ix.solve(address, loops, address) is not None


def _positions(kernel: Kernel) -> list[Expr]:
    """The ways in which a kernel's rows and columns may run through a whole tensor."""
    assert kernel.inner is not None
    loops = (*kernel.axes, kernel.inner)
    places = [ix.ravel(loops), *(load.args[0] for load in kernel.loads)]
    return [place for place in dict.fromkeys(places) if ix.solve(place, loops, place) is not None]
