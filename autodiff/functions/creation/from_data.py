"""Tensors from lists, arrays and other tensors."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from autodiff.base.variants import complex_form
from autodiff.functions.arguments import as_device, as_int
from autodiff.functions.conversion.exchange import from_dlpack
from autodiff.functions.conversion.facts import fitting
from autodiff.functions.creation.filled import Options, finished, like, placement
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.devices import CPU, Device, DeviceLike
from dispatch.dtypes import Category, DType
from dispatch.errors import ArgumentError, ComplexError, DTypeError, ShapeError
from dispatch.layout import Layout, Shape, layout_of
from dispatch.tensor import DispatchTensor, Storage, new_tensor
from dispatch.wording import not_for_complex

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_PYTHON_TYPES, _ONLY_FLOATS = {bool, int, float}, {float}
_FITS_FLOAT32 = 3e38  # NumPy would warn of an overflow
_by_type: Callable[[Any], Callable[[type], bool]] = functools.lru_cache(maxsize=1 << 8)


@_by_type
def _is_sequence(kind: type) -> bool:
    return issubclass(kind, Sequence) and not issubclass(kind, str | bytes)


@_by_type
def _is_foreign(kind: type) -> bool:
    """Whether this is another library's array, which may be on a device that NumPy cannot read."""
    return hasattr(kind, "__dlpack__") and not issubclass(kind, np.ndarray | DispatchTensor)


def _flattened(data: Any) -> tuple[Shape, list[Any]]:
    """The shape of nested sequences, and what they hold, taken a level at a time."""
    if type(data) in _PYTHON_TYPES:
        return (), [data]
    if type(data) in (list, tuple) and _PYTHON_TYPES.issuperset(map(type, data)):
        return (len(data),), list(data)
    shape: list[int] = []
    level = [data]
    while level and any(map(_is_sequence, set(map(type, level)))):
        lengths = {
            len(item) if hasattr(item, "__len__") and getattr(item, "ndim", None) != 0 else None for item in level
        }
        length = lengths.pop()
        if lengths or length is None:
            raise ShapeError(f"tensor: the sequences at depth {len(shape)} differ in length; pad them to one length")
        if len(shape) > 64:
            raise ShapeError("tensor: the data is nested over 64 deep; does a list hold itself?")
        shape.append(length)
        level = list(itertools.chain.from_iterable(level))
    return tuple(shape), level


def _common_dtype(items: list[Any], kinds: set[type]) -> DType:
    numpy_types = {kind for kind in kinds if issubclass(kind, np.generic)}
    found = {*map(dtypes.of_scalar, kinds & _PYTHON_TYPES), *map(dtypes.as_dtype, numpy_types)}
    if others := kinds - _PYTHON_TYPES - numpy_types:
        arrays = (x if isinstance(x, DispatchTensor) else _numeric(x) for x in items if type(x) in others)
        found.update(map(dtypes.as_dtype, {array.dtype for array in arrays}))
    return functools.reduce(dtypes.promote, found) if found else dtypes.default_float()


def _numeric(data: Any) -> np.ndarray:
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"tensor: the arrays in the data differ in shape ({error})") from None
    if array.dtype == object and array.ndim:  # as from a data frame with columns of several types
        array = np.array(array.tolist())
    if array.dtype.kind == "c":
        raise not_for_complex("tensor")
    if array.dtype.kind not in "biuf" and not dtypes.is_bfloat16(array):
        raise DTypeError(f"tensor: expected numbers within 64 bits, got {type(data).__name__} of {array.dtype}")
    return array


def _uploaded(array: np.ndarray, dtype: DType, device: Device) -> Tensor:
    if array.dtype != dtype.numpy:
        with np.errstate(all="ignore"):
            array = dtypes.convert(array, dtype)
    return execute.from_host(array, device)


def _stacked(items: list[Any], shape: Shape, dtype: DType, device: Device) -> Tensor:
    """Stack the items on the device, so that no value is read. As in PyTorch, a one-element tensor is a number."""
    parts = [tensor(item, dtype, device) for item in items]
    inner = {() if part.layout.size == 1 else tuple(part.shape) for part in parts}
    if len(inner) > 1:
        raise ShapeError(f"tensor: the tensors in the data have different shapes: {sorted(inner)}")
    return execute.run(P.concat, [part.flatten() for part in parts], (0,)).reshape(shape + inner.pop()).detach()


def _from_sequences(data: Any, dtype: DType | None, device: Device) -> Tensor:
    shape, items = _flattened(data)
    if items and _ONLY_FLOATS.issuperset(map(type, items)):  # fast path: transforms make constants for each sample
        dtype = dtype or dtypes.default_float()
        if dtype is dtypes.float64 or (dtype is dtypes.float32 and sum(map(abs, items)) < _FITS_FLOAT32):
            return execute.from_host(np.array(items, dtype.numpy).reshape(shape), device)
    kinds = set(map(type, items))
    if any(map(_is_foreign, kinds)):
        items = [from_dlpack(item) if _is_foreign(type(item)) else item for item in items]
        kinds = set(map(type, items))
    dtype = dtype or _common_dtype(items, kinds)
    if any(issubclass(kind, DispatchTensor) for kind in kinds):
        return _stacked(items, shape, dtype, device)
    array = np.array(items, np.float64) if dtype.is_floating_point and kinds <= _PYTHON_TYPES else _numeric(items)
    if dtype.category is Category.INTEGER and kinds <= _PYTHON_TYPES and items:
        fitting("tensor", array.min(), dtype)
        fitting("tensor", max(items), dtype)
    return _uploaded(array.reshape(shape + array.shape[1:]), dtype, device)


def tensor(
    data: Any,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A new tensor with a copy of a number, nested sequences, any library's array, a pandas object or a tensor."""
    if _is_foreign(type(data)):
        data = from_dlpack(data)
    dtype, source = None if dtype is None else dtypes.as_dtype(dtype), data
    try:
        if isinstance(data, DispatchTensor):
            result = source.detach().to(device, dtype, copy=True)
        elif _is_sequence(type(data)) or type(data) in _PYTHON_TYPES:
            result = _from_sequences(data, dtype, as_device(device))
        else:
            array = _numeric(data)
            result = _uploaded(array, dtype or dtypes.as_dtype(array.dtype), as_device(device))
    except ComplexError:
        result = complex_form("tensor", data, dtype, device)
    return result.requires_grad_() if requires_grad else result


def _shared_layout(array: np.ndarray) -> Layout | None:
    """An array's layout, if a tensor can use its memory as it is."""
    flags = array.flags
    if not (array.size and flags.writeable and flags.aligned and array.dtype.isnative):
        return None
    if flags.c_contiguous:
        return layout_of(array.shape, dtypes.as_dtype(array.dtype), CPU)
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        return None
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return layout_of(array.shape, dtypes.as_dtype(array.dtype), CPU, strides)


class _Arrays(threading.local):
    as_tensors = False


_arrays = _Arrays()


@contextmanager
def arrays_as_tensors() -> Iterator[None]:
    """For a compiled function that is given its NumPy arguments as tensors, which `from_numpy` then lets pass."""
    outer, _arrays.as_tensors = _arrays.as_tensors, True
    try:
        yield
    finally:
        _arrays.as_tensors = outer


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A CPU tensor that shares an array's memory. A read-only, reversed or byte-swapped array is copied."""
    if isinstance(ndarray, DispatchTensor) and (_arrays.as_tensors or execute.is_dry_run()):
        return ndarray  # a compiled function is given its NumPy arguments as tensors
    if not isinstance(ndarray, np.ndarray):
        raise DTypeError(f"from_numpy takes a NumPy array, not a {type(ndarray).__name__}; use autodiff.tensor()")
    if ndarray.dtype.kind == "c":
        return complex_form("from_numpy", ndarray)
    layout = _shared_layout(ndarray)
    if layout is None:
        return tensor(ndarray, device=CPU)
    if execute.is_dry_run():
        copy = tensor(ndarray, device=CPU)
        copy.storage.refusal = "a plan cannot write to a NumPy array; .clone() it, or pass it as an argument"
        return copy
    execute.refuse_capture("from_numpy", "pass the array as an argument")
    if layout.contiguous:
        return new_tensor(Storage(ndarray.view(np.ndarray), layout, loans=1), layout)
    span = 1 + sum((n - 1) * stride for n, stride in zip(layout.shape, layout.strides))
    bits = np.lib.stride_tricks.as_strided(ndarray.view(f"u{ndarray.itemsize}"), (span,), (ndarray.itemsize,))
    return new_tensor(Storage(bits.view(ndarray.dtype), layout_of((span,), layout.dtype, CPU), loans=1), layout)


def frombuffer(buffer: Any, *, dtype: DType, count: int = -1, offset: int = 0, requires_grad: bool = False) -> Tensor:
    """A CPU vector on the bytes of a Python buffer, from `offset` bytes on. A read-only buffer is copied."""
    try:
        array = np.frombuffer(buffer, dtypes.as_dtype(dtype).numpy, as_int(count), as_int(offset))
    except (ValueError, TypeError, BufferError) as error:
        raise ArgumentError(f"frombuffer: {error}") from None
    return from_numpy(array).requires_grad_(requires_grad)


def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike | None = None) -> Tensor:
    """`data` as a tensor, without a copy where possible. A tensor keeps its history."""
    if _is_foreign(type(data)):
        data = from_dlpack(data)
    source = data
    if isinstance(data, DispatchTensor):
        return source.to(device, dtype)
    if (
        isinstance(data, np.ndarray)
        and data.dtype != object
        and as_device(device) is CPU
        and (dtype is None or dtypes.as_dtype(dtype).numpy == data.dtype)
    ):
        return from_numpy(data)
    return tensor(data, dtype, device)


asarray = as_tensor


def new_tensor_like(self: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """`tensor`, with this tensor's dtype and device."""
    return finished(tensor(data, *placement(like(self, options), self.dtype)), options)
