"""The best device, CUDA or OpenCL, under the names of `torch.accelerator`."""

from __future__ import annotations

from autodiff.base import runtime
from autodiff.base.missing import explain_missing
from dispatch import registry
from dispatch.devices import CPU, Device, DeviceLike
from dispatch.errors import DeviceUnavailableError, UnsupportedError


def current_accelerator(check_available: bool = False) -> Device | None:
    """`best_device()`, or None if that is the CPU."""
    best = registry.best_device()
    return None if best is CPU else best


def is_available() -> bool:
    """Whether `best_device()` is anything but the CPU."""
    return current_accelerator() is not None


def device_count() -> int:
    """How many devices are of the accelerator's kind."""
    best = current_accelerator()
    return len(registry.discover(best.type)) if best else 0


def current_device_index() -> int:
    """The accelerator's index among its kind."""
    if best := current_accelerator():
        return best.index
    raise DeviceUnavailableError("there is no accelerator here; `autodiff devices` says why")


def set_device_index(device: DeviceLike) -> None:
    """Accepts only the accelerator itself: there is no current device to change."""
    if (chosen := _resolved(device)) is not registry.best_device():
        raise UnsupportedError(f"there is no current device; pass '{chosen}' to .to(), or set AUTODIFF_DEVICE")


def _resolved(device: DeviceLike | None) -> Device:
    if device is None:
        return registry.best_device()
    return Device(registry.best_device().type, device) if isinstance(device, int) else Device(device)


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for a device's queued work."""
    runtime.synchronize(_resolved(device))


def memory_allocated(device: DeviceLike | None = None) -> int:
    """Bytes that live tensors hold on a device."""
    return runtime.memory_stats(_resolved(device)).get("allocated", 0)


def memory_reserved(device: DeviceLike | None = None) -> int:
    """Bytes taken from a device's driver, pooled ones included."""
    return runtime.memory_stats(_resolved(device)).get("reserved", 0)


def empty_cache() -> None:
    """Give pooled memory back to the drivers."""
    runtime.empty_cache()


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    """Start the peak again from what is allocated now."""
    runtime.empty_cache(_resolved(device))


# A pool only grows until it is emptied, so its size bounds the peak from above.
max_memory_allocated = max_memory_reserved = memory_reserved

__getattr__ = explain_missing(__name__)
