"""Trading space for channels: shuffles, and an image's patches as columns."""

from __future__ import annotations

import math

from autodiff.functions.shapes import pad_dims
from autodiff.nn.functional.arguments import Sizes, per_dim, require_images
from autodiff.nn.functional.windows import windows
from autodiff.tensor_class import Tensor
from dispatch.errors import ShapeError
from dispatch.layout import Shape


def _regroup(input: Tensor, split: Shape, order: Shape, joined: Shape) -> Tensor:
    moved = input.reshape(math.prod(input.shape[:-3]), *split).permute(0, *order)
    return moved.clone().reshape(*input.shape[:-3], *joined)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """(..., C * r * r, H, W) as (..., C, H * r, W * r)."""
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-3] % (r * r):
        raise ShapeError(f"pixel_shuffle takes (..., C, H, W) with C a multiple of {r * r}, not a {input.layout}")
    c, (h, w) = input.shape[-3] // (r * r), input.shape[-2:]
    return _regroup(input, (c, r, r, h, w), (1, 4, 2, 5, 3), (c, h * r, w * r))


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
