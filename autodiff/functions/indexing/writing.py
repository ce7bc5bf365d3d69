"""Filling, copying and scattering."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from autodiff.functions.arguments import as_dim, not_a_tensor, require, require_ndim, require_tensors
from autodiff.functions.conversion.facts import fitting
from autodiff.functions.creation import full
from autodiff.functions.decorators import keywords
from autodiff.functions.indexing.reading import checked, cropped, require_mask, spread_along
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import broadcast_tensors, pad_dim, pad_dims
from autodiff.tape.composites import composite
from autodiff.tape.modes import no_grad
from autodiff.tape.mutation import assign
from autodiff.tape.record import apply
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import Scalar
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.functions.arguments import Operand
    from autodiff.tensor_class import Tensor


def one_value(name: str, input: Tensor, value: Operand) -> Tensor:
    """A number or a 0-d tensor, in the dtype and on the device of `input`."""
    if not isinstance(value, DispatchTensor):
        return full((), value, dtype=input.dtype, device=input.device)
    require_ndim(f"{name}'s value", value, 0, 0)
    return value.to(input)


def fill_(self: Tensor, value: Operand) -> Tensor:
    """Set every element to a number or a 0-d tensor."""
    return assign(self, one_value("fill_", self, value), "fill_")


def zero_(self: Tensor) -> Tensor:
    """Set every element to zero."""
    return fill_(self, 0)


def copy_(self: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Overwrite the elements with `src`, broadcast, converted and moved to fit."""
    return assign(self, src) if isinstance(src, DispatchTensor) else fill_(self, src)


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """A copy with `value` wherever `mask` holds."""
    if not isinstance(input, DispatchTensor):
        raise not_a_tensor("masked_fill", input)
    require_mask("masked_fill", mask)
    if isinstance(value, DispatchTensor) or input.dtype.is_complex:
        return where(mask, one_value("masked_fill", input, value), input)
    number = fitting("masked_fill", value, input.dtype)
    if input.dtype.is_floating_point:
        return where(mask, number, input)
    return where(mask, bool(number) if input.dtype is dtypes.bool else int(number), input)


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy with the elements of `source`, in order, wherever `mask` holds."""
    require_tensors("masked_scatter", input, source)
    require_mask("masked_scatter", mask)
    input, mask = broadcast_tensors(input, mask)
    require(mask.sum() <= source.numel(), f"masked_scatter: the mask has more places than a {source.layout} can fill")
    if not source.numel():
        return input.clone()
    turns = (mask.flatten().cumsum(0) - 1).clamp_min(0).reshape(mask.shape)
    return where(mask, _same_dtype("masked_scatter", input, source).take(turns), input)


def _same_dtype(name: str, input: Tensor, source: Tensor) -> Tensor:
    if source.dtype is not input.dtype:
        raise DTypeError(
            f"{name}: values {source.layout} must have the dtype of {input.layout}; convert them with .to(dtype)"
        )
    return source


def scattered(input: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    """The scatter primitives, for an index that has been checked. 16-bit floats add up in float32."""
    if not accumulate:
        return apply(P.scatter, (input, index, source), (dim,))
    wide = dtypes.int32 if input.dtype is dtypes.bool else input.dtype.computed
    return apply(P.scatter_add, (input.to(wide), index, source.to(wide)), (dim,)).to(input.dtype)


_add, _overwrite = (functools.partial(scattered, accumulate=accumulate) for accumulate in (True, False))


def scatter_by(
    name: str, input: Tensor, dim: int, index: Tensor, src: Operand, combine: Callable[..., Tensor]
) -> Tensor:
    """Check a scatter's arguments, and run `combine` on the part of `input` that `index` covers."""
    dim = as_dim(dim, input.ndim)
    checked(index, input.shape[dim] if input.ndim else 1)
    source = src if isinstance(src, DispatchTensor) else one_value(name, input, src).expand(index.shape)
    if not index.layout.size:
        return input.clone()
    target, index, source = (x if x.ndim else x.reshape(1) for x in (input, index, _same_dtype(name, input, source)))
    covered = cropped(name, target, index, dim)
    result = combine(covered, dim, index, cropped(name, source, index, None))
    if covered is not target:
        padding = tuple((0, n - m, 0) for n, m in zip(target.shape, covered.shape))
        result = where(
            pad_dims(result.new_ones(result.shape, dtype=dtypes.bool), padding), pad_dims(result, padding), target
        )
    return result if input.ndim else result.reshape(())


@keywords
@composite()
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Scalar | None = None,
    reduce: str | None = None,
) -> Tensor:
    """A copy with each element of `src` written at its `index` along `dim`. Of repeated indices, the last wins."""
    source = value if src is None else src
    if source is None or (src is not None and value is not None):
        raise ArgumentError("scatter takes either src or value")
    if reduce == "multiply":
        return scatter_by("scatter", input, dim, index, source, _scatter_product)
    if reduce not in (None, "add"):
        raise ArgumentError(f"scatter: reduce must be 'add' or 'multiply', not {reduce!r}; see scatter_reduce")
    return scatter_by("scatter", input, dim, index, source, _add if reduce else _overwrite)


@keywords
@composite()
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """A copy with each element of `src` added at its `index` along `dim`."""
    return scatter_by("scatter_add", input, dim, index, src, _add)


def _scatter_product(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Sorted by place, the values get running products that start afresh at each place. The last one wins."""
    (places, order), stride, count = index.sort(dim), 1, index.shape[dim]
    wide = dtypes.int32 if input.dtype is dtypes.bool else input.dtype.computed
    products = source.to(wide).gather(dim, order)
    while stride < count:
        earlier_places, earlier = (
            pad_dim(x.narrow(dim, 0, count - stride), dim, stride, 0, value=-1) for x in (places, products)
        )
        products, stride = products * where(places == earlier_places, earlier, 1), 2 * stride
    return (input * scattered(products.new_ones(input.shape), dim, places, products, False)).to(input.dtype)


def _scatter_extreme(input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, counted: Tensor) -> Tensor:
    """Values are written in order of merit, so the best comes last and wins. Ties share its gradient."""
    with no_grad():
        merit = source if reduce == "amax" else -source if source.dtype.is_floating_point else ~source
        order = merit.argsort(dim)
        best = scattered(input, dim, index.gather(dim, order), source.gather(dim, order), False)
        best = where(counted, best.maximum(input) if reduce == "amax" else best.minimum(input), best)
    return _with_ties(input, source, best, dim, index, counted)


def _tie_shares(
    g: Tensor, input: Tensor, source: Tensor, best: Tensor, dim: int, index: Tensor, counted: Tensor
) -> tuple[Tensor, Tensor]:
    kept, won = counted & (input == best), source == best.gather(dim, index)
    share = g / scattered(kept.long(), dim, index, won.long(), True).clamp_min(1)
    return where(kept, share, 0), where(won, share.gather(dim, index), 0)


def _input_share(
    g: Tensor, input: Tensor, source: Tensor, best: Tensor, dim: int, index: Tensor, counted: Tensor
) -> Tensor:
    return _tie_shares(g, input, source, best, dim, index, counted)[0]


def _source_share(
    g: Tensor, input: Tensor, source: Tensor, best: Tensor, dim: int, index: Tensor, counted: Tensor
) -> Tensor:
    return _tie_shares(g, input, source, best, dim, index, counted)[1]


@composite(input=_input_share, source=_source_share)
def _with_ties(input: Tensor, source: Tensor, best: Tensor, dim: int, index: Tensor, counted: Tensor) -> Tensor:
    return best.clone()


@keywords
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """A copy where the values sent to each place are reduced: `"sum"`, `"prod"`, `"mean"`, `"amax"` or `"amin"`."""
    if reduce not in ("sum", "prod", "mean", "amax", "amin"):
        raise ArgumentError(f"reduce must be 'sum', 'prod', 'mean', 'amax' or 'amin', not {reduce!r}")

    def combine(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
        if reduce == "sum" and include_self:
            return scattered(target, dim, index, source, True)
        ones = target.new_ones((), dtype=dtypes.int64).expand(index.shape)
        hits = scattered(ones.new_zeros(target.shape), dim, index, ones, True)
        counted = (hits == 0) | include_self
        if reduce in ("amax", "amin"):
            return _scatter_extreme(target, dim, index, source, reduce, counted)
        if reduce == "prod":
            return _scatter_product(masked_fill(target, ~counted, 1), dim, index, source)
        total = scattered(masked_fill(target, ~counted, 0), dim, index, source, True)
        if reduce == "sum":
            return total
        return total.div(hits + counted, rounding_mode=None if total.dtype.is_floating_point else "floor").to(
            total.dtype
        )

    return scatter_by("scatter_reduce", input, dim, index, src, combine)


def write_slices_by(
    name: str, input: Tensor, dim: int, index: Tensor, source: Tensor, combine: Callable[..., Tensor]
) -> Tensor:
    """Check the arguments of `index_add` or its like, and run `combine` on an index that is spread over the slices."""
    require_ndim(f"{name}'s index", index, 0, 1)
    if not input.ndim:
        return write_slices_by(name, input.reshape(1), dim, index, source, combine).reshape(())
    dim = as_dim(dim, input.ndim)
    spread = spread_along(checked(index, input.shape[dim], from_end=name == "index_fill"), input, dim)
    if source.ndim and source.shape != spread.shape:
        raise ShapeError(f"{name}: the source must have the shape {list(spread.shape)}, not {list(source.shape)}")
    return combine(input, dim, spread, _same_dtype(name, input, source).expand(spread.shape))


@keywords
@composite()
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
    """A copy with the slices of `alpha * source` added at a vector of positions along `dim`."""
    return write_slices_by("index_add", input, dim, index, source if alpha == 1 else source * alpha, _add)


@keywords
@composite()
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A copy with the slices of `source` written at a vector of positions along `dim`."""
    return write_slices_by("index_copy", input, dim, index, source, _overwrite)


@keywords
@composite()
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """A copy with `value` in the slices at a vector of positions along `dim`."""
    return write_slices_by("index_fill", input, dim, index, one_value("index_fill", input, value), _overwrite)


@keywords
def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter_reduce` of the slices of `source`, at a vector of positions along `dim`."""
    combine = functools.partial(scatter_reduce, reduce=reduce, include_self=include_self)
    return write_slices_by("index_reduce", input, dim, index, source, combine)
