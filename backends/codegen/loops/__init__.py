"""Kernels for CPUs: a few blocks, each a nest of loops around one that the compiler can vectorise."""

from backends.codegen.loops.matmul import write_matmul
from backends.codegen.loops.recurrent import write_recurrent
from backends.codegen.loops.rows import write_map, write_rows

__all__ = ["write_map", "write_matmul", "write_recurrent", "write_rows"]
