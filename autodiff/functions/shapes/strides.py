"""Views that address a tensor's memory directly: in another dtype, or with any strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from autodiff.functions.arguments import MemoryFormat, as_int, as_ints, require_tensors
from autodiff.functions.conversion import in_format
from autodiff.functions.creation import Options, zeros
from autodiff.tape.modes import is_grad_enabled
from autodiff.tape.mutation import rebind
from autodiff.tape.record import alias_of, aliased, apply_view, untracked_view
from dispatch import execute
from dispatch import primitives as P
from dispatch.devices import META
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, DTypeError, GradientError, ShapeError
from dispatch.layout import Layout, Shape, layout_of, row_major
from dispatch.tensor import DispatchTensor, new_tensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def _retyped_layout(layout: Layout, offset: int, dtype: DType) -> Layout:
    """The last dimension grows or shrinks, so that the same bytes are covered."""
    old, new = layout.dtype.itemsize, dtype.itemsize
    if old == new:
        return layout_of(layout.shape, dtype, layout.device, layout.strides)
    problem = f"view: a {layout} with strides {list(layout.strides)} cannot be seen as {dtype.name}, since"
    if not layout.ndim or (layout.strides[-1] != 1 and layout.shape[-1] > 1):
        raise ShapeError(f"{problem} that takes a last dimension with stride 1; use .contiguous() or .reshape(1)")
    strides = [stride * old for stride in layout.strides[:-1]]
    if any(nbytes % new for nbytes in (layout.shape[-1] * old, offset * old, *strides)):
        raise ShapeError(f"{problem} its last size, other strides and offset must be multiples of {new // old}")
    shape = (*layout.shape[:-1], layout.shape[-1] * old // new)
    return layout_of(shape, dtype, layout.device, (*(nbytes // new for nbytes in strides), 1))


def reinterpreted(input: Tensor, dtype: DType) -> Tensor:
    """A disabled tensor that shows the same bytes as another dtype."""
    if dtype is input.dtype:
        return input.detach()
    layout = _retyped_layout(input.layout, input.offset, dtype)
    offset = input.offset * input.dtype.itemsize // dtype.itemsize
    return aliased(new_tensor(execute.retype(input, dtype), layout, offset), alias_of(input))


def _geometry(name: str, size: Sequence[int], stride: Sequence[int]) -> tuple[Shape, Shape, int]:
    """The checked shape and strides, and how many elements of memory they span."""
    shape, strides = as_ints((size,)), as_ints((stride,))
    if len(shape) != len(strides) or min((*shape, *strides), default=0) < 0:
        raise ArgumentError(f"{name} takes equally many sizes and strides, none negative; got {size} and {stride}")
    return shape, strides, 1 + sum((n - 1) * step for n, step in zip(shape, strides)) if all(shape) else 0


def _windows(memory: Tensor, shape: Shape, strides: Shape) -> Tensor:
    """A view with any strides of a vector that it spans exactly, made by one `unfold` for each dimension.

    Gradients and writes then need no rules of their own. Long strides go first, so that windows overlap least.
    """
    if strides == row_major(shape):
        return apply_view(P.reshape, memory, (shape,))
    order = sorted((d for d, n in enumerate(shape) if n > 1 and strides[d]), key=lambda d: (-strides[d], -shape[d]))
    for dim in order:
        memory = memory.unfold(-1, memory.shape[-1] - (shape[dim] - 1) * strides[dim], strides[dim])
    distinct = memory.squeeze(-1).permute([order.index(dim) for dim in sorted(order)])
    return distinct.reshape([n if dim in order else 1 for dim, n in enumerate(shape)]).expand(shape)


def unexpanded(input: Tensor) -> Tensor:
    """The view that undoes `expand`: each dimension of stride 0 keeps one element."""
    return input[tuple(slice(None if stride else 1) for stride in input.layout.strides)]


def _memory(input: Tensor, start: int, length: int) -> Tensor:
    """A vector of `length` elements of the storage, from `start` after the first one of `input`."""
    in_order = input
    if not input.layout.contiguous:
        in_order = input.permute(sorted(range(input.ndim), key=lambda dim: -input.layout.strides[dim]))
    if in_order.layout.contiguous and 0 <= start <= input.layout.size - length:
        return apply_view(P.reshape, in_order, ((input.layout.size,),)).narrow(0, start, length)
    if not (is_grad_enabled() and input.requires_grad):
        return untracked_view(input, layout_of((length,), input.dtype, input.device), input.offset + start)
    # Only the elements of `input` have a history, so they are written over a copy of the constants around them.
    own = unexpanded(input)
    shape, strides, span = _geometry("as_strided", own.shape, own.layout.strides)
    low = min(start, 0)
    copy = _memory(input.detach(), low, max(start + length, span) - low).clone()
    if span:
        _windows(copy.narrow(0, -low, span), shape, strides).copy_(own)
    copy.storage.refusal = "this as_strided is a copy, so a write would be lost; call it on the tensor's base"
    return copy.narrow(0, start - low, length)


def _guard_argument(input: Tensor, name: str, stays_inside: bool) -> None:
    """A plan is given only the memory that an argument spans, and a saved plan takes that to be row-major."""
    capture = execute.active.capture
    if capture is not None and input.storage in capture.arguments:
        capture.row_major_arguments.add(list(capture.arguments).index(input.storage))
        if not stays_inside:
            execute.refuse_capture(f"{name} that depends on the memory around an argument", "call it outside")


def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """A view of the storage with any sizes and strides. It starts where `input` does, or at `storage_offset`."""
    require_tensors("as_strided", input)
    shape, strides, span = _geometry("as_strided", size, stride)
    _guard_argument(input, "as_strided", storage_offset is None and span <= input.layout.span.size)
    offset, held = input.offset if storage_offset is None else as_int(storage_offset), input.storage.layout.size
    if offset < 0 or (span and offset + span > held):
        raise ShapeError(
            f"as_strided: sizes {list(shape)} with strides {list(strides)} from offset {offset} "
            f"do not fit in a storage of {held} elements"
        )
    if not span:
        return input.flatten().narrow(0, 0, 0).reshape(shape)
    return _windows(_memory(input, offset - input.offset, span), shape, strides)


def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Unpack[Options]) -> Tensor:
    """Zeros with these sizes and strides."""
    shape, strides, span = _geometry("empty_strided", size, stride)
    memory = zeros(span, **options)
    result: Tensor = new_tensor(memory.storage, layout_of(shape, memory.dtype, memory.device, strides))
    return result.requires_grad_(memory.requires_grad)


def set_(
    self: Tensor,
    source: Tensor | None = None,
    storage_offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> Tensor:
    """Share the memory of `source`, as it is or in other sizes and strides. With no source, become empty."""
    source = self.new_zeros(0) if source is None else source
    if not isinstance(source, DispatchTensor) or (source.dtype, source.device) != (self.dtype, self.device):
        raise DTypeError(f"set_ takes a {self.dtype.name} tensor on {self.device}; assign to .data to change those")
    if is_grad_enabled() and (self.requires_grad or source.requires_grad):
        raise GradientError("set_ cannot be tracked for gradients; do it inside no_grad")
    if size is not None:
        strides = row_major(size) if stride is None else stride
        source = as_strided(source, size, strides, source.offset + storage_offset if storage_offset else None)
    elif storage_offset or stride is not None:
        raise ArgumentError("set_ needs a size to go with an offset or strides")
    rebind(self, source)
    return self


def resize_(
    self: Tensor, *sizes: Any, size: Sequence[int] | None = None, memory_format: MemoryFormat | None = None
) -> Tensor:
    """Take another shape, reading the storage in order. If that is too short, it is replaced by a longer copy."""
    shape = as_ints(sizes, size)
    if shape == self.shape and memory_format is None:
        return self
    if self.requires_grad:
        raise GradientError("resize_ cannot change a tensor that requires grad; use reshape, or .detach() it")
    length = layout_of(shape, self.dtype, self.device).size
    _guard_argument(self, "resize_", False)
    kept = min(length, self.storage.layout.size - self.offset)
    memory = _memory(self, 0, kept)
    if kept < length:
        memory = execute.run(P.pad, (memory, 0), (((0, length - kept, 0),),))
    strides = row_major(shape)
    if memory_format is not None:
        strides = in_format(zeros(shape, device=META), memory_format).layout.strides
    rebind(self, new_tensor(memory.storage, layout_of(shape, self.dtype, self.device, strides), memory.offset))
    return self


def resize_as_(self: Tensor, the_template: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """`resize_` to the shape of another tensor."""
    return resize_(self, the_template.shape, memory_format=memory_format)
