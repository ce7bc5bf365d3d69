"""Any OpenCL 1.2 device, through PyOpenCL."""

from backends.opencl.backend import OpenClBackend

__all__ = ["OpenClBackend"]
