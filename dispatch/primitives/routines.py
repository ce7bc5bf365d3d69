"""A vendor's routine, such as LAPACK's or cuSOLVER's, as a primitive."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dispatch.devices import CPU, META
from dispatch.layout import Layout
from dispatch.primitives.base import Call, Primitive, Result
from dispatch.primitives.elementwise import cast

if TYPE_CHECKING:
    from dispatch.backend import Backend, Place


class Routine(Primitive):
    """No backend implements it and no kernel is generated for it. In a plan it is a step between kernels.

    `function(xp, *arrays, *attrs)` gives a new array, where `xp` is the backend's array module: NumPy or CuPy.
    """

    takes_batches = False  # whether a new first dimension of every operand gives one of the result, as `vmap` wants

    def __init__(
        self, name: str, operands: str, attrs: str, rule: Callable[..., Result], function: Callable[..., Any]
    ) -> None:
        super().__init__(name, operands, attrs, rule, None)
        self.function = function

    def prepare(self, backend: Backend, call: Call) -> Callable[[Sequence[Any]], Any]:
        xp: Any = backend.array_module()
        layouts = [call.layout(n) for n in range(len(call.operands))]

        def launch(places: Sequence[Any]) -> Any:
            result = self.function(xp, *map(backend.export, places, layouts), *call.attrs)
            return backend.adopt(xp.ascontiguousarray(result, call.result.dtype.numpy))

        return launch


class HostRoutine(Routine):
    """One that only the host has. Any other device copies the operands there, and the result back.

    `function(*arrays, *attrs)` takes NumPy arrays that it must not change, and gives a new one. It is not called for an
    empty result. With `raises`, it may reject the values that it is given, and a plan then treats it as a check.
    """

    def __init__(
        self,
        name: str,
        operands: str,
        attrs: str,
        rule: Callable[..., Result],
        function: Callable[..., Any],
        *,
        raises: bool = False,
    ) -> None:
        super().__init__(name, operands, attrs, rule, function)
        self.raises = raises

    def prepare(self, backend: Backend, call: Call) -> Callable[[Sequence[Any]], Any]:
        readers = [_host_reader(backend, call.layout(n)) for n in range(len(call.operands))]
        deliver = backend.adopt if backend.device is CPU else backend.upload

        @np.errstate(all="ignore")
        def launch(places: Sequence[Any]) -> Any:
            if not call.result.size or backend.device is META:
                return backend.allocate(call.result)
            result = self.function(*map(operator.call, readers, places), *call.attrs)
            return deliver(np.asarray(result, call.result.dtype.numpy, order="C"))

        return launch


def _host_reader(backend: Backend, layout: Layout) -> Callable[[Place], Any]:
    if backend.device is CPU:
        return lambda place: backend.export(place, layout)
    if layout.contiguous or not layout.size:
        return lambda place: backend.download(place, layout.dense)
    copy = backend.prepare(cast.check((layout,), (layout.dtype,)))
    return lambda place: backend.download((copy([place]), 0), layout.dense)


def detour(call: Call) -> str:
    """What a printed plan and the profiler add to a call that leaves its device."""
    return (
        " through the host" if isinstance(call.primitive, HostRoutine) and call.result.device not in (CPU, META) else ""
    )
