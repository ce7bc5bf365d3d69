"""The CPU: NumPy for single operations, and generated C for plans."""

from backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
