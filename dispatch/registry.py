"""Finds backends by name. None is imported until one of its devices is used."""

from __future__ import annotations

import importlib
import os
import threading
from functools import cache

from dispatch.backend import Backend, DeviceInfo
from dispatch.devices import CPU, Device, Kind
from dispatch.errors import ArgumentError, DeviceUnavailableError
from dispatch.meta import MetaBackend

ENTRY_POINT_GROUP = "autodiff.backends"

_classes: dict[str, type[Backend] | str] = {
    Kind.CPU: "backends.cpu:CpuBackend",
    Kind.CUDA: "backends.cuda:CudaBackend",
    Kind.OPENCL: "backends.opencl:OpenClBackend",
}
_started: dict[Device, Backend] = {}
_starting = threading.RLock()


def register_backend(name: str, backend: type[Backend] | str) -> None:
    """Add a kind of device, given its `Backend` subclass or `"module:Class"` to import on first use."""
    if Device(name).type != name or name in (Kind.CAPTURE, Kind.META):
        raise ArgumentError(f"register_backend: {name!r} cannot name a backend; use a lower-case word")
    if not isinstance(backend, str) and not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise ArgumentError(f"register_backend: expected a subclass of Backend, got {backend!r}")
    if name in _classes:
        raise ArgumentError(f"register_backend: there is already a backend named {name!r}")
    _classes[name] = backend


@cache
def _read_entry_points() -> None:
    from importlib.metadata import entry_points  # slow to import, and only plug-ins need it

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        _classes.setdefault(entry.name, entry.value)


def kinds() -> list[str]:
    """Every registered kind, whether or not it works here."""
    _read_entry_points()
    return list(_classes)


def _backend_class(kind: str) -> type[Backend]:
    if kind == Kind.META:  # it computes nothing, so it is not listed among the kinds
        return MetaBackend
    if kind not in _classes and kind not in kinds():
        raise DeviceUnavailableError(f"there is no backend named {str(kind)!r}; the backends are {', '.join(kinds())}")
    entry = _classes[kind]
    if not isinstance(entry, str):
        return entry
    module, _, name = entry.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise DeviceUnavailableError(f"the {kind} backend could not be loaded from {entry}: {error}") from error


@cache
def discover(kind: str) -> list[DeviceInfo]:
    """The devices of one kind, by index. Raises `DeviceUnavailableError` with the reason if there are none."""
    return _backend_class(kind).discover()


def backend_for(device: Device) -> Backend:
    """The running backend of a device, started on first use."""
    if device not in _started:
        with _starting:
            if device not in _started:
                _started[device] = _start(device)
    return _started[device]


def _start(device: Device) -> Backend:
    try:
        found = discover(device.type)
    except DeviceUnavailableError as error:
        gpus = _usable(Kind.OPENCL) if device.type == Kind.CUDA else {}
        hints = [f". This machine has {info.name} as '{other}'" for other, info in gpus.items() if info.gpu]
        raise DeviceUnavailableError(f"{device} is not available: {error}{''.join(hints)}") from error
    if device.index >= len(found):
        listed = ", ".join(f"{Device(device.type, i)} ({info.name})" for i, info in enumerate(found))
        raise DeviceUnavailableError(f"{device} is not available: there is no such index, only {listed}")
    return _backend_class(device.type)(device)


def started() -> list[Backend]:
    """The backends in use so far."""
    return list(_started.values())


def _usable(kind: str) -> dict[Device, DeviceInfo]:
    try:
        return {Device(kind, i): info for i, info in enumerate(discover(kind))}
    except DeviceUnavailableError:
        return {}


def devices() -> list[Device]:
    """Every device that works here."""
    return [device for kind in kinds() for device in _usable(kind)]


def best_device() -> Device:
    """CUDA, else an OpenCL GPU (a discrete one first), else the CPU. `AUTODIFF_DEVICE` overrides it."""
    if name := os.environ.get("AUTODIFF_DEVICE"):
        return backend_for(Device(name)).device
    for kind in (Kind.CUDA, Kind.OPENCL):
        if gpus := {device: info for device, info in _usable(kind).items() if info.gpu}:
            return max(gpus, key=lambda device: gpus[device].discrete)
    return CPU
