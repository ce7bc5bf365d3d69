"""Picking elements by tensors of positions or by masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.functions.arguments import as_dim, as_int, as_ints, is_gpu, require_ndim, require_tensors
from autodiff.functions.creation import arange
from autodiff.functions.decorators import keywords
from autodiff.functions.reductions import searchsorted
from autodiff.functions.shapes import broadcast_shapes, broadcast_tensors, stack
from autodiff.tape.composites import composite
from autodiff.tape.record import apply
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.devices import CPU
from dispatch.dtypes import Category
from dispatch.errors import ArgumentError, DeviceError, DTypeError, ShapeError, UnsupportedError
from dispatch.layout import Shape, replaced
from dispatch.tensor import DispatchTensor
from dispatch.wording import conversion_hint, type_name

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

MANY = 1 << 16  # elements


def checked(index: Tensor, size: int, *, from_end: bool = False) -> Tensor:
    """Report an index outside `range(size)`, before `gather` or `scatter` quietly passes over it."""
    if not isinstance(index, DispatchTensor) or index.dtype not in (dtypes.int64, dtypes.int32):
        raise index_error(index)
    distinct = _unexpanded(index) if 0 in index.layout.strides else index
    apply(P.check_range, (distinct,), (-size if from_end else 0, size))
    return index


def _unexpanded(index: Tensor) -> Tensor:
    for dim, (length, stride) in enumerate(zip(index.shape, index.layout.strides)):
        if length > 1 and not stride:
            index = index.narrow(dim, 0, 1)
    return index


def index_error(index: Any) -> DTypeError:
    """The error for something that cannot serve as indices."""
    hint = "convert them with .long()" if isinstance(index, DispatchTensor) else conversion_hint(index)
    return DTypeError(f"indices must be an int64 or int32 tensor, not a {_shown(index)}; {hint}")


def _shown(value: Any) -> str:
    return str(value.layout) if isinstance(value, DispatchTensor) else type_name(value)


def beside(index: Tensor, input: Tensor) -> Tensor:
    """`index`, moved to the device of `input`. Only an index on the CPU may index a tensor on another device."""
    if index.device is not input.device and index.device is not CPU:
        raise DeviceError(
            f"an index on {index.device} cannot index a tensor on {input.device}; move it with .to('{input.device}'), "
            f"or if the tensor is a model's weight, move the whole model with model.to('{index.device}')"
        )
    return index.to(input.device)


def cropped(name: str, input: Tensor, index: Tensor, dim: int | None) -> Tensor:
    """The part of `input` that `index` covers, in every dimension but `dim`."""
    if index.ndim != input.ndim or any(m > n for d, (m, n) in enumerate(zip(index.shape, input.shape)) if d != dim):
        raise ShapeError(
            f"{name}: the index {index.layout} must have as many dimensions as {input.layout}, and fit within it"
        )
    for d, (m, n) in enumerate(zip(index.shape, input.shape)):
        if d != dim and m != n:
            input = input.narrow(d, 0, m)
    return input


def spread_along(index: Tensor, input: Tensor, dim: int) -> Tensor:
    """Positions along `dim`, repeated along the other dimensions of `input`."""
    count = index.layout.size
    return (
        beside(index, input).reshape(replaced([1] * input.ndim, dim, count)).expand(replaced(input.shape, dim, count))
    )


@keywords
@composite()
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """For each element of `index`, the element of `input` at that position along `dim`."""
    if sparse_grad:
        raise UnsupportedError("gather: sparse_grad is not supported; leave it out")
    dim = as_dim(dim, input.ndim)
    if isinstance(index, DispatchTensor) and not index.layout.size:
        return input.flatten().narrow(0, 0, 0).reshape(index.shape).clone()
    checked(index, input.shape[dim] if input.ndim else 1)
    if not (input.ndim and index.ndim) and max(input.ndim, index.ndim) < 2:
        return apply(P.gather, (input.flatten(), index.flatten()), (0,)).reshape(index.shape)
    return apply(P.gather, (cropped("gather", input, index, dim), index), (dim,))


@keywords
@composite()
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` at a vector of positions."""
    dim = as_dim(dim, input.ndim)
    if not input.ndim:
        return gather(input, 0, index).reshape(())
    require_ndim("index_select's index", checked(index, input.shape[dim]), 0, 1)
    return apply(P.gather, (input, spread_along(index, input, dim)), (dim,))


def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at positions in the flattened tensor. Negative ones count from the end."""
    require_tensors("take", input)
    positions = checked(index, input.layout.size, from_end=True).flatten()
    return apply(P.gather, (input.flatten(), positions), (0,)).reshape(index.shape)


@keywords
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, with the other dimensions broadcast."""
    if dim is None:
        return take(input, indices.flatten())
    if input.ndim != indices.ndim:
        raise ShapeError(f"take_along_dim: {input.layout} and {indices.layout} need equally many dimensions")
    dim = as_dim(dim, input.ndim)
    shape = broadcast_shapes(replaced(input.shape, dim, 1), replaced(indices.shape, dim, 1))
    checked(indices, input.shape[dim], from_end=True)
    return apply(P.gather, [x.expand(replaced(shape, dim, x.shape[dim])) for x in (input, indices)], (dim,))


def require_mask(name: str, mask: Tensor) -> None:
    """Raise unless `mask` is a bool tensor."""
    if getattr(mask, "dtype", None) is not dtypes.bool:
        raise DTypeError(f"{name}: the mask must be a bool tensor, not a {_shown(mask)}; compare it, as in mask != 0")


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where `mask` holds, as a vector."""
    require_tensors("masked_select", input)
    require_mask("masked_select", mask)
    values, chosen = broadcast_tensors(input, mask)
    return values.flatten()[chosen.flatten()]


def is_large_on_a_gpu(input: Tensor) -> bool:
    """Whether `input` is on a GPU, and so large that a search's hundred launches cost less than a trip to the host."""
    return input.layout.size >= MANY and is_gpu(input.device)


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The positions of the elements that are not zero: a row for each, or a vector for each dimension."""
    require_tensors("nonzero", input)
    remedy = (
        "Keep the shape with autodiff.where or a loss's ignore_index, "
        "or take mask.nonzero() outside the step and pass the positions in"
    )
    operation, chosen = "nonzero, or indexing by a mask,", input.bool()
    if is_large_on_a_gpu(chosen) and (count := execute.to_host(chosen.sum(), operation, remedy).item()) >= MANY:
        flat = searchsorted(chosen.flatten().cumsum(0), arange(1, count + 1, device=input.device))
        found = unravel_index(flat, input.shape)
        return found if as_tuple else stack(found, 1)
    mask = execute.to_host(chosen, operation, remedy)
    places = _coordinates(np.flatnonzero(mask), mask.shape)
    if as_tuple:
        return tuple(execute.from_host(along, input.device) for along in places)
    return execute.from_host(np.stack(places, 1)[:, : mask.ndim], input.device)


def _coordinates(flat: np.ndarray, shape: Shape) -> list[np.ndarray]:
    """NumPy searches a vector, and divides by one number, several times as fast as it searches more dimensions."""
    places = []
    for length in reversed(shape[1:]):
        outer = flat // max(length, 1)
        flat -= outer * length
        places.append(flat)
        flat = outer
    return [flat, *reversed(places)]


def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """The first `size` rows of `nonzero`, and rows of `fill_value` if there are fewer. No value is read."""
    require_tensors("nonzero_static", input)
    if as_int(size) < 0:
        raise ArgumentError(f"nonzero_static: the size cannot be negative, got {size}")
    if not (input.ndim and input.layout.size):
        return input.new_full((size, input.ndim), fill_value, dtype=dtypes.int64)
    # Non-zero number k, from 0, lies at the count of elements whose running total of non-zeros is at most k.
    ranks = input.flatten().bool().cumsum(0).clamp_max(size)
    positions = ranks.new_zeros(size + 1).index_add(0, ranks, ranks.new_ones(ranks.shape)).cumsum(0)[:size]
    rows = stack(unravel_index(positions, input.shape), 1)
    return rows.masked_fill((positions == len(ranks)).unsqueeze(1), fill_value)


def argwhere(input: Tensor) -> Tensor:
    """`nonzero`, with a row for each element."""
    return nonzero(input)


def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    """Positions in a flattened tensor, as positions along each dimension of `shape`."""
    require_tensors("unravel_index", indices)
    sizes = as_ints((shape,))
    if indices.dtype.category is not Category.INTEGER or min(sizes, default=0) < 0:
        raise DTypeError(f"unravel_index takes integers and a shape, not a {indices.layout} and {list(sizes)}")
    return tuple(indices.long() // math.prod(sizes[dim + 1 :]) % n for dim, n in enumerate(sizes))
