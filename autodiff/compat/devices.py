"""What `"cuda"` means to a program that was written for it."""

from __future__ import annotations

import os
import sys

from dispatch import registry
from dispatch.devices import CPU, Device, DeviceLike, Kind
from dispatch.errors import DeviceUnavailableError

SEARCH_PATH = os.path.join(os.path.dirname(__file__), "path")


class _Meaning:
    """Every index means the one chosen device. If all of CUDA was chosen, indices wrap round the cards that exist."""

    def __init__(self) -> None:
        self.only: Device | None = None
        self.current = 0  # the index that a bare "cuda" has

    def count(self) -> int:
        return 1 if self.only else len(registry.discover(Kind.CUDA))

    def __call__(self, index: int | None) -> Device:
        index = self.current if index is None else index
        return self.only or Device(Kind.CUDA, index and index % self.count())


meaning = _Meaning()


def stand_in_for_cuda(name: str) -> None:
    meaning.only = None if name == "cuda" else _literal(name)
    Device._stand_in_for_cuda(meaning)


def _literal(name: str) -> Device:
    """The device of this name, whatever "cuda" means now."""
    kind, _, index = name.partition(":")
    return Device(Kind.CUDA, int(index or 0)) if kind == "cuda" and (index or "0").isdecimal() else Device(name)


def chosen(device: DeviceLike | None) -> str:
    """The name of a device that works, or "cuda" for all CUDA devices."""
    if device is None and not (device := os.environ.get("AUTODIFF_DEVICE")):
        best = registry.best_device()
        return "cuda" if best.type == Kind.CUDA else str(best)
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    found = _literal(name)
    if found.index >= len(registry.discover(found.type)):
        raise DeviceUnavailableError(f"there is no {found}; `autodiff devices` lists those that work here")
    return name if name == "cuda" else str(found)


def environment(name: str, lazy: bool) -> dict[str, str]:
    """What tells another process of these choices."""
    is_always = lazy and os.environ.get("AUTODIFF_LAZY") == "always"
    return {"AUTODIFF_DEVICE": name, "AUTODIFF_LAZY": "always" if is_always else str(int(lazy))}


def announce(name: str) -> None:
    device = _literal(name)
    what = "the CPU" if device is CPU else f"{device} ({registry.discover(device.type)[device.index].name})"
    print(f'autodiff: "cuda" means {what}', file=sys.stderr, flush=True)
