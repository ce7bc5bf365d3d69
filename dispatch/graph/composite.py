"""A composite operation: a library call such as `linear`, specialised to its operands' layouts.

Its definition is its decomposition, a graph of primitives that is captured once. After that a call costs one entry
in a lazy trace, however many primitives it stands for. The planner is given the decomposition, so backends and fusion
providers need to know nothing of composites.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dispatch import dtypes
from dispatch import primitives as P
from dispatch.backend import Place
from dispatch.errors import IndexingError
from dispatch.graph import NotComposite
from dispatch.graph.capture import Capture
from dispatch.graph.nodes import Graph, Node, Source, Use, computed
from dispatch.graph.schedule import Schedule
from dispatch.graph.simplify import simplify, with_own_outputs, without_dead_nodes
from dispatch.graph.varying import Varying
from dispatch.layout import Layout, layout_of
from dispatch.registry import backend_for
from dispatch.storages import pending
from dispatch.storages.pending import lock
from dispatch.tensor import Storage, new_tensor

_MOST_BYTES = 256 << 20  # limits operands plus results, since separate primitives would free some of them sooner
_FAULT_ERRORS = tuple(error for error, _ in P.FAULTS.values())

Runner = Callable[[Sequence[Place], Sequence[Any]], list[Any]]
"""A composite's schedule or its plan. It gives the results' buffers, from the operands' places and the numbers."""


class Decomposition(Capture):
    """Captures a call on stand-ins. Nothing real is changed, so a failed attempt can simply be made again for real."""

    keeps_formulas = True  # an unfused run then does just what eager mode does
    user_line = staticmethod(str)  # no source line, since one decomposition serves every call site

    def __init__(self) -> None:
        super().__init__()
        self.given: list[Any] = []  # each call's own Python values, which the feeds read

    def operand(self, layout: Layout) -> Any:
        """A stand-in for a tensor with these strides. Its storage is the stretch of memory that the tensor spans."""
        if min(layout.strides, default=0) < 0:
            raise NotComposite("an operand is reversed")
        return new_tensor(self.argument(layout.span).storage, layout)

    def given_float(self, position: int) -> Any:
        """A stand-in for the float at this position in `given`."""
        given = self.given
        return Varying(lambda: given[position])

    def fence(self) -> None:
        raise NotComposite("its parts are to be kept apart")

    def contents(self, storage: Storage) -> Node:
        if storage not in self.values:
            raise NotComposite("it uses a tensor that is not among its operands")
        return self.values[storage]


class Composite:
    """A captured call, from operands' storages and offsets to new storages. It may also overwrite whole operands."""

    def __init__(self, name: str, key: int, capture: Decomposition, results: Sequence[Storage]) -> None:
        graph = with_own_outputs(simplify(capture.graph([capture.contents(storage) for storage in results])))
        devices = {node.layout.device for node in graph.nodes}
        if len(devices) != 1:
            raise NotComposite("it spans devices")
        self.name, self.key, (self.device,) = name, key, devices
        checks_at_once = any(map(_is_check, graph.nodes)) and not backend_for(self.device).defers_faults
        self.checks = Checks(graph) if checks_at_once else None
        self.graph = graph if self.checks is None else _without_checks(graph)
        self.calls = [node.call for node in self.graph.nodes if node.call]
        self.operands = [node.layout for node in graph.arguments]
        self.results = [node.layout for node in graph.results]
        self.writes = [(n, storage.writes) for n, storage in enumerate(capture.arguments) if storage.writes]
        self.looked_up = _looked_up(graph)
        self._given, self.draws = capture.given, list(capture.draws.values())
        self._assumptions, self._answers = list(capture.assumptions), list(capture.assumptions.values())
        self.is_conditional = bool(capture.assumptions)
        self.owner: Any = None  # keeps this composite's cache entry alive while a trace refers to the composite
        self.reads = [read for feed in capture.feeds.values() for read in feed.reads]
        self.schedule = Schedule(self.graph)
        # A device that defers faults would report a bad argument at a later read, where the parts raise at once.
        is_deferred = any(call.primitive is P.check_argument for call in self.calls)
        self.may_run_now = not is_deferred and sum(x.nbytes for x in (*self.operands, *self.results)) <= _MOST_BYTES

    @classmethod
    def of_primitive(cls, call: P.Call) -> Composite:
        """One primitive as a composite. Its scalar operands are feeds, given at each call."""
        capture, positions = Decomposition(), itertools.count()

        def stand_in(x: Any, dtype: dtypes.DType) -> Any:
            if isinstance(x, Layout):
                return capture.operand(x)
            read = partial(capture.given.__getitem__, next(positions))
            return capture.feed(read, layout_of((), dtype, call.result.device))

        operands = list(map(stand_in, call.operands, call.dtypes))
        result = capture.record(replace(call, operands=tuple(x.layout for x in operands), launch=None), operands)
        return cls(call.primitive.name, hash(call), capture, [result.storage])

    def holds(self, given: Sequence[Any]) -> bool:
        """Whether the decomposition is right for a call with these values, such as an optimizer's flags."""
        return self._evaluated(self._assumptions, given) == self._answers

    def can_overwrite(self, storages: list[Storage]) -> bool:
        """Whether every written operand is writable, covers its whole storage, and aliases no other operand."""
        has_repeats = len(set(storages)) < len(storages)
        for n, _ in self.writes:
            storage = storages[n]
            if storage.refusal or storage.layout.size != self.operands[n].size:
                return False
            if has_repeats and storages.count(storage) > 1:
                return False
        return True

    def run_now(
        self, storages: list[Storage], offsets: list[int], given: Sequence[Any], runner: Runner
    ) -> list[Storage] | None:
        """The results, or None with no side effects if the Python body must run instead, as when a check fails."""
        if not self.may_run_now or (self.writes and not self._prepare_writes(storages)):
            return None
        places = []
        for storage, offset in zip(storages, offsets):
            if type(storage) is not Storage and storage.actual is not storage:
                return None
            places.append((storage.buffer, offset))
        if self.checks is not None:
            try:
                self.checks(storages, offsets)
            except _FAULT_ERRORS:
                return None
        numbers = self.numbers(given) if self.reads else ()
        for n, count in self.writes:
            storages[n].writes += count
        return list(map(Storage, runner(places, numbers), self.results))

    def _prepare_writes(self, storages: list[Storage]) -> bool:
        """Run the lazy work that uses an operand which is to be overwritten. False if one cannot be overwritten."""
        written = [storages[n] for n, _ in self.writes]
        if any(storage.loans for storage in written) or not self.can_overwrite(storages):
            return False  # shared memory may be another operand's too
        for storage in written if pending.traces else ():
            pending.settle(storage)
        return True

    def numbers(self, given: Sequence[Any]) -> list[Any]:
        """The run-time numbers of one call, feed after feed. Random generators advance as they would eagerly."""
        with lock:  # threads share a composite, and so its random keys
            for draws in self.draws:
                draws.key = draws.advance(draws.blocks)
            return self._evaluated(self.reads, given)

    def _evaluated(self, reads: list[Callable[[], Any]], given: Sequence[Any]) -> list[Any]:
        with lock:
            self._given[:] = given
            try:
                return [read() for read in reads]
            finally:
                self._given.clear()

    def __repr__(self) -> str:
        shown = [str(layout) for layout in self.operands[:4]] + ["..."] * (len(self.operands) > 4)
        return f"{self.name}({', '.join(shown)})"


def _is_check(node: Node) -> bool:
    return node.call is not None and node.call.primitive in P.FAULTS


class Checks:
    """A decomposition's index checks, run separately at each call on a device that does not defer faults."""

    def __init__(self, graph: Graph) -> None:
        exact = without_dead_nodes(Graph(graph.nodes, graph.arguments))
        if any(node.source is Source.FEED for node in exact.nodes):
            raise NotComposite("a check depends on a run-time number")
        self._exact = Schedule(exact)
        self._stricter = Schedule(without_dead_nodes(replace(exact, nodes=list(map(_stricter, exact.nodes)))))

    def __call__(self, storages: Sequence[Storage], offsets: Sequence[int]) -> None:
        places: list[Any] = [None] * len(storages)
        for n in self._exact.read:
            places[n] = storages[n].buffer, offsets[n]
        try:
            self._stricter(places)
            return
        except IndexingError:
            pass  # the exact checks below raise again if an index really is out of range
        self._exact(places)


def _stricter(node: Node) -> Node:
    """A loss checks `where(counts, labels, 0)`. Checking `labels` is cheaper, and passes unless some are ignored."""
    if node.call is None or node.call.primitive is not P.check_range:
        return node
    choice, (low, high) = node.inputs[0].node, node.call.attrs
    if choice.name != "where" or list(map(type, choice.inputs[1:])) != [Use, int] or not low <= choice.inputs[2] < high:
        return node
    return computed(P.check_range.check(choice.call.operands[1:2], node.call.attrs), choice.inputs[1:2])


def _without_checks(graph: Graph) -> Graph:
    return without_dead_nodes(replace(graph, nodes=[node for node in graph.nodes if not _is_check(node)]))


def _looked_up(graph: Graph) -> set[int]:
    """The positions of the operands that a gather indexes into, of which a call may read only a little."""
    tables = {node.inputs[0].node for node in graph.nodes if node.call and node.call.primitive is P.gather}
    return {n for n, node in enumerate(graph.arguments) if node in tables}
