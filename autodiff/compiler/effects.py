"""What a function did outside itself while it was captured. That is undone, and each replay does it instead."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from autodiff.autograd import grads
from autodiff.compiler.code import Ran
from autodiff.compiler.places import KEYS, MISSING, Place, same
from autodiff.compiler.structure import leaves
from autodiff.compiler.survey import Survey
from autodiff.tensor_class import Tensor
from dispatch.errors import CaptureError
from dispatch.graph.capture import Capture
from dispatch.tensor import CapturedStorage


class GradJournal:
    """Takes the reads and writes of `.grad`. One that is read before it is written becomes an argument."""

    def __init__(self, capture: Capture, real: dict[Tensor, Tensor]) -> None:
        self._capture, self._real = capture, real
        self.found: dict[Tensor, Tensor | None] = {}  # each first read
        self.written: dict[Tensor, Tensor | None] = {}

    def _outlives(self, tensor: Tensor) -> bool:
        return tensor in self._real or self._capture.is_real(tensor)

    def read(self, tensor: Tensor) -> Tensor | None:
        if not self._outlives(tensor):
            return grads.stored(tensor)
        if tensor not in self.written and tensor not in self.found:
            absent = grads.stored(self._real.get(tensor, tensor)) is None
            self.found[tensor] = None if absent else self._capture.argument(tensor.layout.dense)
        return self.written[tensor] if tensor in self.written else self.found[tensor]

    def write(self, tensor: Tensor, grad: Tensor | None) -> None:
        if self._outlives(tensor):
            self.written[tensor] = grad
        else:
            grads.store(tensor, grad)


def holds_captured(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and isinstance(leaf.storage, CapturedStorage) for leaf in leaves(value))


@contextmanager
def holding(places: list[Place], values: list[Any], originals: list[Any]) -> Iterator[None]:
    try:
        for place, value in zip(places, values):
            place.write(value)
        yield
    finally:
        for place, value in zip(places, originals):
            place.write(value)


def undo_toggles(contexts: dict[Tensor, Any], stand_ins: list[Tensor]) -> dict[Tensor, Any]:
    """Find the tensors that were enabled or disabled, and put back the contexts of the real ones.

    Gives each one's new strategy: None if it is now disabled, and NotImplemented if it now has a history.
    """
    toggled = {}
    for tensor, context in contexts.items():
        if tensor.context is not context and tensor.origin is None:
            if not tensor.is_leaf:
                toggled[tensor] = NotImplemented
            elif tensor.context.checkpointing != context.checkpointing:
                toggled[tensor] = tensor.context.checkpointing
            if all(tensor is not stand_in for stand_in in stand_ins):
                tensor.context = context
    return toggled


def undo_writes(before: Survey, after: Survey, where: str) -> tuple[dict[Place, Any], set[Any]]:
    """Put back what each place held. Gives the values that were written, and the places not to guard.

    A log is left as it is, and happens only during capture: a list that grew by plain values, or a number that
    the function counts up and never reads.
    """
    written, logs, leak = {}, set(), None
    for place, old in {**dict.fromkeys(before.added(), MISSING), **before.values}.items():
        if same(old, now := place.read()):
            continue
        if place.key is not KEYS:
            counted = type(now) in (int, float) and type(old) is type(now)
            if counted and (place in after.unread or place not in after.values):
                logs.add(place)
            else:
                written[place] = now
        elif isinstance(place.owner, list) and now > old:
            logs.update([place, *(Place(place.owner, n, "") for n in range(now))])
            if holds_captured(place.owner[old:]):
                leak = place.label.removeprefix("the contents of ")
                del place.owner[old:]
    for place in written:
        place.write(before.values.get(place, MISSING))
    if leak is not None:
        raise CaptureError(
            f"{where}: a compiled function added a tensor to the list {leak}, which a replay would not do. "
            "Return the tensor, and append it outside"
        )
    return written, logs


def host_random_state(survey: Survey) -> dict[str, bytes]:
    generators = {"random": random._inst, "numpy.random": np.random.mtrand._rand, **survey.generators}  # type: ignore[attr-defined]
    return {label: pickle.dumps(g) for label, g in generators.items() if not isinstance(g, random.SystemRandom)}


def refuse_host_randomness(before: dict[str, bytes], survey: Survey, ran: Ran, where: str) -> None:
    for label, state in host_random_state(survey).items():
        if state != before[label]:
            line = ran.names.get(label.rpartition(".")[2], where)
            raise CaptureError(
                f"{line}: a compiled function drew from {label}, and a replay would repeat the same numbers. "
                "Draw with autodiff.rand and its like, or draw outside and pass the result in"
            )
