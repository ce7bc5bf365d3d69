"""Sums, products and counts, and the exponential sums behind softmax."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.functions.arguments import Dims, as_dim, as_dims, as_ints, require_floating
from autodiff.functions.decorators import floating, keywords
from autodiff.tape.composites import composite
from autodiff.tape.formulas import formula
from autodiff.tape.record import apply, apply_view
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import DType
from dispatch.errors import DTypeError, ShapeError
from dispatch.layout import Shape
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def dropped(result: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    """A reduction's result without its reduced dimensions, unless they are to be kept."""
    if not isinstance(keepdim, (bool, np.bool_)):
        raise DTypeError(f"keepdim must be a bool, not {keepdim!r}; give several dimensions as a tuple")
    if keepdim:
        return result
    return apply_view(P.reshape, result, _without(result.layout.shape, dims))


@functools.lru_cache(maxsize=1 << 10)
def _without(shape: Shape, dims: Shape) -> tuple[Shape]:
    return (tuple([n for d, n in enumerate(shape) if d not in dims]),)


def reduce(primitive: P.Primitive, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """Apply a reduction primitive along the dimensions as a user names them."""
    dims = as_dims(dim, input.ndim)
    return dropped(apply(primitive, (input,), (dims,)), dims, keepdim)


def count_along(input: Tensor, dim: Dims) -> int:
    """How many elements a reduction combines into each result."""
    return math.prod(input.shape[d] for d in as_dims(dim, input.ndim))


@keywords
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The sum. Integers and masks add up as int64."""
    if dtype is None:
        return reduce(P.sum, input, dim, keepdim)
    return reduce(P.sum, input.to(dtype), dim, keepdim).to(dtype)


def sum_to_size(self: Tensor, *size: Any) -> Tensor:
    """Undo a broadcast from the shape `size`, by summing."""
    shape = as_ints(size)
    padded = (1,) * (self.ndim - len(shape)) + shape
    if len(padded) != self.ndim or not {m for m, n in zip(padded, self.shape) if m != n} <= {1}:
        raise ShapeError(f"sum_to_size: {list(shape)} does not broadcast to a {self.layout}")
    dims = [dim for dim, n in enumerate(self.shape) if n != padded[dim]]
    return (sum(self, dims) if dims or not shape else self).reshape(shape)


@keywords
def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The product. Integers and masks multiply as int64."""
    return reduce(P.prod, input.to(dtype=dtype), dim, keepdim).to(dtype=dtype)


@keywords
@composite()
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The average."""
    dtype = dtypes.as_dtype(dtype or input.dtype)
    if dtype.category < dtypes.Category.FLOAT:
        raise DTypeError(f"mean needs a floating tensor, not a {input.layout}; convert it with .float()")
    return (reduce(P.sum, input.to(dtype.computed), dim, keepdim) / count_along(input, dim)).to(dtype)


@keywords
@composite()
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The sum of all but the NaNs."""
    return sum(input.masked_fill(input.isnan(), 0), dim, keepdim, dtype=dtype)


@keywords
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The average of all but the NaNs."""
    require_floating("nanmean", input)
    dtype = dtype or input.dtype
    return (nansum(input, dim, keepdim, dtype=dtype.computed) / sum(~input.isnan(), dim, keepdim)).to(dtype)


@keywords
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements are not zero."""
    return sum(input.bool(), dim)


def _verdict(input: Tensor, primitive: P.Primitive, dim: Dims, keepdim: bool) -> Tensor:
    """`any` or `all`. Of a whole mask, as in an `if`, it is one primitive, which costs half as much as a composite."""
    if dim is None and isinstance(input, DispatchTensor) and input.dtype is dtypes.bool and input.layout.size:
        return reduce(primitive, input, dim, keepdim)
    return _verdict_of_any_tensor(input, primitive, dim, keepdim)


@composite()
def _verdict_of_any_tensor(input: Tensor, primitive: P.Primitive, dim: Dims, keepdim: bool) -> Tensor:
    mask = input.bool()
    if isinstance(dim, tuple | list) and not dim:
        result = mask.clone()
    elif count_along(input, dim):
        result = reduce(primitive, mask, dim, keepdim)
    else:
        result = sum(mask, dim, keepdim) == int(primitive is P.amax)
    return result.to(dtypes.uint8) if input.dtype is dtypes.uint8 else result


@keywords
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return _verdict(input, P.amax, dim, keepdim)


@keywords
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero."""
    return _verdict(input, P.amin, dim, keepdim)


def _peak(input: Tensor, dim: Dims) -> Tensor:
    """What to subtract before `exp`, so that it cannot overflow."""
    return reduce(P.amax if input.layout.size else P.sum, input, dim, True)


@formula
def _shifted_exp(x: Tensor, peak: Tensor) -> Tensor:
    return (x - peak).exp()


@composite(input=formula(lambda g, input, out: g * (input - out).exp()))
def _logsumexp(input: Tensor, dims: Shape) -> Tensor:
    peak = _peak(input, dims)
    peak = peak.masked_fill(peak.isinf(), 0)
    return sum(_shifted_exp(input, peak), dims, True).log() + peak


@keywords
@composite()
@floating
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))`, without overflow."""
    dims = as_dims(dim, input.ndim)
    return dropped(_logsumexp(input, dims), dims, keepdim)


@composite(input=lambda g, out, dim: out * (g - (g * out).sum(dim, True)))
def _softmax(input: Tensor, dim: int) -> Tensor:
    weights = _shifted_exp(input, _peak(input, dim))
    return weights * (1 / weights.sum(dim, True))


@composite(input=lambda g, out, dim: g - out.exp() * g.sum(dim, True))
def _log_softmax(input: Tensor, dim: int) -> Tensor:
    shifted = input - _peak(input, dim)
    return shifted - shifted.exp().sum(dim, True).log()


def _normalised(function: Callable[..., Tensor], input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    x = input.to(dtype=dtype)
    require_floating(function.__name__.strip("_"), x)
    return function(x.to(x.dtype.computed), as_dim(dim, x.ndim)).to(x.dtype)


@keywords
@composite()
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Exponentials, scaled to add up to 1 along `dim`."""
    return _normalised(_softmax, input, dim, dtype)


@keywords
@composite()
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _normalised(_log_softmax, input, dim, dtype)
