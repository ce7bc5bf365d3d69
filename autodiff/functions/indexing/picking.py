"""Advanced indexing: reading and writing at the places that index tensors and masks pick.

Any number of indices become one gather or scatter. Their dimensions are moved together and merged into one, and the
indices are combined into positions along it.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from autodiff.functions.indexing.reading import MANY, beside, checked, nonzero, spread_along
from autodiff.functions.indexing.scattering_in_place import is_small_write, may_scatter_in_place
from autodiff.functions.indexing.writing import scattered
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import broadcast_shapes
from autodiff.tape.composites import composite
from autodiff.tape.mutation import assign, is_tracked, scatter_in_place
from autodiff.tape.record import apply, untracked_view
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.errors import IndexingError, ShapeError
from dispatch.layout import Layout, Shape, layout_of

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

Picks = list[tuple[int, "Tensor"]]
"""Index tensors, each with the dimension of the view where it starts."""


def _indices(picks: Picks) -> tuple[Shape, list[Tensor]]:
    """The dimensions that are indexed, and an integer index for each. A mask gives its positions."""
    found: dict[int, Tensor] = {}
    for dim, index in picks:
        found.update(enumerate(nonzero(index, as_tuple=True) if index.dtype is dtypes.bool else [index], dim))
    return tuple(found), list(found.values())


class _Picking:
    """Index tensors as one vector of positions along one dimension, into which their dimensions are merged."""

    def __init__(self, view: Tensor, dims: Shape, indices: list[Tensor]) -> None:
        self._indices = [checked(index, view.shape[dim], from_end=True) for dim, index in zip(dims, indices)]
        try:
            self._picked = broadcast_shapes(*(index.shape for index in indices))
        except ShapeError as error:
            raise IndexingError(f"the index tensors do not fit each other; {error}") from None
        others = [dim for dim in range(view.ndim) if dim not in dims]
        # The picked dimensions stand where the indices stood, or first if a slice parts them. A 0-d one is an integer.
        places = {sum(other < dim for other in others) for dim, index in zip(dims, indices) if index.ndim}
        self._dim = places.pop() if len(places) == 1 else 0
        self._order = [*others[: self._dim], *dims, *others[self._dim :]]
        self._unpermuted = view
        self._view, self._indexed = view.permute(self._order), slice(self._dim, self._dim + len(dims))
        self._shape = self._replacing_indexed(self._view.shape, self._picked)

    def read(self, in_memory: bool = False) -> Tensor:
        merged, index = self._in_memory() if in_memory else self._flattened()
        return apply(P.gather, (merged, index), (self._dim,)).reshape(self._shape)

    def written(self, value: Tensor, accumulate: bool) -> Tensor:
        """A copy of the view, with `value` at the picked places."""
        merged, index = self._flattened()
        result = scattered(merged, self._dim, index, self._source(value, index), accumulate).reshape(self._view.shape)
        return result.permute([self._order.index(dim) for dim in range(result.ndim)])

    def write(self, value: Tensor, accumulate: bool) -> None:
        """Write to a view that `may_scatter_in_place` allows."""
        if not is_small_write(self._view, math.prod(self._shape), math.prod(self._picked)):
            assign(self._unpermuted, self.written(value, accumulate), "index_put_")
            return
        merged, index = self._in_memory()
        scatter_in_place(
            merged, P.scatter_add if accumulate else P.scatter, index, self._source(value, index), self._dim
        )

    def _source(self, value: Tensor, index: Tensor) -> Tensor:
        return broadcast_value(value.to(self._view), self._shape).reshape(index.shape)

    def _replacing_indexed(self, sizes: Shape, new: Shape) -> Shape:
        return (*sizes[: self._indexed.start], *new, *sizes[self._indexed.stop :])

    def _counted_from_front(self, n: int) -> Tensor:
        """The nth index tensor, without negative values."""
        index = beside(self._indices[n], self._view)
        return where(index < 0, index + self._view.shape[self._dim + n], index)

    def _flattened(self) -> tuple[Tensor, Tensor]:
        """The view with its indexed dimensions merged, which may take a copy, and the positions in that."""
        merged, positions = self._view.flatten(self._dim, self._indexed.stop - 1), self._indices[0]
        for n in range(1, len(self._indices)):  # the first index may stay negative, and count from the merged end
            positions = beside(positions, merged).long() * self._view.shape[self._dim + n] + self._counted_from_front(n)
        return merged, spread_along(positions, merged, self._dim)

    def _in_memory(self) -> tuple[Tensor, Tensor]:
        """As `_flattened`, but never a copy: the merged dimension runs through all the memory that they span.

        It therefore shows elements outside the view too, and has no gradient.
        """
        layout = self._view.layout
        sizes, strides = layout.shape[self._indexed], layout.strides[self._indexed]
        if P.reshaped_strides(layout, self._replacing_indexed(layout.shape, (math.prod(sizes),))) is not None:
            return self._flattened()
        unit = math.gcd(*strides)
        length = 1 + sum((n - 1) * stride for n, stride in zip(sizes, strides)) // unit
        shape, steps = (
            self._replacing_indexed(layout.shape, (length,)),
            self._replacing_indexed(layout.strides, (unit,)),
        )
        merged = untracked_view(self._view, layout_of(shape, layout.dtype, layout.device, steps), self._view.offset)
        positions: Any = 0
        is_valid: Any = True
        for n, (size, stride) in enumerate(zip(sizes, strides)):
            index = self._counted_from_front(n).long()
            positions, is_valid = positions + index * (stride // unit), (index >= 0) & (index < size) & is_valid
        # A GPU reports a bad index only later, and meanwhile it must not reach the view's neighbours in memory.
        return merged, spread_along(where(is_valid, positions, length), merged, self._dim)


@composite()
def _read(view: Tensor, dims: Shape, indices: list[Tensor]) -> Tensor:
    return _Picking(view, dims, indices).read()


@composite()
def _written(view: Tensor, dims: Shape, indices: list[Tensor], value: Tensor, accumulate: bool) -> Tensor:
    return _Picking(view, dims, indices).written(value, accumulate)


def _suits_memory_access(view: Tensor) -> bool:
    """Whether a view is costly to copy, and suits `_in_memory`: it is not reversed, captured or tracked."""
    layout = view.layout
    is_large = type(layout) is Layout and layout.size >= MANY and not layout.before
    return is_large and execute.active.capture is None and not is_tracked(view)


def broadcast_value(value: Tensor, shape: Shape) -> Tensor:
    """As an assignment broadcasts: spare first dimensions of size 1 are dropped."""
    spare = value.ndim - len(shape)
    if spare > 0 and math.prod(value.shape[:spare]) == 1:
        value = value.reshape(value.shape[spare:])
    return value if value.shape == shape else value.expand(shape)


def picked(view: Tensor, picks: Picks) -> Tensor:
    """A copy of the elements that are picked."""
    if _suits_memory_access(view):
        return _Picking(view, *_indices(picks)).read(in_memory=True)
    return _read(view, *_indices(picks))


def write_picked(view: Tensor, picks: Picks, value: Tensor, accumulate: bool) -> None:
    """Write `value` to the elements that are picked, or add it to them."""
    if _suits_memory_access(view) and may_scatter_in_place(view, accumulate, value):
        _Picking(view, *_indices(picks)).write(value, accumulate)
    else:
        assign(view, _written(view, *_indices(picks), value, accumulate), "index_put_")
