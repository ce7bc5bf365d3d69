"""Watchers of each eager primitive: one keeps its result, and one disturbs it."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autodiff.testing.closeness import epsilon, is_float
from dispatch import execute
from dispatch import primitives as P
from dispatch.devices import CPU
from dispatch.registry import backend_for

_LONG_SUM = 1024
_LIBRARY = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(execute.__file__).parent))
_ROUNDED = {"add", "sub", "mul", "div", "sum", "prod", "cumsum", "matmul", "scatter_add"}
_ROUNDED |= {name for name, primitive in P.TABLE.items() if getattr(primitive, "costly", False)}


class Step(NamedTuple):
    primitive: str
    where: str
    values: np.ndarray


class Recorder(execute.Watcher):
    """Keeps the result of every primitive, and the user's line that led to it."""

    stepwise = True

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def operation(self, call: P.Call, places: Sequence[Any], do: Callable[[], Any]) -> Any:
        buffer, layout = do(), call.result
        if layout.size and call.primitive not in (P.cast, P.full):  # how many of these there are depends on the device
            values = backend_for(layout.device).download((buffer, 0), layout)
            self.steps.append(Step(call.primitive.name, _caller(), values))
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


class Jitter(execute.Watcher):
    """Moves each rounded result on the CPU by a few last places, as another device's arithmetic might.

    How far the answers move then shows how much of a difference rounding can explain.
    """

    stepwise = True

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def operation(self, call: P.Call, places: Sequence[Any], do: Callable[[], Any]) -> Any:
        buffer = do()
        if call.result.device is CPU and call.primitive.name in _ROUNDED and is_float(buffer):
            with np.errstate(all="ignore"):
                scale = abs(buffer)
                if call.primitive is P.sum:
                    scale = np.maximum(scale, _partial_sums(places[0][0], buffer.size))
                shift = scale * epsilon(buffer.dtype) * self._random.uniform(-2, 2, buffer.shape)
                buffer[...] = np.where(np.isfinite(shift), buffer + shift, buffer)
        return buffer


def _partial_sums(terms: np.ndarray, sums: int) -> float:
    """How large the partial sums typically are. They are what is rounded, even when the total cancels."""
    if terms.size < _LONG_SUM * sums:
        return 0.0
    finite = terms[np.isfinite(terms)].astype(np.float64)
    return float(np.sqrt(np.square(finite).sum() / max(sums, 1)))
