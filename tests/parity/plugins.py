"""Backends that tests register for a while, so that no other test sees them."""

from contextlib import contextmanager
from dataclasses import replace

import autodiff as ad
from backends.opencl import OpenClBackend
from dispatch import registry

ALLOCATION_BYTES = 64 << 20


class ModestBackend(OpenClBackend):
    """The first OpenCL device, held to the limits of an old laptop's GPU.

    On a CPU's driver this is also the only way that plans use the kernels meant for GPUs.
    """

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

    def program(self, text, *options):
        """Such a driver has no `double`, whatever this one has."""
        return super().program(f"#undef cl_khr_fp64\n#define double no_double_here\n{text}", *options)


class DesktopBackend(ModestBackend):
    """With the blocks that NVIDIA's driver gives."""

    def limits(self, handle):
        return replace(super().limits(handle), threads=256, shared_bytes=48 << 10)


class HostBackend(ad.ArrayBackend):
    @classmethod
    def discover(cls):
        return [ad.DeviceInfo(cls.__name__)]


def with_forms(**forms):
    """A backend that computes the named primitives its own way."""

    class Replaced(HostBackend):
        def form(self, call):
            return forms.get(call.primitive.name, call.primitive.numpy)

    return Replaced


@contextmanager
def registered(name, backend):
    """A started backend is kept, so a name must always be given the same one."""
    ad.register_backend(name, backend)
    try:
        yield ad.device(name)
    finally:
        del registry._classes[name]
