"""The older ways to make and name tensors: `Tensor(data)`, `FloatTensor` and `.type()`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.functions.creation.filled import zeros
from autodiff.functions.creation.from_data import tensor
from dispatch import dtypes
from dispatch.devices import CPU, Device, DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import DTypeError
from dispatch.layout import Size
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_NAMES = dict(zip(dtypes.ALL, ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double")))
_NAMES |= {dtypes.complex64: "ComplexFloat", dtypes.complex128: "ComplexDouble"}


def constructed(args: Sequence[Any], dtype: DType, device: DeviceLike | None) -> Tensor:
    """Zeros if the arguments are sizes, and otherwise the one argument's values."""
    if len(args) != 1 or isinstance(args[0], int | np.integer | Size):
        return zeros(*args or (0,), dtype=dtype, device=device)
    (data,) = args
    if isinstance(data, float):
        raise DTypeError(f"this constructor takes sizes or a sequence; for the number {data}, use autodiff.tensor()")
    return data.to(device, dtype) if hasattr(data, "requires_grad") else tensor(data, dtype, device)


def new(self: Tensor, *args: Any, device: DeviceLike | None = None) -> Tensor:
    """A tensor of these sizes or values, with this tensor's dtype and device."""
    return constructed(args, self.dtype, self.device if device is None else device)


class TensorType(type):
    """The type of `FloatTensor` and its like, which stand for a dtype on a kind of device."""

    dtype: DType
    kind: str

    def __call__(cls, *args: Any, device: DeviceLike | None = None) -> Tensor:
        return constructed(args, cls.dtype, cls.kind if device is None else device)

    def __instancecheck__(cls, value: Any) -> bool:
        if not isinstance(value, DispatchTensor) or value.layout.dtype is not cls.dtype:
            return False
        return value.layout.device.type == (cls.kind if cls.kind == "cpu" else Device(cls.kind).type)


@functools.cache
def tensor_type(dtype: DType, kind: str = "cpu") -> TensorType:
    """The legacy type for a dtype on a kind of device."""
    module = "autodiff" if kind == "cpu" else f"autodiff.{kind}"
    facts = {"dtype": dtype, "kind": kind, "__module__": module, "__doc__": f"Makes {dtype.name} tensors on {kind}."}
    return TensorType(f"{_NAMES[dtype]}Tensor", (), facts)


BoolTensor, ByteTensor, CharTensor, ShortTensor, IntTensor, LongTensor = map(tensor_type, dtypes.ALL[:6])
HalfTensor, BFloat16Tensor, FloatTensor, DoubleTensor = map(tensor_type, dtypes.ALL[6:])


def _named_type(name: str) -> TensorType:
    *path, last = name.split(".")
    for dtype, word in _NAMES.items():
        if last == f"{word}Tensor" and 1 <= len(path) <= 2:
            return tensor_type(dtype, *path[1:])
    raise DTypeError(f"{name!r} does not name a tensor type; use a dtype such as autodiff.float32")


def type_of(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """This tensor in a dtype or a legacy type. With no argument, its type's name, as PyTorch writes it."""
    if dtype is None:
        return f"torch.{'' if self.device is CPU else f'{self.device.type}.'}{_NAMES[self.dtype]}Tensor"
    dtype = _named_type(dtype) if isinstance(dtype, str) else dtype
    if isinstance(dtype, TensorType):
        return self.to(self.device if self.device.type == dtype.kind else dtype.kind, dtype.dtype)
    return self.to(
        dtypes.default_float()
        if isinstance(dtype, type) and issubclass(dtype, DispatchTensor)
        else dtypes.as_dtype(dtype)
    )
