"""The base of CUDA and OpenCL backends, in which every operation, eager or planned, is a generated kernel."""

from __future__ import annotations

import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from backends import eager, junk
from backends.building import BoundKernel, KernelLibrary, bound_kernels
from backends.codegen import grid
from backends.codegen.dialects import Machine
from backends.codegen.source import KernelSource, program, render_launch
from dispatch import dtypes, settings
from dispatch import primitives as P
from dispatch.backend import Backend, Place
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.errors import DeviceError, OutOfMemoryError
from dispatch.ir.kernel import Target
from dispatch.layout import Layout, layout_of
from dispatch.plan.steps import Launch
from dispatch.primitives.recurrence import recurrence_by_steps
from dispatch.primitives.templates import Template, attention, attention_gradient

_MATMULS = (P.matmul, attention, attention_gradient)


class _Fault(threading.local):
    word: Any = None
    armed = False  # whether a kernel that may set the word has been queued since it was last read


class KernelBackend(Backend):
    """A subclass gives `discover`, `reserve`, `overwrite`, `read`, `build`, `launcher` and `replayer`."""

    runs_formulas = defers_faults = scatters_in_place = True

    def __init__(self, device: Device, machine: Machine, eager_machine: Machine, most_programs: int) -> None:
        super().__init__(device)
        self.machine, self.eager_machine = machine, eager_machine
        self.library = KernelLibrary(self.build, most_programs, self.most_threads)
        self._fault, self._forked = _Fault(), False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_forked", True))

    @abstractmethod
    def reserve(self, nbytes: int) -> Any:
        """A buffer of at least one byte. Raises `MemoryError` if there is no room."""

    @abstractmethod
    def overwrite(self, buffer: Any, array: np.ndarray) -> None: ...

    @abstractmethod
    def read(self, buffer: Any, start: int, array: np.ndarray) -> None:
        """Fill `array` from the buffer's byte `start` on, once all queued work is done."""

    @abstractmethod
    def build(self, text: str, names: list[str]) -> list[Any]:
        """Compile a program and return the functions named, or raise `CompilerLog`."""

    @abstractmethod
    def launcher(self, function: Any, source: KernelSource, operations: str) -> Callable[[list[Any], list[Any]], None]:
        """A function that queues the kernel, given its buffers and the fields of `source.fields`."""

    @abstractmethod
    def replayer(self, kernels: list[BoundKernel], count: int) -> Callable[[Sequence[Any]], None]:
        """A function that queues all the kernels, given the `count` buffers that differ between calls."""

    def most_threads(self, function: Any, source: KernelSource) -> int:
        """The most threads in a block of a built kernel: below the device's limit if it needs many registers."""
        return source.threads

    def require_unforked(self) -> None:
        if self._forked:
            raise DeviceError(
                f"{self.device} cannot be used after a fork, since its driver's threads stayed in the parent; "
                "start processes with multiprocessing's 'spawn' method, or use the CPU in the child"
            )

    def allocate(self, layout: Layout) -> Any:
        if self._forked:
            self.require_unforked()
        try:
            buffer = self.reserve(layout.nbytes or 1)
        except MemoryError:
            buffer = self._reserve_again(layout)
        if junk.ENABLED and layout.size:
            self.overwrite(buffer, np.full(layout.nbytes, junk.BYTE, np.uint8))
        return buffer

    def _reserve_again(self, layout: Layout) -> Any:
        self.empty_cache()
        try:
            return self.reserve(layout.nbytes or 1)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"{self.device} has no room for a {layout} ({layout.nbytes:,} bytes) beside the "
                f"{self.memory_stats().get('allocated', 0):,} bytes in use ({error}); use smaller batches"
            ) from None

    def upload(self, array: np.ndarray) -> Any:
        buffer = self.allocate(layout_of(array.shape, dtypes.as_dtype(array.dtype), self.device))
        if array.size:
            self.overwrite(buffer, array)
        return buffer

    def download(self, place: Place, layout: Layout) -> np.ndarray:
        self.require_unforked()
        array = np.empty(layout.shape, layout.dtype.numpy)
        if array.size:
            self.read(place[0], place[1] * array.itemsize, array)
        if self._fault.armed:
            self.synchronize()
        return array

    def fault_word(self, arm: bool = False) -> Any:
        fault = self._fault
        if fault.word is None:
            fault.word = self.upload(np.zeros(1, np.int32))
        fault.armed |= arm
        return fault.word

    def synchronize(self) -> None:
        self.require_unforked()
        word, code = self.fault_word(), np.zeros(1, np.int32)
        self.read(word, 0, code)
        self._fault.armed = False
        if code[0]:
            self.overwrite(word, np.zeros(1, np.int32))
            raise P.reported_fault(int(code[0]), f"in earlier work on {self.device}")

    def prepare(self, call: P.Call) -> Callable[[Sequence[Any]], Any]:
        self.require_unforked()
        if call.primitive not in _MATMULS:
            return eager.prepare(self, call)
        prepared = cache(partial(self.prepare_matmul, call))  # the TF32 setting may change after a call is prepared
        return lambda operands: prepared(settings.allows_tf32())(operands)

    def prepare_matmul(self, call: P.Call, tf32: bool) -> Callable[[Sequence[Any]], Any]:
        """`prepare`, for a primitive that follows the precision of matmuls."""
        return eager.prepare(self, call, tf32 and self.machine.tensor_cores)

    def prepare_write(self, target: Layout, source: Layout) -> Callable[[Place, Place], None]:
        self.require_unforked()
        return eager.prepare_write(self, target, source)

    def prepare_scatter_in_place(self, call: P.Call) -> Callable[[Sequence[Place]], None]:
        self.require_unforked()
        return eager.prepare_scatter_in_place(self, call)

    def target(self) -> Target:
        return self.machine.target

    def runs_template(self, template: Template, dtype: DType, sizes: tuple[int, ...]) -> bool:
        if not self.machine.target.gpu:  # on a CPU device, eager mode uses GPU kernels, and only this one suits it
            return template is recurrence_by_steps
        return grid.has_room(self.machine, template, dtype, sizes)

    def source(self, launch: Launch) -> str:
        return program([render_launch(launch, self.machine)], self.machine)

    def segment(
        self, launches: Sequence[Launch], buffers: Sequence[Any], varying: Sequence[int | None]
    ) -> Callable[[Sequence[Any]], None]:
        """As `link`, with None in `varying` for the fault word."""
        kernels = bound_kernels(launches, self.library, self.machine, buffers, varying)
        return self.replayer([kernel for ticks in kernels for kernel in ticks], len(varying))

    def link(
        self, launches: Sequence[Launch], buffers: Sequence[Any], varying: Sequence[int]
    ) -> Callable[[Sequence[Any]], None]:
        self.require_unforked()
        replay = self.segment(launches, buffers, [*varying, None])
        checks = any(launch.checks for launch in launches)

        fault = self._fault

        def run(given: Sequence[Any]) -> None:
            if self._forked:
                self.require_unforked()
            word = self.fault_word() if fault.word is None else fault.word  # it belongs to the calling thread
            if checks:
                fault.armed = True
            replay([*given, word])

        return run
