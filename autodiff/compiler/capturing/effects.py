"""What a function did outside itself while it was captured. That is undone, and each replay does it instead."""

from __future__ import annotations

import pickle
import random
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from autodiff.autograd import grads
from autodiff.compiler.reach import marks
from autodiff.compiler.reach.code import Ran
from autodiff.compiler.reach.places import CONTENTS, MISSING, NewBuffer, Place, same
from autodiff.compiler.reach.survey import Survey
from autodiff.compiler.structure import leaves
from autodiff.nn.modules.module import Module
from autodiff.tensor_class import Tensor
from dispatch.errors import CaptureError
from dispatch.graph.capture import Capture
from dispatch.tensor import CapturedStorage, Checkpointing, shown_by


class NotReplayable(CaptureError):
    """This call is right only when it is run eagerly. The message says why."""


class GradJournal:
    """Takes the reads and writes of `.grad`. One that is read before it is written becomes an argument."""

    def __init__(self, capture: Capture, real: dict[Tensor, Tensor]) -> None:
        self._capture, self._real = capture, real
        self.found: dict[Tensor, Tensor | None] = {}  # each first read
        self.written: dict[Tensor, Tensor | None] = {}
        self._stand_ins: dict[Tensor, tuple[Any, ...]] = {}  # those of `found`, each with what it first showed

    def _outlives(self, tensor: Tensor) -> bool:
        return tensor in self._real or self._capture.is_real(tensor)

    def read(self, tensor: Tensor) -> Tensor | None:
        if not self._outlives(tensor):
            return grads.stored(tensor)
        if tensor not in self.written and tensor not in self.found:
            present = grads.exists(self._real.get(tensor, tensor))
            self.found[tensor] = stand_in = self._capture.argument(tensor.layout.dense) if present else None
            if stand_in is not None:
                self._stand_ins[stand_in] = shown_by(stand_in)
        return self.written[tensor] if tensor in self.written else self.found[tensor]

    def write(self, tensor: Tensor, grad: Tensor | None) -> None:
        if self._outlives(tensor):
            self.written[tensor] = grad
        else:
            grads.store(tensor, grad)

    def require_replayable(self) -> None:
        for stand_in, real in self._real.items():
            node = real.autodiff.node
            reached = stand_in in self.written or stand_in in self.found
            if reached and not real.is_leaf:
                raise NotReplayable("its backward goes on into the history of an argument; .detach() that argument")
            if reached and node is not None and node.hooks:
                raise NotReplayable("its backward reaches an argument that has a hook")
            if real in self.written or real in self.found:
                raise NotReplayable("an argument is also a parameter of its optimizer; make it an nn.Parameter")
        if any(shown_by(stand_in) != shown for stand_in, shown in self._stand_ins.items()):
            raise NotReplayable("it sets the .data of a gradient from an earlier call; set .grad, or write in place")
        if any(grad is not None and grad.requires_grad for grad in self.written.values()):
            raise NotReplayable("it leaves a .grad that has a history")


@contextmanager
def holding(places: list[Place], values: list[Any]) -> Iterator[None]:
    """Put values in places for a while."""
    originals = [place.read() for place in places]
    try:
        for place, value in zip(places, values):
            place.write(value)
        yield
    finally:
        for place, value in zip(places, originals):
            place.write(value)


class SideEffects:
    """Notes how things stand before a function runs, to find afterwards what it changed."""

    def __init__(self, roots: list[tuple[str, Any]], stand_ins: list[Tensor]) -> None:
        self._roots, self._stand_ins, self._before = roots, set(stand_ins), Survey(roots)
        self._contexts = {x: x.context for x in [*self._before.tensors, *stand_ins]}
        generators = {"random": random._inst, "numpy.random": np.random.mtrand._rand, **self._before.generators}
        self._generators = {
            label: (g, pickle.dumps(g)) for label, g in generators.items() if not isinstance(g, random.SystemRandom)
        }
        self.toggled: dict[Tensor, Checkpointing | None] = {}  # each one's new strategy, or None if it was disabled
        self.written: dict[Place, Any] = {}
        self.counts: dict[Place, float | None] = {}  # the step of each number that is only counted up, unless it is new
        self.logs: set[Place] = set()  # containers that grew by plain values
        self.logged: str | None = None  # the name of one of those
        self.has_backward_hooks = False  # on any module that it reached
        self._leak: str | None = None  # a list that was given a captured tensor
        self._counter: tuple[str | None, str] | None = None  # a line, and a container that it changes and may read
        self._obstacle: str | None = None  # why the call must run eagerly

    def undo(self, ran: Ran) -> None:
        """Put back all but the logs, which are left as they are and so happen only during capture."""
        self._undo_toggles()
        before, after = self._before, Survey(self._roots, ran)
        modules = [x for x in after.visited.values() if isinstance(x, Module)]
        self.has_backward_hooks = any(module._backward_hooks or module._backward_pre_hooks for module in modules)
        changed = {
            place: old
            for place, old in {**dict.fromkeys(before.added(), MISSING), **before.values}.items()
            if not same(old, place.read()) and self._is_own(place, after, ran)
        }
        for place, old in changed.items():
            if place.key is CONTENTS:
                self._undo_resizing(place, old, ran)
        for place, old in changed.items():
            if place.key is CONTENTS or same(old, now := place.read()):
                continue
            unread = place in after.unread or place not in after.values
            if isinstance(now, marks.Number):
                self.counts[place] = now.step
            elif unread and place.key in ran.names.counted and type(now) in (int, float):
                self._guess_count(place, old, now)
            if self.counts.get(place) is not None:
                place.write(old)
                continue
            if id(place.owner) in before.optimizer_state and type(now) in (int, float):
                self._obstacle = "its optimizer counts steps in Python; keep the count in a tensor"
            is_buffer = old is MISSING and isinstance(place.owner, Module) and place.key in place.owner._buffers
            self.written[NewBuffer(place) if is_buffer else place] = now
            place.write(old)

    def _guess_count(self, place: Place, old: Any, now: float) -> None:
        """Right for this call, and a mark will tell for the next. A new attribute may count on from its class's."""
        if not isinstance(old, marks.Number):
            self.counts[place] = now - old if type(old) in (int, float) else None

    def existed(self, value: Any) -> bool:
        """Whether an object could be reached before the call."""
        return id(value) in self._before.visited

    def _is_own(self, place: Place, after: Survey, ran: Ran) -> bool:
        """Whether the code that ran can have made a change. If not, another thread did."""
        if not ran.complete or (isinstance(place.owner, Module) and id(place.owner) in after.visited):
            return True
        if place.attribute or place in self._before.named:
            names = ran.names
            return place.key in names.stored or names.sets_by_name or names.reflects_on(place.owner)
        return id(place.owner) in after.visited or place.key in ran.names.counted

    def _undo_toggles(self) -> None:
        for tensor, context in self._contexts.items():
            if tensor.context is not context and tensor.origin is None:
                if not tensor.is_leaf:
                    self._obstacle = "it writes a value that requires grad over a tensor from outside"
                elif tensor.context.checkpointing != context.checkpointing:
                    self.toggled[tensor] = tensor.context.checkpointing
                if tensor not in self._stand_ins:
                    tensor.context = context

    def _undo_resizing(self, place: Place, old: Any, ran: Ran) -> None:
        container, name = place.owner, _name_of(place)
        grew = isinstance(container, list) and len(container) > old
        line = ran.line_reading(name.rpartition(".")[2])
        if isinstance(container, np.ndarray) or (grew and line):
            self._counter = line, name
        if isinstance(container, set | deque) and _lost_items(container, old):
            self._obstacle = f"it takes items out of {name}"
            if isinstance(old, tuple):
                container.clear()
                container.update(old) if isinstance(container, set) else container.extend(old)
        elif not isinstance(container, list):
            if not isinstance(container, dict):  # whose items are places of their own
                self.logs.add(place)
                self.logged = name
        elif len(container) < old:
            self._obstacle = f"it takes items out of {_name_of(place)}"
            items = [self._before.values.get(Place(container, n, ""), MISSING) for n in range(old)]
            if all(item is not MISSING for item in items):
                container[:] = items
        else:
            self.logs.update([place, *(Place(container, n, "") for n in range(len(container)))])
            self.logged = name
            if any(isinstance(x, Tensor) and isinstance(x.storage, CapturedStorage) for x in leaves(container[old:])):
                self._leak = _name_of(place)
                del container[old:]

    def require_replayable(self, ran: Ran, where: str) -> None:
        if self._leak is not None:
            raise CaptureError(
                f"{ran.line_with('append') or where}: a compiled function added a tensor to the list {self._leak}, "
                "which a replay would not do. Return the tensor, and append it outside"
            )
        if self._counter is not None:
            raise CaptureError(
                f"{self._counter[0] or where}: a compiled function changes and reads {self._counter[1]}, which a "
                "replay would not do. Change it outside, and pass what is needed as an argument"
            )
        if ran.clock is not None:
            raise CaptureError(
                f"{ran.clock}: a compiled function read the time, which a replay would not do. "
                "Read it outside, and pass it as an argument"
            )
        for label, (generator, state) in self._generators.items():
            line = ran.line_with(label.rpartition(".")[2]) if pickle.dumps(generator) != state else ""
            if line or (line is None and threading.active_count() == 1):  # else another thread may have drawn
                raise CaptureError(
                    f"{line or where}: a compiled function drew from {label}, and a replay would repeat the same "
                    "numbers. Draw with autodiff.rand and its like, or draw outside and pass the result as an argument"
                )
        if self._obstacle is not None:
            raise NotReplayable(self._obstacle)


def _lost_items(container: set[Any] | deque[Any], old: tuple[Any, ...] | int) -> bool:
    """`old` is its former items, or their number. A full deque drops items as it is added to."""
    if isinstance(old, int):
        return len(container) < old
    if isinstance(container, set):
        return not container.issuperset(old)
    now = tuple(container)
    return len(now) != container.maxlen and not same(old, now[: len(old)]) and not same(old, now[-len(old) :])


def _name_of(contents: Place) -> str:
    return contents.label.removeprefix("the contents of ")
