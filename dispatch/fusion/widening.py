"""Holds a 16-bit temporary as float32, still rounded to 16 bits, where a CPU would go over it in short loops.

A C compiler gives a loop as many lanes as fit its narrowest type. Along a row of a small image there are too few
elements to fill the lanes, so the compiler shortens all the vectors, and pooling or a convolution's packing takes
several times as long.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from dispatch.dtypes import float32
from dispatch.fusion.tasks import Task
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr, walk
from dispatch.ir.kernel import Form, Kernel, Store

_SHORT = 32  # elements: one vector of 16-bit floats in AVX-512


def widen(tasks: Sequence[Task], fixed: Collection[Buffer]) -> None:
    """Change the tasks' kernels. The `fixed` buffers are seen from outside them, and keep their dtype."""
    kernels = [task.work for task in tasks if isinstance(task.work, Kernel)]
    rounded = _rounded(kernels, fixed)
    slow = [kernel for kernel in kernels if not rounded.isdisjoint(kernel.buffers) and _has_short_loops(kernel)]
    wide = {buffer: Buffer(float32, buffer.size) for kernel in slow for buffer in rounded.intersection(kernel.buffers)}
    for task in tasks:
        if isinstance(task.work, Kernel) and not wide.keys().isdisjoint(task.work.buffers):
            task.work = _on_wide_buffers(task.work, wide)


def _is_narrow(x: Buffer | Expr) -> bool:
    return x.dtype is not None and x.dtype.computed is not x.dtype


def _rounded(kernels: list[Kernel], fixed: Collection[Buffer]) -> set[Buffer]:
    """The 16-bit temporaries that hold only rounded results. Widening bits copied from elsewhere could alter a NaN."""
    stores = [store for kernel in kernels for store in kernel.stores if _is_narrow(store.buffer)]
    found = {store.buffer for store in stores if store.buffer not in fixed}
    copies = [(store.buffer, source) for store in stores for source in _copied(store.value)]
    while lost := {buffer for buffer, source in copies if buffer in found and source not in found}:
        found -= lost
    return found


def _copied(value: Expr) -> list[Buffer]:
    """The buffers whose bits may become this 16-bit value with no conversion."""
    converted = {x for x in walk([value]) if not _is_narrow(x)}
    return [x.data for x in walk([value], converted) if x.op == "load"]


def _has_short_loops(kernel: Kernel) -> bool:
    innermost = [*kernel.axes[-2 if kernel.form is Form.MATMUL else -1 :], *([kernel.inner] if kernel.inner else [])]
    return any(cut < _SHORT for variable in innermost for cut in ix.boundaries(kernel.roots, variable))


def _on_wide_buffers(kernel: Kernel, wide: dict[Buffer, Buffer]) -> Kernel:
    exact = set[Expr]()  # conversions to 16 bits that lose nothing

    def rewritten(x: Expr) -> Expr:
        if x.op == "load" and x.data in wide:
            x = values.cast(values.load(wide[x.data], *x.args), x.dtype)
            exact.add(x)
        return x.args[0].args[0] if x.op == "cast" and x.args[0] in exact else x

    def stored(store: Store) -> Store:
        if store.buffer not in wide:
            return store
        return store._replace(buffer=wide[store.buffer], value=rewritten(values.widened(store.value)))

    kernel = kernel.substituted({}, rewritten)
    return replace(kernel, stores=tuple(map(stored, kernel.stores)))
