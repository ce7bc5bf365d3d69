"""Indexed writes that touch only the elements which they name.

An indexed write is defined as a scatter, which gives a changed copy, and then a write of that copy over the whole
tensor. Gradients, `vmap` and plans all see that form. But a replay buffer or a memory bank is far larger than what a
step writes to it, so where nothing records the write, the scatter goes straight into the tensor's memory.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from autodiff.functions.arguments import as_dim, is_gpu
from autodiff.functions.indexing import writing
from autodiff.functions.indexing.reading import MANY, cropped
from autodiff.functions.updates import in_place
from autodiff.tape.modes import mode
from autodiff.tape.mutation import assign, is_tracked, scatter_in_place
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.layout import Layout
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.functions.arguments import Operand
    from autodiff.tensor_class import Tensor
    from dispatch.dtypes import Scalar

__all__ = ["index_add_", "index_copy_", "index_fill_", "scatter_", "scatter_add_"]

# How many times larger than the write the tensor must be. Scattering in place flushes lazy work, so it must save much.
_LEAST_RATIO = 8
# A GPU thread takes the indices in order, and for each one the device could copy about this many elements.
_ELEMENTS_PER_INDEX = 1 << 13
_NUMBERS = (bool, int, float)


def may_scatter_in_place(target: Tensor, accumulate: bool, *operands: Any) -> bool:
    """Whether `target` is large, and a write of these operands to it needs no gradient and no sum in a wider dtype."""
    if type(layout := target.layout) is not Layout or layout.size < MANY or not execute.can_scatter_in_place(target):
        return False
    if accumulate and (layout.dtype is dtypes.bool or layout.dtype.computed is not layout.dtype):
        return False
    if not all(type(x.layout) is Layout if isinstance(x, DispatchTensor) else type(x) in _NUMBERS for x in operands):
        return False  # the copying form has the errors for those, and takes complex numbers
    return not (is_tracked(target) or (mode.enabled and any(getattr(x, "requires_grad", False) for x in operands)))


def is_small_write(target: Tensor, elements: int, indices: int) -> bool:
    """Whether a write of this many elements, at this many indices along a dimension, is small beside `target`."""
    work = _LEAST_RATIO * elements + (_ELEMENTS_PER_INDEX * indices if is_gpu(target.device) else 0)
    return elements > 0 and work <= target.layout.size


def _store(target: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    if not is_small_write(target, index.layout.size, index.shape[dim]):
        return assign(target, writing.scattered(target, dim, index, source, accumulate), "scatter_")
    return scatter_in_place(target, P.scatter_add if accumulate else P.scatter, index, source, dim)


def _try_elements(name: str, self: Tensor, dim: int, index: Any, src: Operand, accumulate: bool) -> bool:
    has_elements = isinstance(index, DispatchTensor) and index.layout.size > 0 and index.layout.ndim > 0
    if not (has_elements and may_scatter_in_place(self, accumulate, src)):
        return False
    covered = cropped(name, self, index, as_dim(dim, self.ndim))
    writing.scatter_by(name, covered, dim, index, src, partial(_store, accumulate=accumulate))
    return True


def _try_slices(name: str, self: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> bool:
    if not (isinstance(source, DispatchTensor) and may_scatter_in_place(self, accumulate, source)):
        return False
    writing.write_slices_by(name, self, dim, index, source, partial(_store, accumulate=accumulate))
    return True


def _in_place(function: Callable[..., Tensor], attempt: Callable[..., bool]) -> Callable[..., Tensor]:
    """The in-place form of `function`. `attempt` takes the same arguments, and says whether it has done the write."""
    copying, takes = in_place(function), frozenset(inspect.signature(attempt).parameters).issuperset

    @wraps(copying)
    def update(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_done = takes(kwargs) and may_scatter_in_place(self, False) and attempt(self, *args, **kwargs)
        return self if is_done else copying(self, *args, **kwargs)

    return update


def _try_scatter(
    self: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: Any = None
) -> bool:
    is_plain = (src is None) != (value is None) and reduce in (None, "add")
    return is_plain and _try_elements("scatter", self, dim, index, value if src is None else src, reduce == "add")


def _try_scatter_add(self: Tensor, dim: int, index: Tensor, src: Tensor) -> bool:
    return _try_elements("scatter_add", self, dim, index, src, True)


def _try_index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> bool:
    return type(alpha) in _NUMBERS and _try_slices(
        "index_add", self, dim, index, source if alpha == 1 else source * alpha, True
    )


def _try_index_copy(self: Tensor, dim: int, index: Tensor, source: Tensor) -> bool:
    return _try_slices("index_copy", self, dim, index, source, False)


def _try_index_fill(self: Tensor, dim: int, index: Tensor, value: Operand) -> bool:
    return _try_slices("index_fill", self, dim, index, writing.one_value("index_fill", self, value), False)


scatter_ = _in_place(writing.scatter, _try_scatter)
scatter_add_ = _in_place(writing.scatter_add, _try_scatter_add)
index_add_ = _in_place(writing.index_add, _try_index_add)
index_copy_ = _in_place(writing.index_copy, _try_index_copy)
index_fill_ = _in_place(writing.index_fill, _try_index_fill)
