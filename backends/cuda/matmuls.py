"""Runs each matmul, eager or planned, by cuBLAS or by a generated kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from backends import eager
from backends.building import bound_kernels, pointers_of, positions_of
from backends.cuda import cublas
from dispatch import settings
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
        self._backend.empty_cache()  # cuBLAS takes its workspace from the driver, and not from the pool
        return cublas.Handle()

    def eager(self, call: Call) -> Launcher:
        """A call outlives a change of precision, so it keeps a launcher for each."""
        self._backend.require_unforked()
        prepared = cache(partial(self._prepare, call))
        return lambda operands: prepared(settings.allows_tf32())(operands)

    def _prepare(self, call: Call, tf32: bool) -> Launcher:
        backend, result, target = self._backend, call.result, self._backend.target()
        kernel = eager.kernels_of(call, target, fixed=True, tf32=tf32)[0][0] if result.size else None
        if kernel is None or not target.routine_for(kernel):
            return eager.prepare(backend, call, tf32)
        multiply = self._handle.multiplier(cublas.gemm_of(kernel))

        def launch(operands: Sequence[Any]) -> Any:
            out = backend.allocate(result)
            left, right = (backend.alias(place, result).ptr for place in operands)
            multiply(left, right, out.ptr)
            return out

        return launch

    def segment(self, launches: Sequence[Launch], buffers: Sequence[Any], varying: Sequence[int | None]) -> Launcher:
        """Calls to cuBLAS go between graphs. They run long enough for the host to stay ahead."""
        backend, generated = self._backend, [launch for launch in launches if not launch.routine]
        kernels = iter(bound_kernels(generated, backend.library, backend.machine, buffers, varying))
        stages: list[Launcher] = []
        positions = positions_of(varying)
        for routine, run in itertools.groupby(launches, attrgetter("routine")):
            if routine:
                stages += [self._planned(launch, buffers, positions) for launch in run]
            else:
                stages.append(backend.replayer([next(kernels) for _ in run], len(varying)))

        def replay(given: Sequence[Any]) -> None:
            for stage in stages:
                stage(given)

        return replay if len(stages) > 1 else stages[0]

    def _planned(self, launch: Launch, buffers: Sequence[Any], positions: dict[int | None, int]) -> Launcher:
        gemm = cublas.gemm_of(launch.parts[0])
        pointers = dict(zip((buffer for buffer, _ in launch.arguments), pointers_of(launch, buffers, positions)))
        multiply = self._handle.multiplier(gemm)
        operands = [pointers[x.buffer] for x in (gemm.left, gemm.right, gemm.out)]

        def run(given: Sequence[Any]) -> None:
            self._backend.enter()
            homes = [x.buffer if x.position is None else given[x.position] for x in operands]
            multiply(*(home.ptr + x.offset * x.itemsize for home, x in zip(homes, operands)))

        return run
