"""The CUDA backend. Buffers are pointers from CuPy's pool, which orders their reuse on the default stream."""

from __future__ import annotations

import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from backends import eager
from backends.building import Bound, CompilerLog, bound_kernels, failure, pointers_of, require_threads
from backends.codegen.dialects import CUDA, CUDA_OVERLAPPED, Machine
from backends.codegen.source import Source
from backends.cuda import cublas, driver, nvrtc
from backends.cuda.graphs import Graph
from backends.generated import KernelBackend
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.backend import DeviceInfo, Place, RawLauncher
from dispatch.devices import Device
from dispatch.errors import DeviceUnavailableError, KernelError
from dispatch.ir.kernel import Target
from dispatch.layout import Layout
from dispatch.plan.steps import Launch


def machine_with(multiprocessors: int, overlapped: bool = False, ampere: bool = True) -> Machine:
    """Before Ampere there is no TF32, and cuBLAS lacks bfloat16."""
    target = Target(gpu=True, units=multiprocessors, packs=True, most_buffers=240)
    target = replace(target, routine_for=cublas.routine_for) if ampere else target
    dialect = CUDA_OVERLAPPED if overlapped else CUDA
    return Machine(dialect, target, threads=256, shared_bytes=48 << 10, warp=32, tensor_cores=ampere)


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise DeviceUnavailableError(
            f"CuPy is not installed ({error}); "
            "pip install 'cupy-cuda13x[ctk]', or 'cupy-cuda12x[ctk]' for an older driver"
        ) from None
    return cupy


class _Thread(threading.local):
    """CUDA keeps a current device for each thread."""

    current: CudaBackend | None = None

    def __init__(self) -> None:
        self.arguments, self.addresses = driver.parameter_block(512)


_thread = _Thread()
_address = attrgetter("ptr")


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
        supported = runtime.driverGetVersion() // 1000
        if nvrtc.version()[0] > supported:
            raise DeviceUnavailableError(
                f"NVRTC {nvrtc.version()[0]} is too new for this driver, which supports CUDA {supported}; "
                f"update the driver, or pip install 'cupy-cuda{supported}x[ctk]'"
            )
        return [DeviceInfo(p["name"].decode(), True, not p["integrated"], p["totalGlobalMem"]) for p in found]

    def __init__(self, device: Device) -> None:
        cupy = _cupy()
        self._handle, self._pool = cupy.cuda.Device(device.index), cupy.get_default_memory_pool()
        self.architecture = int(self._handle.compute_capability)
        self._context = driver.created("cuDevicePrimaryCtxRetain", c_int(device.index))
        self._alone = cupy.cuda.runtime.getDeviceCount() == 1
        units = self._handle.attributes["MultiProcessorCount"]
        self._overlaps = self.architecture >= 90 and cupy.cuda.runtime.driverGetVersion() >= 12030
        planned, single = (
            machine_with(units, overlaps, self.architecture >= 80) for overlaps in (self._overlaps, False)
        )
        super().__init__(device, planned, single, most_programs=16)

    def _enter(self) -> None:
        """With several GPUs another library may have switched since, so the device is set every time."""
        self.require_unforked()
        if _thread.current is not self:
            self._handle.use()
            driver.call("cuCtxSetCurrent", self._context)
            _thread.current = self if self._alone else None

    def reserve(self, nbytes: int) -> Any:
        if _thread.current is not self:
            self._enter()
        return self._pool.malloc(nbytes)

    def overwrite(self, buffer: Any, array: np.ndarray) -> None:
        self._enter()  # the driver has taken its copy of pageable memory by the time it returns
        driver.call(
            "cuMemcpyHtoDAsync_v2", c_uint64(buffer.ptr), c_void_p(array.ctypes.data), c_size_t(array.nbytes), None
        )

    def read(self, buffer: Any, start: int, array: np.ndarray) -> None:
        self._enter()
        driver.call(
            "cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_uint64(buffer.ptr + start), c_size_t(array.nbytes)
        )

    def alias(self, place: Place, layout: Layout) -> Any:
        return place[0] + place[1] * layout.dtype.itemsize

    def array_module(self) -> Any:
        return _cupy()

    def export(self, place: Place, layout: Layout) -> Any:
        self._enter()
        dtype = np.uint16 if layout.dtype is dtypes.bfloat16 else layout.dtype.numpy
        return _cupy().ndarray(layout.shape, dtype, self.alias(place, layout), layout.byte_strides)

    def adopt(self, array: Any) -> Any:
        return array.data

    def timed(self, work: Callable[[], Any]) -> tuple[Any, float]:
        self._enter()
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
        self._enter()
        return {"allocated": self._pool.used_bytes(), "reserved": self._pool.total_bytes()}

    def empty_cache(self) -> None:
        self._enter()
        self._pool.free_all_blocks()

    def build(self, text: str, names: list[str]) -> list[Any]:
        binary = nvrtc.binary(text, self.architecture)
        self._enter()
        module = driver.created("cuModuleLoadData", binary)
        return [driver.created("cuModuleGetFunction", module, name.encode()) for name in names]

    def launcher(self, function: Any, source: Source, operations: str) -> Callable[[list[Any], list[Any]], None]:
        config = byref(driver.LaunchConfig((source.blocks, 1, 1), (source.threads, 1, 1)))
        start, thread = driver.library().cuLaunchKernelEx, _thread
        pack = struct.Struct("Q" * len(source.offset) + source.fields).pack_into

        def launch(buffers: list[Any], fields: list[Any]) -> None:
            if thread.current is not self or self._forked:
                self._enter()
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
            self._enter()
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

    def replayer(self, kernels: list[Bound], count: int) -> Callable[[Sequence[Any]], None]:
        self._enter()
        graph = Graph(kernels, count, self._overlaps).__call__

        def replay(given: Sequence[Any]) -> None:
            if _thread.current is not self:
                self._enter()
            graph(given)

        return replay

    @cached_property
    def _blas(self) -> cublas.Handle:
        self._enter()
        return cublas.Handle()

    def prepare(self, call: P.Call) -> Callable[[Sequence[Any]], Any]:
        if call.primitive is not P.matmul or not call.result.size:
            return super().prepare(call)
        kernel = eager.kernels_of(call, self.machine.target, fixed=True)[0][0]
        if not self.machine.target.routine_for(kernel) or (gemm := cublas.as_gemm(kernel)) is None:
            return super().prepare(call)
        multiply = self._blas.multiplier(gemm)

        def launch(operands: Sequence[Any]) -> Any:
            out = self.allocate(call.result)
            multiply(self.alias(operands[0], call.result).ptr, self.alias(operands[1], call.result).ptr, out.ptr)
            return out

        return launch

    def segment(
        self, launches: Sequence[Launch], buffers: Sequence[Any], varying: Sequence[int | None]
    ) -> Callable[[Sequence[Any]], None]:
        """Calls to cuBLAS go between graphs. They run long enough for the host to stay ahead."""
        generated = [launch for launch in launches if not launch.routine]
        kernels = iter(bound_kernels(generated, self.library, self.machine, buffers, varying))
        stages = []
        for routine, run in itertools.groupby(launches, attrgetter("routine")):
            if routine:
                stages += [self._product(launch, buffers, varying) for launch in run]
            else:
                stages.append(self.replayer([next(kernels) for _ in run], len(varying)))

        def replay(given: Sequence[Any]) -> None:
            for stage in stages:
                stage(given)

        return replay if len(stages) > 1 else stages[0]

    def _product(
        self, launch: Launch, buffers: Sequence[Any], varying: Sequence[int | None]
    ) -> Callable[[Sequence[Any]], None]:
        gemm = cublas.as_gemm(launch.parts[0])
        assert gemm is not None
        pointers = dict(zip((buffer for buffer, _ in launch.arguments), pointers_of(launch, buffers, varying)))
        multiply, operands = self._blas.multiplier(gemm), [pointers[x.buffer] for x in gemm[:3]]

        def run(given: Sequence[Any]) -> None:
            self._enter()
            multiply(
                *((x.buffer if x.position is None else given[x.position]).ptr + x.offset * x.itemsize for x in operands)
            )

        return run
