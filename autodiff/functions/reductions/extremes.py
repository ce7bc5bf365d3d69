"""The greatest and least elements, and where they are."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.functions.arguments import Dims, as_dims, as_int
from autodiff.functions.creation import positions
from autodiff.functions.decorators import keywords
from autodiff.functions.pointwise import maximum, minimum, where
from autodiff.functions.reductions.totals import dropped, reduce
from autodiff.tape.composites import composite
from autodiff.tape.record import apply
from dispatch import primitives as P
from dispatch.layout import Shape
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


class Selection(NamedTuple):
    """Chosen elements, and their positions along the dimension."""

    values: Tensor
    indices: Tensor


class Range(NamedTuple):
    """The least and the greatest elements."""

    min: Tensor
    max: Tensor


@keywords
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The greatest element. Ties share its gradient."""
    return reduce(P.amax, input, dim, keepdim)


@keywords
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The least element. Ties share its gradient."""
    return reduce(P.amin, input, dim, keepdim)


@keywords
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Range:
    """`amin` and `amax`."""
    return Range(amin(input, dim, keepdim), amax(input, dim, keepdim))


@composite()
def _position(input: Tensor, primitive: P.Primitive, dim: int | None, keepdim: bool) -> Tensor:
    x, dim = input.detach(), None if dim is None else as_int(dim)
    hits = x == reduce(primitive, x, dim, True)
    return reduce(P.first_true, hits | (x != x) if x.dtype.is_floating_point else hits, dim, keepdim)


@keywords
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first greatest element. NaN counts as greatest."""
    return _position(input, P.amax, dim, keepdim)


@keywords
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first least element. NaN counts as least."""
    return _position(input, P.amin, dim, keepdim)


@composite(
    input=lambda g, input_layout, dims, index: where(positions(input_layout, dims[0]) == index, g, 0) if dims else g
)
def _extreme_at(input: Tensor, primitive: P.Primitive, dims: Shape, index: Tensor) -> Tensor:
    """A reduction whose whole gradient goes to `index`. Unlike a gather, it fuses with its neighbours."""
    return apply(primitive, (input,), (dims,))


def share_among_ties(g: Tensor, input: Tensor, out: Tensor) -> Tensor:
    """The gradient of one element chosen from all. Here a NaN ties with a NaN."""
    ties = (input == out) | (input.isnan() & out.isnan())
    return ties * (g / ties.sum())


@composite(input=share_among_ties)
def _overall(input: Tensor, primitive: P.Primitive, keepdim: bool) -> Tensor:
    return reduce(primitive, input, None, keepdim)


@composite()
def _extreme_along(input: Tensor, primitive: P.Primitive, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    dims, index = as_dims(dim, input.ndim), _position(input, primitive, dim, True)
    return dropped(_extreme_at(input, primitive, dims, index), dims, keepdim), dropped(index, dims, keepdim)


def _extreme(primitive: P.Primitive, input: Tensor, dim: Any, keepdim: bool) -> Any:
    if dim is None:
        return _overall(input, primitive, keepdim)
    return Selection(*_extreme_along(input, primitive, dim, keepdim))


@keywords
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The greatest element; along `dim`, the values and their indices; with another tensor, `maximum`."""
    other = dim if isinstance(dim, DispatchTensor) else other
    return _extreme(P.amax, input, dim, keepdim) if other is None else maximum(input, other)


@keywords
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The least element; along `dim`, the values and their indices; with another tensor, `minimum`."""
    other = dim if isinstance(dim, DispatchTensor) else other
    return _extreme(P.amin, input, dim, keepdim) if other is None else minimum(input, other)
