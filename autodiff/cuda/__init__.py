"""The everyday calls of `torch.cuda`. They see only CUDA; `autodiff.accelerator` finds OpenCL GPUs too."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from autodiff import accelerator
from autodiff.accelerator import empty_cache as empty_cache
from autodiff.base import runtime
from autodiff.base.missing import explain_missing
from autodiff.cuda import amp as amp
from autodiff.functions.generator import default_generator
from dispatch import registry
from dispatch.devices import Device, DeviceLike, Kind
from dispatch.errors import ArgumentError, DeviceError, DeviceUnavailableError, UnsupportedError
from dispatch.errors import OutOfMemoryError as OutOfMemoryError


def _started(device: DeviceLike | None) -> Device:
    """A CUDA device that works. If it is absent, the error says why and names any other GPU."""
    chosen = Device(0 if device is None else device)
    if chosen.type != Kind.CUDA:
        raise DeviceError(f"expected a CUDA device, got '{chosen}'; autodiff.accelerator serves every kind")
    return registry.backend_for(chosen).device


def device_count() -> int:
    """How many CUDA devices work here."""
    try:
        return len(registry.discover(Kind.CUDA))
    except DeviceUnavailableError:
        return 0


def is_available() -> bool:
    """Whether any CUDA device works here."""
    return device_count() > 0


def is_initialized() -> bool:
    """Whether a CUDA device has been used."""
    return any(backend.device.type == Kind.CUDA for backend in registry.started())


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """bfloat16 is computed in float32, so every CUDA device has it, though only by emulation."""
    return including_emulation and is_available()


def current_device() -> int:
    """The index that a bare `"cuda"` means, which is always 0."""
    return _started(None).index


def set_device(device: DeviceLike) -> None:
    """Accepts only the first device: there is no current device to change."""
    if (chosen := _started(device)).index:
        raise UnsupportedError(f"'cuda' always means cuda:0; pass '{chosen}' to .to(), or set CUDA_VISIBLE_DEVICES")


class DeviceProperties(NamedTuple):
    """A device's name, and its memory in bytes."""

    name: str
    total_memory: int | None


def get_device_properties(device: DeviceLike | None = None) -> DeviceProperties:
    """What is known of a device."""
    index = _started(device).index
    info = registry.discover(Kind.CUDA)[index]
    return DeviceProperties(info.name, info.memory)


def get_device_name(device: DeviceLike | None = None) -> str:
    """The device's product name."""
    return get_device_properties(device).name


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for a device's queued work."""
    runtime.synchronize(_started(device))


def manual_seed(seed: int) -> None:
    """Seed the default generator, which serves every device."""
    default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def _once_used(count: Callable[[Device], int]) -> Callable[..., int]:
    def in_bytes(device: DeviceLike | None = None) -> int:
        return count(_started(device)) if is_initialized() else 0

    in_bytes.__doc__ = count.__doc__
    return in_bytes


memory_allocated = _once_used(accelerator.memory_allocated)
memory_reserved = _once_used(accelerator.memory_reserved)
max_memory_allocated = _once_used(accelerator.max_memory_allocated)
max_memory_reserved = _once_used(accelerator.max_memory_reserved)


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    """Start the peak again from what is allocated now."""
    if is_initialized():
        accelerator.reset_peak_memory_stats(_started(device))


class Event:
    """A moment in the first device's work. Recording one waits for the device, and reads the host's clock."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._seconds: float | None = None

    def record(self) -> None:
        """Wait for the device, and note the time."""
        synchronize()
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        """`record` has already waited."""

    def elapsed_time(self, end_event: Event) -> float:
        """Milliseconds from this event to a later one."""
        if self._seconds is None or end_event._seconds is None:
            raise ArgumentError("elapsed_time: record both events first")
        return 1000 * (end_event._seconds - self._seconds)


__getattr__ = explain_missing(__name__)
