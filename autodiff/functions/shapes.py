"""Functions that rearrange elements, as views where they can."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from autodiff.autograd.record import apply, apply_view
from autodiff.functions.arguments import as_dim, as_dims, as_int, as_ints
from dispatch import primitives as P
from dispatch.dtypes import Scalar
from dispatch.errors import ArgumentError, IndexingError, ShapeError
from dispatch.layout import Shape

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def _resolved(input: Tensor, shape: Shape) -> Shape:
    """`shape` with its -1 filled in."""
    size, known = input.layout.size, math.prod(n for n in shape if n != -1)
    if shape.count(-1) == 1 and known > 0 and size % known == 0:
        shape = tuple(size // known if n == -1 else n for n in shape)
    if math.prod(shape) != size or min(shape, default=0) < 0:
        raise ShapeError(f"reshape: the {size} elements of a {input.layout} do not make the shape {list(shape)}")
    return shape


def reshape(input: Tensor, *shape: Any) -> Tensor:
    """A view in another shape if the strides allow one, else a copy."""
    sizes = _resolved(input, as_ints(shape))
    return apply_view(
        P.reshape, input if P.reshaped_strides(input.layout, sizes) is not None else input.clone(), (sizes,)
    )


def view(self: Tensor, *shape: Any) -> Tensor:
    """Like `reshape`, but a copy refuses writes, since they would not reach this tensor."""
    result = reshape(self, *shape)
    if result.storage is not self.storage:
        result.storage.refusal = "this .view() of a strided tensor is a copy, so a write would be lost; use reshape"
    return result


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, end, shape = as_dim(start_dim, input.ndim), as_dim(end_dim, input.ndim), input.shape
    if start > end:
        raise ArgumentError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(input, *shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    dim = as_dim(dim, input.ndim + 1)
    return apply_view(P.reshape, input, ((*input.shape[:dim], 1, *input.shape[dim:]),))


def permute(input: Tensor, *dims: Any) -> Tensor:
    return apply_view(P.permute, input, (tuple([as_dim(dim, input.ndim) for dim in as_ints(dims)]),))


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    first, second, order = as_dim(dim0, input.ndim), as_dim(dim1, input.ndim), list(range(input.ndim))
    if order:
        order[first], order[second] = second, first
    return apply_view(P.permute, input, (tuple(order),))


def movedim(input: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(input.ndim))
    order.insert(as_dim(destination, input.ndim), order.pop(as_dim(source, input.ndim)))
    return permute(input, order)


def expand(self: Tensor, *size: Any) -> Tensor:
    shape = as_ints(size)
    if -1 in shape:
        old = (-1,) * (len(shape) - self.ndim) + tuple(self.shape)
        shape = tuple(kept if n == -1 else n for n, kept in zip(shape, old))
    return apply_view(P.expand, self, (shape,))


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    dim, start, length = as_dim(dim, input.ndim), as_int(start), as_int(length)
    if length < 0:
        raise ArgumentError(f"narrow: the length cannot be negative, got {length}")
    return apply_view(P.slice, input, (dim, start + input.shape[dim] if start < 0 else start, length, 1))


def select(input: Tensor, dim: int, index: int) -> Tensor:
    dim, shape = as_dim(dim, input.ndim), input.shape
    if not shape or not -shape[dim] <= index < shape[dim]:
        raise IndexingError(f"index {index} is out of range for dimension {dim} of a {input.layout}")
    return apply_view(P.reshape, narrow(input, dim, index, 1), ((*shape[:dim], *shape[dim + 1 :]),))


def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    return apply_view(P.unfold, self, (as_dim(dimension, self.ndim), as_int(size), as_int(step)))


def flip(input: Tensor, *dims: Any) -> Tensor:
    chosen = as_ints(dims)
    for dim in as_dims(chosen, input.ndim) if chosen else ():
        input = apply_view(P.slice, input, (dim, input.shape[dim] - 1, input.shape[dim], -1))
    return input.clone()


def split(tensor: Tensor, split_size: int, dim: int = 0) -> tuple[Tensor, ...]:
    length = tensor.shape[dim]
    return tuple(narrow(tensor, dim, i, min(split_size, length - i)) for i in range(0, length, split_size))


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(select(input, dim, i) for i in range(input.shape[dim]))


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return apply(P.concat, tuple(tensors), (as_dim(dim, tensors[0].ndim),))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat([unsqueeze(tensor, dim) for tensor in tensors], dim)


def pad_dims(input: Tensor, padding: P.Padding, value: Scalar = 0) -> Tensor:
    """Put `value` before, after and between the elements of each dimension. With nothing to add, this is `input`."""
    return apply(P.pad, (input, value), (padding,)) if any(map(any, padding)) else input


def pad_dim(input: Tensor, dim: int, before: int, after: int, between: int = 0, value: Scalar = 0) -> Tensor:
    return pad_dims(input, tuple((before, after, between) if d == dim else (0, 0, 0) for d in range(input.ndim)), value)
