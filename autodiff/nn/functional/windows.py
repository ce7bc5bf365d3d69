"""Convolution as a matrix product over a view of windows.

The convolution and its two gradients are each linear in both operands, and each one's gradients are the
other two. A compiled step reads the windows in place, so only eager mode builds the matrix of columns.
"""

from __future__ import annotations

import math
from operator import mul
from typing import NamedTuple

from autodiff.functions.shapes import cat, pad_dim, pad_dims
from autodiff.tape.composites import composite
from autodiff.tape.record import apply_view
from autodiff.tensor_class import Tensor
from dispatch import primitives as P
from dispatch.layout import Shape, ceil_div


class Geometry(NamedTuple):
    """One entry for each spatial dimension. `padding` holds (before, after) pairs."""

    image: Shape
    kernel: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    groups: int


def windows(image: Tensor, kernel: Shape, stride: Shape, dilation: Shape) -> Tensor:
    """A view (..., *positions, *kernel) of an image (..., *sizes)."""
    first = image.ndim - len(kernel)
    for dim, (size, step, gap) in enumerate(zip(kernel, stride, dilation), first):
        image = image.unfold(dim, gap * (size - 1) + 1, step)
        if gap > 1:
            image = apply_view(P.slice, image, (image.ndim - 1, 0, size, gap))
    return image


def _columns(image: Tensor, geometry: Geometry) -> tuple[Tensor, Shape]:
    """The matrices (group, channel and kernel offset, sample and position), and the shape of the positions."""
    rank, groups, (batch, channels, *_) = len(geometry.kernel), geometry.groups, image.shape
    padded = pad_dims(image, ((0, 0, 0), (0, 0, 0), *((before, after, 0) for before, after in geometry.padding)))
    view = windows(padded, geometry.kernel, geometry.stride, geometry.dilation)
    positions = view.shape[2 : 2 + rank]
    ordered = view.permute(1, *range(2 + rank, 2 + 2 * rank), 0, *range(2, 2 + rank))
    depth = channels // groups * math.prod(geometry.kernel)
    return ordered.reshape(groups, depth, batch * math.prod(positions)), positions


@composite(
    image=lambda g, weight, geometry: convolve_transposed(g, weight, geometry),  # type: ignore[has-type]
    weight=lambda g, image, geometry: _correlate(image, g, geometry),  # type: ignore[has-type]
)
def convolve(image: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """(batch, in, *image) with (out, in / groups, *kernel) gives (batch, out, *positions)."""
    columns, positions = _columns(image, geometry)
    product = weight.reshape(geometry.groups, weight.shape[0] // geometry.groups, columns.shape[1]) @ columns
    return product.reshape(weight.shape[0], image.shape[0], *positions).transpose(0, 1).contiguous()


@composite(
    features=lambda g, weight, geometry: convolve(g, weight, geometry),
    weight=lambda g, features, geometry: _correlate(g, features, geometry),  # type: ignore[has-type]
)
def convolve_transposed(features: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """The adjoint of `convolve` in its image: a convolution of the spread-out features with the mirrored kernel."""
    if max(geometry.stride) > 1 and max(geometry.dilation) == 1:
        return _transposed_by_phase(features, weight, geometry)
    rank, groups, (outputs, inputs, *kernel) = len(geometry.kernel), geometry.groups, weight.shape
    padding, crops = [(0, 0, 0), (0, 0, 0)], []
    for d in range(rank):
        reach = geometry.dilation[d] * (kernel[d] - 1)
        before = reach - geometry.padding[d][0]
        after = geometry.image[d] + reach - before - ((features.shape[2 + d] - 1) * geometry.stride[d] + 1)
        padding.append((max(before, 0), max(after, 0), geometry.stride[d] - 1))
        crops.append((2 + d, max(-before, 0), geometry.image[d] + reach))
    spread = pad_dims(features, tuple(padding))
    for crop in crops:
        spread = spread.narrow(*crop)
    swapped = weight.reshape(groups, outputs // groups, inputs, *kernel).transpose(1, 2)
    mirrored = swapped.flip(*range(3, 3 + rank)).reshape(groups * inputs, outputs // groups, *kernel)
    return convolve(spread, mirrored, geometry._replace(stride=(1,) * rank, padding=((0, 0),) * rank))


def _transposed_by_phase(features: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Spread-out features would be mostly zeros. Pixels a stride apart meet the same few taps of the kernel, so
    each such phase is computed as a channel of its own, without a stride, and the phases are then interleaved.
    """
    stride, rank, starts = geometry.stride, len(geometry.stride), [before for before, _ in geometry.padding]
    sizes = tuple(ceil_div(start % step + n, step) for start, step, n in zip(starts, stride, geometry.image))
    padding = tuple((start // step, 0) for start, step in zip(starts, stride))
    phases = _phases(features, weight, geometry._replace(image=sizes, padding=padding), 0)
    order = [dim for d in range(2, 2 + rank) for dim in (d + rank, d)]
    image = phases.permute(0, 1, *order).reshape(*phases.shape[:2], *map(mul, sizes, stride))
    for dim, (start, step, n) in enumerate(zip(starts, stride, geometry.image), 2):
        image = image.narrow(dim, start % step, n)
    return image.contiguous()


def _phases(features: Tensor, weight: Tensor, geometry: Geometry, done: int) -> Tensor:
    """(batch, channels, *phases, *sizes), from a weight whose first `done` kernel dimensions are cut into phases.

    Where the stride does not divide the kernel, the first phases have one tap more, and are a product of their own.
    """
    rank = len(geometry.stride)
    if done == rank:
        taps, counts = weight.shape[2 : 2 + rank], weight.shape[2 + rank :]
        by_phase = weight.permute(0, 1, *range(2 + rank, weight.ndim), *range(2, 2 + rank)).flatten(1, 1 + rank)
        result = convolve_transposed(features, by_phase, geometry._replace(kernel=taps, stride=(1,) * rank))
        return result.reshape(features.shape[0], weight.shape[1] * geometry.groups, *counts, *geometry.image)
    dim, size, step = 2 + done, geometry.kernel[done], geometry.stride[done]
    kinds = [(first, end - first) for first, end in ((0, size % step), (size % step, min(size, step))) if end > first]
    weights = [weight.narrow(dim, first, size - first).unfold(dim, count, step) for first, count in kinds]
    parts = [_phases(features, taps, geometry, done + 1) for taps in weights]
    return pad_dim(parts[0] if len(parts) == 1 else cat(parts, dim), dim, 0, max(step - size, 0))


@composite(
    image=lambda g, features, geometry: convolve_transposed(features, g, geometry),
    features=lambda g, image, geometry: convolve(image, g, geometry),
)
def _correlate(image: Tensor, features: Tensor, geometry: Geometry) -> Tensor:
    """The adjoint of `convolve` in its weight."""
    columns, _ = _columns(image, geometry)
    groups, outputs = geometry.groups, features.shape[1]
    rows = features.transpose(0, 1).reshape(groups, outputs // groups, columns.shape[2])
    return (rows @ columns.mT).reshape(outputs, image.shape[1] // groups, *geometry.kernel)
