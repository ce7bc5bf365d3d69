"""A backend made of an array module: it runs each primitive's NumPy form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from backends import junk, scripts
from dispatch import primitives
from dispatch.backend import Backend, Place
from dispatch.layout import Layout
from dispatch.primitives import Call, numpy_forms

Launcher = Callable[[Sequence[Any]], Any]

_REDUCERS = {
    primitive: partial(ufunc.reduce, keepdims=True)
    for primitive, ufunc in {primitives.sum: np.add, primitives.amax: np.maximum, primitives.amin: np.minimum}.items()
}


def _is_plain_reduction(call: Call) -> bool:
    """Whether a call reduces one dimension of so few elements that its NumPy form would be one `ufunc.reduce`."""
    operand, (dims,) = call.layout(0), call.attrs
    return len(dims) == 1 and operand.size <= numpy_forms.FEW and operand.dtype is call.result.dtype


def _already_copied(converted: Any, dtype: object) -> Any:
    """The form of a cast to another dtype, whose operand was copied when the script converted it."""
    return converted


def _is_against_a_number(call: Call) -> bool:
    """Whether a call has a large tensor first, and then a number, as `relu` does."""
    first, second = call.operands
    return isinstance(first, Layout) and first.size > numpy_forms.MANY and not isinstance(second, Layout)


class ArrayBackend(Backend):
    """Buffers are row-major arrays of any shape, from NumPy or a module that NumPy's functions dispatch to.

    A subclass gives `discover`. For another module it also sets `xp` and, where they differ,
    `to_numpy` and `strided`.
    """

    xp: Any = np

    def to_numpy(self, array: Any) -> np.ndarray:
        """A copy on the host."""
        return np.array(array)

    def strided(self, buffer: Any, offset: int, layout: Layout) -> Any:
        """An array that shares the buffer's memory."""
        return np.ndarray(layout.shape, layout.dtype.numpy, buffer, offset * layout.dtype.itemsize, layout.byte_strides)

    def allocate(self, layout: Layout) -> Any:
        try:
            buffer = self.xp.empty(layout.shape, layout.dtype.numpy)
        except MemoryError as error:
            raise scripts.out_of_memory(layout) from error
        if junk.ENABLED:
            buffer.reshape(-1).view(np.uint8)[...] = junk.BYTE
        return buffer

    def upload(self, array: np.ndarray) -> Any:
        return self.xp.array(array, order="C")

    def download(self, place: Place, layout: Layout) -> np.ndarray:
        return self.to_numpy(self.array(place, layout))

    def array(self, place: Place, layout: Layout) -> Any:
        """The array at a place, sharing its memory."""
        buffer, offset = place
        if layout.contiguous and buffer.shape == layout.shape and buffer.dtype is layout.dtype.numpy:
            return buffer
        return self.strided(buffer, offset, layout) if layout.size else self.allocate(layout)

    def form(self, call: Call) -> Callable[..., Any]:
        """The function of arrays and attributes that computes a call. Override it to replace a primitive."""
        if call.primitive is primitives.matmul and not call.result.dtype.is_floating_point:
            return numpy_forms.integer_matmul
        if call.primitive is primitives.matmul and call.layout(0).shape[-1] == 1:
            return np.multiply  # an outer product, for which NumPy's matmul does not call BLAS
        if call.primitive in (primitives.maximum, primitives.minimum) and _is_against_a_number(call):
            return partial(numpy_forms.with_filled_number, call.primitive.numpy)
        if call.primitive is primitives.cast and call.layout(0).dtype is not call.result.dtype:
            return _already_copied if call.layout(0).contiguous else call.primitive.numpy
        if call.primitive in _REDUCERS and _is_plain_reduction(call):
            return _REDUCERS[call.primitive]
        return call.primitive.numpy

    def prepare(self, call: Call) -> Launcher:
        return scripts.for_call(self, call)

    def prepare_write(self, target: Layout, source: Layout) -> Callable[[Place, Place], None]:
        def write(to: Place, origin: Place) -> None:
            self.array(to, target)[...] = self.array(origin, source)

        return write

    def _by_out_argument(self, call: Call) -> Callable[[Place, Any], None] | None:
        """An in-place update by a ufunc's `out`, if possible. NumPy itself copies an operand that overlaps `out`."""
        ufunc, dtype = self.form(call), call.result.dtype
        fits = isinstance(ufunc, np.ufunc) and dtype.computed is dtype and call.dtypes == (dtype, dtype)
        return scripts.for_update(self, call) if fits else None
