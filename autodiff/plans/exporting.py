"""The plan that a compiled function hands out, and how its capture becomes a function without Python."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from autodiff.base.variants import Paired
from autodiff.compiler import structure
from autodiff.functions.generator import default_generator
from autodiff.plans.contents import COUNTER, SEED, Contents, Slot
from autodiff.plans.settings import traced
from autodiff.plans.writing import refusal, write
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.fusion.providers import Provider, providers
from dispatch.graph.capture import Capture
from dispatch.graph.nodes import Node, Source
from dispatch.graph.simplify import simplify
from dispatch.layout import Size
from dispatch.plan.loops import without_loops
from dispatch.plan.plan import Plan
from dispatch.tensor import Storage

_BY_VALUE = (
    type(None), bool, int, float, str, bytes, range, type(...), Size, DType, Device, enum.Enum, np.generic, frozenset,
)  # fmt: skip


class SaveablePlan(Plan):
    """A plan with its function's state and signature. `contents` takes "saved" or "exported", for its errors."""

    def __init__(
        self, plan: Plan, providers: Sequence[Provider], contents: Callable[[str], Contents], lock: Any
    ) -> None:
        vars(self).update(vars(plan))
        self._providers, self._contents, self._lock = providers, contents, lock

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the function, with its state as it is now, for `load_plan`. The path is replaced atomically."""
        execute.refuse_capture("saving a plan", "save between calls")
        with self._lock:
            write(path, self._contents("saved"), self, self._providers)

    def export_c(self, folder: str | os.PathLike[str], name: str) -> None:
        """Write the function, with its state as it is now, as `name.h` and `name.c`, which need only the C library."""
        from autodiff.export.c import export

        execute.refuse_capture("exporting a plan", "export between calls")
        with self._lock:
            export(folder, name, self._contents("exported"), self._providers)


def saveable(plan: Plan, run: Any, lock: Any) -> SaveablePlan:
    """`run` is the compiler's `DryRun` of one call."""

    def contents(action: str) -> Contents:
        if run.outlived():
            raise refusal("a tensor has been moved or replaced since the plan was made; ask for the plan again", action)
        if any(draws.advance != default_generator.advance for draws in run.capture.draws.values()):
            raise refusal("it draws from a generator of its own; use the default one", action)
        if run.unsaveable:
            raise refusal(run.unsaveable, action)
        if _holds_complex((run.args, run.kwargs, run.result)):
            raise refusal("it takes or returns a complex tensor; pass and return its view_as_real()", action)
        return _contents(run)

    return SaveablePlan(plan, providers(), contents, lock)


def _holds_complex(value: Any) -> bool:
    return isinstance(value, Paired) or any(map(_holds_complex, (structure.children_of(value) or {}).values()))


def _contents(run: Any) -> Contents:
    capture, graph = run.capture, simplify(without_loops(replace(run.graph, kept=[])))
    state, homes = dict(capture.state), [*capture.arguments, *run.outputs]

    def slot(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if (storage := leaf.storage) not in homes and storage not in state:  # returned, but never computed with
            state[storage] = Node(storage.layout, source=Source.STATE)
            graph.nodes.append(state[storage])
        return Slot([*homes, *state].index(storage), leaf.layout, leaf.offset)

    result = structure.mapped(run.result, slot)
    args, kwargs = structure.mapped((run.args, run.kwargs), lambda x: slot(x) if _is_input(x) else x)
    return Contents(
        replace(graph, state=list(state.values())),
        _named(list(state), run.labels),
        _feeds(capture),
        sorted(capture.row_major_arguments),
        sum(draws.blocks for draws in capture.draws.values()),
        tuple(x for x in args if not _is_absorbed(x)),
        {name: x for name, x in kwargs.items() if not _is_absorbed(x)},
        result,
        traced([feed.reads for feed in capture.feeds.values()]),
    )


def _is_absorbed(argument: Any) -> bool:
    """Whether an argument is an object, such as a model or `self`, that the graph has wholly captured."""
    return structure.children_of(argument) is None and not isinstance(argument, (Slot, *_BY_VALUE))


def _feeds(capture: Capture) -> list[list[Any]]:
    all_draws: list[Any] = list(capture.draws.values())
    for draws in all_draws:
        draws.key = SEED, COUNTER  # safe to overwrite, since every call first sets its own key
    return [
        [float(read()) if dtype.is_floating_point else read() for read in feed.reads]
        for (dtype, _), feed in capture.feeds.items()
    ]


def _named(storages: list[Storage], labels: dict[Storage, str]) -> dict[str, Storage]:
    """Name each storage by the path through which the function reaches it, where that is known."""
    named: dict[str, Storage] = {}
    for position, storage in enumerate(storages):
        name = labels.get(storage, f"state{position}")
        while name in named:
            name += "~"
        named[name] = storage
    return named


def _is_input(value: Any) -> bool:
    """Whether a plan takes a leaf as an argument. A parameter is known by its identity instead."""
    return type(value) is Tensor or structure.is_array(value)
