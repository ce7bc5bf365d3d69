"""Waiting for devices, their memory, threads and precision."""

from __future__ import annotations

from dispatch import execute, settings
from dispatch.backend import Backend
from dispatch.devices import Device, DeviceLike
from dispatch.errors import ArgumentError
from dispatch.plan.profiling import profile
from dispatch.registry import backend_for, best_device, started
from dispatch.storages import pending

__all__ = ["profile"]


def _backends(device: DeviceLike | None) -> list[Backend]:
    return started() if device is None else [backend_for(Device(device))]


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for the work queued on a device, or on all in use, and raise any fault that a kernel reported."""
    execute.barrier()
    for backend in _backends(device):
        backend.synchronize()


def memory_stats(device: DeviceLike | None = None) -> dict[str, int]:
    """The bytes `allocated` to live tensors and `reserved` from the driver, on a device or on the best one."""
    execute.barrier()
    return backend_for(best_device() if device is None else Device(device)).memory_stats()


def empty_cache(device: DeviceLike | None = None) -> None:
    """Give the memory that no tensor holds back to the drivers."""
    execute.barrier()
    pending.release_memory()
    for backend in _backends(device):
        backend.empty_cache()


def set_num_threads(threads: int) -> None:
    """Choose how many threads compiled functions use on the CPU. NumPy's own are set by `OMP_NUM_THREADS`."""
    if not isinstance(threads, int) or threads < 1:
        raise ArgumentError(f"set_num_threads needs a positive integer, not {threads!r}")
    settings.threads = threads


def get_num_threads() -> int:
    """How many threads a CPU kernel may use."""
    return settings.cpu_threads()


def set_float32_matmul_precision(precision: str) -> None:
    """`"high"` and `"medium"` let float32 products on CUDA use TF32, which keeps three digits of each operand."""
    if precision not in ("highest", "high", "medium"):
        raise ArgumentError(f"the precision must be 'highest', 'high' or 'medium', not {precision!r}")
    if precision != settings.matmul_precision:
        execute.refuse_capture(
            "a change of precision", "one precision holds for all of it, so set that before the call"
        )
        execute.barrier()
    settings.matmul_precision = precision


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` last chose."""
    return settings.matmul_precision


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Keep eager mode from switching to plans, so that a call's bits do not depend on how many came before it.

    Even without it, a program gives the same bits on every run.
    """
    settings.deterministic = bool(mode)


def are_deterministic_algorithms_enabled() -> bool:
    """What `use_deterministic_algorithms` last chose."""
    return settings.deterministic
