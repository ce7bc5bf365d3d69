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


def _ends(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return x.narrow(dim, 0, 1), x.narrow(dim, x.shape[dim] - 1, 1)


@composite()
def _derivative(y: Tensor, spacing: float | Tensor, dim: int, edge_order: int) -> Tensor:
    """The slope of the parabola through each three neighbours, by divided differences."""
    if (count := y.shape[dim]) <= edge_order:
        raise ShapeError(f"gradient: edge_order={edge_order} needs more than {count} points along each dimension")
    if isinstance(spacing, DispatchTensor) and spacing.ndim:
        if spacing.shape != (count,):
            raise ShapeError(f"gradient: {count} points cannot have the coordinates {spacing.layout}")
        steps = diff(spacing)
    else:
        steps = y.new_ones(count - 1).mul(spacing)
    steps = steps.reshape(replaced([1] * y.ndim, dim, count - 1))
    slopes, (before, after) = diff(y, dim=dim) / steps, neighbours(steps, dim)
    bends = diff(slopes, dim=dim) / (before + after)
    first, last = _ends(slopes, dim)
    if edge_order == 2:
        (first_bend, last_bend), (first_step, last_step) = _ends(bends, dim), _ends(steps, dim)
        first, last = first - first_bend * first_step, last + last_bend * last_step
    return cat([first, neighbours(slopes, dim)[0] + bends * before, last], dim)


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
    found = [_derivative(wide, step, as_dim(d, y.ndim), edge_order) for d, step in zip(dims, spacings)]
    return tuple(x.to(y.dtype) if x.dtype is wide.dtype else x for x in found)
