"""Runs each matmul, eager or planned, by cuBLAS or by a generated kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from backends import eager
from backends.building import bound_kernels, pointers_of, positions_of
from backends.cuda import cublas
from backends.cuda.graphs import Recorded
from dispatch import dtypes
from dispatch.layout import layout_of
from dispatch.plan.steps import Launch
from dispatch.primitives import Call

if TYPE_CHECKING:
    from backends.cuda.backend import CudaBackend

Launcher = Callable[[Sequence[Any]], Any]


class Matmuls:
    def __init__(self, backend: CudaBackend) -> None:
        self._backend = backend

    @cached_property
    def _handle(self) -> cublas.Handle:
        self._backend.empty_cache()  # cuBLAS takes some memory from the driver, and not from the pool
        return cublas.Handle(
            self._backend.allocate(layout_of((cublas.WORKSPACE_BYTES,), dtypes.uint8, self._backend.device))
        )

    def eager(self, call: Call, tf32: bool) -> Launcher:
        backend, result, target = self._backend, call.result, self._backend.target()
        kernel = eager.kernels_of(call, target, fixed=True, tf32=tf32)[0][0] if result.size else None
        # An eager kernel's strides are run-time arguments, so it loads no vectors and never beats cuBLAS.
        if kernel is None or not (backend.machine.tensor_cores and cublas.routine_for(kernel)):
            return eager.prepare(backend, call, tf32)
        multiply = self._handle.multiplier(cublas.gemm_of(kernel))

        def launch(operands: Sequence[Any]) -> Any:
            out = backend.allocate(result)
            left, right = (backend.alias(place, result).ptr for place in operands)
            multiply(left, right, out.ptr)
            return out

        return launch

    def segment(self, launches: Sequence[Launch], buffers: Sequence[Any], varying: Sequence[int | None]) -> Launcher:
        """A cuBLAS call joins a CUDA graph if its operands' addresses are fixed, or else runs between two graphs."""
        backend, generated = self._backend, [launch for launch in launches if not launch.routine]
        kernels = iter(bound_kernels(generated, backend.library, backend.machine, buffers, varying))
        positions = positions_of(varying)
        steps: list[Any] = []
        for launch in launches:
            steps += [self._planned(launch, buffers, positions)] if launch.routine else next(kernels)
        stages: list[Any] = []
        for is_call, run in itertools.groupby(steps, callable):
            alike = list(run)
            stages += alike if is_call else [backend.replayer(alike, len(varying))]

        def replay(given: Sequence[Any]) -> None:
            for stage in stages:
                stage(given)

        return replay if len(stages) > 1 else stages[0]

    def _planned(self, launch: Launch, buffers: Sequence[Any], positions: dict[int | None, int]) -> Launcher | Recorded:
        gemm = cublas.gemm_of(launch.parts[0])
        pointers = dict(zip((buffer for buffer, _ in launch.arguments), pointers_of(launch, buffers, positions)))
        multiply = self._handle.multiplier(gemm)
        operands = [pointers[x.buffer] for x in (gemm.left, gemm.right, gemm.out)]

        def run(given: Sequence[Any], stream: Any = None) -> None:
            self._backend.enter()
            homes = [x.buffer if x.position is None else given[x.position] for x in operands]
            multiply(*(home.ptr + x.offset * x.itemsize for home, x in zip(homes, operands)), stream=stream)

        self._backend.enter()
        is_fixed = all(x.position is None for x in operands)
        return Recorded(partial(run, ())) if is_fixed else run
