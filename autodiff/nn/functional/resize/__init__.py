"""Changing an image's size: padding, resampling, and trading space for channels."""

from autodiff.nn.functional.resize.grids import affine_grid, grid_sample
from autodiff.nn.functional.resize.interpolation import interpolate, upsample, upsample_bilinear, upsample_nearest
from autodiff.nn.functional.resize.padding import pad
from autodiff.nn.functional.resize.patches import channel_shuffle, fold, pixel_shuffle, pixel_unshuffle, unfold

__all__ = [
    "affine_grid", "channel_shuffle", "fold", "grid_sample", "interpolate", "pad", "pixel_shuffle", "pixel_unshuffle",
    "unfold", "upsample", "upsample_bilinear", "upsample_nearest",
]  # fmt: skip
