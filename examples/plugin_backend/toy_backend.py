"""A plug-in backend: an imagined accelerator that multiplies matrices in tiles, and lacks float64 and `tan`.

pip install ./examples/plugin_backend
autodiff train --device toy
autodiff parity --device toy
"""

import numpy as np

import autodiff as ad

TILE = 64


def tiled_matmul(a, b):
    """The sum of the products of `TILE` columns at a time."""
    total = a[..., :TILE] @ b[..., :TILE, :]
    for start in range(TILE, a.shape[-1], TILE):
        total += a[..., start : start + TILE] @ b[..., start : start + TILE, :]
    return total


class ToyBackend(ad.ArrayBackend):
    xp = np  # any module with NumPy's functions
    missing_dtypes = frozenset({ad.float64})
    missing_primitives = frozenset({"tan"})

    @classmethod
    def discover(cls):
        return [ad.DeviceInfo("Toy accelerator")]

    def form(self, call):
        """Each primitive runs as its NumPy form until the backend has one of its own."""
        return tiled_matmul if call.primitive.name == "matmul" else super().form(call)
