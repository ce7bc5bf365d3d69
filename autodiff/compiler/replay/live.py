"""Captures a real call. Its Python runs once, on the real arguments, and nothing is undone.

As in lazy mode the results wait, and are filled when the graph has run. That happens at the end of the call or, if the
call does something that no single graph can hold, at once. The capture then *gives up*, and the rest is lazy.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from autodiff.compiler.guards.watching import unwatched
from autodiff.compiler.replay.arguments import Span, spans_of
from autodiff.tape import grads
from autodiff.tensor_class import Tensor
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.errors import AutodiffError, KernelError
from dispatch.graph.capture import Capture, Feed
from dispatch.graph.evaluate import evaluate
from dispatch.graph.nodes import Node, Source, Use, computed
from dispatch.layout import Layout
from dispatch.plan.binding import Bindings, BoundPlan
from dispatch.plan.marshalling import buffer_of, write_back
from dispatch.registry import backend_for
from dispatch.storages.pending import LostStorage, PendingStorage, set_raw_buffer
from dispatch.tensor import DispatchTensor, Storage, new_tensor


def spanned(spans: list[Span], tensors: list[Tensor]) -> list[Tensor]:
    return [new_tensor(tensors[n].storage, layout, tensors[n].offset + start) for n, start, layout in spans]


class LiveCapture(Capture):
    is_real = True

    def __init__(self, tensors: list[Tensor], bindings: Bindings) -> None:
        super().__init__()
        self.spans = spans_of(tensors)
        self._bindings, self._given = bindings, spanned(self.spans, tensors)
        self._starts = {x.storage: x.offset for x in self._given}
        for x in self._given:
            self.nodes.append(node := Node(x.layout, source=Source.ARGUMENT))
            self.values[x.storage] = self.arguments[x.storage] = node
        self.obstacle: str | None = None
        self.fed: dict[Callable[[], Any], Any] = {}  # each run-time number, as it was when its operation was called
        self._known: dict[Node, Any] = {}  # the buffers that were computed early for `_check_now`
        self._thread, self._has_run = threading.get_ident(), threading.Event()

    def new_storage(self, layout: Layout) -> Storage:
        storage = Storage(None, layout)
        storage.trace, storage.__class__ = self, PendingStorage
        return storage

    def use(self, tensor: DispatchTensor) -> Use:
        storage = tensor.storage.actual
        return Use(self.contents(storage), tensor.offset - self._starts.get(storage, 0))

    def record(self, call: P.Call, operands: Sequence[Any]) -> Any:
        if call.primitive.raises and not (call.primitive in P.FAULTS and backend_for(call.result.device).defers_faults):
            self._check_now(computed(call, [self.use(x) if isinstance(x, DispatchTensor) else x for x in operands]))
        return super().record(call, operands)

    def _check_now(self, check: Node) -> None:
        """Eager mode would raise here, before any more Python runs, so what the check needs is worked out early."""
        try:
            with execute.capturing(None), unwatched():
                evaluate(check, self._known, self._input)
        except AutodiffError:
            self.refuse("a check of values has failed")
            raise

    def _input(self, node: Node) -> Any:
        if node.source is Source.CONSTANT:
            return backend_for(node.layout.device).upload(node.data)
        if node.source is Source.FEED:
            for draws in self.draws.values():
                draws.key = draws.advance(0)
            return self._uploaded(self.feeds[node.layout.dtype, node.layout.device])
        if node.source is Source.ARGUMENT:
            return next(buffer_of(x)[1] for x in self._given if self.arguments[x.storage] is node)
        return next(storage.buffer for storage, held in self.state.items() if held is node)

    def _numbers(self, feed: Feed) -> list[Any]:
        return [self.fed[read] if read in self.fed else read() for read in feed.reads]

    def _uploaded(self, feed: Feed) -> Any:
        layout = feed.storage.layout
        return backend_for(layout.device).upload(dtypes.array_of(self._numbers(feed), layout.dtype))

    def feed(self, read: Callable[[], Any], layout: Layout) -> Any:
        if not isinstance(read, self.Key):
            self.fed[read] = read()
        return super().feed(read, layout)

    def refuse(self, reason: str) -> None:
        self.give_up(f"{self.user_line()}: {reason}")

    def give_up(self, obstacle: str) -> None:
        """Run what has been captured, and go on lazily."""
        if not self.is_over:
            self.obstacle = obstacle
            with execute.capturing(None):  # a `vmap` inside the call goes on afterwards
                self.run()
            for feed in self.feeds.values():  # the rest of the call may hold some of their numbers
                set_raw_buffer(feed.storage, self._uploaded(feed))
                feed.storage.layout, feed.storage.__class__ = self.values[feed.storage].layout, Storage
            execute.active.lazy = True

    def flush(self) -> None:
        """Called when a captured result's value is needed. The capturing thread gives up, and any other waits."""
        if threading.get_ident() == self._thread:
            self.refuse("it needs a value")
        else:
            self._has_run.wait()

    def _pending(self) -> list[Storage]:
        return [x for x in list(self.values) if type(x) is PendingStorage]

    def waiting(self) -> list[Storage]:
        """The results that something still refers to."""
        feeds = [feed.storage for feed in self.feeds.values()]
        return [x for x in self._pending() if x not in feeds]

    def run(self, outputs: Sequence[Storage] = (), gradients: Sequence[Storage] = (), fused: bool = True) -> Any:
        """End the capture, and fill its results. The plan returns `outputs` first, and keeps `gradients` to itself."""
        self.is_over, execute.active.capture, grads.watching.journal = True, None, None
        named = {*outputs, *gradients}
        results = [*outputs, *(x for x in self.waiting() if x not in named)]
        try:
            graph = self.graph(list(map(self.contents, results)), list(map(self.contents, gradients)))
            has_work = any(node.call for node in graph.nodes)
            bind = self._bindings.get if fused and has_work else self._bindings.unfused
            try:
                bound = bind(graph, list(self.state))
            except BaseException:  # such as Ctrl-C. The Python has run, so the work must be done all the same
                self._fill(self._bindings.unfused(graph, list(self.state)), [*results, *gradients])
                raise
            self._fill(bound, [*results, *gradients])
            return bound
        finally:
            for storage in self._pending():
                storage.__class__ = LostStorage
            self._given, self._starts, self._known = [], {}, {}
            self._has_run.set()

    def _fill(self, bound: BoundPlan, storages: list[Storage]) -> None:
        with self._bindings.mutex.lock:
            buffers = self._launch(bound)
        kept = zip(bound.replay.kept, bound.replay.plan.graph.kept)
        buffers += [execute.snapshot((buffer, 0), node.layout) for buffer, node in kept]
        for storage, buffer in zip(storages, buffers):
            set_raw_buffer(storage, buffer)
            storage.__class__ = Storage

    def _launch(self, bound: BoundPlan) -> list[Any]:
        passed = [buffer_of(x) for x in self._given]
        for draws in self.draws.values():
            draws.key = draws.advance(draws.blocks)
        bound.feed(list(map(self._numbers, self.feeds.values())))
        try:
            results = bound.replay(buffers := [buffer for _, buffer in passed])
        except KernelError as error:
            results = bound.recover(error, buffers)
        versions = [x.storage.writes for x in self._given]
        write_back(bound.written_arguments, self._given, [tensor for tensor, _ in passed])
        for x, version in zip(self._given, versions):  # capturing has counted the writes already
            x.storage.writes = version
        return results
