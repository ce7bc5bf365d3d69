"""Functions that combine elements along dimensions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from autodiff.autograd.record import apply, composite
from autodiff.functions.arguments import Dims, as_dim, as_dims
from autodiff.functions.shapes import pad_dim
from dispatch import primitives as P
from dispatch.dtypes import DType
from dispatch.errors import DTypeError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_SCAN_BLOCK = 256


def reduce(primitive: P.Primitive, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    dims = as_dims(dim, input.ndim)
    result = apply(primitive, (input,), (dims,))
    return result if keepdim else result.reshape([n for d, n in enumerate(input.shape) if d not in dims])


def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    if dtype is None:
        return reduce(P.sum, input, dim, keepdim)
    return reduce(P.sum, input.to(dtype), dim, keepdim).to(dtype)


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    dtype = dtype or input.dtype
    if not dtype.is_floating_point:
        raise DTypeError(f"mean needs a floating tensor, not a {input.layout}; convert it with .float()")
    count = math.prod(input.shape[d] for d in as_dims(dim, input.ndim))
    return (reduce(P.sum, input.to(dtype.computed), dim, keepdim) / count).to(dtype)


def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return reduce(P.amax, input, dim, keepdim)


def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return reduce(P.amin, input, dim, keepdim)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first greatest element. NaN counts as greatest."""
    x = input.detach()
    return reduce(P.first_true, (x == amax(x, dim, True)) | (x != x), dim, keepdim)


def cumsum(input: Tensor, dim: int) -> Tensor:
    dim = as_dim(dim, input.ndim)
    if input.ndim == 0:
        return cumsum(input.reshape(1), 0).reshape(())
    length = input.shape[dim]
    if length <= 4 * _SCAN_BLOCK:
        return apply(P.cumsum, (input,), (dim,))
    # Blocks keep a long sum accurate, and give a device more than one thread's work.
    padded = pad_dim(input.to(input.dtype.computed), dim, 0, -length % _SCAN_BLOCK)
    count = padded.shape[dim] // _SCAN_BLOCK
    blocks = cumsum(padded.reshape(*input.shape[:dim], count, _SCAN_BLOCK, *input.shape[dim + 1 :]), dim + 1)
    before = pad_dim(cumsum(blocks.narrow(dim + 1, _SCAN_BLOCK - 1, 1), dim).narrow(dim, 0, count - 1), dim, 1, 0)
    result = (blocks + before).flatten(dim, dim + 1).narrow(dim, 0, length)
    return result.to(input.dtype if input.dtype.is_floating_point else result.dtype, copy=True)


def cumprod(input: Tensor, dim: int) -> Tensor:
    """By doubling strides: only multiplications, so every derivative is right at zeros."""
    dim, length = as_dim(dim, input.ndim), input.shape[dim] if input.ndim else 1
    dtype = input.dtype if input.dtype.is_floating_point else P.dtypes.int64
    result, stride = input.to(dtype.computed, copy=True), 1
    while stride < length:
        result = result * pad_dim(result.narrow(dim, 0, length - stride), dim, stride, 0, value=1)
        stride *= 2
    return result.to(dtype)


@composite(input=lambda g, out, dim: out * (g - (g * out).sum(dim, True)))
def _softmax(input: Tensor, dim: int) -> Tensor:
    weights = (input - amax(input, dim, True)).exp()
    return weights * (1 / weights.sum(dim, True))


@composite(input=lambda g, out, dim: g - out.exp() * g.sum(dim, True))
def _log_softmax(input: Tensor, dim: int) -> Tensor:
    shifted = input - amax(input, dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def softmax(input: Tensor, dim: int) -> Tensor:
    return _softmax(input.to(input.dtype.computed), dim).to(input.dtype)


def log_softmax(input: Tensor, dim: int) -> Tensor:
    return _log_softmax(input.to(input.dtype.computed), dim).to(input.dtype)
