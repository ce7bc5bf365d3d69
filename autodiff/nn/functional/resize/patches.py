"""Trading space for channels: shuffles, and an image's patches as columns."""

from __future__ import annotations

import math

from autodiff.autograd.rules import overlap_add
from autodiff.functions.shapes import pad_dim, pad_dims
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.arguments import Sizes, per_dim, require_images, widened
from autodiff.nn.functional.windows import windows
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor
from dispatch.errors import ShapeError
from dispatch.layout import Shape, layout_of, replaced


def _regroup(input: Tensor, split: Shape, order: Shape, joined: Shape) -> Tensor:
    moved = input.reshape(math.prod(input.shape[:-3]), *split).permute(0, *order)
    return moved.clone().reshape(*input.shape[:-3], *joined)


@checks_settings
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """(..., C * r * r, H, W) as (..., C, H * r, W * r)."""
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-3] % (r * r):
        raise ShapeError(f"pixel_shuffle takes (..., C, H, W) with C a multiple of {r * r}, not a {input.layout}")
    c, (h, w) = input.shape[-3] // (r * r), input.shape[-2:]
    return _regroup(input, (c, r, r, h, w), (1, 4, 2, 5, 3), (c, h * r, w * r))


@checks_settings
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """(..., C, H * r, W * r) as (..., C * r * r, H, W)."""
    r = downscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-2] % r or input.shape[-1] % r:
        raise ShapeError(f"pixel_unshuffle takes (..., C, H, W) with H and W multiples of {r}, not a {input.layout}")
    c, h, w = input.shape[-3], input.shape[-2] // r, input.shape[-1] // r
    return _regroup(input, (c, h, r, w, r), (1, 3, 5, 2, 4), (c * r * r, h, w))


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """The patches of (batch, channels, height, width) as columns: (batch, channels * kernel area, patches)."""
    require_images("unfold", input, 2)
    edges = tuple((n, n, 0) for n in per_dim(padding, 2, "padding", least=0))
    padded = pad_dims(input, ((0, 0, 0),) * (input.ndim - 2) + edges)
    view = windows(
        padded, per_dim(kernel_size, 2, "kernel_size"), per_dim(stride, 2, "stride"), per_dim(dilation, 2, "dilation")
    )
    return view.permute(*range(input.ndim - 2), -2, -1, -4, -3).clone().flatten(-5, -3).flatten(-2)


@composite()
def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """The adjoint of `unfold`: columns put back in an image of `output_size`, and added where they overlap."""
    image, kernel = per_dim(output_size, 2, "output_size"), per_dim(kernel_size, 2, "kernel_size")
    gaps, steps = per_dim(dilation, 2, "dilation"), per_dim(stride, 2, "stride")
    edges = per_dim(padding, 2, "padding", least=0)
    counts = [
        (n + 2 * edge - gap * (k - 1) - 1) // step + 1
        for n, edge, gap, k, step in zip(image, edges, gaps, kernel, steps)
    ]
    area = math.prod(kernel)
    if input.ndim not in (2, 3) or min(counts) < 1 or input.shape[-2] % area or input.shape[-1] != math.prod(counts):
        raise ShapeError(
            f"fold: an image {list(image)} has {max(counts[0], 0)} by {max(counts[1], 0)} patches of {area} pixels, so "
            f"it takes (batch, channels * {area}, patches), not a {input.layout}"
        )
    lead = (*input.shape[:-2], input.shape[-2] // area)
    x = widened(input, "fold").reshape(*lead, *kernel, *counts).movedim((-4, -3), (-2, -1))
    for d in (1, 0):
        x, dim = pad_dim(x, x.ndim - 1, 0, 0, between=gaps[d] - 1), len(lead) + d
        padded = layout_of(replaced(x.shape[:-1], dim, image[d] + 2 * edges[d]), x.dtype, x.device)
        x = overlap_add(x, padded, dim, x.shape[-1], steps[d]).narrow(dim, edges[d], image[d])
    return x.to(input.dtype, copy=True).contiguous()


@checks_settings
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleave the `groups` equal stretches of the channels of (batch, channels, ...)."""
    if input.ndim < 3 or groups < 1 or input.shape[1] % groups:
        raise ShapeError(f"channel_shuffle takes (batch, a multiple of {groups} channels, ...), not a {input.layout}")
    return input.unflatten(1, (groups, input.shape[1] // groups)).transpose(1, 2).clone().flatten(1, 2)
