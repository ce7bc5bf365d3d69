"""The OpenCL backend: one in-order queue, a pool of buffers, and programs that the driver caches on disk."""

from __future__ import annotations

import contextlib
import struct
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from backends.building import BoundKernel, CompilerLog, failure, require_threads
from backends.codegen.dialects import OPENCL, Machine
from backends.codegen.source import KernelSource
from backends.generated import KernelBackend
from backends.opencl import devices, pocl
from dispatch import dtypes
from dispatch.backend import DeviceInfo, RawLauncher
from dispatch.devices import Device
from dispatch.errors import KernelError
from dispatch.ir.kernel import Target

_SMALL_COPY, _PENDING_COPIES = 1 << 16, 256
_LAUNCHES_AHEAD = 512  # the host runs between this many and twice as many launches ahead of a slower device


class OpenClBackend(KernelBackend):
    language = "opencl"

    @classmethod
    def discover(cls) -> list[DeviceInfo]:
        return [
            DeviceInfo(d.name.strip(), devices.is_gpu(d), not d.host_unified_memory, d.global_mem_size)
            for d in devices.listed()
        ]

    def limits(self, handle: Any) -> devices.Limits:
        return devices.limits_of(handle)

    def __init__(self, device: Device) -> None:
        cl, handle = devices.load(), devices.listed()[device.index]
        from pyopencl import tools

        warnings.filterwarnings("ignore", category=cl.CompilerWarning)  # some drivers log every build
        limits = self.limits(handle)
        # A CPU's driver runs a GPU's kernels only in tests, and PoCL miscompiles a barrier in a branch.
        packs = devices.is_gpu(handle) or not limits.gpu
        target = Target(gpu=True, units=limits.units, packs=packs, most_buffers=limits.argument_bytes // 16 - 1)
        is_pocl = pocl.drives(handle)
        grid = (pocl.RolledMachine if is_pocl else Machine)(OPENCL, target, limits.threads, limits.shared_bytes)
        # On a CPU device plans use the `loops` templates. Eager kernels cannot, as `loops` needs constant sizes.
        loops = Machine(
            OPENCL,
            replace(target, gpu=False),
            vector_bytes=limits.vector_bytes,
            registers=32 if limits.vector_bytes == 64 else 16,
        )
        super().__init__(device, grid if limits.gpu else loops, grid, most_programs=4 if devices.is_gpu(handle) else 1)
        self.missing_dtypes = frozenset(() if limits.float64 else (dtypes.float64,))
        self._cl, self._limits = cl, limits
        self._context = cl.Context([handle])
        self._queue = cl.CommandQueue(self._context)
        # Left to itself, a CPU driver allocates at first use, and crashes if memory is short then.
        flags = cl.mem_flags.READ_WRITE | (0 if devices.is_gpu(handle) else cl.mem_flags.ALLOC_HOST_PTR)
        self._pool = tools.MemoryPool(tools.ImmediateAllocator(self._queue, flags))
        self._options = ["-cl-std=CL1.2", "-w"] + ["-cl-fp32-correctly-rounded-divide-sqrt"] * limits.exact_division
        self._needs_header = not is_pocl
        self._copies: deque[Any] = deque()
        self._marker: Any = None
        self._until_marker = _LAUNCHES_AHEAD
        # PyOpenCL releases the GIL inside calls that share a kernel's arguments, the pool or the queue.
        self._lock = threading.RLock()
        self._kernels: dict[str, Any] = {}

    def reserve(self, nbytes: int) -> Any:
        if nbytes > self._limits.allocation_bytes:
            raise MemoryError(f"its driver allows {self._limits.allocation_bytes:,} bytes in one buffer")
        try:
            with self._lock:
                return self._pool.allocate(nbytes)
        except self._cl.Error as error:
            raise MemoryError(str(error)) from None

    def overwrite(self, buffer: Any, array: np.ndarray) -> None:
        data = array.reshape(-1).view(np.uint8)
        with self._lock:
            if data.size > _SMALL_COPY:
                self._cl.enqueue_copy(self._queue, buffer, data)
                return
            # Dropping a copy's event waits for the copy to finish, so the latest events are kept.
            self._copies.append(self._cl.enqueue_copy(self._queue, buffer, data.copy(), is_blocking=False))
            if len(self._copies) > _PENDING_COPIES:
                self._copies.popleft().wait()

    def read(self, buffer: Any, start: int, array: np.ndarray) -> None:
        with self._lock:
            self._cl.enqueue_copy(self._queue, array.reshape(-1).view(np.uint8), buffer, src_offset=start)

    def memory_stats(self) -> dict[str, int]:
        return {"allocated": self._pool.active_bytes, "reserved": self._pool.managed_bytes}

    def empty_cache(self) -> None:
        self._pool.free_held()

    def build(self, text: str, names: list[str]) -> list[Any]:
        if not self._needs_header:
            with contextlib.suppress(CompilerLog):  # another version of PoCL may need its header after all
                return [self.program(pocl.DECLARATIONS + text, pocl.WITHOUT_HEADER)] * len(names)
        program = self.program(text)
        self._needs_header = True
        return [program] * len(names)

    def program(self, text: str, *options: str) -> Any:
        try:
            return self._cl.Program(self._context, text).build([*self._options, *options])
        except self._cl.Error as error:
            raise CompilerLog(str(error)) from None

    def _kernel(self, function: Any, name: str) -> Any:
        """The kernel object that eager launches share."""
        with self._lock:
            if name not in self._kernels:
                self._kernels[name] = self._cl.Kernel(function, name)
            return self._kernels[name]

    def group_limit(self, kernel: Any) -> int:
        return kernel.get_work_group_info(self._cl.kernel_work_group_info.WORK_GROUP_SIZE, self._context.devices[0])

    def most_threads(self, function: Any, source: KernelSource) -> int:
        return self.group_limit(self._kernel(function, source.name))

    def _require_room(self, source: KernelSource, buffers: int, operations: str) -> None:
        """Check the size of a kernel's arguments. The planner keeps to the limit, but cannot split a user's kernel."""
        if (size := 8 * buffers + struct.calcsize(source.fields)) > self._limits.argument_bytes:
            raise KernelError(
                f"the kernel for {operations} takes {size:,} bytes of arguments for its {buffers} buffers, and "
                f"{self.device} allows {self._limits.argument_bytes:,}; pass it fewer tensors, such as one stack"
            )

    def _keep_pace(self) -> None:
        """Queue a marker and wait for the previous one. Drivers queue launches without limit, each using memory."""
        earlier, self._marker = self._marker, self._cl.enqueue_marker(self._queue)
        self._until_marker = _LAUNCHES_AHEAD
        self._queue.flush()
        if earlier is not None:
            earlier.wait()

    def _enqueuer(self, kernel: Any, source: KernelSource, operations: str) -> Callable[[], None]:
        enqueue, queue = self._cl.enqueue_nd_range_kernel, self._queue
        whole, group = (source.blocks * source.threads,), (source.threads,)

        def run() -> None:
            try:
                enqueue(queue, kernel, whole, group)
            except self._cl.Error as error:
                raise failure("launch", source, operations, error) from None

        return run

    def launcher(self, function: Any, source: KernelSource, operations: str) -> Callable[[list[Any], list[Any]], None]:
        self._require_room(source, len(source.offset), operations)
        kernel = self._kernel(function, source.name)
        enqueue, set_argument = self._enqueuer(kernel, source, operations), kernel.set_arg
        # `set_arg` tries a value as each kind of OpenCL object first, which takes several microseconds.
        set_bytes, pack = getattr(kernel, "_set_arg_buf", set_argument), struct.Struct(source.fields).pack

        def launch(buffers: list[Any], fields: list[Any]) -> None:
            if self._forked:
                self.require_unforked()
            with self._lock:
                for position, buffer in enumerate(buffers):
                    set_argument(position, buffer)
                set_bytes(len(buffers), pack(*fields))
                enqueue()
                self._until_marker -= 1
                if self._until_marker <= 0:
                    self._keep_pace()

        return launch

    def raw_launcher(self, text: str, entry: str) -> RawLauncher:
        try:
            kernel = self._cl.Kernel(self.program(text), entry)
        except (CompilerLog, self._cl.Error) as log:
            raise KernelError(f"the raw kernel {entry} failed to build:\n{log}") from None
        most = self.group_limit(kernel)

        def launch(arguments: Sequence[Any], blocks: int, threads: int) -> None:
            require_threads(entry, threads, most, self.device)
            try:
                with self._lock:
                    for position, argument in enumerate(arguments):
                        kernel.set_arg(position, argument)
                    self._cl.enqueue_nd_range_kernel(self._queue, kernel, (blocks * threads,), (threads,))
                    self._until_marker -= 1
                    if self._until_marker <= 0:
                        self._keep_pace()
            except self._cl.Error as error:
                raise KernelError(f"the raw kernel {entry} failed to launch: {error}") from None

        return launch

    def replayer(self, kernels: list[BoundKernel], count: int) -> Callable[[Sequence[Any]], None]:
        """Each launch has a kernel object of its own, with its arguments set once."""
        enqueuers, varying = [], []
        for function, source, pointers, operations in kernels:
            self._require_room(source, len(pointers), operations)
            kernel = self._cl.Kernel(function, source.name)
            for n, pointer in enumerate(pointers):
                if pointer.position is None:
                    kernel.set_arg(n, pointer.buffer)
                else:
                    varying.append((kernel.set_arg, n, pointer.position))
            if source.offset:
                kernel.set_arg(
                    len(pointers), struct.pack(f"{len(source.offset)}q", *(pointers[n].offset for n in source.offset))
                )
            enqueuers.append(self._enqueuer(kernel, source, operations))

        def replay(given: Sequence[Any], alive: object = kernels) -> None:
            with self._lock:
                for set_argument, n, position in varying:
                    set_argument(n, given[position])
                for enqueue in enqueuers:
                    enqueue()
                self._queue.flush()
                self._until_marker -= len(enqueuers)
                if self._until_marker <= 0:
                    self._keep_pace()

        return replay
