"""Lists OpenCL devices, and reads their limits."""

from __future__ import annotations

import os
import re
import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

from dispatch.errors import DeviceUnavailableError

_listed_by: int | None = None


@dataclass(frozen=True)
class Limits:
    """All that kernels assume of a device. Tests change these to stand in for a smaller one."""

    gpu: bool
    units: int
    threads: int
    shared_bytes: int
    argument_bytes: int
    allocation_bytes: int
    vector_bytes: int
    float64: bool
    exact_division: bool


def load() -> Any:
    try:
        import pyopencl
    except ImportError as error:
        raise DeviceUnavailableError(
            f"PyOpenCL is not installed ({error}); pip install pyopencl, or 'pyopencl[pocl]' for a CPU driver too"
        ) from None
    return pyopencl


def listed() -> list[Any]:
    """GPUs first, so that `"opencl"` is the best device."""
    global _listed_by
    if _listed_by not in (None, os.getpid()):
        raise DeviceUnavailableError("OpenCL's driver cannot be used after a fork; start processes with 'spawn'")
    _listed_by = os.getpid()
    return _listed()


@cache
def _listed() -> list[Any]:
    cl, found = load(), []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    for platform in platforms:
        try:
            found += [device for device in platform.get_devices() if device.available and device.compiler_available]
        except cl.Error:  # a driver with no hardware of its own
            continue
    usable = [device for device in found if not _old_version(device)]
    refused = ", and ".join(
        f"{device.name.strip()} has only {old}" for device in found if (old := _old_version(device))
    )
    if not usable:
        cause = f"OpenCL 1.2 is needed, and {refused}" if refused else "no OpenCL driver lists a device"
        raise DeviceUnavailableError(
            f"{cause}; install your GPU vendor's latest driver, or pip install 'pyopencl[pocl]' for the CPU"
        )
    if refused:
        warnings.warn(f"Devices older than OpenCL 1.2 are left out: {refused}.", stacklevel=1)
    return sorted(usable, key=lambda device: (not is_gpu(device), bool(device.host_unified_memory)))


def _old_version(device: Any) -> str | None:
    """The version of a device or of its language, if before 1.2. A 1.0 device cannot be asked for its language."""
    old = re.compile(r"OpenCL (C )?1\.[01]\b").match
    found = old(device.version) or old(device.opencl_c_version)
    return found[0] if found else None


def is_gpu(device: Any) -> bool:
    return bool(device.type & load().device_type.GPU)


def limits_of(device: Any) -> Limits:
    cl, threads = load(), min(256, device.max_work_group_size, device.max_work_item_sizes[0])
    return Limits(
        gpu=is_gpu(device),
        units=device.max_compute_units,
        threads=1 << threads.bit_length() - 1,
        shared_bytes=min(device.local_mem_size - 256, 47 << 10),  # drivers keep a little for themselves
        argument_bytes=device.max_parameter_size,
        allocation_bytes=device.max_mem_alloc_size,
        vector_bytes=min(max(4 * device.native_vector_width_float, 16), 64),
        float64="cl_khr_fp64" in device.extensions,
        exact_division=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
    )
