"""Kernels for GPUs: many blocks of threads. They assume no warp width, and take their limits from the device."""

from backends.codegen.grid.matmul import write_matmul
from backends.codegen.grid.rows import write_map, write_rows

__all__ = ["write_map", "write_matmul", "write_rows"]
