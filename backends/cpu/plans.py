"""Plans on the CPU: generated C, replayed by `team.c` in one call."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from backends.building import CompilerLog, KernelLibrary, bound_kernels
from backends.codegen.dialects import C, Machine
from backends.codegen.source import program, render_launch
from backends.cpu.toolchain import REMEDY, Toolchain, current
from dispatch import primitives as P
from dispatch import settings
from dispatch.backend import RawLauncher
from dispatch.errors import ArgumentError, KernelError
from dispatch.ir.kernel import Target
from dispatch.plan.steps import Launch


def _sorts_much(call: P.Call) -> bool:
    """Whether a call is a large sort. NumPy is several times faster than our merge sort, which repays leaving C."""
    return call.primitive is P.argsort and call.result.size >= 1024


def machine_of(toolchain: Toolchain) -> Machine:
    target = Target(gpu=False, units=settings.cpu_threads(), packs=False, leaves=_sorts_much, widens=True)
    pairs = "__AVX512BF16__" in toolchain.macros
    return Machine(C, target, vector_bytes=toolchain.vector_bytes, registers=toolchain.registers, bfloat16_pairs=pairs)


def target() -> Target | None:
    toolchain = current()
    return None if toolchain is None else machine_of(toolchain).target


def source(launch: Launch) -> str:
    machine = machine_of(_required())
    return program([render_launch(launch, machine)], machine)


def _required() -> Toolchain:
    if (toolchain := current()) is None:
        raise KernelError(f"this kernel needs a C compiler. {REMEDY}")
    return toolchain


@cache
def _library(toolchain: Toolchain) -> KernelLibrary:
    def build(text: str, names: list[str]) -> list[Any]:
        library = toolchain.load(text)
        return [ctypes.cast(library[name], ctypes.c_void_p).value for name in names]

    return KernelLibrary(build, most_programs=8)


def runtime_source() -> str:
    return "".join(Path(__file__).with_name(name).read_text() for name in ("threads.h", "team.c"))


@cache
def _team(toolchain: Toolchain) -> Any:
    try:
        replay = toolchain.load(runtime_source()).replay
    except CompilerLog as log:
        raise KernelError(f"the code that runs kernels failed to build with {toolchain.command[0]}:\n{log}") from None
    replay.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_int]
    return replay


class Segment:
    """Holds the tables that `team.c` reads, each an array of 64-bit words laid out as its structs are."""

    def __init__(self, launches: Sequence[Launch], buffers: Sequence[Any], varying: Sequence[int]) -> None:
        toolchain = _required()
        machine = machine_of(toolchain)
        bound = bound_kernels(launches, _library(toolchain), machine, buffers, varying)
        kernels = [kernel for ticks in bound for kernel in ticks]
        fault = np.zeros(1, np.int32)
        pointers = np.zeros(sum(len(kernel.pointers) for kernel in kernels), np.uint64)
        steps, patches, n = [], [], 0
        for kernel in kernels:
            steps.append((kernel.function, pointers.ctypes.data + 8 * n, kernel.source.blocks))
            for buffer, position, offset, itemsize in kernel.pointers:
                if position is None:
                    pointers[n] = (fault if buffer is None else buffer).ctypes.data + offset * itemsize
                else:
                    patches.append((pointers.ctypes.data + 8 * n, position, offset * itemsize))
                n += 1
        step_table, patch_table = np.array(steps, np.uint64), np.array(patches, np.uint64)
        plan = np.array(
            [step_table.ctypes.data, len(steps), patch_table.ctypes.data, len(patches), fault.ctypes.data], np.uint64
        )
        self._alive = (list(buffers), fault, pointers, step_table, patch_table, plan)
        self._plan, self._replay = plan.ctypes.data, _team(toolchain)
        self._threads = machine.target.units if any(kernel.source.blocks > 1 for kernel in kernels) else 1
        self._pack: Callable[..., bytes] = struct.Struct(f"{len(varying)}P").pack

    def __call__(self, given: Sequence[Any]) -> None:
        # Asking NumPy for an address takes a microsecond, so C reads it from the array object.
        if code := self._replay(self._plan, self._pack(*map(id, given)), object.__basicsize__, self._threads):
            raise P.reported_fault(code, "in a compiled function")


def raw_launcher(text: str, entry: str) -> RawLauncher:
    """The function is called once. It runs its own loops, so it has no blocks or threads."""
    try:
        function = _required().load(text)[entry]
    except (CompilerLog, AttributeError) as log:
        raise KernelError(f"the raw kernel {entry} failed to build:\n{log}") from None

    def launch(arguments: Sequence[Any], blocks: int, threads: int) -> None:
        if (blocks, threads) != (1, 1):
            raise ArgumentError(f"{entry} is a C function, which is called once; leave out grid and block")
        as_c: Any = np.ctypeslib.as_ctypes_type
        function(
            *(
                as_c(x.dtype)(x.item()) if isinstance(x, np.generic) else ctypes.c_void_p(x.ctypes.data)
                for x in arguments
            )
        )

    return launch
