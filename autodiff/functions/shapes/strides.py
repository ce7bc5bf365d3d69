"""Views that address a tensor's memory directly: in another dtype, or with any strides."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autodiff.autograd.record import alias_of, aliased
from dispatch import execute
from dispatch.dtypes import DType
from dispatch.errors import ShapeError
from dispatch.layout import Layout, layout_of
from dispatch.tensor import new_tensor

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
