"""Joining, splitting and padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from autodiff.base.variants import unpaired
from autodiff.functions.arguments import as_dim, as_int, as_ints, require_ndim, require_tensors
from autodiff.functions.decorators import keywords
from autodiff.functions.shapes.views import atleast_1d, atleast_2d, atleast_3d, narrow, select, unsqueeze
from autodiff.tape.record import apply
from dispatch import execute
from dispatch import primitives as P
from dispatch.dtypes import Scalar
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.layout import replaced
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def _parts(name: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(tensors, tuple | list) or not all(map(isinstance, tensors, itertools.repeat(DispatchTensor))):
        raise DTypeError(f"{name} takes a list or tuple that holds only tensors, as in {name}([a, b])")
    if not tensors:
        raise ArgumentError(f"{name} needs at least one tensor")
    return tensors


@keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along a dimension that they have. An empty vector joins anything."""
    parts = _parts("cat", tensors)
    if all(x.layout.size and x.layout.ndim for x in parts):
        return apply(P.concat, tuple(parts), (as_dim(dim, parts[0].layout.ndim),))
    model = next((x for x in parts if x.shape != (0,)), parts[0])
    if not all(x.ndim for x in parts):
        raise ShapeError("cat cannot join 0-d tensors; use stack")
    dim = as_dim(dim, model.ndim) if model.shape != (0,) else 0
    if model.ndim > 1:
        parts = [x.reshape(replaced(model.shape, dim, 0)) if x.shape == (0,) else x for x in parts]
    return apply(P.concat, tuple(parts), (dim,))


concat = concatenate = cat


@keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    shape = _parts("stack", tensors)[0].layout.shape
    for position, x in enumerate(tensors):
        if x.layout.shape != shape:
            raise ShapeError(
                f"stack: tensor {position} is a {x.layout} and the first a {tensors[0].layout}; shapes must match"
            )
    dim = as_dim(dim, len(shape) + 1)
    if dim == len(shape) or execute.active.capture is not None:
        return apply(P.concat, [unsqueeze(x, dim) for x in tensors], (dim,))
    # A view of each of a batch's samples would cost more than copying it.
    result = apply(P.concat, tensors, (dim,)).reshape(*shape[:dim], len(tensors), *shape[dim:])
    unpaired(result).origin = None  # nothing else refers to its base, so it need not count as a view
    return result


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join side by side: vectors end to end, and others along dimension 1."""
    parts = atleast_1d(_parts("hstack", tensors))
    return cat(parts, 0 if parts[0].ndim == 1 else 1)


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join one below another, taking vectors as rows."""
    return cat(atleast_2d(_parts("vstack", tensors)))


row_stack = vstack


def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 2."""
    return cat(atleast_3d(_parts("dstack", tensors)), 2)


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join side by side, taking vectors as columns."""
    return cat([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in _parts("column_stack", tensors)], 1)


def _length(name: str, input: Tensor, dim: int) -> int:
    require_ndim(name, input, 1)
    return input.shape[as_dim(dim, input.ndim)]


@keywords
def split(
    tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None
) -> tuple[Tensor, ...]:
    """Views of the given sizes, or all of one size but for a shorter last."""
    length, sizes = _length("split", tensor, dim), split_size_or_sections if split_size is None else split_size
    if isinstance(sizes, tuple | list):
        sizes = as_ints((sizes,))
        if sum(sizes) != length:
            raise ShapeError(f"split: sizes {list(sizes)} must add up to dimension {dim} of a {tensor.layout}")
    elif (size := as_int(sizes)) < min(length, 1):
        raise ArgumentError(f"split: the size must be positive, got {size}")
    else:
        sizes = [min(size, length - start) for start in range(0, length, size or 1)] or [0]
    return tuple(narrow(tensor, dim, start, n) for start, n in zip(itertools.accumulate(sizes, initial=0), sizes))


@keywords
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` views, all of one size but for a shorter last."""
    length = _length("chunk", input, dim)
    if as_int(chunks) < 1:
        raise ArgumentError(f"chunk: the number of chunks must be positive, got {chunks}")
    return split(input, -(-length // chunks) if length else [0] * chunks, dim)


@keywords
def tensor_split(
    input: Tensor, indices_or_sections: Any = None, dim: int = 0, *, indices: Any = None, sections: int | None = None
) -> tuple[Tensor, ...]:
    """Views cut at the given positions, or so many of nearly one size."""
    if len(given := [x for x in (indices_or_sections, indices, sections) if x is not None]) != 1:
        raise ArgumentError("tensor_split takes either the positions to cut at or a number of sections")
    length, cuts = _length("tensor_split", input, dim), given[0]
    cuts = cuts.tolist() if hasattr(cuts, "tolist") else cuts
    if isinstance(cuts, tuple | list):
        spans = [range(length)[start:stop] for start, stop in itertools.pairwise([0, *cuts, length])]
        return tuple(narrow(input, dim, span.start, len(span)) for span in spans)
    if as_int(cuts) < 1:
        raise ArgumentError(f"tensor_split: the number of sections must be positive, got {cuts}")
    return split(input, [length // cuts + (i < length % cuts) for i in range(cuts)], dim)


def _split_evenly(name: str, input: Tensor, cuts: Any, dim: int) -> tuple[Tensor, ...]:
    if isinstance(cuts, int) and cuts and _length(name, input, dim) % cuts:
        raise ShapeError(f"{name}: dimension {dim} of a {input.layout} does not divide by {cuts}; use tensor_split")
    return tensor_split(input, cuts, dim)


def hsplit(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
    """The reverse of `hstack`."""
    require_tensors("hsplit", input)
    return _split_evenly("hsplit", input, indices_or_sections, int(input.ndim > 1))


def vsplit(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
    """The reverse of `vstack`."""
    require_ndim("vsplit", input, 2)
    return _split_evenly("vsplit", input, indices_or_sections, 0)


def dsplit(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
    """The reverse of `dstack`."""
    require_ndim("dsplit", input, 3)
    return _split_evenly("dsplit", input, indices_or_sections, 2)


def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into the given sizes."""
    return split(input, as_ints((split_sizes,)), dim)


unsafe_split, unsafe_chunk = split, chunk


@keywords
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Every slice along a dimension."""
    return tuple(select(input, dim, i) for i in range(_length("unbind", input, dim)))


def pad_dims(input: Tensor, padding: P.Padding, value: Scalar = 0) -> Tensor:
    """Put `value` before, after and between the elements of each dimension. With nothing to add, this is `input`."""
    return apply(P.pad, (input, value), (padding,)) if any(map(any, padding)) else input


def pad_dim(input: Tensor, dim: int, before: int, after: int, between: int = 0, value: Scalar = 0) -> Tensor:
    """`pad_dims` along one dimension, counted from the front."""
    if not (before or after or between):
        return input
    return pad_dims(input, tuple((before, after, between) if d == dim else (0, 0, 0) for d in range(input.ndim)), value)
