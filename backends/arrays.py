"""A backend made of an array module: it runs each primitive's NumPy form."""

from __future__ import annotations

import contextvars
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from backends import junk
from dispatch import primitives
from dispatch.backend import Backend, Place
from dispatch.dtypes import DType, convert, convert_scalar, float32, float64
from dispatch.errors import OutOfMemoryError
from dispatch.layout import Layout
from dispatch.primitives import Call, numpy_forms

_KEEP_BITS = {"cast", "full", "pad", "concat", "gather", "scatter", "where"}

# NumPy keeps its settings in a context variable. Running in a copy of this context costs a tenth of `np.errstate`.
_SETTINGS = contextvars.Context()
_SETTINGS.run(np.seterr, all="ignore")
_SETTINGS.run(np.setbufsize, 1024)  # a broadcast operand is copied in pieces of this size, which then stay in cache


Launcher = Callable[[Sequence[Any]], Any]


def _is_plain_pair(form: Any, call: Call) -> bool:
    """Whether a ufunc of two contiguous arrays gives the result as it is, with nothing to convert."""
    dtype = call.dtypes[0] if call.dtypes else None
    alike = all(isinstance(x, Layout) and x.contiguous and x.dtype is dtype for x in call.operands)
    is_pair = isinstance(form, np.ufunc) and len(call.operands) == 2 and call.result.ndim > 0
    return is_pair and alike and dtype in (float32, float64)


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
            raise self._out_of_memory(layout) from error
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
        return call.primitive.numpy

    def prepare(self, call: Call) -> Launcher:
        form, attrs, result, as_array = self.form(call), call.attrs, call.result, self.xp.asarray
        widen = call.primitive.name not in _KEEP_BITS and primitives.TABLE.get(call.primitive.name) is call.primitive
        readers = [self._reader(x, dtype, widen) for x, dtype in zip(call.operands, call.dtypes)]
        if result.size == 0 and call.primitive not in primitives.FAULTS:
            return lambda operands: self.allocate(result)

        dtype, settings = result.dtype.numpy, _SETTINGS.copy

        def compute(operands: Sequence[Any]) -> Any:
            return as_array(form(*map(operator.call, readers, operands), *attrs), dtype, "C")

        def launch(operands: Sequence[Any]) -> Any:
            try:
                return settings().run(compute, operands)
            except MemoryError as error:
                raise self._out_of_memory(result) from error

        return self._with_shortcut(launch, form, call) if _is_plain_pair(form, call) else launch

    def _with_shortcut(self, launch: Launcher, ufunc: Callable[..., Any], call: Call) -> Launcher:
        """Most operations are one ufunc on two whole buffers, and for small ones any further call would show."""
        first, second = call.layout(0).shape, call.layout(1).shape
        kind, settings = call.layout(0).dtype.numpy, _SETTINGS.copy

        def shortcut(operands: Sequence[Any]) -> Any:
            (a, _), (b, _) = operands
            if a.shape == first and b.shape == second and a.dtype is b.dtype is kind:
                try:
                    return settings().run(ufunc, a, b)
                except MemoryError:
                    pass  # the long way says more
            return launch(operands)

        return shortcut

    def _reader(self, operand: Layout | type, dtype: DType, widen: bool) -> Callable[[Any], Any]:
        """A function from a place or a number to the array that the NumPy form takes."""
        final, array = dtype.computed if widen else dtype, self.array
        if not isinstance(operand, Layout):
            if final is not dtype:
                return lambda number: convert(convert_scalar(number, dtype), final)
            is_plain = operand is float and dtype in (float32, float64)
            return dtype.numpy.type if is_plain else partial(convert_scalar, dtype=dtype)
        if not (operand.dtype is dtype is final):
            return lambda place: convert(convert(array(place, operand), dtype), final)
        if not operand.contiguous:
            strided = self.strided
            return lambda place: strided(place[0], place[1], operand)
        shape, kind = operand.shape, dtype.numpy  # nearly always the buffer itself, so that case makes no call
        return lambda place: place[0] if place[0].shape == shape and place[0].dtype is kind else array(place, operand)

    def prepare_write(self, target: Layout, source: Layout) -> Callable[[Place, Place], None]:
        def write(to: Place, origin: Place) -> None:
            self.array(to, target)[...] = self.array(origin, source)

        return write

    def _by_out_argument(self, call: Call) -> Callable[[Place, Any], None] | None:
        """NumPy itself copies an operand that overlaps `out`."""
        ufunc, dtype, settings = self.form(call), call.result.dtype, _SETTINGS.copy
        if not isinstance(ufunc, np.ufunc) or dtype.computed is not dtype or call.dtypes != (dtype, dtype):
            return None
        read_target, read_other = (self._reader(x, dtype, widen=False) for x in call.operands)

        def update(target: Place, other: Any) -> None:
            array = read_target(target)
            ufunc(array, read_other(other), array)

        return lambda target, other: settings().run(update, target, other)

    def _out_of_memory(self, layout: Layout) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{self.device} has no room for {layout} ({layout.nbytes:,} bytes); use smaller batches"
        )
