"""One captured version of a function: its guards, and the call that replays it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from autodiff.compiler.guards.discovery import GuardDiscovery
from autodiff.compiler.replay.arguments import Arguments
from autodiff.compiler.replay.live import LiveCapture, spanned
from autodiff.compiler.replay.numbers import Numbers
from autodiff.compiler.replay.versions import Versions, counts_of
from autodiff.tape import grads
from autodiff.tensor_class import Tensor
from dispatch.errors import KernelError
from dispatch.plan.binding import BoundPlan
from dispatch.plan.marshalling import buffer_of, write_back
from dispatch.tensor import Storage, new_tensor

Maker = Callable[[list[Tensor], list[Any]], Any]
"""Makes a part of a call's result, from its tensor arguments and the buffers of the plan's results."""


class Effects(NamedTuple):
    versions: Versions
    make: Maker
    found: dict[Tensor, Tensor | None]  # each `.grad` that the call read before writing it
    gradients: dict[Tensor, Tensor | None]  # each `.grad` that the call wrote, as the call left it


class Specialisation:
    def __init__(self, discovery: GuardDiscovery, capture: LiveCapture, bound: BoundPlan, effects: Effects) -> None:
        self._versions, self._make, found, gradients = effects
        self.guards, self.bound, self.replays = discovery.guards, bound, 0
        self._reached, self._spans, self._written = discovery.objects, capture.spans, bound.written_state
        self.numbers = Numbers(capture, discovery.optimizers)
        self._storages = {*capture.state, *(x.storage for x in self.guards.tensors)}
        self._found = list(found.items())
        self._gradients = [(x, None if grad is None else grad.storage.version) for x, grad in gradients.items()]
        # If each `.grad` that the call reads is None before and after, none needs a check until other code touches one.
        self._repeats = all(grad is None and x in gradients and gradients[x] is None for x, grad in self._found)
        self._lend()

    def _lend(self) -> None:
        """New gradients stay in the plan's memory, and are copied out only if someone reads them."""
        self._replay, self._lease = self.bound.replay, grads.Lease()
        kept = map(Storage, self._replay.kept, (node.layout for node in self._replay.plan.graph.kept))
        self._lent = [
            (x, grads.Lent(None if version is None else new_tensor(next(kept), x.layout.dense), self._lease, version))
            for x, version in self._gradients
        ]

    def holds(self, arguments: Arguments) -> bool:
        """Whether replaying it now would do what the function does."""
        self._is_fed = self.numbers.are_fed()
        if not (self.guards.hold() and (self._is_fed or self.numbers.hold())):
            return False
        if self._found and not (self._repeats and self._lease.intact) and not self._finds_its_gradients():
            return False
        for x in arguments.tensors:
            if x.storage in self._storages or (x.storage.loans and any(state.loans for state in self._written)):
                return False
        for n in self.bound.written_arguments:
            storage = arguments.tensors[self._spans[n].first].storage
            if storage.loans or storage.refusal:
                return False
        return not arguments.containers or self._reached.keys().isdisjoint(arguments.containers)

    def reaches(self, value: Any) -> bool:
        """Whether the function's Python can read an object, other than as an optimizer's run-time numbers."""
        return id(value) in self._reached

    def _finds_its_gradients(self) -> bool:
        return all(not grads.exists(x) if grad is None else grads.stored(x) is grad for x, grad in self._found)

    def explain(self) -> str:
        """The reason why this specialisation cannot be replayed now, for the user to read."""
        if change := self.guards.change():
            return f"{change} changes between calls; keep it in a tensor and write to that, or leave it unchanged"
        if not self.numbers.hold():
            return "one of an optimizer's flags changes between calls"
        if not self._finds_its_gradients():
            return "it adds to a .grad that is replaced between calls; use zero_grad(set_to_none=False)"
        return "an argument shares memory with something else that it uses; pass a .clone()"

    def run(self, given: list[Tensor]) -> Any:
        buffers, bound, numbers = [], self.bound, self.numbers
        views = passed = None
        for first, _, layout in self._spans:
            if layout is not (storage := given[first].storage).layout:
                views = spanned(self._spans, given)
                passed, buffers = map(list, zip(*map(buffer_of, views)))
                break
            buffers.append(storage.buffer)
        if not self._is_fed:
            numbers.feed(bound)
        self.replays += 1
        try:
            results = self._replay(buffers)
        except KernelError as error:
            try:
                results = bound.recover(error, buffers)
            finally:
                self._lend()
        if self._written:
            self._versions.count_state()
        if bound.written_arguments:
            views, before = views or spanned(self._spans, given), list(map(counts_of, given))
            write_back(bound.written_arguments, views, passed or views)
            self._versions.count_arguments(given, before)
        if not self._lease.intact:
            for tensor, lent in self._lent:
                grads.store(tensor, lent)
            self._lease.intact = True
        return self._make(given, results)
