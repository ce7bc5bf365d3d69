"""The `meta` device, whose tensors have layouts and no values. Operations check their operands and compute nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from dispatch.backend import Backend, DeviceInfo, Place
from dispatch.errors import UnsupportedError
from dispatch.layout import Layout
from dispatch.primitives import Call


class MetaBackend(Backend):
    """Each buffer is a bare object, since plans tell buffers apart by identity."""

    @classmethod
    def discover(cls) -> list[DeviceInfo]:
        return [DeviceInfo("shapes without values")]

    def allocate(self, layout: Layout) -> Any:
        return object()

    def upload(self, array: np.ndarray) -> Any:
        return object()

    def download(self, place: Place, layout: Layout) -> NoReturn:
        raise UnsupportedError(
            f"a {layout} on the meta device has no values to read or move; make a tensor on a real device, "
            "as empty_like(x, device=...) and a module's load_state_dict(..., assign=True) do"
        )

    def prepare(self, call: Call) -> Callable[[Sequence[Any]], Any]:
        return lambda operands: object()

    def prepare_write(self, target: Layout, source: Layout) -> Callable[[Place, Place], None]:
        return lambda to, origin: None
