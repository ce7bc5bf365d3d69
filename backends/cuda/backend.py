"""The CUDA backend. Buffers are pointers from a pool, and all work on them is in order on the default stream."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from backends.building import BoundKernel, CompilerLog, failure, require_threads
from backends.codegen.dialects import CUDA, CUDA_OVERLAPPED, Machine
from backends.codegen.source import KernelSource
from backends.cuda import cublas, driver, nvrtc, routines
from backends.cuda.graphs import CudaGraph
from backends.cuda.matmuls import Matmuls
from backends.generated import KernelBackend
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.backend import DeviceInfo, Place, RawLauncher, VendorRoutine
from dispatch.devices import Device
from dispatch.errors import DeviceUnavailableError, KernelError
from dispatch.ir.kernel import Target
from dispatch.layout import Layout
from dispatch.plan.steps import Launch

# The A100, H100 and B200. On other cards, by NVIDIA's figures, tensor cores are only two to four times as fast as FMAs.
_DATA_CENTRE = (80, 90, 100)


def machine_with(
    multiprocessors: int, overlapped: bool = False, architecture: int = 90, most_shared_bytes: int = 227 << 10
) -> Machine:
    """Before Ampere there is no TF32, and cuBLAS lacks bfloat16."""
    ampere, splits = architecture >= 80, architecture in _DATA_CENTRE
    target = Target(gpu=True, units=multiprocessors, packs=True, most_buffers=240)
    target = replace(target, routine_for=partial(cublas.routine_for, splits_float32=splits)) if ampere else target
    dialect = CUDA_OVERLAPPED if overlapped else CUDA
    return Machine(dialect, target, 256, 48 << 10, most_shared_bytes, 32, tensor_cores=ampere, splits_float32=splits)


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise DeviceUnavailableError(
            f"CuPy is not installed ({error}); "
            "pip install 'cupy-cuda13x[ctk]', or 'cupy-cuda12x[ctk]' for an older driver or card"
        ) from None
    return cupy


def _refusal(card: dict[str, Any]) -> str:
    """Why no kernel can be built for a card, if so."""
    try:
        nvrtc.compiler_for(10 * card["major"] + card["minor"])
    except DeviceUnavailableError as error:
        return f"for {card['name'].decode()}, {error}"
    return ""


class _Thread(threading.local):
    """CUDA keeps a current device for each thread."""

    current: CudaBackend | None = None

    def __init__(self) -> None:
        self.arguments, self.addresses = driver.parameter_block(512)


_thread = _Thread()
_address = attrgetter("ptr")
_PAGEABLE = 0  # cudaMemoryTypeUnregistered


class CudaBackend(KernelBackend):
    dlpack_type = 2
    language = "cuda"

    @classmethod
    def discover(cls) -> list[DeviceInfo]:
        runtime = _cupy().cuda.runtime
        try:
            found = [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]
        except RuntimeError as error:
            raise DeviceUnavailableError(
                f"CUDA has no driver or no GPU here ({error}); install NVIDIA's driver"
            ) from None
        refusals = list(map(_refusal, found))
        if all(refusals):
            raise DeviceUnavailableError(". ".join(dict.fromkeys(refusals)) or "CUDA has no GPU here")
        # A card without a compiler keeps its index, but does not count as a GPU, so that `best_device` passes it over.
        return [
            DeviceInfo(card["name"].decode(), not refusal, not card["integrated"], card["totalGlobalMem"])
            for card, refusal in zip(found, refusals)
        ]

    def __init__(self, device: Device) -> None:
        cupy = _cupy()
        if refusal := _refusal(cupy.cuda.runtime.getDeviceProperties(device.index)):
            raise DeviceUnavailableError(f"{device} is not available: {refusal}")
        self._handle = cupy.cuda.Device(device.index)
        # Not CuPy's default pool, which under a user's stream would reuse blocks between that stream and ours unsynced.
        self._pool = cupy.cuda.MemoryPool()
        self.architecture = int(self._handle.compute_capability)
        self._pointer_attributes = cupy.cuda.runtime.pointerGetAttributes
        self._context = driver.created("cuDevicePrimaryCtxRetain", c_int(device.index))
        self._alone = cupy.cuda.runtime.getDeviceCount() == 1
        units, shared = map(self._handle.attributes.get, ("MultiProcessorCount", "MaxSharedMemoryPerBlockOptin"))
        self._overlaps = self.architecture >= 90 and cupy.cuda.runtime.driverGetVersion() >= 12030
        planned, single = (
            machine_with(units, overlaps, self.architecture, shared) for overlaps in (self._overlaps, False)
        )
        super().__init__(device, planned, single, most_programs=16)
        self._matmuls = Matmuls(self)

    def enter(self) -> None:
        """Make this device current. With several GPUs that is done every time, as another library may switch it."""
        self.require_unforked()
        if _thread.current is not self:
            self._handle.use()
            driver.call("cuCtxSetCurrent", self._context)
            _thread.current = self if self._alone else None

    def reserve(self, nbytes: int) -> Any:
        if _thread.current is not self:
            self.enter()
        return self._pool.malloc(nbytes)

    def overwrite(self, buffer: Any, array: np.ndarray) -> None:
        """The driver stages pageable memory before it returns, but would read pinned memory later, so we wait."""
        self.enter()
        address = array.ctypes.data
        copy = c_uint64(buffer.ptr), c_void_p(address), c_size_t(array.nbytes)
        if self._pointer_attributes(address).type == _PAGEABLE:
            driver.call("cuMemcpyHtoDAsync_v2", *copy, None)
        else:
            driver.call("cuMemcpyHtoD_v2", *copy)

    def read(self, buffer: Any, start: int, array: np.ndarray) -> None:
        self.enter()
        driver.call(
            "cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_uint64(buffer.ptr + start), c_size_t(array.nbytes)
        )

    def alias(self, place: Place, layout: Layout) -> Any:
        return place[0] + place[1] * layout.dtype.itemsize

    def array_module(self) -> Any:
        """CuPy, with this device current: it copies other devices' memory, and orders only this device's streams."""
        self.enter()
        return _cupy()

    @contextmanager
    def ordered_cupy(self) -> Iterator[Any]:
        """CuPy, using this backend's stream and pool, whatever stream and allocator the caller has made current."""
        cupy = self.array_module()
        with cupy.cuda.Stream.null, cupy.cuda.using_allocator(self.reserve):
            yield cupy

    def vendor_routine(self, call: P.Call) -> VendorRoutine | None:
        return routines.routine_for(self, call)

    def export(self, place: Place, layout: Layout) -> Any:
        self.enter()
        dtype = np.uint16 if layout.dtype is dtypes.bfloat16 else layout.dtype.numpy
        return _cupy().ndarray(layout.shape, dtype, self.alias(place, layout), layout.byte_strides)

    def adopt(self, array: Any) -> Any:
        return array.data

    def timed(self, work: Callable[[], Any]) -> tuple[Any, float]:
        self.enter()
        cuda = _cupy().cuda
        start, end = cuda.Event(), cuda.Event()
        start.record(cuda.Stream.null)
        result = work()
        end.record(cuda.Stream.null)
        end.synchronize()
        return result, cuda.get_elapsed_time(start, end) / 1e3

    def copy_from_peer(self, source: CudaBackend, place: Place, layout: Layout) -> Any:
        source.synchronize()  # also raises the source's fault, which this device would not see
        buffer = self.allocate(layout)
        origin = c_uint64(source.alias(place, layout).ptr)
        driver.call(
            "cuMemcpyPeer", c_uint64(buffer.ptr), self._context, origin, source._context, c_size_t(layout.nbytes)
        )
        return buffer

    def memory_stats(self) -> dict[str, int]:
        self.enter()
        return {"allocated": self._pool.used_bytes(), "reserved": self._pool.total_bytes()}

    def empty_cache(self) -> None:
        self.enter()
        self._pool.free_all_blocks()
        _cupy().get_default_memory_pool().free_all_blocks()

    def build(self, text: str, names: list[str]) -> list[Any]:
        binary = nvrtc.binary(text, self.architecture)
        self.enter()
        module = driver.created("cuModuleLoadData", binary)
        return [driver.created("cuModuleGetFunction", module, name.encode()) for name in names]

    def launcher(self, function: Any, source: KernelSource, operations: str) -> Callable[[list[Any], list[Any]], None]:
        self.enter()
        shared = driver.allow_shared_bytes(function, source.launch_shared_bytes)
        config = byref(driver.LaunchConfig((source.blocks, 1, 1), (source.threads, 1, 1), shared))
        start, thread = driver.library().cuLaunchKernelEx, _thread
        pack = struct.Struct("Q" * len(source.offset) + source.fields).pack_into

        def launch(buffers: list[Any], fields: list[Any]) -> None:
            if thread.current is not self or self._forked:
                self.enter()
            pack(thread.arguments, 0, *map(_address, buffers), *fields)
            if status := start(config, function, thread.addresses, None):
                raise failure("launch", source, operations, driver.explain(status))

        return launch

    def raw_launcher(self, text: str, entry: str) -> RawLauncher:
        try:
            (function,) = self.build(text, [entry])
        except (CompilerLog, KernelError) as log:
            raise KernelError(f'the raw kernel {entry} failed to build (it must be extern "C"):\n{log}') from None
        most = driver.created("cuFuncGetAttribute", 0, function).value or 0  # attribute 0 is the most threads

        def launch(arguments: Sequence[Any], blocks: int, threads: int) -> None:
            require_threads(entry, threads, most, self.device)
            self.enter()
            values, addresses = driver.parameter_block(max(len(arguments), 1))
            for n, x in enumerate(arguments):
                values[n] = int.from_bytes(x.tobytes(), "little") if isinstance(x, np.generic) else x.ptr
            driver.call(
                "cuLaunchKernelEx",
                byref(driver.LaunchConfig((blocks, 1, 1), (threads, 1, 1))),
                function,
                addresses,
                None,
            )

        return launch

    def replayer(self, kernels: list[BoundKernel], count: int) -> Callable[[Sequence[Any]], None]:
        self.enter()
        graph = CudaGraph(kernels, count, self._overlaps).__call__

        def replay(given: Sequence[Any]) -> None:
            if _thread.current is not self:
                self.enter()
            graph(given)

        return replay

    def prepare_matmul(self, call: P.Call, tf32: bool) -> Callable[[Sequence[Any]], Any]:
        return self._matmuls.eager(call, tf32)

    def segment(
        self, launches: Sequence[Launch], buffers: Sequence[Any], varying: Sequence[int | None]
    ) -> Callable[[Sequence[Any]], None]:
        return self._matmuls.segment(launches, buffers, varying)
