"""Runs a plan on real buffers, again and again.

A plan names its buffers by slots. `bind` fills the slots that never change (state, constants and temporaries) and has
each backend link its launches once, into one C call, one CUDA graph or pre-bound OpenCL launches. A call then only
allocates the results and supplies those and the arguments. Where no kernels can be generated, `PrimitiveReplay` runs
the same graph one primitive at a time.
"""

from __future__ import annotations

import itertools
import struct
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.devices import Device
from dispatch.fusion.tasks import EagerCall
from dispatch.graph.nodes import Graph, Node, Source, Use, computed
from dispatch.layout import Layout, layout_of
from dispatch.plan.plan import Plan
from dispatch.plan.steps import Launch
from dispatch.registry import backend_for
from dispatch.tensor import Storage

PATIENCE_SECONDS = 8.0


def _allocate(layout: Layout) -> Any:
    return backend_for(layout.device).allocate(layout)


class Scratch:
    """Temporaries for plans that never run at the same time. A buffer lives as long as a plan that has taken it."""

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[Storage] = weakref.WeakSet()

    def take(self, needs: dict[int, tuple[Device, int]]) -> dict[int, Storage]:
        """A different storage for each slot, given its device and bytes."""
        free, taken = sorted(self._storages, key=lambda storage: storage.layout.size), {}
        for slot, (device, size) in sorted(needs.items(), key=lambda need: -need[1][1]):
            fitting = (n for n, x in enumerate(free) if x.layout.device is device and x.layout.size >= size)
            if (n := next(fitting, None)) is None:
                layout = layout_of((size,), dtypes.uint8, device)
                taken[slot] = Storage(_allocate(layout), layout)
            else:
                taken[slot] = free.pop(n)
        self._storages.update(taken.values())
        return taken


class Replay:
    """A plan bound to its state. Calls share its memory, so a caller holds `lock`."""

    def __init__(self, plan: Plan, state: Sequence[Any]) -> None:
        graph = plan.graph
        self.plan = plan
        self.bound = dict(zip(graph.state, state))
        self.bound.update((node, _allocate(node.layout)) for node in (*graph.kept, *graph.feeds))
        for node in graph.nodes:
            if node.source is Source.CONSTANT:
                self.bound[node] = backend_for(node.layout.device).upload(node.data)
        self.kept = [self.bound[node] for node in graph.kept]
        self._packers = [
            struct.Struct(f"{n.layout.size}{'d' if n.layout.dtype.is_floating_point else 'q'}") for n in graph.feeds
        ]
        self._fed = [b""] * len(graph.feeds)
        self.lock = threading.Lock()

    def feed(self, position: int, numbers: Sequence[Any]) -> None:
        """Set the numbers of one feed. They are uploaded only if they have changed."""
        if (packed := self._packers[position].pack(*numbers)) != self._fed[position]:
            node = self.plan.graph.feeds[position]
            self._overwrite(node, dtypes.array_of(numbers, node.layout.dtype))
            self._fed[position] = packed

    def _overwrite(self, node: Node, array: np.ndarray) -> None:
        backend_for(node.layout.device).overwrite(self.bound[node], array)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        """Run with these buffers as arguments, and return new buffers with the results."""
        raise NotImplementedError


class KernelReplay(Replay):
    """Each run of launches on one device is a segment, which its backend replays in one call."""

    def __init__(self, plan: Plan, state: Sequence[Any], scratch: Scratch | None = None) -> None:
        super().__init__(plan, state)
        graph, memory, dedicated = plan.graph, plan.memory, plan.dedicated()
        self._results = [(backend_for(node.layout.device).allocate, node.layout) for node in graph.results]
        self._per_call = len(graph.arguments) + len(graph.results)  # these take the first slots
        self._slots: list[Any] = [None] * memory.count
        arrivals = {memory.slots[step.result] for step in plan.steps if isinstance(step, EagerCall)}
        self._is_one_segment = len(plan.devices) == 1 and not arrivals
        for slot, node in enumerate(dedicated):
            if slot >= self._per_call and slot not in arrivals:
                self._slots[slot] = self.bound[node] if node in self.bound else _allocate(node.layout)
        self._scratch = (scratch or Scratch()).take(memory.scratch)
        for slot, storage in self._scratch.items():
            self._slots[slot] = storage.buffer
        self._stages: list[Callable[[list[Any]], None]] = []
        for where, group in itertools.groupby(plan.steps, lambda step: getattr(step, "device", None)):
            steps: list[Any] = list(group)
            self._stages += [self._segment(steps)] if where else map(self._eager, steps)

    def _segment(self, launches: list[Launch]) -> Callable[[list[Any]], None]:
        backend = backend_for(launches[0].device)
        used = {slot for launch in launches for slot in launch.slots if slot is not None}
        varying = sorted(slot for slot in used if self._slots[slot] is None)
        replay = backend.link(launches, self._slots, varying)
        # A fault word belongs to one device, so synchronise to raise its fault before another device writes state.
        reports = len(self.plan.devices) > 1 and any(launch.checks for launch in launches)

        if self._is_one_segment and varying == list(range(self._per_call)):
            return replay

        def run(slots: list[Any]) -> None:
            replay([slots[slot] for slot in varying])
            if reports:
                backend.synchronize()

        return run

    def _eager(self, step: EagerCall) -> Callable[[list[Any]], None]:
        slot_of = self.plan.memory.slots
        places, result = [(slot_of[x], offset) for x, offset in zip(step.reads, step.offsets)], slot_of[step.result]

        def run(slots: list[Any]) -> None:
            slots[result] = execute.launch_node(step.call, [(slots[slot], offset) for slot, offset in places])

        return run

    def __call__(self, arguments: list[Any]) -> list[Any]:
        results = []
        for allocate, layout in self._results:
            results.append(allocate(layout))
        if self._is_one_segment and execute.active.watcher is None:  # the usual case, without the call below
            for stage in self._stages:
                stage(arguments + results)
        else:
            self.run(arguments + results)
        return results

    def run(self, given: list[Any]) -> None:
        """Run with the buffers of the arguments, followed by those that the results go to."""
        slots = given if self._is_one_segment else given + self._slots[self._per_call :]
        for stage in self._stages if execute.active.watcher is None else self._timed_stages:
            stage(slots)

    @cached_property
    def _timed_stages(self) -> list[Callable[[list[Any]], None]]:
        return [self._eager(step) if isinstance(step, EagerCall) else self._timed(step) for step in self.plan.steps]

    def _timed(self, launch: Launch) -> Callable[[list[Any]], None]:
        run, name = self._segment([launch]), str(launch)
        return lambda slots: (execute.active.watcher or execute.Watcher()).work(name, launch.device, lambda: run(slots))


class PrimitiveReplay(Replay):
    """Runs each node as eager mode would, and writes state last."""

    def __init__(self, plan: Plan, state: Sequence[Any]) -> None:
        super().__init__(plan, state)
        self._readers = Counter([x for node in plan.graph.nodes for _, x, _ in node.uses()] + plan.graph.outputs)
        self._readers.update(plan.graph.updates.keys())
        self._checked = {n.layout.device for n in plan.graph.nodes if n.call and n.call.primitive in P.FAULTS}

    def _overwrite(self, node: Node, array: np.ndarray) -> None:
        self.bound[node] = backend_for(node.layout.device).upload(array)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        graph, unread = self.plan.graph, self._readers.copy()
        buffers = {**self.bound, **dict(zip(graph.arguments, arguments))}
        for node in graph.nodes:
            if node.call is not None:
                operands = [(buffers[x.node], x.offset) if isinstance(x, Use) else x for x in node.inputs]
                buffers[node] = execute.launch_node(node.call, operands)
                for _, operand, _ in node.uses():
                    unread[operand] -= 1
                    if not unread[operand]:
                        del buffers[operand]
        for device in self._checked:
            backend_for(device).synchronize()
        homes = [(buffers[old], new) for old, new in graph.updates.items()] + list(zip(self.kept, graph.kept))
        for home, node in homes:
            if node.layout.size:
                backend_for(node.layout.device).prepare_write(node.layout, node.layout)((home, 0), (buffers[node], 0))
        return [buffers[node] for node in graph.results]


@contextmanager
def announced(graph: Graph) -> Iterator[None]:
    """If compiling a graph takes long, say so, or the program would seem to hang."""
    message = f"autodiff: compiling {len(graph.nodes):,} operations, which is done once and kept on disk"
    notice = threading.Timer(PATIENCE_SECONDS, lambda: print(message, file=sys.stderr, flush=True))
    notice.daemon = True
    notice.start()
    try:
        yield
    finally:
        notice.cancel()
        notice.join()


def bind(plan: Plan, state: Sequence[Any], scratch: Scratch | None = None) -> Replay:
    """Build a plan's kernels, and tie it to the buffers of its state."""
    return KernelReplay(plan, state, scratch) if plan.generated else PrimitiveReplay(plan, state)


def single(call: P.Call) -> Callable[[Sequence[Any]], Any]:
    """One call on contiguous operands as a plan, in the form that `Backend.prepare` returns."""
    layouts: Any = call.operands
    arguments = [Node(layout.dense, source=Source.ARGUMENT) for layout in layouts]
    node = computed(call, map(Use, arguments))
    replay, backend = (
        bind(Plan(Graph([*arguments, node], arguments, results=[node]), ()), ()),
        backend_for(call.result.device),
    )

    def launch(places: Sequence[Any]) -> Any:
        with replay.lock:
            return replay([backend.alias(place, layout) for place, layout in zip(places, layouts)])[0]

    return launch
