"""Registers `modest`: the first OpenCL device, held to the limits of an old laptop's GPU.

On a CPU's driver this is also the only way that plans use the kernels meant for GPUs.
"""

from dataclasses import replace

import autodiff as ad
from backends.opencl import OpenClBackend

ALLOCATION_BYTES = 64 << 20


class ModestBackend(OpenClBackend):
    @classmethod
    def discover(cls):
        return super().discover()[:1]

    def limits(self, handle):
        return replace(
            super().limits(handle),
            gpu=True,
            units=24,
            threads=64,
            shared_bytes=16 << 10,
            argument_bytes=1024,
            allocation_bytes=ALLOCATION_BYTES,
            float64=False,
        )

    def build(self, text, names):
        """Such a driver has no `double`, whatever this one has."""
        return super().build(f"#undef cl_khr_fp64\n#define double no_double_here\n{text}", names)


ad.register_backend("modest", ModestBackend)
