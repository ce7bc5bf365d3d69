"""Builds each distinct kernel once in a process, on several cores, and says which one failed."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from backends.codegen.dialects import Machine
from backends.codegen.source import KernelSource, program, render_launch, render_launches
from dispatch.devices import Device
from dispatch.errors import KernelError, UnsupportedError
from dispatch.plan.steps import Launch
from dispatch.settings import available_cores

_FEWEST_THREADS = 8  # in a block, for a GPU's templates


class CompilerLog(Exception):
    """Raised by a backend's `build` with what the compiler said."""


class KernelLibrary:
    """`build(text, names)` compiles a program and returns its functions. A plan is cut into at most `most_programs`.

    `most_threads(function, source)` says how large a block the built kernel may have.
    """

    def __init__(
        self,
        build: Callable[[str, list[str]], list[Any]],
        most_programs: int,
        most_threads: Callable[[Any, KernelSource], int] = lambda function, source: source.threads,
    ) -> None:
        self._build, self._most_programs, self._most_threads = build, most_programs, most_threads
        self._functions: dict[str, Any] = {}
        self._lock = threading.Lock()  # so that threads which need one kernel build it once
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    def functions(self, sources: Sequence[KernelSource], machine: Machine, operations: Sequence[str]) -> list[Any]:
        """A function for each source. `operations` describes each source, for error messages."""
        with self._lock:
            self._add_new(sources, machine, dict(zip(sources, operations)))
        return [self._functions[source.name] for source in sources]

    def fitted(
        self, source: KernelSource, write: Callable[[Machine], KernelSource], machine: Machine, operations: str
    ) -> tuple[Any, KernelSource]:
        """A function and its source, regenerated for smaller blocks if the driver allows the kernel fewer threads."""
        (function,) = self.functions([source], machine, [operations])
        if (most := self._most_threads(function, source)) >= source.threads:
            return function, source
        if most < _FEWEST_THREADS:
            raise failure("launch", source, operations, f"The driver allows it only {most} threads in a block.")
        smaller = replace(machine, threads=1 << most.bit_length() - 1)
        return self.fitted(write(smaller), write, smaller, operations)

    def _add_new(self, sources: Sequence[KernelSource], machine: Machine, described: dict[KernelSource, str]) -> None:
        new = sorted({s.name: s for s in sources if s.name not in self._functions}.values(), key=lambda s: -len(s.text))
        count = min(len(new), self._most_programs, available_cores())
        failures: list[BaseException] = []

        def work(batch: list[KernelSource]) -> None:
            try:
                self._add(batch, machine, described)
            except BaseException as error:
                failures.append(error)

        helpers = [threading.Thread(target=work, args=(new[n::count],), daemon=True) for n in range(1, count)]
        for helper in helpers:
            helper.start()
        if new:
            work(new[::count])
        for helper in helpers:
            helper.join()
        if failures:
            raise failures[0]

    def _add(self, batch: list[KernelSource], machine: Machine, described: dict[KernelSource, str]) -> None:
        names = [source.name for source in batch]
        try:
            self._functions.update(zip(names, self._build(program(batch, machine), names)))
        except CompilerLog as log:
            if len(batch) == 1:
                raise failure("build", batch[0], described[batch[0]], log) from None
            for half in (batch[::2], batch[1::2]):  # bisect to find the kernel that fails
                self._add(half, machine, described)


class KernelArgument(NamedTuple):
    """A kernel's argument: a `buffer` that the plan owns, or else the buffer that each call passes at `position`."""

    buffer: Any
    position: int | None
    offset: int  # in elements
    itemsize: int


class BoundKernel(NamedTuple):
    """A built kernel with its arguments."""

    function: Any
    source: KernelSource
    pointers: list[KernelArgument]
    operations: str


def bound_kernels(
    launches: Sequence[Launch],
    library: KernelLibrary,
    machine: Machine,
    buffers: Sequence[Any],
    varying: Sequence[int | None],
) -> list[list[BoundKernel]]:
    """Generate and build a segment's kernels. Each launch gets one bound kernel, or one per tick if it has a clock.

    `buffers` is indexed by slot, and `varying` lists the slots whose buffers are passed at each call.
    """
    sources, operations = render_launches(launches, machine), list(map(_described, launches))
    library.functions(sources, machine, operations)  # together, which is much faster than one by one
    kernels, positions = [], positions_of(varying)
    for launch, source, described in zip(launches, sources, operations):
        built = library.fitted(source, partial(render_launch, launch), machine, described)
        kernels.append(
            [BoundKernel(*built, x, described) for x in _ticks(launch, pointers_of(launch, buffers, positions))]
        )
    return kernels


def _ticks(launch: Launch, pointers: list[KernelArgument]) -> Iterator[list[KernelArgument]]:
    yield pointers
    clocks = dict(part.clock for part in launch.parts if part.clock)
    for tick in range(1, max(clocks.values(), default=0)):
        buffers = (buffer for buffer, _ in launch.arguments)
        yield [x._replace(offset=x.offset + tick) if buffer in clocks else x for buffer, x in zip(buffers, pointers)]


def positions_of(varying: Sequence[int | None]) -> dict[int | None, int]:
    """For each slot that a call fills, its position among the call's arguments."""
    return {slot: position for position, slot in enumerate(varying)}


def pointers_of(launch: Launch, buffers: Sequence[Any], positions: dict[int | None, int]) -> list[KernelArgument]:
    return [
        KernelArgument(None if slot is None else buffers[slot], positions.get(slot), offset, buffer.dtype.itemsize)
        for (buffer, offset), slot in zip(launch.arguments, launch.slots)
    ]


def _described(launch: Launch) -> str:
    return f"{', '.join(dict.fromkeys(launch.operations))}, from {', '.join(launch.lines) or 'the plan'}"


def failure(action: str, source: KernelSource, operations: str, log: object) -> KernelError:
    return KernelError(
        f"kernel {source.name} failed to {action}. It computes {operations}. Please report this; "
        f"AUTODIFF_COMPILE=off, or another device, may avoid it.\n{log}\n{source.text}"
    )


def require_threads(entry: str, threads: int, most: int, device: Device) -> None:
    if threads > most:
        raise UnsupportedError(
            f"{device} runs {entry} with at most {most} threads in a block, not {threads}; use fewer"
        )
