"""Lowering: what each primitive means in the kernel IR.

A pointwise primitive gives `element`, the expression for its result at one position, which a consumer can inline.
Short reductions and thin matmuls count as pointwise, with their loop unrolled. Any other primitive gives whole
`kernels`. Both read their operands through a `Site`, which hides whether one is a buffer or an inlined expression.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from dispatch import dtypes
from dispatch import primitives as P
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import FAULT, Form, Kernel, Store
from dispatch.ir.lowering import algorithms, attention, indexing, recurrence
from dispatch.ir.lowering.site import Site
from dispatch.ir.programs.program import Program
from dispatch.ir.values import TRUE, below, both, cast, compute, const, widened
from dispatch.layout import Layout, Shape
from dispatch.primitives import recurrence as cells
from dispatch.primitives import templates

_UNROLLED = 9  # the longest reduction written out as an expression; enough for a 3 x 3 pooling window
_THIN = 4  # the same for a matmul's inner dimension, and for a scatter's
_MOSTLY_PADDING = 16


def has_work(call: P.Call) -> bool:
    """A check's result is always empty, so it is its operand that counts."""
    return bool((call.layout(0) if call.primitive in P.FAULTS else call.result).size)


def is_pointwise(call: P.Call) -> bool:
    """Whether each element of the result is a short expression, which `element` gives."""
    primitive = call.primitive
    if isinstance(primitive, P.Reduction):
        return _reduced_length(call) <= _UNROLLED
    if primitive is P.matmul:
        return call.layout(0).shape[-1] <= _THIN
    if primitive in (P.scatter, P.scatter_add):
        return call.layout(1).shape[call.attrs[0]] <= _THIN
    return isinstance(primitive, P.Elementwise) or primitive in _ELEMENTS


def element(site: Site, at: Expr) -> Expr:
    """The result's element at a row-major position."""
    primitive = site.call.primitive
    if isinstance(primitive, P.Elementwise):
        value = _elementwise(site, at)
    elif isinstance(primitive, P.Reduction):
        value = _reduction(site, at, None)
    else:
        value = _ELEMENTS[primitive](site, at)
    return cast(value, site.call.result.dtype)


def kernels(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    """Kernels that, run in order, store the result in `out`."""
    call, primitive = site.call, site.call.primitive
    if isinstance(primitive, Program):
        return primitive.kernels(list(site.sources), out)
    if primitive in P.FAULTS:
        return [_check(site)]
    if primitive is P.pad and not gpu and site.size.fixed and out.size > _MOSTLY_PADDING * (site.layout(0).size + 512):
        return _sparse_pad(site, out)
    if is_pointwise(call) and (
        site.size.fixed or (primitive not in _KERNELS and not isinstance(primitive, P.Reduction))
    ):
        return [site.map(out, lambda at: element(site, at))]
    if isinstance(primitive, P.Reduction):
        return [site.rows(out, _reduced_length(call), _reduction)]
    return _KERNELS[primitive](site, out, gpu)


def _combined(combine: P.Elementwise, term: Callable[[Expr], Expr], length: int, over: Expr | None) -> Expr:
    """A reduction over the loop variable `over`, or fully unrolled if `over` is None."""
    if over is not None:
        return values.reduce(combine, over, term(ix.normal(over)))
    if length == 0:
        dtype = term(ix.as_index(0)).dtype
        return const(P.identity(combine, dtype), dtype)
    return reduce(lambda a, b: compute(combine, a, b), [term(ix.as_index(k)) for k in range(length)])


def _elementwise(site: Site, at: Expr) -> Expr:
    primitive, shape = site.call.primitive, site.call.result.shape
    assert isinstance(primitive, P.Elementwise)
    args = [site.read(position, (at, range(len(shape))), shape=shape) for position in range(len(site.sources))]
    return compute(primitive, *(args if primitive is P.where else map(widened, args)))


def _reduced_length(call: P.Call) -> int:
    return math.prod(call.layout(0).shape[dim] for dim in call.attrs[0])


def _reduction(site: Site, row: Expr, column: Expr | None) -> Expr:
    primitive, (dims,), length = site.call.primitive, site.call.attrs, _reduced_length(site.call)
    assert isinstance(primitive, P.Reduction)
    kept = [dim for dim in range(site.call.result.ndim) if dim not in dims]

    def term(position: Expr) -> Expr:
        value = site.read(0, (row, kept), (position, dims))
        if primitive is not P.first_true:
            return cast(value, site.call.result.dtype.computed)
        dtype = dtypes.int32 if length < 2**31 else dtypes.int64
        return compute(P.where, value, values.value_of(position, dtype), values.value_of(site.size(length - 1), dtype))

    return _combined(primitive.combine, term, length, column)


def _factors(site: Site, batch: Expr, m: Expr, n: Expr, k: Expr) -> tuple[Expr, Expr]:
    *lead, rows, columns = site.call.result.shape
    depth, last = site.layout(0).shape[-1], len(lead)
    left = site.read(0, (batch, range(last)), (m, [last]), (k, [last + 1]), shape=(*lead, rows, depth))
    right = site.read(1, (batch, range(last)), (k, [last]), (n, [last + 1]), shape=(*lead, depth, columns))
    return widened(left), widened(right)


def _matmul_element(site: Site, at: Expr, over: Expr | None = None) -> Expr:
    *lead, rows, columns = site.call.result.shape
    batch, m, n = ix.unravel(at, [math.prod(lead), site.size(rows), site.size(columns)])
    return _combined(P.add, lambda k: compute(P.mul, *_factors(site, batch, m, n, k)), site.layout(0).shape[-1], over)


def _matmul(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    *lead, rows, columns = site.call.result.shape
    depth = site.layout(0).shape[-1]
    if not out.dtype.is_floating_point or (site.size.fixed and 1 in (rows, columns)):
        return [site.rows(out, depth, _matmul_element)]
    axes = site.var("batch", math.prod(lead)), site.var("m", rows), site.var("n", columns)
    k = site.var("k", depth)
    # TF32 holds every 16-bit float exactly.
    tf32 = out.dtype.itemsize == 2 or (out.dtype is dtypes.float32 and site.tf32)
    matmul = values.dot(k, *_factors(site, *map(ix.normal, (*axes, k))), tf32)
    return [Kernel(Form.MATMUL, axes, (Store(out, ix.ravel(axes), cast(matmul, out.dtype)),), k)]


def _pad(site: Site, at: Expr) -> Expr:
    inside, groups = TRUE, []
    shape, size = site.layout(0).shape, site.size
    coordinates = ix.unravel(at, [size(n) for n in site.call.result.shape])
    for dim, (x, n, (before, _, between)) in enumerate(zip(coordinates, shape, site.call.attrs[0])):
        x = ix.sub(x, size(before))
        inside = both(inside, below(x, size(n + max(n - 1, 0) * between)))
        if between:
            inside = both(inside, below(ix.modulo(x, size(between + 1)), 1))
            x = ix.floordiv(x, size(between + 1))
        groups.append((x, [dim]))
    return compute(P.where, inside, site.where(inside).read(0, *groups), site.read(1))


def _sparse_pad(site: Site, out: Buffer) -> list[Kernel]:
    """A fill and then a copy, as for a diagonal matrix, where testing each element would cost more than both."""
    (padding,), strides = site.call.attrs, site.call.result.strides
    offset = sum(before * stride for (before, _, _), stride in zip(padding, strides))
    spread = tuple((between + 1) * stride for (_, _, between), stride in zip(padding, strides))
    copies = [_copy_into(site, 0, out, spread, offset, amends=True)] if site.layout(0).size else []
    return [site.map(out, lambda at: site.read(1)), *copies]


def _window(site: Site, at: Expr) -> Expr:
    whole = site.layout(0)
    start = ix.lookup(site.read(1), whole.size - site.call.result.size + 1)
    return site.read(0, (ix.add(start, at), range(whole.ndim)))


def _scan(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    primitive, (dim,), result = site.call.primitive, site.call.attrs, site.call.result
    assert isinstance(primitive, P.Scan)
    outer, inner = (
        site.var("outer", math.prod(result.shape[:dim])),
        site.var("inner", math.prod(result.shape[dim + 1 :])),
    )
    turn = site.var("turn", result.shape[dim])
    total = values.running(
        primitive.combine,
        turn,
        cast(
            site.read(0, *indexing.around(result.shape, dim, *map(ix.normal, (outer, turn, inner)))), out.dtype.computed
        ),
    )
    return [
        Kernel(Form.SERIAL, (outer, inner), (Store(out, ix.ravel((outer, turn, inner)), cast(total, out.dtype)),), turn)
    ]


def _copy_into(site: Site, position: int, out: Buffer, strides: Shape, offset: int, amends: bool = False) -> Kernel:
    layout = site.layout(position)
    i = site.var("i", layout.size)
    everywhere = (ix.normal(i), range(layout.ndim))
    address = ix.add(site.address(layout.shape, strides, [everywhere]), site.size(offset))
    return Kernel(Form.MAP, (i,), (Store(out, address, site.read(position, everywhere)),), amends=amends)


def write(site: Site, out: Buffer, target: Layout) -> Kernel:
    """Copy the site's one operand to a strided place."""
    return _copy_into(site, 0, out, target.strides, 0)


def _concat(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    (dim,), strides = site.call.attrs, site.call.result.strides
    pieces, start = [], 0
    for position in range(len(site.sources)):
        if site.layout(position).size:
            pieces.append(_copy_into(site, position, out, strides, start * strides[dim]))
        start += site.layout(position).shape[dim]
    return pieces


def _splice(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    strides, offset = site.call.attrs
    return [site.map(out, site.whole), _copy_into(site, 1, out, strides, offset, amends=True)]


def _check(site: Site) -> Kernel:
    layout = site.layout(0)
    i = site.var("i", layout.size)
    value = cast(site.read(0, (ix.normal(i), range(layout.ndim))), dtypes.int64)
    if site.call.primitive is P.check_range:
        low, high = (values.value_of(site.size(bound)) for bound in site.call.attrs)
        bad = compute(P.bitwise_or, compute(P.lt, value, low), compute(P.le, high, value))
    else:
        bad = compute(P.eq, value, const(0, dtypes.int64))
    code = const(P.fault_code(site.call.primitive), dtypes.int32)
    return Kernel(Form.MAP, (i,), (Store(FAULT, ix.as_index(0), code, bad),))


def _argsort(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    *lead, length = site.layout(0).shape

    def key(row: Expr, position: Expr, mask: Expr) -> Expr:
        return widened(site.where(mask).read(0, (row, range(len(lead))), (position, [len(lead)])))

    return algorithms.merge_sort(key, math.prod(lead), length, out, site.size)


def _random_bits(site: Site, out: Buffer, gpu: bool) -> list[Kernel]:
    return [algorithms.philox(site.read(0), site.read(1), site.var("i", site.call.attrs[0]), out)]


_ELEMENTS: dict[P.Primitive, Callable[[Site, Expr], Expr]] = {
    P.cast: Site.whole,
    P.full: lambda site, at: site.read(0),
    P.arange: lambda site, at: values.value_of(at),
    P.pad: _pad,
    P.window: _window,
    P.gather: indexing.gather_element,
    P.matmul: _matmul_element,
    P.scatter: indexing.scatter_element,
    P.scatter_add: indexing.scatter_element,
}
_KERNELS: dict[P.Primitive, Callable[[Site, Buffer, bool], list[Kernel]]] = {
    P.matmul: _matmul,
    P.scatter: indexing.scatter,
    P.scatter_add: indexing.scatter,
    P.cumsum: _scan,
    P.cummax: _scan,
    P.concat: _concat,
    P.splice: _splice,
    P.argsort: _argsort,
    P.random_bits: _random_bits,
    templates.attention: attention.attention,
    templates.attention_gradient: attention.attention_gradient,
    cells.recurrence: recurrence.recurrence,
    cells.recurrence_gradient: recurrence.recurrence_gradient,
    cells.recurrence_by_steps: recurrence.recurrence_by_steps,
    cells.recurrence_gradient_by_steps: recurrence.recurrence_gradient_by_steps,
}
