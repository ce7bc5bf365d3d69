"""Seeded tensors, and copies of them that keep their strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.tensor_class import Tensor
from dispatch import dtypes, execute
from dispatch.devices import CPU, Device, DeviceLike
from dispatch.dtypes import DType
from dispatch.layout import layout_of
from dispatch.tensor import new_tensor


def make_tensor(
    shape: Sequence[int],
    dtype: DType = dtypes.float32,
    *,
    low: float = -2,
    high: float = 2,
    seed: int = 0,
    device: DeviceLike = CPU,
    requires_grad: bool = False,
) -> Tensor:
    """Values spread evenly over `[low, high)`, drawn without touching the library's generator."""
    values: Any = np.random.default_rng(seed).uniform(low, high, tuple(shape))
    if not dtype.is_floating_point:
        values = values > (low + high) / 2 if dtype is dtypes.bool else np.floor(values)
    return execute.from_host(dtypes.convert(np.asarray(values), dtype), Device(device)).requires_grad_(requires_grad)


def placed(x: Any, device: Device) -> Any:
    """A new leaf on `device` with a tensor's values, strides and offset. Anything else is returned as it is."""
    if not isinstance(x, Tensor):
        return x
    storage = execute.move(new_tensor(x.storage, x.storage.layout), device).storage
    layout = layout_of(x.layout.shape, x.dtype, device, x.layout.strides)
    return new_tensor(storage, layout, x.offset).requires_grad_(x.requires_grad)


def on_host(x: Tensor) -> np.ndarray:
    """A tensor's values. The host undoes the strides, so that reading runs none of the kernels under test."""
    whole, size = execute.to_host(new_tensor(x.storage, x.storage.layout)).reshape(-1), x.dtype.itemsize
    strides = [stride * size for stride in x.layout.strides]
    if not x.layout.size:
        return np.empty(x.layout.shape, x.dtype.numpy)
    return np.ndarray(x.layout.shape, x.dtype.numpy, whole, x.offset * size, strides).copy()
