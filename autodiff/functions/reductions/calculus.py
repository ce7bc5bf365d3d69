"""Derivatives and integrals of sampled functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from autodiff.functions.arguments import Dims, as_dim, as_dims, as_float, as_ints, require_ndim
from autodiff.functions.decorators import keywords, rounded_once
from autodiff.functions.reductions.scans import diff, neighbours
from autodiff.functions.shapes import cat
from autodiff.tape.composites import composite
from dispatch.errors import ArgumentError, ShapeError
from dispatch.layout import replaced
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def _doubled_areas(name: str, y: Tensor, x: Tensor | None, dx: float, dim: int) -> Tensor:
    require_ndim(name, y, 1)
    earlier, later = neighbours(y, as_dim(dim, y.ndim))
    if x is not None and x.ndim == 1:
        x = x.reshape(replaced([1] * y.ndim, as_dim(dim, y.ndim), -1))
    return (earlier + later) * (dx if x is None else diff(x, dim=as_dim(dim, y.ndim) - y.ndim))


@keywords
@rounded_once
@composite()
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1.0, dim: int = -1) -> Tensor:
    """The area under `y` by the trapezoid rule, at the points `x` or at steps of `dx`."""
    return _doubled_areas("trapezoid", y, x, dx, dim).sum(dim) / 2


trapz = trapezoid


@keywords
@rounded_once
@composite()
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1.0, dim: int = -1) -> Tensor:
    """`trapezoid` up to each point but the first."""
    return _doubled_areas("cumulative_trapezoid", y, x, dx, dim).cumsum(dim) / 2


@composite()
def _derivative(y: Tensor, spacing: float | Tensor, edge_order: int) -> Tensor:
    """Along the last dimension: the slope of the parabola through each three neighbours, by divided differences."""
    if (count := y.shape[-1]) <= edge_order:
        raise ShapeError(f"gradient: edge_order={edge_order} needs more than {count} points along each dimension")
    if isinstance(spacing, DispatchTensor) and spacing.ndim:
        if spacing.shape != (count,):
            raise ShapeError(f"gradient: {count} points cannot have the coordinates {spacing.layout}")
        steps = diff(spacing)
    else:
        steps = y.new_ones(count - 1).mul(spacing)
    slopes = diff(y) / steps
    bends = diff(slopes) / (steps[:-1] + steps[1:])
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[:1], last + bends[..., -1:] * steps[-1:]
    return cat([first, slopes[..., :-1] + bends * steps[:-1], last], -1)


@keywords
def gradient(
    input: Tensor, *, spacing: float | Sequence[float | Tensor] | None = None, dim: Dims = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    """Central differences along each dimension. `spacing` is a step, or for each a step or a vector of coordinates."""
    y, every = as_float(input), as_dims(dim, input.ndim)
    dims = every if dim is None else as_ints((dim,))
    spacings: Sequence[Any] = (
        spacing if isinstance(spacing, tuple | list) else [1 if spacing is None else spacing] * len(dims)
    )
    if len(spacings) != len(dims) or edge_order not in (1, 2):
        raise ArgumentError(f"gradient needs a spacing for each of {len(dims)} dimensions, and an edge_order of 1 or 2")
    wide = y.to(y.dtype.computed)
    found = [_derivative(wide.movedim(d, -1), step, edge_order).movedim(-1, d) for d, step in zip(dims, spacings)]
    return tuple(x.to(y.dtype) if x.dtype is wide.dtype else x for x in found)
