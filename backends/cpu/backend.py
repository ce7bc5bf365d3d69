from __future__ import annotations

import platform
from typing import Any

from backends.arrays import ArrayBackend
from dispatch.backend import DeviceInfo, Place
from dispatch.layout import Layout


class CpuBackend(ArrayBackend):
    @classmethod
    def discover(cls) -> list[DeviceInfo]:
        return [DeviceInfo(platform.machine())]

    def alias(self, place: Place, layout: Layout) -> Any:
        return self.array(place, layout)
