"""Choices that hold for the whole process, and that plans depend on."""

from __future__ import annotations

import contextlib
import math
import os
from functools import cache

threads: int | None = None
"""How many threads a compiled step uses on the CPU, if the user has said."""

deterministic = False

matmul_precision = "highest"

compiles_always = False
"""Whether lazy mode compiles every trace at first sight."""

_ENVIRONMENT, _encoded = os.environ._data, cache(os.environ.encodekey)  # type: ignore[attr-defined]


def variable(name: str) -> str:
    """An environment variable that is read at every call, or the empty string.

    Asking `os.environ` for an absent name takes 3 µs of a small step's 25, so this looks in the dict behind it first.
    """
    return os.environ.get(name, "") if _encoded(name) in _ENVIRONMENT else ""


def allows_tf32() -> bool:
    return matmul_precision != "highest"


@cache
def available_cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    from pathlib import Path  # here, to keep `import autodiff` quick

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def cpu_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return threads or (int(asked) if asked.isdigit() else 0) or available_cores()
