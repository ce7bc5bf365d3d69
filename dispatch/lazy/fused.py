"""Turns a trace into a plan, and runs that at each later flush.

Every input of the trace is an argument of the plan, so one plan serves any tensors of the right layouts. Python
numbers are fed at run time. An offset is a constant of the kernels until it has been seen to change.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dispatch import dtypes, execute, settings
from dispatch import primitives as P
from dispatch.backend import Place
from dispatch.fusion.builtin import BUILT_IN
from dispatch.fusion.providers import providers
from dispatch.graph.capture import Capture
from dispatch.graph.composite import Composite
from dispatch.graph.nodes import Node, Source, Use
from dispatch.layout import Layout, layout_of
from dispatch.lazy.trie import Entry, Write, operands_of
from dispatch.plan.plan import Plan
from dispatch.plan.replay import KernelReplay, Scratch, announced
from dispatch.primitives.formulas import Formula
from dispatch.registry import backend_for
from dispatch.storages.pending import plans, raw_buffer, set_raw_buffer
from dispatch.tensor import Storage, new_tensor
from dispatch.tiering.report import reports

_runs = itertools.count()


def _environment() -> tuple[Any, ...]:
    return providers(), settings.threads, settings.matmul_precision


class FusedTrace:
    """The plan for one path of the trie. It stores only the results in `live`."""

    def __init__(
        self, end: Entry, live: list[int], offsets: list[int], varying: Collection[int], scratch: Scratch
    ) -> None:
        self._live, self._environment = live, _environment()
        self._unstored = sorted(set(range(end.totals.results)).difference(live))
        self._numbers: list[Any] = []
        self._offsets, self._varying = list(offsets), sorted(varying)
        builder = _Builder(self._numbers, self._offsets, varying)
        graph = builder.graph(end, live)
        with announced(graph):
            self.plan = Plan(graph, providers(), tf32=settings.allows_tf32())
            self._scratch, self._layouts = scratch, [node.layout for node in self.plan.graph.results]
            self._allocate()
        self._feeds = [feed.reads for feed in builder.capture.feeds.values()]
        self.last_run, self._released_after = next(_runs), -1
        plans.add(self)

    def _allocate(self) -> None:
        self._replay: Any = KernelReplay(self.plan, (), self._scratch)
        self._buffers = [backend_for(layout.device).allocate(layout) for layout in self._layouts]
        self._owners: list[tuple[int, weakref.ref[Storage]]] = []  # of the buffers that the last run handed out

    def release(self) -> None:
        """Free the plan's memory until the next run. Relinking is slow, so a loop that asks at each step is ignored."""
        if self._released_after in (-1, self.last_run):
            self._replay, self._buffers = None, []
        self._released_after = self.last_run

    def fits(self, results: Sequence[Any], offsets: list[int]) -> bool:
        """Whether the plan stores every result that is alive, and reads at the right offsets."""
        for position in self._varying:
            self._offsets[position] = offsets[position]
        return (
            offsets == self._offsets
            and not any(map(results.__getitem__, self._unstored))
            and self._environment == _environment()
        )

    def __call__(
        self, inputs: Sequence[Storage], results: Sequence[Any], numbers: Sequence[Any], offsets: Sequence[int]
    ) -> None:
        """Run, and fill each of `results` that is not None."""
        if self._replay is None:
            self._allocate()
        self.last_run, self._numbers[:], self._offsets[:] = next(_runs), numbers, offsets
        for position, reads in enumerate(self._feeds):
            self._replay.feed(position, [read() for read in reads])
        buffers = self._free_buffers()
        self._replay.run([*map(raw_buffer, inputs), *buffers])
        self._owners = owners = []
        for n, slot in enumerate(self._live):
            if (storage := results[slot]) is not None:
                owners.append((n, weakref.ref(storage)))
                set_raw_buffer(storage, buffers[n])
                storage.__class__ = Storage

    def _free_buffers(self) -> list[Any]:
        """The last run's result buffers, replacing any that a tensor holds. Reuse spares rebinding kernel arguments."""
        buffers, layouts = self._buffers, self._layouts
        for n, owner in self._owners:
            if owner() is not None:
                buffers[n] = backend_for(layouts[n].device).allocate(layouts[n])
        return buffers


class FusedComposite:
    """The plan for one composite, which eager mode runs at once. Each operand is an argument, at any offset.

    Users' fusion providers are not asked, since they may change values, and eager mode's values are the reference.
    """

    def __init__(self, composite: Composite, scratch: Scratch) -> None:
        self._composite, self._scratch, self._environment = composite, scratch, _environment()
        self._numbers: list[Any] = []
        builder = _Builder(self._numbers, [], ())
        graph = builder.graph_of(composite)
        with announced(graph):
            self._plan = Plan(graph, BUILT_IN, tf32=settings.allows_tf32())
            self._replay: KernelReplay | None = KernelReplay(self._plan, (), scratch)
        self._feeds = [feed.reads for feed in builder.capture.feeds.values()]
        self._alias = backend_for(composite.device).alias
        self._runs, self._released_after = 0, -1

    def is_current(self) -> bool:
        return self._environment == _environment()

    def release(self) -> None:
        """As `FusedTrace.release`."""
        if self._released_after in (-1, self._runs):
            self._replay = None
        self._released_after = self._runs

    def __call__(self, places: Sequence[Place], numbers: Sequence[Any]) -> list[Any]:
        """The buffers of the results. The schedule runs instead on a device that cannot alias an operand's offset."""
        buffers = []
        for place, span in zip(places, self._composite.operands):
            if (buffer := self._alias(place, span) if place[1] else place[0]) is None:
                return self._composite.schedule(places, numbers)
            buffers.append(buffer)
        replay = self._replay = self._replay or KernelReplay(self._plan, (), self._scratch)
        if self._feeds:
            self._numbers[:] = numbers
            for position, reads in enumerate(self._feeds):
                replay.feed(position, [read() for read in reads])
        self._runs += 1
        for report in reports:
            report.eager_plan_calls += 1
        return replay(buffers)


class _Builder:
    """Replays a trace's entries under a capture, with each composite and formula replaced by its primitives."""

    def __init__(self, numbers: list[Any], offsets: list[int], varying: Collection[int]) -> None:
        self.capture = Capture()
        self._numbers, self._offsets, self._varying = numbers, offsets, varying
        self._next_number, self._next_offset = itertools.count().__next__, itertools.count().__next__

    def graph(self, end: Entry, live: list[int]) -> Any:
        layouts = [x for entry in end.path() for x in entry.content[1:] if isinstance(x, Layout)]
        storages = {~n: self.capture.argument(layout).storage for n, layout in enumerate(layouts)}
        results: list[Storage] = []
        with execute.capturing(self.capture):
            for operation, references in end.program():
                homes = [results[x] if x >= 0 else storages[x] for x in references]
                results += self._operation(operation, list(map(self._operand, homes, operands_of(operation))))
        return self.capture.graph([self.capture.contents(results[slot]) for slot in live])

    def graph_of(self, composite: Composite) -> Any:
        operands = [self.capture.argument(layout) for layout in composite.operands]
        with execute.capturing(self.capture):
            results = self._composite(composite, operands)
        return self.capture.graph([self.capture.contents(storage) for storage in results])

    def _operand(self, storage: Storage, layout: Layout) -> Any:
        position = self._next_offset()
        if position not in self._varying or not layout.size:
            return new_tensor(storage, layout, self._offsets[position])
        before = layout.before
        start = self._fed(partial(_start, self._offsets, position, before), dtypes.int64, layout)
        call = P.window.check((storage.layout, start.layout), (layout.span.size, not layout.contiguous))
        window = self.capture.record(call, [new_tensor(storage, storage.layout), start])
        return new_tensor(window.storage, layout, before)

    def _fed(self, read: Callable[[], Any], dtype: dtypes.DType, like: Layout) -> Any:
        return self.capture.feed(read, layout_of((), dtype, like.device))

    def _number(self, kind: type, dtype: dtypes.DType, like: Layout) -> Any:
        read = partial(self._numbers.__getitem__, self._next_number())
        if kind is float and not dtype.is_floating_point:
            return self._fed(lambda: dtypes.convert_scalar(read(), dtype).item(), dtype, like)
        return self._fed(read, dtype, like)

    def _operation(self, operation: Any, tensors: list[Any]) -> list[Storage]:
        if isinstance(operation, Write):
            self.capture.write(*tensors)
            return []
        if isinstance(operation, Composite):
            return self._composite(operation, tensors)
        operands = [
            tensors.pop(0) if isinstance(x, Layout) else self._number(x, dtype, operation.result)
            for x, dtype in zip(operation.operands, operation.dtypes)
        ]
        return [self._call(replace(operation, operands=tuple(x.layout for x in operands), launch=None), operands)]

    def _call(self, call: P.Call, operands: list[Any]) -> Storage:
        if isinstance(call.primitive, Formula):
            return call.primitive.function(*operands).storage
        return self.capture.record(call, operands).storage

    def _composite(self, composite: Composite, tensors: list[Any]) -> list[Storage]:
        graph = composite.graph
        places = {node: (x.storage, x.offset) for node, x in zip(graph.arguments, tensors)}
        for node in graph.feeds:
            first, *_ = [self._number(object, node.layout.dtype, node.layout) for _ in range(node.layout.size)]
            places[node] = first.storage, first.offset

        def tensor(node: Node, layout: Any, offset: int = 0) -> Any:
            return new_tensor(places[node][0], layout, places[node][1] + offset)

        for node in graph.nodes:
            if node.source is Source.CONSTANT:
                places[node] = self.capture.constant(node.data, node.layout).storage, 0
            elif node.call is not None:
                pairs = zip(node.inputs, node.call.operands)
                operands = [tensor(x.node, layout, x.offset) if isinstance(x, Use) else x for x, layout in pairs]
                places[node] = self._call(node.call, operands), 0
        for old, new in graph.updates.items():
            self.capture.write(tensor(old, old.layout), tensor(new, old.layout))
        return [places[node][0] for node in graph.results]


def _start(offsets: list[int], position: int, before: int) -> int:
    return offsets[position] - before
