"""Runs a function once under capture, and gathers all that a replay needs. Nothing real is left changed."""

from __future__ import annotations

import contextlib
import gc
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from autodiff.autograd import engine, grads
from autodiff.autograd.graph import Leaf, next_order
from autodiff.compiler import effects, structure
from autodiff.compiler.backward import Backward
from autodiff.compiler.code import Ran
from autodiff.compiler.guards import Guards, facts
from autodiff.compiler.outputs import Output, Outputs
from autodiff.compiler.places import Place
from autodiff.compiler.survey import Survey
from autodiff.tensor_class import Tensor
from dispatch import execute, settings
from dispatch.dtypes import default_float
from dispatch.errors import GradientError
from dispatch.fusion.providers import providers
from dispatch.graph.capture import Capture
from dispatch.graph.nodes import Node
from dispatch.graph.varying import Varying
from dispatch.tensor import CapturedStorage

Owner = Tensor | int
"""A real tensor, or the position of a tensor argument."""


class NotReplayable(Exception):
    """This call is right only when run eagerly. The message says why."""


@dataclass
class Request:
    """One call. `carried` are places whose values are passed in like arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    carried: list[Place]
    parts: structure.Parts
    varying: set[int]  # positions in `parts.floats`

    @property
    def where(self) -> str:
        code = getattr(getattr(self.function, "forward", self.function), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(self.function)


def _environment() -> tuple[Any, ...]:
    return providers(), default_float(), settings.threads


class Trace:
    """A graph, the guards under which it is the function, and the effects that go with it."""

    def __init__(self, request: Request) -> None:
        self.capture = Capture()
        self.floats = list(request.parts.floats)  # a replay puts its own here before anything reads them
        self.capture.assume(_environment)
        self.backward: Backward | None = None
        try:
            results, kept = self._record(request)
        finally:
            self.capture.restore()
        self.survivors = self._survivors()
        self.graph = self.capture.graph([*results, *map(self.capture.contents, self.survivors)], kept)

    def _record(self, request: Request) -> tuple[list[Node], list[Node]]:
        """Every captured tensor that the project holds is local to this call, so that the others can be found."""
        capture, first_order, given = self.capture, next_order(), request.parts.tensors
        stand_ins = [capture.argument(x.layout.dense) for x in given]
        for stand_in, real in zip(stand_ins, given):
            stand_in.requires_grad_(real.requires_grad, checkpointing=real.autodiff.checkpointing)
        journal = effects.GradJournal(capture, dict(zip(stand_ins, given)))
        result, written, toggled = self._call(request, stand_ins, journal)
        _require_replayable(journal, dict(zip(stand_ins, given)))

        owners: dict[Tensor, Owner] = {stand_in: n for n, stand_in in enumerate(stand_ins)}
        outputs = Outputs(capture, stand_ins)
        self.result = outputs.builder(result)
        self.writes = [(place, outputs.builder(value)) for place, value in written.items()]
        self.overwritten = {place: value if type(value) in (int, float) else None for place, value in written.items()}
        self.toggles = [(owners.get(x, x), strategy) for x, strategy in toggled.items()]
        self.grad_reads = [(owners.get(x, x), grad is not None) for x, grad in journal.found.items()]
        with self._recording(journal):
            self._capture_backward(outputs, stand_ins, first_order)
        kept = self._describe_grads(journal, owners, outputs)
        self.outputs: list[Output] = outputs.outputs
        return outputs.results, kept

    @contextlib.contextmanager
    def _recording(self, journal: effects.GradJournal) -> Iterator[None]:
        grads.watching.journal = journal
        try:
            with execute.capturing(self.capture):
                yield
                self.capture.settle()
        finally:
            grads.watching.journal = None

    def _call(
        self, request: Request, stand_ins: list[Tensor], journal: effects.GradJournal
    ) -> tuple[Any, dict[Place, Any], dict[Tensor, Any]]:
        """Call the function between surveys, which show what it wrote and what it can have read."""
        roots = [(getattr(request.function, "__name__", "model"), request.function)]
        roots += [(type(x.value).__name__, x.value) for x in request.parts.objects]
        originals = [place.read() for place in request.carried]
        passed = args, kwargs, carried = self._substituted(request, stand_ins, originals)
        leaves, ran = structure.leaves(passed), Ran()
        seen = sys.getprofile() is None  # under a profiler what runs cannot be seen, so all in reach is guarded
        with effects.holding(request.carried, carried, originals):
            before = Survey(roots)
            contexts = {x: x.context for x in [*before.tensors, *stand_ins]}
            known, randomness = {x: facts(x) for x in before.tensors}, effects.host_random_state(before)
            try:
                with self._recording(journal), ran.watching() if seen else contextlib.nullcontext():
                    result = request.function(*args, **kwargs)
            finally:
                after = Survey(roots, ran if seen else None)
                toggled = effects.undo_toggles(contexts, stand_ins)
                written, logs = effects.undo_writes(before, after, ran.names.get("append", request.where))
        effects.refuse_host_randomness(randomness, before, ran, request.where)
        if list(map(id, leaves)) != list(map(id, structure.leaves(passed))):
            raise NotReplayable("it changes a list or dict that it is given")
        if any(
            id(place.owner) in before.optimizer_state and type(value) in (int, float)
            for place, value in written.items()
        ):
            raise NotReplayable("its optimizer counts steps in Python; keep the count in a tensor")
        if NotImplemented in toggled.values():
            raise NotReplayable("it writes a value that requires grad over a tensor from outside")

        reach = Survey(roots, ran if seen else None, {*logs, *request.carried})
        places = {place: value for place, value in reach.values.items() if place not in reach.unread}
        used = [*self.capture.touched.values(), *journal.found, *journal.written, *toggled]
        tensors = {x: known.get(x) or facts(x) for x in used if self.capture.is_real(x)}
        self.guards = Guards(places, reach.announced, tensors.items(), self.capture.assumptions)
        self.lines = ran.names
        self.real_storages = {x.storage for x in tensors}
        return result, written, toggled

    def _substituted(self, request: Request, stand_ins: list[Tensor], carried: list[Any]) -> Any:
        """The arguments and the carried values, with a stand-in for each tensor and each varying float."""
        unused, known, positions, floats = iter(stand_ins), dict[int, Tensor](), itertools.count(), self.floats

        def stand_in(leaf: Any) -> Any:
            if structure.is_input(leaf):
                if id(leaf) not in known or not isinstance(leaf, Tensor):
                    known[id(leaf)] = next(unused)
                return known[id(leaf)]
            if not isinstance(leaf, float):
                return leaf
            if (position := next(positions)) in request.varying:
                return Varying(lambda: floats[position])
            self.capture.assume(lambda: floats[position].hex())
            return leaf

        return structure.mapped((request.args, request.kwargs, carried), stand_in)

    def _capture_backward(self, outputs: Outputs, stand_ins: list[Tensor], first_order: int) -> None:
        """Once the function's own backward has freed the graph, its outputs are disabled."""
        nodes = [x.autodiff.node for x in outputs.tensors if x.requires_grad]
        if any(node.order < first_order and not isinstance(node, Leaf) for node in engine.ancestors(nodes)):
            raise NotReplayable("it uses a tensor from outside that has a history; pass that as an argument")
        with contextlib.suppress(GradientError):
            backward = Backward(self.capture, outputs, stand_ins, first_order) if nodes else None
            self.backward = backward if backward and backward.positions else None

    def _describe_grads(
        self, journal: effects.GradJournal, owners: dict[Tensor, Owner], outputs: Outputs
    ) -> list[Node]:
        """A parameter's new gradient stays in the plan's memory. Any other is an output."""
        kept: list[Node] = []
        self.lent: list[tuple[Tensor, int | None]] = []
        self.grad_writes: list[tuple[Owner, int | None]] = []
        for tensor, grad in journal.written.items():
            if tensor in owners or (grad is not None and not self._is_own(grad)):
                self.grad_writes.append((owners.get(tensor, tensor), None if grad is None else outputs.add(grad)))
            else:
                self.lent.append((tensor, None if grad is None else len(kept)))
                kept += [] if grad is None else [self.capture.contents(grad.storage)]
        return kept

    def _is_own(self, grad: Tensor) -> bool:
        storage = grad.storage
        whole = grad.layout.contiguous and grad.layout.size == storage.layout.size
        return whole and isinstance(storage, CapturedStorage) and storage not in self.capture.arguments

    def _survivors(self) -> list[Any]:
        """The captured storages that something unseen still holds, such as a cache of masks."""
        ours = {*self.capture.arguments, *(feed.storage for feed in self.capture.feeds.values())}

        def alive() -> list[Any]:
            return [s for s in list(self.capture.values) if isinstance(s, CapturedStorage) and s not in ours]

        if alive():
            gc.collect()
        return alive()


def _require_replayable(journal: effects.GradJournal, given: dict[Tensor, Tensor]) -> None:
    for stand_in, real in given.items():
        if stand_in in journal.written and not real.is_leaf:
            raise NotReplayable("its backward goes on into the history of an argument; .detach() that argument")
        if real in journal.written or real in journal.found:
            raise NotReplayable(
                "a tensor is both an argument and a parameter of its optimizer; make it an nn.Parameter"
            )
    if any(grad is not None and grad.requires_grad for grad in journal.written.values()):
        raise NotReplayable("it leaves a .grad that has a history")
