"""NVIDIA GPUs: CuPy's devices and memory, with kernels built by NVRTC and launched through the driver."""

from backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
