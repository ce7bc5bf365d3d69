"""Cuts a long reduction or matmul in two kernels: partial results, then their combination.

That keeps a device busy when there are few outputs, and keeps every chain of additions short.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from dispatch import primitives as P
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import Form, Kernel, Store, Target
from dispatch.layout import ceil_div, round_up

_LONGEST_CHAIN = 2048
_SHORTEST_TILED = 128  # the shortest chunk of a GPU matmul's inner dimension, if there is a choice
_VECTOR = 8  # the most elements that a GPU loads at once, which a chunk must not cut


def chunk_length(kernel: Kernel, target: Target) -> int | None:
    """How much of the inner loop each part should take, or None if the kernel is best left whole."""
    if kernel.form is Form.MATMUL:
        return None if target.routine_for(kernel) else _matmul_chunk(kernel, target)
    if kernel.form is Form.ROWS and any(step.reductions for step in kernel.passes):
        return _reduction_chunk(kernel, target)
    return None


def _matmul_chunk(kernel: Kernel, target: Target) -> int | None:
    length, (*lead, m, n) = kernel.columns, map(ix.extent, kernel.axes)
    if not target.gpu:
        if target.units > 1 and 512 <= length <= _LONGEST_CHAIN and kernel.rows <= 8 * length:
            return 256  # a small result: each core takes the rows that it has just produced
        return _LONGEST_CHAIN // 2 if length > _LONGEST_CHAIN else None
    tiles = math.prod(lead) * ceil_div(m, 32) * ceil_div(n, 32)
    if length >= 2048 and 16 <= tiles < 8 * target.units:
        tiles_each = 16  # many short blocks, so that no straggler leaves the other multiprocessors idle
    elif length >= max(1024, 4096 * tiles // target.units * 2) and tiles < target.units:
        tiles_each = 2
    else:
        return 4 * _LONGEST_CHAIN if length > 8 * _LONGEST_CHAIN else None
    return min(max(_SHORTEST_TILED, length * tiles // (tiles_each * target.units)), 2 * _LONGEST_CHAIN)


def _reduction_chunk(kernel: Kernel, target: Target) -> int | None:
    length = kernel.columns
    if not target.gpu:
        longest = _LONGEST_CHAIN if kernel.across else _LONGEST_CHAIN * 32  # otherwise vector lanes share the chain
        return longest // 2 if length > longest else None
    groups, per_group = (ceil_div(kernel.rows, 8), 1024) if kernel.across else (kernel.rows, 4096)
    if length > per_group * (1 if groups < target.units else 4 if groups < 4 * target.units else 16):
        return min(max(per_group // 4, length * groups // (4 * target.units)), per_group * 8)
    return None


def split(kernel: Kernel, target: Target, size: Callable[[int], ix.Index] = int) -> list[Kernel]:
    """The kernel itself, or the kernels to run in its place."""
    wanted = chunk_length(kernel, target)
    if wanted is None or kernel.inner is None or kernel.amends or (kernel.form is Form.ROWS and len(kernel.passes) > 1):
        return [kernel]
    old = kernel.inner
    is_tiled = target.gpu and kernel.form is Form.MATMUL
    wanted = round_up(wanted, _VECTOR) if is_tiled else wanted
    chunk = _even_chunk(kernel, old, wanted, math.gcd(kernel.columns, _VECTOR) if is_tiled else 1)
    axes = _in_result_order(kernel) if is_tiled else kernel.axes
    count = ceil_div(kernel.columns, chunk or wanted)
    part, inner = ix.var(f"part{len(kernel.axes)}", size(count)), ix.var(old.data, size(chunk or wanted))
    start = ix.mul(part, inner.args[0])
    limit = None if chunk else ix.least(inner.args[0], ix.sub(old.args[0], start))

    totals = [expr for expr in kernel.exprs if expr.op in ("reduce", "dot")]
    partials = [Buffer(total.dtype, count * kernel.rows) for total in totals]
    stores = [Store(buffer, ix.ravel((part, *axes)), total) for buffer, total in zip(partials, totals)]
    stores += [store for store in kernel.stores if store not in kernel.outer_stores]

    first = Kernel(kernel.form, (part, *kernel.axes), tuple(stores), inner).substituted(
        {old: ix.add(start, inner)}, lambda expr: values.rebound(expr, inner)
    )
    column = ix.var("column", size(count))
    combined = {
        total: values.reduce(
            P.add if total.op == "dot" else total.data, column, values.load(buffer, ix.ravel((column, *axes)))
        )
        for buffer, total in zip(partials, totals)
    }
    second = Kernel(Form.ROWS, axes, tuple(kernel.outer_stores), column).substituted(combined)
    return [replace(first, limit=limit), *split(second, target, size)]


def _in_result_order(matmul: Kernel) -> tuple[Expr, ...]:
    *batch, m, n = matmul.axes
    return (*batch, n, m) if all(ix.stride(store.address, m) == 1 for store in matmul.stores) else matmul.axes


def _even_chunk(kernel: Kernel, inner: Expr, wanted: int, granule: int) -> int | None:
    """A divisor of the loop's length near `wanted`, aligned with its digits so that no division is left in the loop."""
    if ix.constant(inner.args[0]) is None:
        return None
    cuts = ix.boundaries(kernel.roots, inner)
    chunks = [
        chunk
        for chunk in range(wanted // 3, min(wanted * 2, kernel.columns // 2) + 1)
        if kernel.columns % chunk == chunk % granule == 0 and all(chunk % cut == 0 or cut % chunk == 0 for cut in cuts)
    ]
    return min(chunks, key=lambda x: (granule > 1 and x < _SHORTEST_TILED, abs(math.log(x / wanted))), default=None)
