"""Reads and checks the arguments that many functions share: dimensions, shapes, devices and dtypes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.devices import CPU, META, Device, DeviceLike, blocks
from dispatch.dtypes import Scalar
from dispatch.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from dispatch.layout import Layout, Shape
from dispatch.registry import backend_for
from dispatch.tensor import DispatchTensor
from dispatch.wording import conversion_hint, not_for_complex, type_name

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

    Operand = Tensor | Scalar

Dims = int | Sequence[int] | None

_FLOAT = dtypes.Category.FLOAT
_default_device = CPU
_are_plain_ints = frozenset({int}).issuperset


class MemoryFormat(Enum):
    """The order of a new tensor's dimensions in memory. Unless channels last is asked for, it is row-major."""

    CONTIGUOUS = "contiguous_format"
    PRESERVE = "preserve_format"
    CHANNELS_LAST = "channels_last"
    CHANNELS_LAST_3D = "channels_last_3d"


contiguous_format, preserve_format, channels_last, channels_last_3d = MemoryFormat


class _Strided:
    """PyTorch's name for how a dense tensor is stored. Every dense tensor's `.layout` equals it."""

    def __eq__(self, other: object) -> bool:
        return other is self or isinstance(other, Layout)

    __hash__ = object.__hash__

    def __reduce__(self) -> str:
        return "strided"

    def __repr__(self) -> str:
        return "autodiff.strided"


strided = _Strided()


def as_dim(dim: int, ndim: int) -> int:
    """A dimension counted from the front. A 0-d tensor answers to 0 and -1."""
    dim, count = dim if type(dim) is int else as_int(dim), ndim or 1
    if not -count <= dim < count:
        raise IndexingError(f"dimension {dim} is out of range for {ndim} dimensions; use {-count} to {count - 1}")
    return dim % count


def as_dims(dims: Dims, ndim: int) -> Shape:
    """Sorted dimensions; all of them for None or an empty sequence."""
    if type(dims) is int and ndim:
        return (as_dim(dims, ndim),)
    if dims is None:
        return tuple(range(ndim))
    given = dims if isinstance(dims, tuple | list) else (dims,)
    found = sorted({as_dim(dim, ndim) for dim in given})
    if len(found) != len(given):
        raise ArgumentError(f"dimensions {list(given)} name one dimension twice")
    return tuple(found) if found and ndim else tuple(range(ndim))


def as_int(value: Any) -> int:
    """A Python or NumPy integer, or an integer tensor of one element, as an `int`."""
    try:
        return operator.index(value)
    except TypeError:
        raise DTypeError(f"expected an integer, got {value!r}") from None


def as_ints(values: Sequence[Any], named: Any = None) -> Shape:
    """The integers of `f(2, 3)`, of `f((2, 3))`, or of `f(size=(2, 3))`, whose keyword is passed as `named`."""
    if named is not None:
        if values:
            raise ArgumentError(f"got both {list(values)} by position and {named} by name; give one of them")
        values = (named,)
    if len(values) == 1 and isinstance(values[0], (tuple, list, range)):
        values = values[0]
    return tuple(values if _are_plain_ints(map(type, values)) else map(as_int, values))


def as_device(device: DeviceLike | None) -> Device:
    """The device named, or else the default one."""
    return get_default_device() if device is None else Device(device)


def get_default_device() -> Device:
    """Where tensors are made when no device is named."""
    return blocks.devices[-1] if blocks.devices else _default_device


def set_default_device(device: DeviceLike | None) -> None:
    """Choose where tensors are made when no device is named. None means the CPU."""
    global _default_device
    execute.refuse_capture("set_default_device", "call it outside")
    _default_device = CPU if device is None else Device(device)
    execute.forget_defaults()


def not_a_tensor(operation: str | None, value: Any) -> DTypeError:
    """The error for something that was given in place of a tensor."""
    prefix = f"{operation}: " if operation else ""
    return DTypeError(f"{prefix}expected a tensor, got {type_name(value)}; {conversion_hint(value)}")


def require_tensors(operation: str, *values: Any) -> None:
    """Raise unless each is a tensor."""
    for value in values:
        if not isinstance(value, DispatchTensor):
            raise not_a_tensor(operation, value)


def as_float(input: Tensor) -> Tensor:
    """A floating or complex tensor as it is, and any other in the default floating dtype."""
    if not isinstance(input, DispatchTensor):
        raise not_a_tensor(None, input)
    return input if input.dtype.category >= _FLOAT else input.to(dtypes.default_float())


def is_gpu(device: Device) -> bool:
    """Whether the device is a GPU, which wants many threads with little work each."""
    return device is not CPU and (target := backend_for(device).target()) is not None and target.gpu


def widest_float(device: Device) -> dtypes.DType:
    """float64, or float32 on a device that lacks it."""
    return dtypes.float32 if dtypes.float64 in backend_for(device).missing_dtypes else dtypes.float64


def require(condition: Tensor, message: str) -> None:
    """Raise unless all of `condition` holds. A plan raises when it runs, with a generic message."""
    if condition.device is META:
        return
    if execute.is_dry_run():  # the only check that a saved plan can hold is an index's range check
        execute.run(P.check_range, (condition.to(dtypes.int32),), (1, 2))
    elif execute.active.capture is not None:
        execute.run(P.check_argument, (condition,))
    elif np.count_nonzero(execute.to_host(condition)) < condition.layout.size:  # `all` is slower if it is small
        raise ArgumentError(message)


def _assert(condition: Any, message: str) -> None:
    """Python's `assert`, as a function."""
    assert condition, message


def require_floating(operation: str, input: Tensor) -> None:
    """Raise unless `input` is a floating tensor."""
    if not isinstance(input, DispatchTensor):
        raise not_a_tensor(operation, input)
    if not input.dtype.is_floating_point:
        if input.dtype.is_complex:
            raise not_for_complex(operation)
        raise DTypeError(f"{operation} needs a floating tensor, not a {input.layout}; convert it with .float()")


def require_ndim(operation: str, input: Tensor, least: int, most: int | None = None) -> None:
    """Raise unless `input` has from `least` to `most` dimensions."""
    if not isinstance(input, DispatchTensor):
        raise not_a_tensor(operation, input)
    if input.ndim < least or (most is not None and input.ndim > most):
        wanted = f"{least} or more" if most is None else least if least == most else f"{least} to {most}"
        raise ShapeError(f"{operation} needs a tensor of {wanted} dimensions, not a {input.layout}; reshape it first")
