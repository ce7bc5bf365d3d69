"""Names of devices. Naming one starts no driver."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable
from enum import StrEnum
from typing import Any

from dispatch.errors import DeviceError


class Kind(StrEnum):
    """The built-in kinds of backend. A plug-in's kind is its name, a plain string."""

    CPU = "cpu"
    CUDA = "cuda"
    OPENCL = "opencl"
    CAPTURE = "capture"
    META = "meta"


class _Blocks(threading.local):
    devices: tuple[Device, ...] = ()


blocks = _Blocks()
"""The devices of this thread's open `with device:` blocks, the innermost last."""


@functools.lru_cache(maxsize=1 << 8)
def _parsed(name: str) -> tuple[str, int | None] | None:
    """The kind, and the index if there is one."""
    if (match := re.fullmatch(r"([a-z][a-z0-9_]*)(?::(\d+))?", name)) is None:
        return None
    return Kind(match[1]) if match[1] in list(Kind) else match[1], int(match[2]) if match[2] else None


class Device:
    """A kind and an index, such as `device("opencl:1")`. Equal devices are the same object.

    Inside `with device:`, this thread makes tensors there when no device is named.
    """

    __slots__ = ("index", "type")
    _known: dict[tuple[str, int], Device] = {}
    _cuda_means: Callable[[int | None], Device] | None = None
    type: str
    index: int

    def __new__(cls, type: str | int | Device, index: int | None = None) -> Device:
        if isinstance(type, Device) and index is None:
            return type
        name = f"cuda:{type}" if isinstance(type, int) else str(type)
        if (parsed := _parsed(name if index is None else f"{name}:{index}")) is None:
            raise DeviceError(f"{type!r} does not name a device; write one like 'cpu', 'cuda' or 'opencl:1'")
        kind, named_index = parsed
        # `Device(Kind.CUDA, index)` is how the project itself names a real card.
        if kind == "cuda" and cls._cuda_means and (type is not Kind.CUDA or index is None):
            return cls._cuda_means(named_index)
        if (known := cls._known.get(key := (kind, named_index or 0))) is not None:
            return known
        device = object.__new__(cls)
        device.type, device.index = key
        return cls._known.setdefault(key, device)

    @classmethod
    def _stand_in_for_cuda(cls, meaning: Callable[[int | None], Device] | None) -> None:
        """Let `meaning`, which is given the index if one is named, say what "cuda" is. `autodiff run` does this."""
        cls._cuda_means = meaning

    def __str__(self) -> str:
        return str(self.type) if self is CPU or self is META else f"{self.type}:{self.index}"

    def __enter__(self) -> Device:
        blocks.devices += (self,)
        return self

    def __exit__(self, *exception: object) -> None:
        blocks.devices = blocks.devices[:-1]

    def __repr__(self) -> str:
        return f"device('{self}')"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)


DeviceLike = Device | str | int
CPU, META = Device("cpu"), Device("meta")
