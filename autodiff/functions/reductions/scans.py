"""Running totals and extremes, and differences."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from autodiff.functions.arguments import as_dim, is_gpu, require_ndim, require_tensors, widest_float
from autodiff.functions.creation import positions
from autodiff.functions.decorators import floating, keywords, rounded_once
from autodiff.functions.pointwise import logaddexp, where
from autodiff.functions.reductions.extremes import Selection
from autodiff.functions.shapes import cat, pad_dim
from autodiff.tape.composites import composite
from autodiff.tape.record import apply
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import DType, Scalar
from dispatch.errors import ArgumentError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_CPU_BLOCK, _GPU_BLOCK, _DOUBLING_BLOCK = 256, 32, 16


def _running(input: Tensor, scan: P.Scan, dim: int) -> Tensor:
    length, block = input.shape[dim], _GPU_BLOCK if is_gpu(input.device) else _CPU_BLOCK
    if length <= 4 * block:
        return apply(scan, (input,), (dim,))
    # Blocks keep a long sum accurate, and give a device more than one thread's work.
    padded = pad_dim(input.to(input.dtype.computed), dim, 0, -length % block)
    count = padded.shape[dim] // block
    blocks = _running(padded.unflatten(dim, (count, block)), scan, dim + 1)
    ends = _running(blocks.narrow(dim + 1, block - 1, 1), scan, dim).narrow(dim, 0, count - 1)
    before = pad_dim(ends, dim, 1, 0, value=P.identity(scan.combine, ends.dtype.to_real()))
    result = apply(scan.combine, (blocks, before)).flatten(dim, dim + 1).narrow(dim, 0, length)
    return result.to(input.dtype if input.dtype.is_floating_point else result.dtype, copy=True)


@composite()
def _cumsum(input: Tensor, dim: int) -> Tensor:
    return _running(input, P.cumsum, dim)


@keywords
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running sum."""
    x, dim = input.to(dtype=dtype), as_dim(dim, input.ndim)
    return (_cumsum(x, dim) if x.ndim else _cumsum(x.reshape(1), 0).reshape(())).to(dtype=dtype)


def _scan(combine: Callable[[Tensor, Tensor], Tensor], input: Tensor, dim: int, identity: Scalar) -> Tensor:
    """An inclusive scan that doubles its stride at each step, so a dimension of n takes log n steps."""
    dim, length = as_dim(dim, input.ndim), input.shape[dim] if input.ndim else 1
    if length > _DOUBLING_BLOCK**2 and input.layout.size:
        return _scan_in_blocks(combine, input, dim, identity)
    result, stride = input.clone(), 1
    while stride < length:
        result = combine(result, pad_dim(result.narrow(dim, 0, length - stride), dim, stride, 0, value=identity))
        stride *= 2
    return result


def _scan_in_blocks(combine: Callable[[Tensor, Tensor], Tensor], input: Tensor, dim: int, identity: Scalar) -> Tensor:
    """Each doubling is a pass over all the elements, so a long scan takes only the few that its blocks need."""
    length = input.shape[dim]
    padded = pad_dim(input, dim, 0, -length % _DOUBLING_BLOCK, value=identity)
    blocks = _scan(combine, padded.unflatten(dim, (-1, _DOUBLING_BLOCK)), dim + 1, identity)
    ends = _scan(combine, blocks.narrow(dim + 1, _DOUBLING_BLOCK - 1, 1), dim, identity)
    before = pad_dim(ends.narrow(dim, 0, ends.shape[dim] - 1), dim, 1, 0, value=identity)
    return combine(blocks, before).flatten(dim, dim + 1).narrow(dim, 0, length).contiguous()


@keywords
@composite()
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running product. It only multiplies, so every derivative is right at zeros."""
    require_tensors("cumprod", input)
    dtype = dtype or (input.dtype if input.dtype.category >= dtypes.Category.FLOAT else dtypes.int64)
    # Each doubling can double the rounding error, so the error grows with the length and not with its square root.
    is_long = dtype.is_floating_point and input.ndim and input.size(dim) > _DOUBLING_BLOCK**2
    wide = widest_float(input.device) if is_long else dtype.computed
    return _scan(lambda a, b: a * b, input.to(dtype).to(wide), dim, 1).to(dtype)


def _add_logs(a: Tensor, b: Tensor) -> Tensor:
    nothing = b == -math.inf  # such terms are left out, since `logaddexp` of two -inf has a NaN gradient
    return where(nothing, a, logaddexp(a, where(nothing, 0, b)))


@keywords
@floating
@composite()
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """The running `logsumexp`."""
    return _scan(_add_logs, input, dim, -math.inf)


def _to_records(g: Tensor, dim: int, indices: Tensor) -> Tensor:
    wide = g.to(g.dtype.computed)
    return apply(P.scatter_add, (wide.new_zeros(g.shape), indices, wide), (dim,))


def _reversed_order(x: Tensor) -> Tensor:
    return -x if x.dtype.is_floating_point else ~x


@composite(extras="indices", input=_to_records)
def _running_extreme(input: Tensor, dim: int, is_least: bool) -> tuple[Tensor, Tensor]:
    x = _reversed_order(input) if is_least else input
    best = _running(x, P.cummax, dim)
    places = positions(x.layout, dim).to(dtypes.int32 if x.shape[dim] < 2**31 else dtypes.int64)
    indices = _running(where((x == best) | (x != x), places, 0), P.cummax, dim)
    return _reversed_order(best) if is_least else best, indices.long()


def _records(name: str, input: Tensor, dim: int) -> Selection:
    require_tensors(name, input)
    found = _running_extreme(input if input.ndim else input.reshape(1), as_dim(dim, input.ndim), name == "cummin")
    return Selection(*(x if input.ndim else x.reshape(()) for x in found))


@keywords
def cummax(input: Tensor, dim: int) -> Selection:
    """The greatest element so far, and its latest position."""
    return _records("cummax", input, dim)


@keywords
def cummin(input: Tensor, dim: int) -> Selection:
    """The least element so far, and its latest position."""
    return _records("cummin", input, dim)


def neighbours(input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """All but the last along `dim`, and all but the first."""
    count = max(input.shape[dim] - 1, 0)
    return input.narrow(dim, 0, count), input.narrow(dim, input.shape[dim] - count, count)


@keywords
@rounded_once
@composite()
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Each element less the one before it, `n` times over."""
    require_ndim("diff", input, 1)
    if n < 0:
        raise ArgumentError(f"diff: n cannot be negative, got {n}")
    if not n:
        return input.clone()
    parts = [part for part in (prepend, input, append) if part is not None]
    result = cat(parts, dim) if len(parts) > 1 else input
    for _ in range(n):
        earlier, later = neighbours(result, dim)
        result = later ^ earlier if result.dtype is dtypes.bool else later - earlier
    return result
