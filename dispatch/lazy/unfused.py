"""Runs a trace that has no plan as eager mode would: one primitive, or one composite, at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from dispatch import execute
from dispatch.layout import Layout
from dispatch.lazy.trie import Entry, Operation, Write, numbers_of
from dispatch.primitives import Call
from dispatch.storages.pending import raw_buffer, set_raw_buffer
from dispatch.tensor import Storage


class UnfusedTrace:
    """One run of a trace. Its composites' plans are compiled in `__init__`, since Ctrl-C is deferred during the run."""

    def __init__(self, end: Entry) -> None:
        self._program = end.program()
        self._runners = [_runner(operation) for operation, _ in self._program]

    def __call__(
        self, inputs: Iterable[Storage], results: Sequence[Any], numbers: Sequence[Any], offsets: Sequence[int]
    ) -> None:
        """Fill each of `results` that is not None. The other results are freed after their last use."""
        last_use = {reference: n for n, (_, references) in enumerate(self._program) for reference in references}
        buffers = {~n: raw_buffer(storage) for n, storage in enumerate(inputs)}
        unread_numbers, unread_offsets, slots = iter(numbers), iter(offsets), itertools.count()
        for n, (operation, references) in enumerate(self._program):
            places = [(buffers[reference], next(unread_offsets)) for reference in references]
            own_numbers = list(itertools.islice(unread_numbers, numbers_of(operation)))
            for buffer, slot in zip(self._runners[n](places, own_numbers), slots):
                if slot in last_use:
                    buffers[slot] = buffer
                if results[slot] is not None:
                    set_raw_buffer(results[slot], buffer)
                    results[slot].__class__ = Storage
            for reference in references:
                if last_use[reference] == n:
                    buffers.pop(reference, None)


def _runner(operation: Operation) -> Callable[[list[Any], list[Any]], list[Any]]:
    if isinstance(operation, Write):
        return partial(_write, operation)
    if isinstance(operation, Call):
        return partial(_launch, operation)
    return execute.active.eager_plans.runner_in_lazy_mode(operation)


def _write(write: Write, places: list[Any], numbers: list[Any]) -> list[Any]:
    execute.overwrite(write.target, places[0], write.source, places[1])
    return []


def _launch(call: Call, places: list[Any], numbers: list[Any]) -> list[Any]:
    return [execute.launch(call, [(places if isinstance(x, Layout) else numbers).pop(0) for x in call.operands])]
