"""Where a tensor's elements lie in its storage, and arithmetic on shapes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.errors import OutOfMemoryError, ShapeError
from dispatch.wording import not_for_complex

Shape = tuple[int, ...]
_MOST_BYTES = 2**48
_MOST_DIMS = 64  # NumPy's limit


class Size(tuple[int, ...]):
    """The shape of a tensor."""

    __slots__ = ()

    def numel(self) -> int:
        """The number of elements in a tensor of this shape."""
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return Size(item) if isinstance(index, slice) else item


class Layout:
    """All that an operation's checks may know of a tensor. Strides count elements.

    Get one from `layout_of`, which reuses instances so that caches can key on identity.
    """

    __slots__ = (
        "__weakref__", "before", "byte_strides", "contiguous", "device", "dtype", "nbytes", "ndim", "shape", "size",
        "strides",
    )  # fmt: skip

    def __init__(self, shape: Shape, dtype: DType, device: Device, strides: Shape) -> None:
        if len(shape) > _MOST_DIMS:
            raise ShapeError(f"a tensor can have at most {_MOST_DIMS} dimensions, not {len(shape)}")
        if dtype.is_complex:
            raise not_for_complex()
        self.shape = Size(shape)
        self.dtype = dtype
        self.device = device
        self.strides = strides
        self.byte_strides = tuple([stride * dtype.itemsize for stride in strides])
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.contiguous = self.size <= 1 or collapse(shape, strides) == [(self.size, 1)]
        # How much of the span lies before the first element, as it does if a stride is negative.
        self.before = sum([(1 - n) * stride for n, stride in zip(shape, strides) if stride < 0]) if self.size else 0

    @property
    def dense(self) -> Layout:
        """The same shape in row-major order."""
        return layout_of(self.shape, self.dtype, self.device)

    @property
    def span(self) -> Layout:
        """The stretch of memory from the lowest element to the highest."""
        if self.contiguous or not self.size:
            return self.dense
        reach = sum((n - 1) * abs(stride) for n, stride in zip(self.shape, self.strides))
        return layout_of((reach + 1,), self.dtype, self.device)

    @property
    def overlaps(self) -> bool:
        """Whether two elements may share a place, as after `expand` or `unfold`."""
        reach = 0
        for stride, n in sorted((abs(stride), n) for n, stride in zip(self.shape, self.strides) if n > 1):
            if stride <= reach:
                return self.size > 0
            reach += stride * (n - 1)
        return False

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


_in_use: weakref.WeakValueDictionary[tuple[Any, ...], Layout] = weakref.WeakValueDictionary()


def _interned(*facts: Any) -> Layout:
    """A layout evicted from `layout_of`'s cache may still be in use, and must stay the only instance with its value."""
    return _in_use.setdefault(facts, Layout(*facts))


@lru_cache(maxsize=1 << 14)
def layout_of(shape: Shape, dtype: DType, device: Device, strides: Shape | None = None) -> Layout:
    """The layout with these strides, or the row-major one."""
    if strides is not None:
        is_dense = strides == row_major(shape)
        return layout_of(shape, dtype, device) if is_dense else _interned(shape, dtype, device, strides)
    if any(n < 0 for n in shape):
        raise ShapeError(f"a shape cannot have a negative size: {list(shape)}")
    if math.prod(shape) * dtype.itemsize > _MOST_BYTES:
        raise OutOfMemoryError(f"no device can hold a {dtype.name} tensor of shape {list(shape)}")
    return _interned(shape, dtype, device, row_major(shape))


def row_major(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for n in reversed(shape):
        strides.append(step)
        step *= max(n, 1)
    return tuple(reversed(strides))


def collapse(shape: Iterable[int], strides: Iterable[int]) -> list[tuple[int, int]]:
    """The fewest (size, stride) pairs that visit the same places in the same order."""
    runs: list[tuple[int, int]] = []
    for n, stride in zip(shape, strides):
        if n == 1:
            continue
        if runs and runs[-1][1] == n * stride:
            runs[-1] = (runs[-1][0] * n, stride)
        else:
            runs.append((n, stride))
    return runs


def broadcast_shapes(*shapes: Sequence[int], operation: str = "broadcast") -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if result[dim] == 1:
                result[dim] = shape[dim]
            elif shape[dim] not in (1, result[dim]):
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise ShapeError(
                    f"{operation}: shapes {listed} do not broadcast, since {result[dim]} meets {shape[dim]} at "
                    f"dimension {dim}. Counted from the end, sizes must be equal or 1"
                )
    return tuple(result)


def broadcast_strides(layout: Layout, shape: Shape) -> Shape:
    """The strides that repeat `layout` to fill `shape`."""
    added = len(shape) - layout.ndim
    return (0,) * added + tuple(s if n == m else 0 for n, m, s in zip(layout.shape, shape[added:], layout.strides))


def replaced(values: Sequence[int], dim: int, value: int) -> Shape:
    """A shape or strides with one entry changed."""
    return (*values[:dim], value, *values[dim + 1 :])


def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple
