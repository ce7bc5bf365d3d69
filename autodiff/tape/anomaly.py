"""Anomaly detection: stops at the first NaN in a backward pass, and names the forward line behind it."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from autodiff.tape.graph import GradNode, Patch
from dispatch import execute
from dispatch.errors import GradientError
from dispatch.tensor import DispatchTensor

_LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep  # the package's folder, with its separator
_MOST_FRAMES = 6

enabled = False
_check_nan = True


class _Note(NamedTuple):
    frames: list[tuple[str, int, str, None]]  # the user's, innermost last
    gave_nan: bool


_notes: weakref.WeakKeyDictionary[GradNode, _Note] = weakref.WeakKeyDictionary()


def is_anomaly_enabled() -> bool:
    """Whether anomaly detection is on. It is one setting for all threads."""
    return enabled


def _switch(on: bool, check_nan: bool) -> tuple[bool, bool]:
    global enabled, _check_nan
    before, (enabled, _check_nan) = (enabled, _check_nan), (on, check_nan)
    return before


class detect_anomaly(contextlib.ContextDecorator):
    """A `with` block or a decorator, around the forward and the backward pass, with anomaly detection on."""

    def __init__(self, check_nan: bool = True) -> None:
        self._check_nan = check_nan
        self._outer: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        self._outer.append(_switch(True, self._check_nan))

    def __exit__(self, *exception: object) -> None:
        _switch(*self._outer.pop())


class set_detect_anomaly:
    """Turns anomaly detection on or off at once, and back again if used as a `with` block."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before = _switch(bool(mode), check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _switch(*self._before)


def note(node: GradNode, *results: Any) -> None:
    """Remember where the user's code made `node`, and whether it gave NaN already."""
    stack = traceback.walk_stack(sys._getframe())
    frames = [(frame.f_code.co_filename, line, frame.f_code.co_name, None) for frame, line in stack]
    outside = [frame for frame in frames if not frame[0].startswith(_LIBRARY)]
    gave_nan = _check_nan and execute.active.capture is None and any(map(_has_nan, results))
    _notes[node] = _Note(outside[:_MOST_FRAMES][::-1], gave_nan)


def _has_nan(value: Any) -> bool:
    value = value.gradient if isinstance(value, Patch) else value
    if not isinstance(value, DispatchTensor):
        return False
    values = execute.to_host(value)
    return bool((values != values).any())


def checked_backward(node: GradNode, gradient: Any, needed: Sequence[bool]) -> Sequence[Any]:
    """`node.backward`, with the forward line added to any error. A NaN in a cotangent is an error too."""
    execute.refuse_capture("anomaly detection", "call the function without compiling it while you look for the NaN")
    try:
        cotangents = node.backward(gradient, needed)
    except Exception as error:
        error.add_note(f"{node.name} was called {_place(node)}")
        raise
    if _check_nan and any(_has_nan(cotangent) for cotangent, is_needed in zip(cotangents, needed) if is_needed):
        source = _first_forward_nan(node)
        if source is None:
            raise GradientError(f"backward through {node.name} gave nan values. It was called {_place(node)}")
        raise GradientError(
            f"backward through {node.name} gave nan values, which began in the forward pass: "
            f"{source.name} gave the first. It was called {_place(source)}"
        )
    return cotangents


def _first_forward_nan(node: GradNode) -> GradNode | None:
    """The oldest operation in the unbroken trail of NaN results that leads to `node`."""
    trail: set[GradNode] = set()
    pending = [node, *node.parents]
    while pending:
        other = pending.pop()
        if other not in trail and other in _notes and _notes[other].gave_nan:
            trail.add(other)
            pending.extend(other.parents)
    return min(trail, key=lambda other: other.order, default=None)


def _place(node: GradNode) -> str:
    if node not in _notes:
        return "before anomaly detection was on; run the forward pass inside it too, to see the line"
    return "here (innermost last):\n" + "".join(traceback.format_list(_notes[node].frames)).rstrip()
