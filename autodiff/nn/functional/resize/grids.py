"""Sampling an image at places that are themselves computed, as spatial transformers and optical flow do.

A grid's last dimension holds x, y and perhaps z, which is the reverse of the image's order. Each runs from -1 to 1:
between the centres of the outermost pixels with `align_corners`, and else between their outer edges.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autodiff.functions.arguments import as_ints
from autodiff.functions.creation import tensor
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import stack
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.arguments import narrowed, require_choice, widened
from autodiff.nn.functional.resize.interpolation import cubic_far, cubic_near
from autodiff.nn.mistakes import takes_tensors
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor
from dispatch.errors import DTypeError, ShapeError


@takes_tensors
@checks_settings
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid that applies matrices (batch, 2, 3) or (batch, 3, 4) to an output (batch, channels, *image)."""
    matrices, size = widened(theta, "affine_grid"), as_ints((size,))
    image = size[2:]
    if len(image) not in (2, 3) or min(size) < 1 or theta.shape != (size[0], len(image), len(image) + 1):
        raise ShapeError(
            "affine_grid takes matrices (N, 2, 3) for a size (N, C, H, W), or (N, 3, 4) for (N, C, D, H, W), "
            f"not a {theta.layout} for {list(size)}"
        )
    axes = [(2 * np.arange(n) + 1 - n) / (max(n - 1, 1) if align_corners else n) for n in image]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(image)], -1).reshape(-1, len(image) + 1)
    grid = tensor(points, matrices.dtype, theta.device) @ matrices.mT
    return narrowed(grid.unflatten(1, image), theta)


@takes_tensors
@composite()
@checks_settings
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """The values of (batch, channels, *image) at the places (batch, *output, 2 or 3), as (batch, channels, *output)."""
    _check(input, grid, mode, padding_mode)
    x, (batch, channels, *image) = widened(input, "grid_sample"), input.shape
    points = widened(grid, "grid_sample").flatten(1, -2)
    # Each result is (batch, tap, point), with a tap for every combination of taps along the dimensions seen so far.
    index, inside, weights = _taps(points[..., -1], image[0], mode, padding_mode, bool(align_corners))
    index = index if math.prod(image) < 2**31 else index.long()  # a CPU converts floats to int32 in vectors
    for dim, n in enumerate(image[1:], 1):
        along = _taps(points[..., -1 - dim], n, mode, padding_mode, bool(align_corners))
        index = (index.unsqueeze(2) * n + along[0].unsqueeze(1)).flatten(1, 2)
        inside = (inside.unsqueeze(2) & along[1].unsqueeze(1)).flatten(1, 2)
        weights = (weights.unsqueeze(2) * along[2].unsqueeze(1)).flatten(1, 2)
    wanted = index.flatten(1).unsqueeze(1).expand(batch, channels, math.prod(index.shape[1:]))
    values = x.flatten(2).gather(2, wanted).unflatten(2, index.shape[1:])
    if padding_mode == "zeros":
        values = where(inside.unsqueeze(1), values, 0)
    return narrowed((values * weights.unsqueeze(1)).sum(2).unflatten(2, grid.shape[1:-1]), input)


def _check(input: Tensor, grid: Tensor, mode: str, padding_mode: str) -> None:
    rank = input.ndim - 2
    if rank not in (2, 3) or (grid.ndim, grid.shape[:1], grid.shape[-1:]) != (input.ndim, input.shape[:1], (rank,)):
        raise ShapeError(
            "grid_sample takes an input (N, C, H, W) with a grid (N, h, w, 2), or (N, C, D, H, W) with "
            f"(N, d, h, w, 3), not a {input.layout} with a {grid.layout}"
        )
    if 0 in input.shape[2:]:
        raise ShapeError(f"grid_sample: a {input.layout} has nothing to sample")
    if input.dtype.computed is not grid.dtype.computed:
        raise DTypeError(f"grid_sample: the input {input.layout} and the grid {grid.layout} need one dtype")
    require_choice(f"grid_sample: in {rank} dimensions, mode", mode, ("bilinear", "nearest", "bicubic")[: 5 - rank])
    require_choice("grid_sample: padding_mode", padding_mode, ("zeros", "border", "reflection"))


def _taps(
    coordinate: Tensor, n: int, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Along a dimension of `n` pixels: the pixels that each point sums, whether each is inside, and their weights."""
    centre = (coordinate + 1) * ((n - 1) / 2) if align_corners else (coordinate + 1) * (n / 2) - 0.5
    if mode != "bicubic":
        centre = _brought_inside(centre, n, padding_mode, align_corners)
    start = centre.detach().round() if mode == "nearest" else centre.detach().floor()
    part = centre - start
    if mode == "nearest":  # the weight depends on the grid only so that the grid gets its gradient, which is zero
        places, weights = [start], [where(part > 1, part, 1)]
    elif mode == "bilinear":
        places, weights = [start, start + 1], [1 - part, part]
    else:
        places = [_brought_inside(start + step, n, padding_mode, align_corners) for step in range(-1, 3)]
        weights = [cubic_far(1 + part), cubic_near(part), cubic_near(1 - part), cubic_far(2 - part)]
    place = stack(places, 1)
    inside = (place >= 0) & (place < n)
    return where(inside, place, 0).int(), inside, stack(weights, 1)


def _brought_inside(place: Tensor, n: int, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "zeros":
        return place
    if padding_mode == "reflection" and n > 1:
        edge, span = (0, n - 1) if align_corners else (-0.5, n)
        cycle = (place - edge).abs().fmod(2 * span)
        place = where(cycle < span, cycle, 2 * span - cycle) + edge
    return where(place > 0, where(place < n - 1, place, n - 1), 0)  # unlike `clamp`, it has no slope on the border
