"""Runs a trace one primitive at a time, with the kernels and so the bits of eager mode."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from dispatch import execute
from dispatch.layout import Layout
from dispatch.lazy.trie import Entry, Write, numbers_of
from dispatch.primitives import Call
from dispatch.storages.pending import raw_buffer, set_raw_buffer
from dispatch.tensor import Storage


def run_unfused(
    end: Entry, inputs: Sequence[Storage], results: Sequence[Any], numbers: Sequence[Any], offsets: Sequence[int]
) -> None:
    """Fill each of `results` that is not None. The other results are freed after their last use."""
    program = end.program()
    last_use = {reference: n for n, (_, references) in enumerate(program) for reference in references}
    buffers = {~n: raw_buffer(storage) for n, storage in enumerate(inputs)}
    unread_numbers, unread_offsets, slots = iter(numbers), iter(offsets), itertools.count()
    for n, (operation, references) in enumerate(program):
        places = [(buffers[reference], next(unread_offsets)) for reference in references]
        own_numbers = list(itertools.islice(unread_numbers, numbers_of(operation)))
        for buffer, slot in zip(_run(operation, places, own_numbers), slots):
            if slot in last_use:
                buffers[slot] = buffer
            if results[slot] is not None:
                set_raw_buffer(results[slot], buffer)
                results[slot].__class__ = Storage
        for reference in references:
            if last_use[reference] == n:
                buffers.pop(reference, None)


def _run(operation: Any, places: list[Any], numbers: list[Any]) -> list[Any]:
    if isinstance(operation, Write):
        execute.overwrite(operation.target, places[0], operation.source, places[1])
        return []
    if isinstance(operation, Call):
        operands = [(places if isinstance(x, Layout) else numbers).pop(0) for x in operation.operands]
        return [execute.launch(operation, operands)]
    return operation.run(places, numbers)
