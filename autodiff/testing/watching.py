"""Watches each eager primitive, through the hook that the profiler uses."""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autodiff.testing.closeness import epsilon, is_float
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.devices import CPU, Device
from dispatch.layout import layout_of
from dispatch.registry import backend_for

_LONG_SUM = 1024
_LABEL = re.compile(r"(\w+) (\w+)\[([\d, ]*)\]")
_LIBRARY = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(execute.__file__).parent))
_ROUNDED = {"add", "sub", "mul", "div", "sum", "prod", "cumsum", "matmul", "scatter_add"}
_ROUNDED |= {name for name, primitive in P.TABLE.items() if getattr(primitive, "costly", False)}


@contextmanager
def watched(watcher: Any) -> Iterator[None]:
    outer, execute.active.profile = execute.active.profile, watcher
    try:
        yield
    finally:
        execute.active.profile = outer


class Step(NamedTuple):
    primitive: str
    where: str
    values: np.ndarray


class Recorder:
    """Keeps the result of every primitive, and the user's line that led to it."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def timed(self, label: str, device: Device, work: Callable[[], Any]) -> Any:
        buffer, parts = work(), _LABEL.match(label)
        if parts and parts[1] not in ("cast", "full"):  # how many of these there are depends on the device
            layout = layout_of(tuple(map(int, re.findall(r"\d+", parts[3]))), dtypes.as_dtype(parts[2]), device)
            if layout.size:
                self.steps.append(Step(parts[1], _caller(), backend_for(device).download((buffer, 0), layout)))
        return buffer


def _caller() -> str:
    called = ""
    for frame, line in traceback.walk_stack(sys._getframe(2)):
        code = frame.f_code
        if code.co_name == "_differentiated":
            return "in the backward pass" if called == "grad" else f"in {called}"
        if not code.co_filename.startswith(_LIBRARY):
            return f"called at {code.co_filename}:{line}"
        called = code.co_name
    return ""


class Jitter:
    """Moves each rounded result on the CPU by a few last places, as another device's arithmetic might.

    How far the answers move then shows how much of a difference rounding can explain.
    """

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def timed(self, label: str, device: Device, work: Callable[[], Any]) -> Any:
        buffer, primitive = work(), label.partition(" ")[0]
        if device is CPU and primitive in _ROUNDED and is_float(buffer):
            with np.errstate(all="ignore"):
                scale = np.maximum(abs(buffer), _partial_sums(work, buffer.size)) if primitive == "sum" else buffer
                shift = scale * epsilon(buffer.dtype) * self._random.uniform(-2, 2, buffer.shape)
                buffer[...] = np.where(np.isfinite(shift), buffer + shift, buffer)
        return buffer


def _partial_sums(work: Any, sums: int) -> float:
    """How large the partial sums typically are. They are what is rounded, even when the total cancels."""
    ((terms, _),) = work.args[0]
    if terms.size < _LONG_SUM * sums:
        return 0.0
    finite = terms[np.isfinite(terms)].astype(np.float64)
    return float(np.sqrt(np.square(finite).sum() / max(sums, 1)))
