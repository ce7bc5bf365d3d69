"""The same values in another dtype, on another device, or outside the library."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.autograd.record import apply, composite
from dispatch import execute
from dispatch import primitives as P
from dispatch.devices import Device, DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ShapeError
from dispatch.tensor import DispatchTensor, new_tensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


@composite(input=lambda g: g)  # the engine takes a gradient back to its operand's device
def _move(input: Tensor, device: Device) -> Tensor:
    return execute.move(input, device)


def to(
    self: Tensor,
    device: DeviceLike | DType | Tensor | None = None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> Tensor:
    """This tensor on a device, in a dtype, or like another tensor. It is returned as it is if nothing changes."""
    if isinstance(device, DispatchTensor):
        device, dtype = device.device, device.dtype
    elif isinstance(device, DType):
        device, dtype = None, device
    target, dtype = self.device if device is None else Device(device), dtype or self.dtype
    result = self
    if dtype is not self.dtype and (dtype.itemsize <= self.dtype.itemsize or target is self.device):
        result = apply(P.cast, (result,), (dtype,))  # narrow first: the target may lack the wider dtype
    if target is not self.device:
        result = _move(result, target)
    if result.dtype is not dtype or (copy and result is self):
        result = apply(P.cast, (result,), (dtype,))
    return result


def clone(input: Tensor) -> Tensor:
    return apply(P.cast, (input,), (input.dtype,))


def contiguous(self: Tensor) -> Tensor:
    return self if self.layout.contiguous else clone(self)


def detach(input: Tensor) -> Tensor:
    """A disabled tensor that shares this one's storage."""
    return new_tensor(input.storage, input.layout, input.offset)


def numpy(self: Tensor) -> np.ndarray:
    return execute.to_host(self, ".numpy()")


def item(self: Tensor) -> Any:
    if self.layout.size != 1:
        raise ShapeError(f"a {self.layout} is not one number; index it, or reduce it with .sum(), .any() or .all()")
    return execute.to_host(self, ".item(), or a tensor used as a Python number or condition,").item()
