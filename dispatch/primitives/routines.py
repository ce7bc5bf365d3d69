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
    """No backend implements it and no kernel is generated for it. In a plan it is a step between kernels."""

    takes_batches = False  # whether it maps over a leading batch dimension of every operand, as `vmap` wants

    def __init__(self, name: str, operands: str, attrs: str, rule: Callable[..., Result]) -> None:
        super().__init__(name, operands, attrs, rule, None)

    def prepare(self, backend: Backend, call: Call) -> Callable[[Sequence[Any]], Any]:
        """As `Backend.prepare`."""
        raise NotImplementedError


class HostRoutine(Routine):
    """A routine that runs in NumPy on the host. A device with no `vendor_routine` for it copies to the host and back.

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
        super().__init__(name, operands, attrs, rule)
        self.function, self.raises = function, raises

    def prepare(self, backend: Backend, call: Call) -> Callable[[Sequence[Any]], Any]:
        readers = [_host_reader(backend, call.layout(n)) for n in range(len(call.operands))]
        deliver = backend.adopt if backend.device is CPU else backend.upload

        @np.errstate(all="ignore")
        def on_the_host(places: Sequence[Any]) -> Any:
            if not call.result.size or backend.device is META:
                return backend.allocate(call.result)
            result = self.function(*map(operator.call, readers, places), *call.attrs)
            return deliver(np.asarray(result, call.result.dtype.numpy, order="C"))

        if (vendor := backend.vendor_routine(call)) is None:
            return on_the_host
        return lambda places: on_the_host(places) if (buffer := vendor.launch(places)) is None else buffer


def _host_reader(backend: Backend, layout: Layout) -> Callable[[Place], Any]:
    if backend.device is CPU:
        return lambda place: backend.export(place, layout)
    if layout.contiguous or not layout.size:
        return lambda place: backend.download(place, layout.dense)
    copy = backend.prepare(cast.check((layout,), (layout.dtype,)))
    return lambda place: backend.download((copy([place]), 0), layout.dense)
