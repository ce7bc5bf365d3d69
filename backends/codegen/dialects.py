"""The three languages, and what the generator must know of a device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from dispatch.ir.kernel import Target


@dataclass(frozen=True)
class Dialect:
    """What differs between languages: chiefly a prelude of macros, and how a kernel's function opens.

    `opening` is formatted with the kernel's `name`, its `parameters`, its `threads`, and how many blocks are to be
    `resident` on a multiprocessor.
    """

    prelude: str
    opening: str
    offsets_pointers: bool  # whether the host can pass a pointer into the middle of a buffer
    restrict: str = "restrict "
    overlaps: bool = False
    vector_math: tuple[str, ...] = ("vector.h", "vector_doubles.h")  # for a CPU


C = Dialect(
    "c.h", "static __attribute__((noinline)) void {name}_body({parameters}, const i64 block_id)", offsets_pointers=True
)
CUDA = Dialect(
    "cuda.h",
    'extern "C" __global__ void __launch_bounds__({threads}, {resident}) {name}({parameters})',
    True,
    "__restrict__ ",
)
CUDA_OVERLAPPED = replace(CUDA, overlaps=True)
"""From Hopper on, a kernel may start as the one before it ends, and wait for it, which hides part of a launch.

Its inputs then change during its life, so the compiler must not take them for constants.
"""
OPENCL = Dialect(
    "opencl.h", "kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void {name}({parameters})", False
)


@dataclass(frozen=True)
class Machine:
    dialect: Dialect
    target: Target
    # For GPUs:
    threads: int = 1  # in a work-group; a power of two
    shared_bytes: int = 0
    most_shared_bytes: int = 0  # if a kernel may ask for more at its launch
    warp: int = 1  # how many neighbouring threads can exchange values without shared memory
    tensor_cores: bool = False  # whether a warp of 32 can multiply matrices of TF32 and of 16-bit floats
    splits_float32: bool = False  # whether six bfloat16 matmuls on tensor cores beat one float32 matmul by FMAs
    # For CPUs:
    vector_bytes: int = 16
    registers: int = 16
    bfloat16_pairs: bool = False  # whether it has `vdpbf16ps`

    @property
    def largest_shared_bytes(self) -> int:
        return max(self.shared_bytes, self.most_shared_bytes)

    @property
    def prelude(self) -> str:
        files = [self.dialect.prelude, "common.h", *(["grid.h"] if self.target.gpu else self.dialect.vector_math)]
        return f"#define VECTOR_BYTES {self.vector_bytes}\n" + "".join(map(_read, files))


@cache
def _read(name: str) -> str:
    return (Path(__file__).parent / "preludes" / name).read_text()
