"""Views: operations that only compute new strides, the same for every backend."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from dispatch.errors import ShapeError
from dispatch.layout import Layout, Shape, broadcast_strides, collapse, layout_of, replaced, row_major

Restrided = tuple[Shape, Shape, int]
"""A view's shape, its strides, and how far its first element is from the operand's."""


class View:
    """Dimensions and bounds arrive already normalised, so a rule checks only what depends on the shape."""

    operands = ("a",)

    def __init__(self, rule: Callable[..., Restrided]) -> None:
        self.name = rule.__name__
        self.attrs = rule.__code__.co_varnames[1 : rule.__code__.co_argcount]
        self.rule = rule
        self.restride = lru_cache(maxsize=1 << 12)(self._restride)

    def _restride(self, a: Layout, attrs: tuple[Any, ...]) -> tuple[Layout, int]:
        shape, strides, shift = self.rule(a, *attrs)
        return layout_of(tuple(shape), a.dtype, a.device, tuple(strides)), shift

    def __repr__(self) -> str:
        return self.name


@lru_cache(maxsize=1 << 12)
def reshaped_strides(a: Layout, shape: Shape) -> Shape | None:
    """The strides that show `a` in another shape of the same size, or None if it takes a copy."""
    if a.contiguous:
        return row_major(shape)
    runs, strides = collapse(a.shape, a.strides), []
    left, step = 1, 1
    for n in reversed(shape):
        if left == 1 and n != 1:
            left, step = runs.pop()
        if left % n:
            return None
        strides.append(step)
        left, step = left // n, step * n
    return tuple(reversed(strides))


@View
def reshape(a: Layout, shape: Shape) -> Restrided:
    strides = reshaped_strides(a, shape) if math.prod(shape) == a.size else None
    if strides is None:
        raise ShapeError(f"view: {a} with strides {list(a.strides)} cannot be seen as {list(shape)}; use reshape")
    return shape, strides, 0


@View
def permute(a: Layout, order: Shape) -> Restrided:
    if sorted(order) != list(range(a.ndim)):
        raise ShapeError(f"permute: {list(order)} must name each dimension of {a} once")
    return tuple(a.shape[dim] for dim in order), tuple(a.strides[dim] for dim in order), 0


@View
def expand(a: Layout, shape: Shape) -> Restrided:
    fits = len(shape) >= a.ndim and all(n in (1, m) for n, m in zip(reversed(a.shape), reversed(shape)))
    if not fits or any(n < 0 for n in shape):
        raise ShapeError(f"cannot expand {list(a.shape)} to {list(shape)}; only sizes of 1 can be repeated")
    return shape, broadcast_strides(a, shape), 0


class _Slicing(View):
    """Caches `x[i]` once for all `i`, since only the offset differs. Otherwise reading a data set would always miss."""

    def __init__(self, rule: Callable[..., Restrided]) -> None:
        super().__init__(rule)
        self._cached, self.restride = self.restride, self._shifted  # type: ignore[assignment]

    def _shifted(self, a: Layout, attrs: tuple[Any, ...]) -> tuple[Layout, int]:
        dim, start, count, step = attrs
        if count == 1 and 0 <= start < a.shape[dim]:
            return self._cached(a, (dim, 0, 1, step))[0], start * a.strides[dim]
        return self._cached(a, attrs)


@_Slicing
def slice(a: Layout, dim: int, start: int, count: int, step: int) -> Restrided:
    """`step` may be negative."""
    if count and not (0 <= start < a.shape[dim] and 0 <= start + (count - 1) * step < a.shape[dim]):
        raise ShapeError(f"slice: {count} elements from {start} do not fit in dimension {dim} of {a}")
    return replaced(a.shape, dim, count), replaced(a.strides, dim, a.strides[dim] * step), start * a.strides[dim]


class _Selecting(_Slicing):
    def _shifted(self, a: Layout, attrs: tuple[Any, ...]) -> tuple[Layout, int]:
        dim, index = attrs
        return self._cached(a, (dim, 0))[0], index * a.strides[dim]


@_Selecting
def select(a: Layout, dim: int, index: int) -> Restrided:
    """One position along `dim`, without that dimension."""
    return a.shape[:dim] + a.shape[dim + 1 :], a.strides[:dim] + a.strides[dim + 1 :], index * a.strides[dim]


@View
def unfold(a: Layout, dim: int, size: int, step: int) -> Restrided:
    """Windows along `dim`, with a new last dimension that runs through each."""
    if not 0 <= size <= a.shape[dim] or step < 1:
        raise ShapeError(f"a window of {size} with step {step} does not fit in dimension {dim} of {a}")
    shape = replaced(a.shape, dim, (a.shape[dim] - size) // step + 1)
    return (*shape, size), (*replaced(a.strides, dim, a.strides[dim] * step), a.strides[dim]), 0


@View
def diagonal(a: Layout) -> Restrided:
    """The diagonal of the last two dimensions, which have one size."""
    return a.shape[:-1], (*a.strides[:-2], a.strides[-2] + a.strides[-1]), 0
