"""The same values in another dtype or on another device."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from autodiff.base.variants import complex_form
from autodiff.functions.arguments import MemoryFormat, not_a_tensor
from autodiff.tape.composites import composite
from autodiff.tape.mutation import set_requires_grad
from autodiff.tape.record import alias_of, aliased, apply, apply_view
from dispatch import execute
from dispatch import primitives as P
from dispatch.devices import CPU, Device, DeviceLike
from dispatch.dtypes import DType, as_dtype
from dispatch.errors import ComplexError, DeviceError, DTypeError, ShapeError
from dispatch.layout import Shape
from dispatch.tensor import DISABLED, DispatchTensor, new_tensor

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
    *,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """This tensor on a device, in a dtype, or like another tensor. It is returned as it is if nothing changes."""
    have = self.layout
    if isinstance(device, (DType, type, DispatchTensor)):
        if isinstance(dtype, bool):  # to(dtype, non_blocking, copy): the flags come one place earlier
            copy = copy or non_blocking
        device, dtype = (device.device, device.dtype) if isinstance(device, DispatchTensor) else (None, device)
    target, dtype = have.device if device is None else Device(device), have.dtype if dtype is None else as_dtype(dtype)
    result = self
    if dtype is not have.dtype and (dtype.itemsize <= have.dtype.itemsize or target is have.device):
        result = apply(P.cast, (result,), (dtype,))  # narrow first: the target may lack the wider dtype
    if target is not have.device:
        try:
            result = _move(result, target)
        except ComplexError:
            result = complex_form("move", result, target)
    if result.layout.dtype is not dtype or (copy and result is self):
        result = apply(P.cast, (result,), (dtype,))
    return result if memory_format is None else in_format(result, memory_format)


def caster(dtype: DType) -> Callable[..., Tensor]:
    """A method such as `.float()`."""

    def cast(self: Tensor, memory_format: MemoryFormat | None = None) -> Tensor:
        result = self if self.layout.dtype is dtype else apply(P.cast, (self,), (dtype,))
        return result if memory_format is None else in_format(result, memory_format)

    cast.__doc__ = f"This tensor as {dtype.name}."
    return cast


def type_as(self: Tensor, other: Tensor) -> Tensor:
    """This tensor with the dtype and device of `other`."""
    return to(self, other)


def cpu(self: Tensor, memory_format: MemoryFormat | None = None) -> Tensor:
    """This tensor on the CPU."""
    return to(self, CPU, memory_format=memory_format)


def cuda(
    self: Tensor,
    device: DeviceLike | None = None,
    non_blocking: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """This tensor on a CUDA device: the one named, the one it is on, or the first."""
    target = Device(device) if device is not None else self.device if self.is_cuda else Device("cuda")
    if target.type != Device("cuda").type:
        raise DeviceError(f".cuda() cannot move a tensor to {target}; use .to('{target}')")
    return to(self, target, memory_format=memory_format)


def pin_memory(self: Tensor) -> Tensor:
    """This tensor. Pinning is a hint that changes nothing."""
    return self


_CHANNELS_LAST = {MemoryFormat.CHANNELS_LAST: (0, 2, 3, 1), MemoryFormat.CHANNELS_LAST_3D: (0, 2, 3, 4, 1)}


def _channels_last_order(memory_format: MemoryFormat) -> Shape | None:
    if not isinstance(memory_format, MemoryFormat):
        raise DTypeError(f"memory_format must be one such as autodiff.channels_last, not {memory_format!r}")
    return _CHANNELS_LAST.get(memory_format)


def in_format(input: Tensor, memory_format: MemoryFormat) -> Tensor:
    """`input` if its memory is in this order, and otherwise a copy whose memory is."""
    if (order := _channels_last_order(memory_format)) is None:
        return input if memory_format is MemoryFormat.PRESERVE else input.contiguous()
    if input.ndim != len(order):
        raise ShapeError(f"{memory_format.value} needs a tensor of {len(order)} dimensions, not a {input.layout}")
    result = input
    if not is_contiguous(input, memory_format):
        result = clone(apply_view(P.permute, input, (order,))).movedim(-1, 1)
        result.origin = None  # nothing else refers to its base, so it need not count as a view
    if execute.active.capture is not None:
        execute.active.capture.reshaped(input, result)
    return result


def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """A copy, which gradients flow through. It is row-major unless channels last is asked for."""
    if not isinstance(input, DispatchTensor):
        raise not_a_tensor("clone", input)
    result = apply(P.cast, (input,), (input.layout.dtype,))
    return result if memory_format is None else in_format(result, memory_format)


def contiguous(self: Tensor, memory_format: MemoryFormat | None = None) -> Tensor:
    """This tensor if it is row-major, or has channels last if that is asked, and otherwise a copy that does."""
    if memory_format is not None and _channels_last_order(memory_format):
        return in_format(self, memory_format)
    result = self if self.layout.contiguous else clone(self)
    if execute.active.capture is not None:
        execute.active.capture.reshaped(self, result)
    return result


def is_contiguous(self: Tensor, memory_format: MemoryFormat | None = None) -> bool:
    """Whether the elements lie in row-major order, or with channels last if that is asked, without gaps."""
    if memory_format is not None and (order := _channels_last_order(memory_format)):
        return self.ndim == len(order) and P.permute.restride(self.layout, (order,))[0].contiguous
    return self.layout.contiguous


def detach(input: Tensor) -> Tensor:
    """A disabled tensor that shares this one's storage."""
    if not isinstance(input, DispatchTensor):
        raise not_a_tensor("detach", input)
    try:
        result: Tensor = new_tensor(input.storage, input.layout, input.offset)
    except ComplexError:
        return complex_form("detach", input)
    return result if input.origin is None else aliased(result, alias_of(input))


def detach_(self: Tensor) -> Tensor:
    """Make this tensor a disabled leaf."""
    if self.is_leaf:
        set_requires_grad(self, False)
    self.context, self.origin = DISABLED, None
    return self
