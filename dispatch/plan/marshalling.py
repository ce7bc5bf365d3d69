"""Passes a call's tensors to a plan as row-major buffers, and maps the plan's writes and views back to them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from dispatch import execute
from dispatch.layout import Layout
from dispatch.registry import backend_for
from dispatch.tensor import fills_storage, new_tensor

_HIDDEN_COPY = "a loaded plan made this view of a strided argument's copy, so a write would be lost; .clone() it"


def buffer_of(tensor: Any) -> tuple[Any, Any]:
    """The tensor or, if need be, a copy of it, and a buffer with that tensor's elements in row-major order."""
    layout, storage = tensor.layout, tensor.storage
    if fills_storage(tensor):
        return tensor, storage.buffer
    if layout.contiguous:
        buffer = backend_for(layout.device).alias((storage.buffer, tensor.offset), layout)
        if buffer is not None:
            return tensor, buffer
    copy = execute.copy(tensor)
    return copy, copy.storage.buffer


def write_back(positions: Iterable[int], given: Sequence[Any], passed: Sequence[Any]) -> None:
    """Count a plan's writes to the arguments at `positions`, and copy back any argument that was passed as a copy."""
    for n in positions:
        passed[n].storage.writes += 1
        if passed[n] is not given[n]:
            execute.write(given[n], passed[n])


def view_of_argument(given: Any, passed: Any, layout: Layout, offset: int) -> Any:
    """A result that the plan describes as a view of its row-major argument."""
    if given.layout.contiguous:
        return new_tensor(given.storage, layout, given.offset + offset)
    passed.storage.refusal = _HIDDEN_COPY
    return new_tensor(passed.storage, layout, offset)
