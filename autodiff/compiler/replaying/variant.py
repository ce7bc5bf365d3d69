"""One captured version of a function, and the call that replays it."""

from __future__ import annotations

from typing import Any

from autodiff import changes
from autodiff.autograd import grads
from autodiff.compiler.capturing.outputs import tensor_of
from autodiff.compiler.capturing.tracing import Trace
from autodiff.compiler.reach.sharing import SoleOwner
from autodiff.compiler.replaying.passing import buffer_of, write_back
from autodiff.compiler.replaying.replays import unfused
from autodiff.compiler.structure import Parts
from autodiff.tensor_class import Tensor
from dispatch.errors import KernelError
from dispatch.plan.replay import Replay
from dispatch.tensor import Clock, Storage, new_tensor


class Variant:
    """It can run once `use` has given it a replay."""

    replay: Replay

    def __init__(self, trace: Trace, signature: Any, clock: Clock) -> None:
        graph, capture = trace.graph, trace.capture
        self.trace, self.signature, self.family_clock = trace, signature, clock
        self.calls = 0
        self.confirmed = False  # whether a second capture has given the same graph
        self._draws, self._feeds = list(capture.draws.values()), [feed.reads for feed in capture.feeds.values()]
        self._state = capture.state
        self._written_arguments = [n for n, node in enumerate(graph.arguments) if node in graph.updates]
        self._written_state = {storage for storage, node in capture.state.items() if node in graph.updates}
        self._row_major = capture.row_major_arguments
        self._owners = [SoleOwner(tensor) for tensor in capture.given_data]
        self._layouts = [node.layout for node in graph.results]
        self._clock = clock if self._written_state else Clock()
        self._grads_passed = [owner for owner, present in trace.grad_reads if present]
        # If the gradients that it leaves are those that it expects, an intact loan answers for all of them.
        cleared = {tensor for tensor, position in trace.lent if position is None}
        self._repeats = all(not present and owner in cleared for owner, present in trace.grad_reads)
        self._has_effects = bool(
            trace.toggles or trace.grad_writes or trace.writes or trace.counts or trace.backward or trace.survivors
        )

    def use(self, replay: Replay) -> None:
        self.replay, kept = replay, replay.plan.graph.kept
        self._loan, self._lent = grads.Loan(), list[tuple[Tensor, grads.Lent]]()
        for tensor, n in self.trace.lent:
            grad = None if n is None else new_tensor(Storage(replay.kept[n], kept[n].layout), tensor.layout.dense)
            self._lent.append((tensor, grads.Lent(grad, self._loan)))
        for storage in self._written_state:
            if self._clock not in storage.clocks:
                storage.clocks += (self._clock,)

    def holds(self, parts: Parts) -> bool:
        """Whether replaying it now would do what the function does."""
        trace = self.trace
        if parts.floats:
            trace.floats[:] = parts.floats
        if not trace.guards.hold():
            return False
        if not trace.grad_reads or (self._repeats and self._loan.intact):
            return True
        return all(grads.exists(tensor_of(owner, parts.tensors)) == present for owner, present in trace.grad_reads)

    def inputs(self, given: list[Tensor]) -> list[Tensor] | None:
        """The arguments, then the gradients that it reads. None if they share memory in a way the plan cannot know."""
        for tensor in given:
            storage = tensor.storage
            if storage in self._state and (storage in self._written_state or (tensor.requires_grad and tensor.is_leaf)):
                return None
        if self._owners and not all(owner.holds() for owner in self._owners):
            return None
        if self._grads_passed:
            passed: list[Any] = [grads.stored(tensor_of(owner, given)) for owner in self._grads_passed]
            given = given + passed
        for n in self._row_major:
            if not given[n].layout.contiguous:
                return None
        if self._written_arguments:
            storages = [tensor.storage for tensor in given]
            shared = len(set(storages)) < len(storages)
            for n in self._written_arguments:
                storage = storages[n]
                if storage in self._state or storage.refusal or (shared and storages.count(storage) > 1):
                    return None
                if not given[n].layout.contiguous and given[n].layout.overlaps:
                    return None
        return given

    def run(self, given: list[Tensor]) -> Any:
        trace = self.trace
        arguments, buffers = [], []
        for tensor in given:
            if tensor.layout is tensor.storage.layout:
                buffer = tensor.storage.buffer
            else:
                tensor, buffer = buffer_of(tensor)
            arguments.append(tensor)
            buffers.append(buffer)
        for draws in self._draws:
            draws.key = draws.advance(draws.blocks)
        self._clock.ticks += 1
        try:
            results = self._launch(buffers)
        except KernelError as error:
            results = self._recover(error, buffers)
        if self._written_arguments:
            write_back(self._written_arguments, given, arguments)
        outputs = [output.make(given, arguments, results) for output in trace.outputs]
        if not self._loan.intact:
            for tensor, lent in self._lent:
                grads.store(tensor, lent)
            self._loan.intact = True
        if self._has_effects:
            self._apply_effects(given, arguments, results, outputs)
        return trace.result(outputs)

    def _launch(self, buffers: list[Any]) -> list[Storage]:
        replay = self.replay
        for position, reads in enumerate(self._feeds):
            replay.feed(position, [read() for read in reads])
        return list(map(Storage, replay(buffers), self._layouts))

    def _recover(self, error: KernelError, buffers: list[Any]) -> list[Storage]:
        """A fused kernel did not launch. This call is run again unfused, unless it may have written state."""
        if not self.replay.plan.generated:
            raise error
        self.use(unfused(self.trace.graph, [storage.buffer for storage in self._state], error))
        if self.trace.graph.updates:
            raise error
        return self._launch(buffers)

    def _apply_effects(
        self, given: list[Tensor], arguments: list[Tensor], results: list[Storage], outputs: list[Tensor]
    ) -> None:
        trace = self.trace
        for owner, strategy in trace.toggles:
            tensor_of(owner, given).requires_grad_(strategy is not None, checkpointing=strategy)
        for storage, result in zip(trace.survivors, results[len(results) - len(trace.survivors) :]):
            storage.fill(result.buffer)
        if trace.backward is not None:
            trace.backward.attach(outputs, given, arguments, results)
        for owner, position in trace.grad_writes:
            grads.store(tensor_of(owner, given), None if position is None else outputs[position])
        checked = trace.guards.epoch == changes.epoch
        for place, build in trace.writes.items():
            place.write(build(outputs))
        for place, step in trace.counts.items():
            place.write(place.read() + step)
        if checked:  # its guards read the places that it writes at every call, so its own writes are no news
            trace.guards.epoch = changes.epoch
