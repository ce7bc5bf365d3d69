"""Single operations through the generator. Sizes and strides are arguments, so a new shape seldom compiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from backends.codegen.source import render
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import DType
from dispatch.ir import index as ix
from dispatch.ir import lowering, values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import FAULT, Kernel, Target
from dispatch.ir.splitting import split
from dispatch.layout import Layout, Shape, broadcast_strides, collapse, layout_of

if TYPE_CHECKING:
    from backends.generated import KernelBackend

_STRIDED_RANK = 4


class _Arguments(lowering.Sizes):
    """Makes each size a run-time argument. An address has one stride or at least four, so few kernels are built."""

    fixed = False

    def __init__(self, least_rank: int = 1) -> None:
        self._count, self._least_rank = 0, least_rank

    def __call__(self, n: int) -> Expr:
        self._count += 1
        return ix.size(self._count, n)

    def address(self, index: Expr, shape: Shape, strides: Shape) -> Expr:
        runs = collapse(shape, strides) if all(shape) else []
        rank = self._least_rank if len(runs) <= 1 else max(len(runs), _STRIDED_RANK)
        runs = [(1, 0)] * (rank - len(runs)) + runs
        coordinates = ix.unravel(index, [self(n) for n, _ in runs])
        return ix.add(*(ix.mul(x, self(stride)) for x, (_, stride) in zip(coordinates, runs)))


def _site(call: P.Call, fixed: bool = False, tf32: bool = False) -> tuple[lowering.Site, list[Buffer | None]]:
    buffers = [Buffer(x.dtype, x.size) if isinstance(x, Layout) else None for x in call.operands]
    sources: list[Any] = [
        values.scalar(position, dtype) if buffer is None else lambda at, mask, b=buffer: values.load(b, at, mask)
        for position, (buffer, dtype) in enumerate(zip(buffers, call.dtypes))
    ]
    shape = call.result.shape
    strided = isinstance(call.primitive, P.Elementwise) and any(
        len(collapse(shape, broadcast_strides(x, shape))) > 1 for x in call.operands if isinstance(x, Layout)
    )
    sizes = lowering.Sizes() if fixed else _Arguments(_STRIDED_RANK if strided else 1)
    return lowering.Site(call, sources, sizes, tf32=tf32), buffers


def kernels_of(
    call: P.Call, target: Target, fixed: bool = False, tf32: bool = False
) -> tuple[list[Kernel], list[Buffer | None], Buffer]:
    """The kernels for a call, the buffer of each operand that is a tensor, and the result's.

    With `fixed`, sizes are constants, as in a plan.
    """
    (site, buffers), out = _site(call, fixed, tf32), Buffer(call.result.dtype, call.result.size)
    kernels = [part for kernel in lowering.kernels(site, out, target.gpu) for part in split(kernel, target, site.size)]
    return kernels, buffers, out


def prepare(backend: KernelBackend, call: P.Call, tf32: bool = False) -> Callable[[Sequence[Any]], Any]:
    result, allocate = call.result, backend.allocate
    if not lowering.has_work(call):
        return lambda operands: allocate(result)
    kernels, buffers, out = kernels_of(call, backend.eager_machine.target, tf32=tf32)
    temporaries = list(dict.fromkeys(b for kernel in kernels for b in kernel.writes if b not in (out, FAULT)))
    layouts = [layout_of((b.size,), b.dtype, result.device) for b in temporaries]
    steps = [_step(backend, kernel, [*buffers, out, *temporaries, FAULT], call.primitive.name) for kernel in kernels]
    checks = any(FAULT in kernel.writes for kernel in kernels)

    def launch(operands: Sequence[Any]) -> Any:
        places = [*operands, (buffer := allocate(result), 0)]
        for layout in layouts:
            places.append((allocate(layout), 0))
        if checks:
            places.append((backend.fault_word(arm=True), 0))
        for step in steps:
            step(places)
        return buffer

    return launch


def prepare_write(backend: KernelBackend, target: Layout, source: Layout) -> Callable[[Any, Any], None]:
    (site, buffers), out = _site(P.cast.check((source,), (source.dtype,))), Buffer(target.dtype, target.size)
    step = _step(backend, lowering.write(site, out, target), [out, *buffers], "a write in place")
    return lambda *places: step(places)


def prepare_scatter_in_place(backend: KernelBackend, call: P.Call) -> Callable[[Sequence[Any]], None]:
    (site, (_, *read)), target = _site(call), call.layout(0)
    out = Buffer(target.dtype, target.size)
    kernel = lowering.in_order(site, out, target.strides, backend.eager_machine.target.gpu)
    return _step(backend, kernel, [out, *read], call.primitive.name)


def _step(backend: KernelBackend, kernel: Kernel, order: list[Any], operation: str) -> Callable[[Sequence[Any]], None]:
    """A function that launches one kernel, given a place or a number for each entry of `order`."""
    write, machine = partial(render, [kernel], kernel.buffers, range(len(kernel.buffers))), backend.eager_machine
    function, source = backend.library.fitted(write(machine), write, machine, operation)
    launch = backend.launcher(function, source, operation)
    positions = [order.index(buffer) for buffer in kernel.buffers]
    numbers = [0] * len(positions) + [expr.low for expr in source.numbers]  # after room for the offsets
    scalars = [(n, x.data, _converter(x.dtype)) for n, x in enumerate(source.numbers, len(positions)) if x.dtype]
    numbered = list(enumerate(positions))

    def step(places: Sequence[Any]) -> None:
        buffers, fields = positions.copy(), numbers.copy()
        for n, position in numbered:
            buffers[n], fields[n] = places[position]
        for n, position, convert in scalars:
            fields[n] = convert(places[position])
        launch(buffers, fields)

    return (
        step
        if kernel.clock is None
        else partial(_at_each_tick, step, order.index(kernel.clock.buffer), kernel.clock.ticks)
    )


def _at_each_tick(step: Callable[[Sequence[Any]], None], position: int, ticks: int, places: Sequence[Any]) -> None:
    (buffer, start), moved = places[position], list(places)
    for tick in range(ticks):
        moved[position] = buffer, start + tick
        step(moved)


def _converter(dtype: DType) -> Callable[[Any], Any]:
    if dtype.computed is not dtype:
        return lambda number: int(np.asarray(dtypes.convert_scalar(number, dtype)).view(np.uint16))
    if dtype.is_floating_point:
        return lambda number: number if -3e38 < number < 3e38 else float(dtypes.convert_scalar(number, dtype))
    return lambda number: dtypes.convert_scalar(number, dtype).item()
