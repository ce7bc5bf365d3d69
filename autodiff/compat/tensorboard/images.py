"""Turns tensors and figures into the PNG images that TensorBoard shows."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

from autodiff.compat.tensorboard.summaries import as_array
from dispatch.errors import ShapeError

_COLUMNS = 8


def image(tag: str, values: Any, dataformats: str) -> Summary:
    """Values are from 0 to 255 if they are `uint8`, and otherwise from 0 to 1. A batch becomes a grid."""
    batch = _as_batch(tag, as_array(tag, values), dataformats.upper())
    if batch.dtype != np.uint8:
        batch = np.nan_to_num(batch.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
    pixels = _grid(batch.repeat(3, 3) if batch.shape[3] == 1 else batch)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    height, width, channels = pixels.shape
    encoded = Summary.Image(height=height, width=width, colorspace=channels, encoded_image_string=file.getvalue())
    return Summary(value=[Summary.Value(tag=tag, image=encoded)])


def _as_batch(tag: str, array: np.ndarray, axes: str) -> np.ndarray:
    """The same pixels as (images, height, width, channels)."""
    problem = f"SummaryWriter: the image {tag!r} has shape {list(array.shape)} and dataformats={axes!r}, but it needs"
    if not (array.ndim == len(axes) == len(set(axes)) and set("HW") <= set(axes) <= set("NHWC")):
        raise ShapeError(f"{problem} a letter for each dimension: H, W, and perhaps N and C")
    absent = [axis for axis in "NC" if axis not in axes]
    batch = array.reshape(*array.shape, *[1] * len(absent)).transpose([[*axes, *absent].index(x) for x in "NHWC"])
    if not 1 <= batch.shape[3] <= 4 or not batch.size:
        raise ShapeError(f"{problem} some pixels, of 1 to 4 channels")
    return batch


def _grid(batch: np.ndarray) -> np.ndarray:
    count, height, width, channels = batch.shape
    columns = min(count, _COLUMNS)
    filled = np.pad(batch, [(0, -count % columns), (0, 0), (0, 0), (0, 0)])
    return filled.reshape(-1, columns, height, width, channels).swapaxes(1, 2).reshape(-1, columns * width, channels)


def drawn(figure: Any, close: bool) -> np.ndarray:
    """A matplotlib figure's pixels, as (height, width, RGB)."""
    from matplotlib import pyplot  # which only programs that have a figure need
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    (canvas := FigureCanvasAgg(figure)).draw()
    pixels = np.array(canvas.buffer_rgba())[..., :3]
    if close:
        pyplot.close(figure)
    return pixels
