"""`torch.accelerator` shares its current device with `torch.cuda`."""

from __future__ import annotations

from autodiff.compat.overlays.cuda import current_device as current_device_index
from autodiff.compat.overlays.cuda import device as device_index
from autodiff.compat.overlays.cuda import set_device as set_device_index
from autodiff.compat.overlays.cuda import synchronize
from dispatch.devices import CPU, Device

__all__ = ["current_accelerator", "current_device_index", "device_index", "set_device_index", "synchronize"]


def current_accelerator(check_available: bool = False) -> Device | None:
    return None if Device("cuda") is CPU else Device("cuda")
