"""One captured version of a function, and the call that replays it."""

from __future__ import annotations

from typing import Any

from autodiff.autograd import grads
from autodiff.compiler.replays import buffer_of
from autodiff.compiler.structure import Parts
from autodiff.compiler.tracing import Owner, Trace
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.plan.plan import Plan
from dispatch.plan.replay import Replay
from dispatch.tensor import Clock, Storage, new_tensor


class Variant:
    def __init__(self, trace: Trace, clock: Clock) -> None:
        graph, capture = trace.graph, trace.capture
        self.trace, self.family_clock = trace, clock
        self.calls = 0
        self.confirmed = False  # whether a second capture has given the same graph
        self.plan: Plan | None = None
        self.replay: Replay | None = None
        self._guards_hold = trace.guards.hold
        self._draws, self._feeds = list(capture.draws.values()), [feed.reads for feed in capture.feeds.values()]
        self._written_arguments = [n for n, node in enumerate(graph.arguments) if node in graph.updates]
        self._written_state = {storage for storage, node in capture.state.items() if node in graph.updates}
        self._layouts = [node.layout for node in graph.results]
        self._clock = clock if self._written_state else Clock()
        self._loan, self._lent = grads.Loan(), list[tuple[Tensor, grads.Lent]]()
        # If the gradients that it leaves are those that it expects, an intact loan answers for all of them.
        cleared = {tensor for tensor, position in trace.lent if position is None}
        self._repeats = all(not present and owner in cleared for owner, present in trace.grad_reads)

    def use(self, replay: Replay) -> None:
        self.replay, self.plan, kept = replay, replay.plan, replay.plan.graph.kept
        for tensor, n in self.trace.lent:
            grad = None if n is None else new_tensor(Storage(replay.kept[n], kept[n].layout), tensor.layout.dense)
            self._lent.append((tensor, grads.Lent(grad, self._loan)))
        for storage in self._written_state:
            if self._clock not in storage.clocks:
                storage.clocks += (self._clock,)

    def holds(self, parts: Parts) -> bool:
        """Whether replaying it now would do what the function does."""
        self.trace.floats[:] = parts.floats
        if not self._guards_hold():
            return False
        if self.trace.grad_reads and not (self._repeats and self._loan.intact):
            return all(
                grads.exists(_tensor(owner, parts.tensors)) == present for owner, present in self.trace.grad_reads
            )
        return True

    def is_aliased(self, given: list[Tensor]) -> bool:
        """Whether an argument shares memory with something else, in a way that the plan cannot know of."""
        for tensor in given:
            if tensor.storage in self._written_state or (
                tensor.storage in self.trace.real_storages and tensor.requires_grad and tensor.is_leaf
            ):
                return True
        for n in self._written_arguments:
            if n < len(given):
                storage = given[n].storage
                if (
                    storage in self.trace.real_storages
                    or sum(x.storage is storage for x in given) > 1
                    or given[n].layout.overlaps
                    or storage.refusal
                ):
                    return True
        return False

    def run(self, given: list[Tensor]) -> Any:
        trace, replay = self.trace, self.replay
        assert replay is not None
        if not self._repeats:
            given = given + [grads.stored(_tensor(owner, given)) for owner, present in trace.grad_reads if present]  # type: ignore[operator]
        arguments, buffers = [], []
        for tensor in given:
            argument, buffer = buffer_of(tensor)
            arguments.append(argument)
            buffers.append(buffer)
        with replay.lock:
            for draws in self._draws:
                draws.key = draws.advance(draws.blocks)
            for position, reads in enumerate(self._feeds):
                replay.feed(position, [read() for read in reads])
            self._clock.ticks += 1
            results = list(map(Storage, replay(buffers), self._layouts))
        for n in self._written_arguments:
            arguments[n].storage.writes += 1
            if arguments[n] is not given[n]:
                execute.write(given[n], arguments[n])
        outputs = [output.make(given, arguments, results) for output in trace.outputs]
        if self._lent and not self._loan.intact:
            for tensor, lent in self._lent:
                grads.store(tensor, lent)
            self._loan.intact = True
        if trace.toggles or trace.grad_writes or trace.writes or trace.backward or trace.survivors:
            self._rare_effects(given, arguments, results, outputs)
        return trace.result(outputs)

    def _rare_effects(
        self, given: list[Tensor], arguments: list[Tensor], results: list[Storage], outputs: list[Tensor]
    ) -> None:
        trace = self.trace
        for owner, strategy in trace.toggles:
            _tensor(owner, given).requires_grad_(strategy is not None, checkpointing=strategy)
        if trace.backward is not None:
            trace.backward.attach(outputs, given, arguments, results)
        for owner, position in trace.grad_writes:
            grads.store(_tensor(owner, given), None if position is None else outputs[position])
        for place, build in trace.writes:
            place.write(build(outputs))
        for storage, result in zip(trace.survivors, results[len(results) - len(trace.survivors) :]):
            storage.fill(result.buffer)


def _tensor(owner: Owner, given: list[Tensor]) -> Tensor:
    return given[owner] if isinstance(owner, int) else owner
