"""`x[...]`, reading and writing. Integers, slices, None and `...` make a view; tensors then pick from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.functions.arguments import require_tensors
from autodiff.functions.creation import tensor
from autodiff.functions.indexing.picking import Picks, broadcast_value, picked, write_picked
from autodiff.functions.indexing.reading import beside, checked, spread_along
from autodiff.functions.pointwise import where
from autodiff.tape.composites import composite
from autodiff.tape.mutation import assign
from autodiff.tape.record import apply, apply_view
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.devices import Device
from dispatch.dtypes import Category
from dispatch.errors import ArgumentError, DTypeError, IndexingError
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_PLAIN = frozenset({int, slice, type(None), type(Ellipsis)})
_STALE = "in a plan, x[i] with a tensor i is a copy, so this write would be lost; assign to x[i] instead"


def _index_tensor(item: Any, device: Device) -> Tensor:
    try:
        index = item if isinstance(item, DispatchTensor) else tensor(item, device=device)
    except DTypeError:
        index = None
    found: Any = index
    if isinstance(item, list | tuple | range) and found is not None and not found.numel():
        return found.long()
    if found is None or found.dtype.category > Category.INTEGER:
        given = getattr(item, "layout", type(item).__name__)
        raise IndexingError(f"cannot index by a {given}; use integers, slices, None, ..., or integer or bool tensors")
    if found.dtype is dtypes.uint8 and found.ndim:
        return found.bool()
    return found.long() if found.dtype.category is Category.INTEGER and found.dtype.itemsize < 4 else found


def _item(item: Any, device: Device) -> Any:
    """One entry of a key, as a plain value or a tensor. Except in a dry run, a 0-d integer tensor becomes an int."""
    if type(item) in _PLAIN:
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    index = _index_tensor(item, device)
    if index.ndim or index.dtype is dtypes.bool or execute.is_dry_run():
        return index
    execute.refuse_capture("a view at the position that a 0-d tensor holds", "index by a tensor of shape (1,)")
    return int(index)


def _entries(key: Any) -> tuple[Any, ...]:
    if isinstance(key, tuple):
        return key
    # PyTorch takes a short list that holds more than numbers for a tuple.
    parts = (list, tuple, slice, DispatchTensor, np.ndarray, type(None), type(Ellipsis))
    return tuple(key) if isinstance(key, list) and len(key) < 32 and any(isinstance(x, parts) for x in key) else (key,)


def _width(item: Any) -> int:
    """How many dimensions an entry consumes."""
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, DispatchTensor) and item.dtype is dtypes.bool else 1


def _span(item: slice, length: int) -> range:
    try:
        span = range(*item.indices(length))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"cannot slice by {item}: {error}") from None
    if span.step < 0:
        raise ArgumentError(f"a slice's step must be positive, got {span.step}; reverse with .flip(dim)")
    return span


def _viewed(input: Tensor, key: Any) -> tuple[Tensor, Picks]:
    """Apply the plain entries of a key, and list the rest."""
    items: Sequence[Any] = (key,) if type(key) in _PLAIN else _entries(key)
    if not _PLAIN.issuperset(map(type, items)):
        items = [_item(item, input.device) for item in items]
    sizes, result, dim = tuple(input.layout.shape), input, 0
    gone = 0  # dimensions that an integer has removed from `result`
    shape: list[int] = []
    picks: Picks = []
    for item in items:
        if item is None:
            shape.append(1)
        elif item is Ellipsis:
            if [*map(type, items)].count(type(Ellipsis)) > 1:
                raise IndexingError("an index can hold only one ...")
            skipped = max(len(sizes) - sum(map(_width, items)), 0)
            shape += sizes[dim : dim + skipped]
            dim += skipped
        elif dim >= len(sizes) and _width(item):
            raise IndexingError(f"too many indices for a {input.layout}" + ("" if sizes else "; use .item()"))
        elif type(item) is int:
            if not -sizes[dim] <= item < sizes[dim]:
                raise IndexingError(f"index {item} is out of range for dimension {dim} of a {input.layout}")
            result = apply_view(P.select, result, (dim - gone, item % sizes[dim]))
            dim, gone = dim + 1, gone + 1
        elif type(item) is slice:
            span, capture = _span(item, sizes[dim]), execute.active.capture
            if (capture is not None and capture.slicing(item)) or len(span) != sizes[dim]:
                result = apply_view(P.slice, result, (dim - gone, span.start, len(span), span.step))
            shape.append(len(span))
            dim += 1
        else:
            covered = sizes[dim : dim + _width(item)]
            if item.dtype is dtypes.bool and item.shape != covered:
                raise IndexingError(f"a mask {item.layout} does not match a {input.layout} from dimension {dim}")
            picks.append((len(shape), item if item.ndim or item.dtype is not dtypes.bool else item.reshape(1)))
            shape += covered or (1,)
            dim += len(covered)
    final = (*shape, *sizes[dim:])
    if result is input or final != result.layout.shape:
        result = apply_view(P.reshape, result, (final,))
    return result, picks


@composite()
def _rows(input: Tensor, index: Any) -> Tensor:
    """`input[index]`, as for a batch or an embedding, without the cost of the general case."""
    spread = spread_along(checked(index, input.shape[0], from_end=True), input, 0)
    rows = apply(P.gather, (input, spread), (0,))
    return rows if index.ndim == 1 else rows.reshape((*index.shape, *input.shape[1:]))


def getitem(self: Tensor, key: Any) -> Tensor:
    """`self[key]`."""
    if type(key) is int and (shape := tuple(self.layout.shape)) and 0 <= key < shape[0]:  # fast path: a dataset's row
        return apply_view(P.select, self, (0, key))
    if type(key) is np.ndarray and key.dtype == np.int64 and key.ndim:
        key = tensor(key, device=self.device)
    if isinstance(key, DispatchTensor) and key.dtype is dtypes.int64 and key.ndim and self.ndim:
        return _rows(self, key)
    view, picks = _viewed(self, key)
    if not picks:
        return view
    result = picked(view, picks)
    if not any(index.ndim for _, index in picks):
        result.storage.refusal = _STALE
    return result


def _assigned(self: Tensor, value: Any) -> Tensor:
    if isinstance(value, DispatchTensor):
        return value  # type: ignore[return-value]
    return self.new_tensor(value) if hasattr(value, "__len__") else self.new_full((), value)


def _put(self: Tensor, key: Any, value: Any, accumulate: bool) -> None:
    view, picks = _viewed(self, key)
    source = _assigned(self, value)
    if not picks:
        source = broadcast_value(source, view.shape)
        assign(view, view + source if accumulate else source, "setitem")
    elif len(picks) == 1 and picks[0][1].dtype is dtypes.bool and source.layout.size == 1 and not accumulate:
        dim, mask = picks[0]  # no positions are needed, so this can be compiled
        mask = beside(mask, view).reshape(*mask.shape, *[1] * (view.ndim - dim - mask.ndim))
        assign(view, where(mask, source.to(view).reshape(()), view), "setitem")
    else:
        write_picked(view, picks, source, accumulate)


def setitem(self: Tensor, key: Any, value: Any) -> None:
    """`self[key] = value`."""
    is_row = type(key) is int and (shape := tuple(self.layout.shape)) and 0 <= key < shape[0]
    if is_row and isinstance(value, DispatchTensor) and value.layout.shape == shape[1:]:  # fast path: filling a buffer
        assign(apply_view(P.select, self, (0, key)), value, "setitem")  # type: ignore[arg-type]
    else:
        _put(self, key, value, False)


def index_put_(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`input[indices] = values`. With `accumulate` they are added, once for each time an index is repeated."""
    _put(input, tuple(indices), values, accumulate)
    return input


def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`index_put_` on a copy."""
    require_tensors("index_put", input)
    return index_put_(input.clone(), indices, values, accumulate)
