"""Watches one real call, and decides whether it can be replayed.

It can if its Python is a pure function of things that can be guarded: it met no obstacle, and left all that it can
reach as it found it. With the guards holding, running that Python again could only capture the same graph.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any, NamedTuple

from autodiff.base import trees
from autodiff.compiler import structure
from autodiff.compiler.guards import kinds
from autodiff.compiler.guards.discovery import GuardDiscovery
from autodiff.compiler.guards.watching import unwatched, watching
from autodiff.compiler.replay.arguments import Arguments, contents, is_bare, position_of
from autodiff.compiler.replay.live import LiveCapture
from autodiff.compiler.replay.specialisation import Effects, Maker, Specialisation
from autodiff.compiler.replay.versions import Versions, counts_of
from autodiff.functions.generator import default_generator
from autodiff.tape import grads
from autodiff.tape.composites.folding import is_spent
from autodiff.tape.modes import mode
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.layout import Layout
from dispatch.plan.binding import Bindings
from dispatch.registry import backend_for
from dispatch.storages.pending import PendingStorage
from dispatch.tensor import DISABLED, Storage, fills_storage, new_tensor, shown_by, wrap


class Obstacle(NamedTuple):
    reason: str
    may_pass: bool = False  # as when a first call sets something up


class _NotReplayable(Exception):
    pass


def release_spent(result: Any) -> None:
    """A result whose graph the call's own backward pass has freed, such as a step's loss, comes back disabled."""
    for x in [result] if type(result) is Tensor else structure.leaves(result, finite=True):
        if type(x) is Tensor and (node := x.context.node) is not None and is_spent(node, mode.passes or []):
            x.context, x.origin = DISABLED, None
    mode.passes = []  # or its nodes would keep the call's tensors alive


class Recording:
    """After `run`, `outcome` is a `Specialisation` or an `Obstacle`."""

    outcome: Specialisation | Obstacle

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, bindings: Bindings) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._arguments, self._signature = self._described()
        self._counts = [(x, counts_of(x)) for x in self._arguments.tensors]
        self._capture = LiveCapture(self._arguments.tensors, bindings)
        self._discovery = GuardDiscovery(self._capture.give_up, self._capture.arguments)
        self._journal = grads.Journal(partial(self._found, "a .grad"))
        self._capture.on_assumed = partial(self._found, "a registered rule")
        self._outputs: list[Storage] = []
        self._returned: set[int] = set()
        self.outcome = Obstacle("it raised an exception", may_pass=True)

    def _described(self) -> tuple[Arguments, Any]:
        arguments = Arguments()
        return arguments, (arguments.describe((self._args, self._kwargs)), list(map(shown_by, arguments.tensors)))

    def run(self) -> Any:
        capture, modes = self._capture, (mode.enabled, mode.inference, mode.autocast)
        try:
            with execute.capturing(capture):
                grads.watching.journal = self._journal
                self._check_arguments()
                self._discovery.start(self._function, self._arguments.objects)
                with watching(self._discovery, capture.give_up, lambda: capture.is_over):
                    result = self._function(*self._args, **self._kwargs)
        except BaseException:
            if not capture.is_over:
                capture.run(fused=False)
            raise
        release_spent(result)
        if capture.obstacle is not None:
            self.outcome = Obstacle(capture.obstacle)
        elif change := self._change(modes):
            self.outcome = Obstacle(f"it changes {change}, which a replay would not do; change that outside", True)
            self._finish(result, replays=False)
        else:
            self._finish(result, replays=True)
        return result

    def _found(self, label: str, value: Any) -> Any:
        with unwatched():  # the engine looked the value up for the call, so guard discovery has not reached it
            self._discovery.add([(label, value)])
        return value

    def _check_arguments(self) -> None:
        tensors = self._arguments.tensors
        if not all(map(kinds.is_plain_leaf, tensors)):
            self._capture.give_up("an argument has a history or a hook, which a replay would not reach; .detach() it")
        if any(map(vars, tensors)):
            self._capture.give_up("an argument has attributes, which cannot be guarded; .detach() it, and pass those")
        for first, _, layout in self._capture.spans:
            used = sum(x.layout.nbytes for x in tensors if x.storage is tensors[first].storage)
            is_copied = backend_for(layout.device).alias((tensors[first].storage.buffer, 0), layout) is None
            if is_copied and layout.nbytes > 4 * used + (1 << 20):
                self._capture.give_up(f"an argument is thinly spread over a large {layout.device} tensor; .clone() it")

    def _change(self, modes: tuple[Any, ...]) -> str | None:
        """The name of something that the call has changed, apart from tensors' values and gradients."""
        capture, (now, signature) = self._capture, self._described()
        if signature != self._signature or not all(map(is_, _mutable(now), _mutable(self._arguments))):
            return "an argument"
        if modes != (mode.enabled, mode.inference, mode.autocast):
            return "grad mode or autocast"
        settings = [*capture.assumptions.items(), *capture.fed.items()]
        return self._discovery.guards.change() or ("a setting" if any(x() != old for x, old in settings) else None)

    def _finish(self, result: Any, replays: bool) -> None:
        """Run the graph. A call that only set something up builds the same plan as the next, replayable call needs."""
        capture = self._capture
        try:
            make, gradients = self._maker(result), self._gradients()
        except _NotReplayable as reason:
            self.outcome = Obstacle(str(reason)) if replays else self.outcome
            capture.run()
            return
        kept = [grad.storage for grad in gradients.values() if grad is not None]
        stray = self._stray(kept) if replays else None
        bound = capture.run(self._outputs, kept)
        if stray:
            self.outcome = Obstacle(stray)
        elif replays:
            versions = Versions(capture.writes_before, self._discovery.guards.aliases, self._counts)
            effects = Effects(versions, make, self._journal.found, gradients)
            self.outcome = Specialisation(self._discovery, capture, bound, effects)

    def _maker(self, value: Any) -> Maker:
        """A replay gives back what existed before, and makes anew what the call made."""
        if (n := position_of(value, self._arguments.tensors)) is not None:
            return lambda given, results: given[n]
        if id(value) in self._discovery.objects or kinds.is_constant(value):
            return lambda given, results: value
        if type(value) is not tuple and (id(value) in self._returned or id(value) in self._arguments.containers):
            raise _NotReplayable(f"it returns a {type(value).__name__} twice, or one that it was given; return a copy")
        self._returned.add(id(value))
        if type(value) is Tensor:
            return self._tensor_maker(value)
        if (children := contents(value)) is None or not all(map(kinds.is_constant, children)):
            raise _NotReplayable(f"it returns a new {type(value).__name__}; return a tuple, list, dict or dataclass")
        makers = {key: self._maker(child) for key, child in children.items()}
        if type(value) is tuple:
            return lambda *data: tuple([make(*data) for make in makers.values()])
        empty = trees.rebuilt(value, dict.fromkeys(children))  # which holds none of this call's tensors
        return lambda *data: trees.rebuilt(empty, {key: make(*data) for key, make in makers.items()})

    def _tensor_maker(self, tensor: Tensor) -> Maker:
        storage, layout, offset = shown_by(tensor)
        if tensor.requires_grad:
            raise _NotReplayable("a result requires grad, so its graph must be built; compile the whole step instead")
        if not is_bare(tensor):
            raise _NotReplayable("a result has attributes or a .grad, which a replay would not set; return those too")
        if type(storage) is not PendingStorage or storage in self._outputs or storage.refusal:
            raise _NotReplayable("a result is a view of an argument, of state or of another result; return a .clone()")
        self._outputs.append(storage)
        return _result_maker(len(self._outputs) - 1, storage, layout, offset)

    def _gradients(self) -> dict[Tensor, Tensor | None]:
        """The `.grad` that the call leaves on each outside tensor."""
        journal, taken = self._journal, set(self._outputs)
        if any(x in journal.written or x in journal.found for x in self._arguments.tensors):
            raise _NotReplayable("it uses the .grad of an argument; make that an nn.Parameter, or use autograd.grad")
        gradients = {x: grads.stored(x) for x in journal.written if id(x) in self._discovery.objects}
        for grad in [x for x in gradients.values() if x is not None]:
            is_own = type(grad.storage) is PendingStorage and fills_storage(grad) and grad.storage not in taken
            if not is_own or grad.requires_grad or grad.storage.refusal:
                raise _NotReplayable("it leaves a .grad that has a history, or is a view of another tensor")
            if not is_bare(grad):
                raise _NotReplayable("it leaves a .grad that has attributes, which a replay would not set")
            taken.add(grad.storage)
        return gradients

    def _stray(self, kept: list[Storage]) -> str | None:
        """Something that the call used or made, and that the guards or the results do not account for."""
        capture, reached = self._capture, self._discovery.objects
        handler = self._discovery.handler
        if handler and any(node.call and node.call.primitive.raises for node in capture.nodes):
            return f"{handler}: it may handle the error of a bad index, divisor or matrix; handle that outside"
        if not {x.storage for x in self._discovery.guards.tensors}.issuperset(capture.state):
            return "it uses a tensor that cannot be guarded, such as the state of an optimizer that it makes"
        if not reached.keys().isdisjoint(self._arguments.containers):
            return "it is given a container that it can also reach in another way"
        owners = [advance.__self__ for advance in capture.draws]
        if not all(x is default_generator or id(x) in reached for x in owners):
            return "it makes a Generator; make that outside"
        self._journal.forget_all_but(reached)
        if len(capture.waiting()) > len(self._outputs) + len(kept):
            gc.collect(0)  # the collector was off, so all that the call made is in the youngest generation
        if len(capture.waiting()) > len(self._outputs) + len(kept):
            return "a tensor that it makes is kept somewhere that cannot be guarded"
        return None


def _mutable(arguments: Arguments) -> list[Any]:
    return [*arguments.tensors, *(x for x in arguments.containers.values() if type(x) is not tuple)]


def _result_maker(position: int, first: Storage, layout: Layout, offset: int) -> Maker:
    whole, version = first.layout, first.version

    def make(given: list[Tensor], results: list[Any]) -> Any:
        storage = Storage(results[position], whole)
        storage.writes = version
        return new_tensor(storage, layout, offset)

    return make if layout is not whole or version else lambda given, results: wrap(results[position], whole)
