"""`ad.load_plan`, and the function that it returns."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autodiff.compiler import structure
from autodiff.functions.generator import default_generator
from autodiff.plans.contents import COUNTER, SEED, Contents, Slot
from autodiff.plans.exporting import SaveablePlan
from autodiff.plans.matching import tensors_of
from autodiff.plans.reading import read
from autodiff.tape.modes import mode
from autodiff.tensor_class import Tensor
from dispatch import execute, settings
from dispatch.devices import Device, DeviceLike
from dispatch.errors import ArgumentError, DeviceUnavailableError, FileFormatError, GradientError
from dispatch.fusion.providers import Provider
from dispatch.plan.binding import ForkSafeLock, built
from dispatch.plan.marshalling import buffer_of, view_of_argument, write_back
from dispatch.plan.plan import Plan
from dispatch.tensor import Storage, new_tensor


def load_plan(path: str | os.PathLike[str], device: DeviceLike | None = None, *, replan: bool = False) -> LoadedPlan:
    """The function that `plan.save` wrote, on `device` or else where it was. No file can run code.

    With `replan` it is planned by the providers that are registered now, whichever it was saved with.
    """
    execute.refuse_capture("load_plan", "load before calling it")
    name, target, data = os.fspath(path), None if device is None else Device(device), Path(path).read_bytes()
    try:
        contents, providers = read(data, target, replan)
    except FileFormatError as error:
        raise FileFormatError(f"cannot load {name}: {error}") from error.__cause__
    except DeviceUnavailableError as error:
        raise DeviceUnavailableError(f"cannot load {name}; pass a device that is here, since {error}") from None
    return LoadedPlan(contents, providers)


class LoadedPlan:
    """Call it as the saved function was called. It has its own state, which a training step goes on updating."""

    def __init__(self, contents: Contents, providers: Sequence[Provider]) -> None:
        graph = contents.graph
        self._contents, self._providers, self._mutex = contents, providers, ForkSafeLock()
        self._state = list(contents.state.values())
        self._build()
        self._written_arguments = [n for n, node in enumerate(graph.arguments) if node in graph.updates]
        self._written_state = {storage for storage, node in zip(self._state, graph.state) if node in graph.updates}

    def _build(self) -> None:
        graph, tf32 = self._contents.graph, settings.allows_tf32()
        plan = Plan(graph, self._providers, tf32=tf32)
        self._replay, self._tf32 = built(graph, [storage.buffer for storage in self._state], plan), tf32

    @property
    def plan(self) -> SaveablePlan:
        """Its kernels and memory on this device."""
        return SaveablePlan(self._replay.plan, self._providers, lambda action: self._contents, self._mutex.lock)

    @property
    def state(self) -> dict[str, Tensor]:
        """Its parameters, buffers and optimizer state. These are not copies, so a write in place reaches the plan."""
        return {name: new_tensor(storage, storage.layout) for name, storage in self._contents.state.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it again, with its state as it is now."""
        self.plan.save(path)

    def export_c(self, folder: str | os.PathLike[str], name: str) -> None:
        """Write it as `name.h` and `name.c`, with its state as it is now."""
        self.plan.export_c(folder, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        execute.refuse_capture("a loaded plan", "call it outside")
        contents = self._contents
        given = tensors_of(contents, args, kwargs)
        self._check(given)
        passed = [buffer_of(tensor) for tensor in given]
        execute.barrier()
        with self._mutex.lock:
            if self._tf32 != settings.allows_tf32():
                self._build()
            self._feed()
            for storage in self._written_state:
                storage.writes += 1
            buffers = self._replay([buffer for _, buffer in passed])
        arguments = [tensor for tensor, _ in passed]
        write_back(self._written_arguments, given, arguments)
        others = [Storage(buffer, node.layout) for buffer, node in zip(buffers, contents.graph.results)] + self._state

        def made(leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            if leaf.position < len(given):
                return view_of_argument(given[leaf.position], arguments[leaf.position], leaf.layout, leaf.offset)
            return new_tensor(others[leaf.position - len(given)], leaf.layout, leaf.offset)

        return structure.mapped(contents.result, made)

    def _check(self, given: list[Tensor]) -> None:
        if mode.enabled and any(tensor.requires_grad for tensor in given):
            raise GradientError("a loaded plan has no gradient, but an argument requires grad; .detach() it")
        storages = [tensor.storage for tensor in given]
        written = [storages[n] for n in self._written_arguments]
        shared = any(storages.count(storage) > 1 or storage in self._state for storage in written)
        if shared or not self._written_state.isdisjoint(storages):
            raise ArgumentError("an argument shares memory with a tensor that the loaded plan writes; .clone() it")
        if any(given[n].storage.refusal or given[n].layout.overlaps for n in self._written_arguments):
            raise ArgumentError("the loaded plan writes to an argument that cannot be written; .clone() it")
        if not all(given[n].layout.contiguous for n in self._contents.row_major):
            raise ArgumentError("the loaded plan depends on the strides of an argument, so that must be .contiguous()")

    def _feed(self) -> None:
        drawn = dict(zip((SEED, COUNTER), default_generator.advance(self._contents.random_blocks)))
        for position, numbers in enumerate(self._contents.feeds):
            self._replay.feed(position, [drawn.get(number, number) for number in numbers])
