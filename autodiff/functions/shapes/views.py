"""The same storage in another shape or order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from autodiff.base.variants import complex_form
from autodiff.functions.arguments import (
    Dims,
    as_dim,
    as_dims,
    as_int,
    as_ints,
    not_a_tensor,
    require_ndim,
    require_tensors,
)
from autodiff.functions.decorators import keywords
from autodiff.functions.shapes.strides import reinterpreted
from autodiff.tape.mutation import rebind
from autodiff.tape.record import apply_view
from dispatch import execute, layout
from dispatch import primitives as P
from dispatch.devices import Kind
from dispatch.dtypes import DType, as_dtype
from dispatch.errors import ArgumentError, ComplexError, IndexingError, ShapeError, UnsupportedError
from dispatch.layout import Layout, Shape, Size, layout_of
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def _resolved(input: Layout, shape: Shape) -> Shape:
    """`shape` with its -1 filled in."""
    size, known = input.size, math.prod(n for n in shape if n != -1)
    if shape.count(-1) == 1 and known > 0 and size % known == 0:
        shape = tuple(size // known if n == -1 else n for n in shape)
    if math.prod(shape) != size or min(shape, default=0) < 0:
        raise ShapeError(f"reshape: the {size} elements of a {input} do not make the shape {list(shape)}")
    return shape


@functools.lru_cache(maxsize=1 << 12)
def _reshaping(input: Layout, shape: Shape) -> tuple[tuple[Shape], bool]:
    """The view's attributes, and whether the strides allow it."""
    sizes = _resolved(input, shape)
    return (sizes,), P.reshaped_strides(input, sizes) is not None


def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] | None = None) -> Tensor:
    """A view in another shape if the strides allow one, else a copy."""
    if not isinstance(input, DispatchTensor):
        raise not_a_tensor("reshape", input)
    try:
        attrs, viewable = _reshaping(input.layout, as_ints(sizes, shape))
    except ComplexError:
        return complex_form("reshape", input, _resolved(input.layout, as_ints(sizes, shape)))
    source = input if viewable else input.clone()
    if execute.active.capture is not None:
        execute.active.capture.reshaped(input, source)
    return apply_view(P.reshape, source, attrs)


def view(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, dtype: DType | None = None) -> Tensor:
    """Like `reshape`, but if it must copy, writes to the result raise. Given a dtype, the same bytes as that dtype."""
    if dtype is not None or (sizes and isinstance(sizes[0], DType)):
        if len(sizes) != (dtype is None) or size is not None:
            raise ArgumentError("view takes either a shape or a dtype; call it twice for both")
        return reinterpreted(self, as_dtype(dtype or sizes[0]))
    result = reshape(self, *sizes, shape=size)
    if result.storage is not self.storage:
        result.storage.refusal = "this .view() of a strided tensor is a copy, so a write would be lost; use reshape"
    return result


def view_as(self: Tensor, other: Tensor) -> Tensor:
    """`view` in the shape of `other`."""
    require_tensors("view_as", other)
    return self.view(other.shape)


def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of `other`."""
    require_tensors("reshape_as", other)
    return reshape(self, other.shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge a range of dimensions into one."""
    if not isinstance(input, DispatchTensor):
        raise not_a_tensor("flatten", input)
    start, end, shape = as_dim(start_dim, input.ndim), as_dim(end_dim, input.ndim), tuple(input.shape)
    if start > end:
        raise ArgumentError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(input, *shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


def ravel(input: Tensor) -> Tensor:
    """All the elements as a contiguous vector."""
    require_tensors("ravel", input)
    return flatten(input.contiguous())


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one dimension into several."""
    require_ndim("unflatten", input, 1)
    dim, shape = as_dim(dim, input.ndim), input.shape
    parts = _resolved(layout_of((shape[dim],), input.dtype.to_real(), input.device), as_ints((sizes,)))
    return reshape(input, (*shape[:dim], *parts, *shape[dim + 1 :]))


@keywords
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1."""
    dim, shape = as_dim(dim, input.ndim + 1), tuple(input.shape)
    return apply_view(P.reshape, input, ((*shape[:dim], 1, *shape[dim:]),))


@keywords
def squeeze(input: Tensor, *dims: Any, dim: Dims = None) -> Tensor:
    """Drop the dimensions of size 1: all of them, or those among the given ones."""
    given = as_ints(dims, dim)
    chosen = as_dims(given, input.ndim) if given or (not dims and dim is None) else ()
    return apply_view(P.reshape, input, (tuple(n for d, n in enumerate(input.shape) if n != 1 or d not in chosen),))


def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    """Put the dimensions in another order."""
    if not isinstance(input, DispatchTensor):
        raise not_a_tensor("permute", input)
    return apply_view(P.permute, input, _permuting(input.layout.ndim, as_ints(order, dims)))


@functools.lru_cache(maxsize=1 << 8)
def _permuting(ndim: int, order: Shape) -> tuple[Shape]:
    return (tuple([as_dim(dim, ndim) for dim in order]),)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two dimensions."""
    if not isinstance(input, DispatchTensor):
        raise not_a_tensor("transpose", input)
    if type(dim0) is not int or type(dim1) is not int:
        dim0, dim1 = as_int(dim0), as_int(dim1)
    return apply_view(P.permute, input, _swapping(input.layout.ndim, dim0, dim1))


@functools.lru_cache(maxsize=1 << 8)
def _swapping(ndim: int, dim0: int, dim1: int) -> tuple[Shape]:
    first, second, order = as_dim(dim0, ndim), as_dim(dim1, ndim), list(range(ndim))
    if order:
        order[first], order[second] = second, first
    return (tuple(order),)


swapdims = transpose


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, with NumPy's names."""
    return transpose(input, axis0, axis1)


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix. A vector or a number stays as it is."""
    require_ndim("t", input, 0, 2)
    return transpose(input, 0, -1)


def adjoint(input: Tensor) -> Tensor:
    """The conjugate transpose of each matrix."""
    require_ndim("adjoint", input, 0)
    return (transpose(input, -2, -1) if input.ndim else input).conj()


def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Move dimensions to new places. The others keep their order."""
    require_tensors("movedim", input)
    sources, places = ([as_dim(d, input.ndim) for d in as_ints((dims,))] for dims in (source, destination))
    if not len(sources) == len(places) == len(set(sources)) == len(set(places)):
        raise ArgumentError(f"movedim: {source} and {destination} must name equally many dimensions, each once")
    order = [dim for dim in range(input.ndim) if dim not in sources]
    for place, dim in sorted(zip(places, sources)) if input.ndim else ():
        order.insert(place, dim)
    return permute(input, order)


moveaxis = movedim


def expand(self: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    """Repeat dimensions of size 1, and add new first ones, without copying. -1 keeps a size."""
    shape = as_ints(sizes, size)
    if -1 in shape:
        old = (-1,) * (len(shape) - self.ndim) + tuple(self.shape)
        shape = tuple(kept if n == -1 else n for n, kept in zip(shape, old))
    return apply_view(P.expand, self, (shape,))


def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of `other`."""
    require_tensors("expand_as", other)
    return expand(self, other.shape)


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """`expand`, as a function."""
    require_tensors("broadcast_to", input)
    return expand(input, size)


def broadcast_shapes(*shapes: int | Sequence[int]) -> Size:
    """The shape that these broadcast to."""
    return Size(layout.broadcast_shapes(*(as_ints((shape,)) for shape in shapes)))


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Each tensor, expanded to the shape that all broadcast to."""
    require_tensors("broadcast_tensors", *tensors)
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(expand(x, shape) for x in tensors)


@keywords
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` elements from `start` along one dimension."""
    require_ndim("narrow", input, 1)
    dim, start, length = as_dim(dim, input.ndim), as_int(start), as_int(length)
    if length < 0:
        raise ArgumentError(f"narrow: the length cannot be negative, got {length}")
    if abs(start) > input.shape[dim]:
        raise IndexingError(f"narrow: the start {start} is outside dimension {dim} of a {input.layout}")
    return apply_view(P.slice, input, (dim, start + input.shape[dim] if start < 0 else start, length, 1))


@keywords
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """The slice at `index`, without its dimension."""
    dim, index, shape = as_dim(dim, input.ndim), as_int(index), tuple(input.shape)
    if not shape or not -shape[dim] <= index < shape[dim]:
        raise IndexingError(f"index {index} is out of range for dimension {dim} of a {input.layout}")
    return apply_view(P.select, input, (dim, index % shape[dim]))


def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Windows along one dimension, with a new last dimension that runs through each."""
    if not self.ndim:
        return unfold(self.reshape(1), dimension, size, step)[0]
    return apply_view(P.unfold, self, (as_dim(dimension, self.ndim), as_int(size), as_int(step)))


def _at_least(tensors: Any, shapes: dict[int, Callable[..., Shape]]) -> Any:
    listed = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], tuple | list) else tensors
    require_tensors(f"atleast_{len(shapes)}d", *listed)
    results = tuple(reshape(x, shapes[x.ndim](*x.shape)) if x.ndim in shapes else x for x in listed)
    return results[0] if len(tensors) == 1 and listed is tensors else results


def atleast_1d(*tensors: Any) -> Any:
    """Each tensor with one dimension or more."""
    return _at_least(tensors, {0: lambda: (1,)})


def atleast_2d(*tensors: Any) -> Any:
    """Each tensor with two dimensions or more. A vector becomes a row."""
    return _at_least(tensors, {0: lambda: (1, 1), 1: lambda n: (1, n)})


def atleast_3d(*tensors: Any) -> Any:
    """Each tensor with three dimensions or more. A matrix gains a last one."""
    return _at_least(tensors, {0: lambda: (1, 1, 1), 1: lambda n: (1, n, 1), 2: lambda m, n: (m, n, 1)})


def reshaping_in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The form of a view that changes the tensor's own shape."""

    def update(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        name = function.__name__
        if self.kind != Kind.CAPTURE and execute.is_dry_run():
            execute.refuse_capture(f"{name}_ on a tensor from outside", f"write x = x.{name}(...)")
        if self.requires_grad:
            raise UnsupportedError(f"{name}_ cannot reshape a tensor that requires grad; write x = x.{name}(...)")
        rebind(self, function(self, *args, **kwargs))
        return self

    update.__doc__ = f"`{function.__name__}`, in place."
    return update
