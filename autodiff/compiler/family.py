"""What has been learnt of the calls that are given the same objects, and the refusals that take two captures."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from autodiff.compiler import structure
from autodiff.compiler.capturing.effects import NotReplayable
from autodiff.compiler.capturing.tracing import Trace
from autodiff.compiler.reach.places import CONTENTS, Place, same
from autodiff.tensor_class import Tensor
from dispatch.errors import CaptureError
from dispatch.tensor import Clock


class Family:
    """The calls of one instance's method, say, or all calls of a function that takes only tensors and numbers."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects  # kept alive, since it is found by their ids
        self.carried: list[Place] = []  # places whose values keep changing, and so are passed like arguments
        self.clock = Clock()
        self._floats: dict[int, str | None] = {}  # each float argument's value, or None if it varies
        self._leaked = False

    def varying(self, given: list[float], total: int) -> set[int]:
        """A float argument varies once it has been seen with two values. A carried one is carried because it does."""
        for position, value in enumerate(given):
            if self._floats.setdefault(position, value.hex()) != value.hex():
                self._floats[position] = None
        return {n for n in range(total) if n >= len(given) or self._floats[n] is None}

    def carry_changed(self, stale: Iterable[Trace]) -> bool:
        """Carry the tensors and floats that have been replaced since earlier captures. Says whether there were any."""
        guards = [trace.guards for trace in stale]
        return self._carry(
            p for g in guards for p in g.changed_places() if _is_data(g.places[p]) and _is_data(p.read())
        )

    def carry_written(self, trace: Trace) -> bool:
        """Carry the tensors that a function both reads and replaces, such as a hidden state."""
        return self._carry(place for place in trace.writes if _holds_tensors(trace.guards.places.get(place)))

    def _carry(self, places: Iterable[Place]) -> bool:
        new = [place for place in dict.fromkeys(places) if place not in self.carried and place.key is not CONTENTS]
        self.carried = self.carried + new
        return bool(new)

    def refuse_repeated_effects(self, trace: Trace, stale: list[Trace]) -> None:
        """Setting something up once is fine. Doing it again at the next capture shows that every call would."""
        for place in trace.numbers.keys() & trace.guards.places.keys():
            found = trace.guards.places[place]
            if any(place in earlier.numbers and same(earlier.numbers[place], found) for earlier in stale):
                raise CaptureError(
                    f"{trace.ran.line_with(place.key) or trace.where}: a compiled function counts in {place}, which a "
                    "replay would not do. Count outside and pass the count as an argument, or keep it in a tensor"
                )
        kept = [trace.capture.contents(storage) for storage in trace.survivors]
        constants = trace.capture.constants() if kept else {}  # such as a mask for each new length
        leaks = [node for node in kept if node not in constants]
        again, self._leaked = self._leaked, bool(leaks)
        if leaks and again:
            raise CaptureError(
                f"{leaks[-1].line or trace.where}: a tensor made here is kept outside the compiled function, "
                "where a replay would not put the next one. Return it in a tuple, list, dict or dataclass. "
                "If an optimizer holds it, write its update without one"
            )


def refuse_difference(first: Trace, second: Trace) -> None:
    """With all guards holding, a second capture can differ only by a value that no guard sees."""
    for old, new in zip(first.handed_out, second.handed_out):
        if old is not new and not _equal_values(old, new):
            raise NotReplayable(f"it hands out a new {type(new).__name__} at each call; use a tuple, dict or dataclass")
    if _behaviour(first) == _behaviour(second) and same(first.plain_results, second.plain_results):
        written = first.numbers.keys() & second.numbers.keys()
        if all(same(first.numbers[place], second.numbers[place]) for place in written):
            return
    pairs = zip(second.graph.nodes, first.fingerprint, second.fingerprint)
    line = next((node.line for node, old, new in pairs if old != new and node.line), second.where)
    raise CaptureError(
        f"{line}: a compiled function did something else when it was called again, so it depends on a value that a "
        "replay would freeze, such as a counter, an iterator or a random number from the host. "
        "Compute that value outside, and pass it as an argument"
    )


def _equal_values(old: Any, new: Any) -> bool:
    """Such as two paths. What can be hashed by its value is taken never to change."""
    return isinstance(old, Hashable) and not isinstance(old, Tensor) and type(old) is type(new) and old == new


def _behaviour(trace: Trace) -> tuple[Any, ...]:
    views = [(x.position, x.offset, x.fixed, x.layout and (x.layout.shape, x.layout.strides)) for x in trace.outputs]
    counts = {place: step if type(step) is int else f"{step:.6g}" for place, step in trace.counts.items()}
    return trace.fingerprint, list(trace.capture.state), views, len(trace.survivors), counts


def _holds_tensors(value: Any) -> bool:
    """Whether a value is made of plain tensors. Those that are trained keep their identity instead."""
    found = [leaf for leaf in structure.leaves(value) if isinstance(leaf, Tensor)]
    return bool(found) and all(type(x) is Tensor and not (x.requires_grad and x.is_leaf) for x in found)


def _is_data(value: Any) -> bool:
    return isinstance(value, float) or _holds_tensors(value)
