"""Runs a function once under capture, and gathers all that a replay needs. Nothing real is left changed."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from autodiff.autograd import grads
from autodiff.autograd.graph import Leaf, next_order
from autodiff.autograd.modes import mode
from autodiff.compiler import structure
from autodiff.compiler.capturing.backward import OUTSIDE_HISTORY, backward_of
from autodiff.compiler.capturing.effects import GradJournal, NotReplayable, SideEffects, holding
from autodiff.compiler.capturing.outputs import Outputs, Owner
from autodiff.compiler.reach import marks
from autodiff.compiler.reach.code import Ran
from autodiff.compiler.reach.places import MISSING, Place, same
from autodiff.compiler.reach.survey import MOST_PLACES, Survey
from autodiff.compiler.replaying.guards import Guards
from autodiff.tensor_class import Tensor
from dispatch import execute, settings
from dispatch.dtypes import DType, default_float
from dispatch.errors import CaptureError, GradientError
from dispatch.fusion.providers import Provider, providers
from dispatch.graph.capture import Capture
from dispatch.graph.nodes import Graph, Node, Use
from dispatch.plan.plan import Plan
from dispatch.plan.replay import bind
from dispatch.tensor import CapturedStorage, DispatchTensor, fills_storage, shown_by

_SHARED_DATA = "it sets a .data to memory that something else keeps; assign a .clone(), or use .copy_()"


@dataclass
class Request:
    """One call. `carried` are places whose values are passed in like arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    carried: list[Place]
    parts: structure.Parts
    varying: set[int] | None  # the positions in `parts.floats` of run-time values; with None, no float is one
    marked: list[Place] = field(default_factory=list)  # see `reach.marks`
    decomposes: bool = False  # see `Capture`

    @property
    def where(self) -> str:
        code = getattr(getattr(self.function, "forward", self.function), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else type(self.function).__name__


class Environment(NamedTuple):
    """The process-wide choices that a capture or its plan depends on."""

    providers: tuple[Provider, ...]
    default_float: DType
    threads: int | None
    deterministic: bool
    tf32: bool


def _environment() -> Environment:
    return Environment(providers(), default_float(), settings.threads, settings.deterministic, settings.allows_tf32())


def _type_at(place: Place) -> type:
    return type(place.read())


class _Capture(Capture):
    """Stops at a tensor with a real history, before a recorded backward can free that."""

    def __init__(self, floats_vary: bool, decomposes: bool) -> None:
        super().__init__(floats_vary, decomposes)
        self.first_order = next_order()

    def use(self, tensor: DispatchTensor) -> Use:
        node = (tensor if tensor.origin is None else tensor.origin.base).context.node
        if node is not None and node.order < self.first_order and not isinstance(node, Leaf) and mode.enabled:
            raise NotReplayable(OUTSIDE_HISTORY)
        return super().use(tensor)


def trace(request: Request) -> Trace:
    """If it is unclear what the function does to some places, it is run again with marks in them."""
    first = _attempt(request)
    if not first.unclear or first.survivors:
        return first
    second = _attempt(replace(request, marked=first.unclear))
    # They differ if the first did something that is done only once, and cannot be undone.
    return second if repr(second.fingerprint) == repr(first.fingerprint) else first


def _attempt(request: Request) -> Trace:
    """If the function trips over a stand-in for a float, it is tried again with the floats themselves."""
    capture = _Capture(request.varying is not None, request.decomposes)
    try:
        return Trace(request, capture)
    except Exception as error:
        fill_constants(capture)
        if isinstance(error, GradientError) and not all(x.is_leaf for x in request.parts.tensors):
            raise NotReplayable(f"it needs the history of an argument ({error})") from None
        if isinstance(error, CaptureError) or not capture.has_varied:
            raise
    return _attempt(replace(request, varying=None))


def fill_constants(capture: Capture) -> None:
    """For a capture that will not run: compute what depends on no input, since a cache of masks may have kept it."""
    constant = capture.constants()
    kept = {s: node for s, node in capture.values.items() if isinstance(s, CapturedStorage) and node in constant}
    if kept:
        plan = Plan(Graph(list(constant), results=list(kept.values())), (), generate=False)
        for storage, buffer in zip(kept, bind(plan, ())([])):
            storage.fill(buffer)


class Trace:
    """A graph, the guards under which it is the function, and the effects that go with it."""

    def __init__(self, request: Request, capture: _Capture) -> None:
        self.capture, self.varying, self.where = capture, request.varying, request.where
        self.objects = request.parts.objects
        self.floats = list(request.parts.floats)  # a replay puts its own here before anything reads them
        self.environment = capture.assume(_environment)
        self.ran = Ran()
        try:
            results, kept = self._record(request)
        finally:
            capture.restore()
        self.survivors = self._survivors()
        if any(storage in capture.adopted for storage in self.survivors):
            raise NotReplayable(_SHARED_DATA)
        self.graph = capture.graph([*results, *map(capture.contents, self.survivors)], kept)
        if self.survivors and not set(self.graph.nodes).issuperset(self.graph.results):
            raise CaptureError(f"{self.where}: its backward keeps a tensor outside; compile the whole step instead")

    @cached_property
    def fingerprint(self) -> list[Any]:
        return self.graph.fingerprint()

    def _record(self, request: Request) -> tuple[list[Node], list[Node]]:
        """Every captured tensor that the project holds is local to this call, so that the others can be found."""
        capture, given = self.capture, request.parts.tensors
        stand_ins = [capture.argument(x.layout.dense) for x in given]
        for stand_in, real in zip(stand_ins, given):
            stand_in.requires_grad_(real.requires_grad, checkpointing=real.autodiff.checkpointing)
        roots = [(getattr(request.function, "__name__", "model"), request.function)]
        roots += [(type(x).__name__, x) for x in self.objects]
        journal = GradJournal(capture, dict(zip(stand_ins, given)))
        result, effects, passed = self._call(request, roots, stand_ins, journal)

        owners: dict[Tensor, Owner] = {stand_in: n for n, stand_in in enumerate(stand_ins)}
        outputs = Outputs(capture, stand_ins, lambda value: effects.existed(value) and id(value) not in passed)
        self.result = outputs.builder(result)
        self.plain_results = tuple(outputs.plain)
        self.writes: dict[Place, Any] = dict.fromkeys(effects.written)  # so that new keys come in their own order
        for place in sorted(self.writes, key=lambda place: repr(place.identity)):  # and outputs in one at every capture
            self.writes[place] = outputs.builder(effects.written[place])
        self.changed = [place for place, value in effects.written.items() if not same(value, place.read())]
        self.handed_out = outputs.objects
        self.numbers = {place: value for place, value in effects.written.items() if type(value) in (int, float)}
        self.counts = {place: step for place, step in effects.counts.items() if step is not None}
        for place in effects.counts:  # any number will do, but not its absence
            capture.assume(partial(_type_at, place))
        self.logged = effects.logged
        self.toggles = [(owners.get(x, x), strategy) for x, strategy in effects.toggled.items()]
        self.grad_reads = [(owners.get(x, x), grad is not None) for x, grad in journal.found.items()]
        self._require_own_data(outputs, journal)
        with self._recording(journal):
            self.backward = backward_of(capture, outputs, stand_ins, capture.first_order, effects.has_backward_hooks)
        kept = self._describe_grads(journal, owners, outputs)
        self.outputs = outputs.outputs

        reach = Survey(roots, self.ran, {*effects.logs, *request.carried})
        if len(reach.values) >= MOST_PLACES:
            raise NotReplayable(f"it can reach over {MOST_PLACES:,} Python values; pass it only the data that it needs")
        self.unclear = self._unclear(reach)
        self.guards = self._guards(reach, [*journal.found, *journal.written, *effects.toggled], request)
        return outputs.results, kept

    def _require_own_data(self, outputs: Outputs, journal: GradJournal) -> None:
        gradients = {grad.storage for grad in journal.written.values() if grad is not None}
        kept = (
            not isinstance(x, CapturedStorage) or outputs.includes(x) or x in gradients for x in self.capture.adopted
        )
        if self.capture.adopted_twice or any(kept):
            raise NotReplayable(_SHARED_DATA)
        if any(x.fixed is tensor.storage for x in outputs.outputs for tensor in self.capture.given_data):
            raise NotReplayable("it sets a .data, and hands out the old values; .clone() them")

    @contextlib.contextmanager
    def _recording(self, journal: GradJournal) -> Iterator[None]:
        grads.watching.journal = journal
        try:
            with execute.capturing(self.capture), self.ran.watching():
                yield
        finally:
            grads.watching.journal = None
            self.capture.settle()

    def _call(
        self, request: Request, roots: list[tuple[str, Any]], stand_ins: list[Tensor], journal: GradJournal
    ) -> tuple[Any, SideEffects, dict[int, Any]]:
        """The result, the effects, and by id all that the function was given."""
        passed = args, kwargs, carried = self._substituted(request, stand_ins)
        members, enabled, shown = structure.members(passed), mode.enabled, list(map(shown_by, stand_ins))
        with holding(request.carried, carried), marks.marking(request.marked):
            effects = SideEffects(roots, stand_ins)
            try:
                with self._recording(journal):
                    result = request.function(*args, **kwargs)
            finally:
                switched, mode.enabled = mode.enabled != enabled, enabled
                left = structure.members(passed)
                effects.undo(self.ran)
        effects.require_replayable(self.ran, self.where)
        journal.require_replayable()
        if [(key, id(x)) for key, x in members] != [(key, id(x)) for key, x in left]:
            raise NotReplayable(
                "it changes a list, dict or dataclass that it is given, or that is replaced between calls"
            )
        if shown != list(map(shown_by, stand_ins)):
            raise NotReplayable("it sets an argument's .data, or reshapes it in place")
        if switched:
            raise NotReplayable("it leaves gradients switched on or off; use set_grad_enabled as a with block")
        return result, effects, {id(x): x for _, x in members}

    def _substituted(self, request: Request, stand_ins: list[Tensor]) -> Any:
        """The arguments and the carried values, with a stand-in for each tensor and each varying float."""
        unused, known, positions, floats = iter(stand_ins), dict[int, Tensor](), itertools.count(), self.floats

        def stand_in(leaf: Any) -> Any:
            if structure.is_input(leaf):
                if id(leaf) not in known or not isinstance(leaf, Tensor):
                    known[id(leaf)] = next(unused)
                return known[id(leaf)]
            if not isinstance(leaf, float):
                return leaf
            position = next(positions)
            return self.capture.number(lambda: floats[position], position in (request.varying or ()))

        return structure.mapped((request.args, request.kwargs, [p.read() for p in request.carried]), stand_in)

    def _may_store(self, place: Place, reach: Survey) -> bool:
        return place in reach.unread and place.key in self.ran.names.assigned

    def _unclear(self, reach: Survey) -> list[Place]:
        """The counts that may also be set, and the places that may have been given what they held."""
        names = self.ran.names
        counts = [place for place in (*self.counts, *reach.unread) if place.key in names.counted]
        unclear = {place for place in counts if names.sets_by_name or place.key in names.assigned}
        unclear |= {place for place in reach.unread if self._may_store(place, reach) and place not in self.writes}
        return [place for place in unclear if marks.can_mark(place.read())]

    def _guards(self, reach: Survey, with_grads: list[Tensor], request: Request) -> Guards:
        names, carried, seen = self.ran.names, request.carried, {*self.writes, *request.marked}
        # Storing what a place holds already cannot be seen, so a replay may skip it only while that is so.
        places = {
            place: value
            for place, value in reach.values.items()
            if place not in reach.unread or (self._may_store(place, reach) and place not in seen)
        }
        places |= {place: place.read() for place in self.unclear if place not in request.marked}
        for place in self.writes:  # an attribute that it creates, perhaps because reading it failed
            is_read = place.key in names.attributes or place.key in names.probed
            if place.read() is MISSING and place.attribute and is_read and place not in carried:
                places[place] = MISSING
        used: list[Any] = [*reach.tensors, *self.capture.touched.values(), *with_grads]
        tensors = [x for x in dict.fromkeys(used) if self.capture.is_real(x)]
        return Guards(places, reach.announced - self.writes.keys(), tensors, self.capture.assumptions)

    def _describe_grads(self, journal: GradJournal, owners: dict[Tensor, Owner], outputs: Outputs) -> list[Node]:
        """A parameter's new gradient stays in the plan's memory. Any other is an output."""
        kept: list[Node] = []
        self.lent: list[tuple[Tensor, int | None]] = []
        self.grad_writes: list[tuple[Owner, int | None]] = []
        sharers = Counter(grad.storage for grad in journal.written.values() if grad is not None)
        for tensor, grad in journal.written.items():
            shared = grad is not None and (outputs.includes(grad.storage) or sharers[grad.storage] > 1)
            if tensor in owners or shared or (grad is not None and not self._is_own(grad)):
                self.grad_writes.append((owners.get(tensor, tensor), None if grad is None else outputs.add(grad)))
            else:
                self.lent.append((tensor, None if grad is None else len(kept)))
                kept += [] if grad is None else [self.capture.contents(grad.storage)]
        return kept

    def _is_own(self, grad: Tensor) -> bool:
        storage = grad.storage
        return fills_storage(grad) and isinstance(storage, CapturedStorage) and storage not in self.capture.arguments

    def _survivors(self) -> list[CapturedStorage]:
        """The captured storages that something unseen still holds, such as a cache of masks."""
        ours = {*self.capture.arguments, *(feed.storage for feed in self.capture.feeds.values())}

        def alive() -> list[CapturedStorage]:
            return [s for s in list(self.capture.values) if isinstance(s, CapturedStorage) and s not in ours]

        if alive():
            gc.collect()
        return alive()
