"""The plan that a compiled function hands out, and how its capture becomes a function without Python."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from autodiff.compiler import structure
from autodiff.compiler.capturing.tracing import Trace
from autodiff.functions.generator import default_generator
from autodiff.plans.contents import COUNTER, SEED, Contents, Slot
from autodiff.plans.writing import refusal, write
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.fusion.providers import Provider
from dispatch.graph.nodes import Node, Source
from dispatch.graph.simplify import simplify
from dispatch.plan.plan import Plan
from dispatch.tensor import Storage


class SaveablePlan(Plan):
    """A plan together with its function's state and signature."""

    def __init__(self, plan: Plan, providers: Sequence[Provider], contents: Callable[[], Contents], lock: Any) -> None:
        vars(self).update(vars(plan))
        self._providers, self._contents, self._lock = providers, contents, lock

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the function, with its state as it is now, for `load_plan`. The path is replaced atomically."""
        execute.refuse_capture("saving a plan", "save between calls")
        with self._lock:
            write(path, self._contents(), self, self._providers)


def saveable(plan: Plan, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any], lock: Any) -> SaveablePlan:
    """The plan of one call. It keeps none of the call's tensors alive."""
    given, positions, numbers = trace.graph.arguments, dict[int, Slot](), itertools.count()

    def slot(leaf: Any) -> Any:
        if not structure.is_input(leaf):
            return leaf
        if id(leaf) not in positions or not isinstance(leaf, Tensor):
            position = next(numbers)
            positions[id(leaf)] = Slot(position, given[position].layout)
        return positions[id(leaf)]

    slots = structure.mapped((args, kwargs), slot)
    count, floats = next(numbers), list(trace.floats)

    def contents() -> Contents:
        if reason := _obstacle(trace, count):
            raise refusal(reason)
        trace.floats[:] = floats  # a later call may have left its own
        return _contents(trace, *slots)

    return SaveablePlan(plan, trace.environment.providers, contents, lock)


def _obstacle(trace: Trace, tensor_arguments: int) -> str | None:
    """What the function does that a file cannot carry."""
    once = "; if only its first call does, make that call before asking for the plan"
    cleared = {tensor for tensor, position in trace.lent if position is None}
    if trace.guards.outlived():
        return "a tensor has been moved or replaced since the plan was made; ask for the plan again"
    if trace.backward is not None:
        return "its result can be differentiated; ask for the plan under no_grad(), or .detach() the result"
    if trace.changed:
        return f"it sets {trace.changed[0]} in Python; write into a tensor with .copy_(){once}"
    if trace.survivors:
        return f"it leaves a new tensor outside itself{once}"
    if trace.toggles:
        return f"it changes whether a tensor requires grad{once}"
    if trace.grad_writes:
        return "it leaves a .grad on an argument, or shares one; use autograd.grad, and return the gradient"
    if any(present or owner not in cleared for owner, present in trace.grad_reads):
        return "it adds to a .grad from an earlier call; clear every gradient with zero_grad() inside the function"
    if len(trace.graph.arguments) > tensor_arguments:
        return "it reads a tensor that is replaced between calls; pass that as an argument"
    if any(draws.advance != default_generator.advance for draws in trace.capture.draws.values()):
        return "it draws from a generator of its own; use the default one"
    return None


def _contents(trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Contents:
    graph, state = simplify(replace(trace.graph, kept=[])), dict(trace.capture.state)

    def slot_in_state(storage: Storage, view: Any) -> Slot:
        if storage not in state:  # returned, but never computed with
            state[storage] = Node(storage.layout, source=Source.STATE)
            graph.nodes.append(state[storage])
        return Slot(len(graph.arguments) + len(graph.results) + list(state).index(storage), view.layout, view.offset)

    outputs: list[Any] = [
        Slot(x.position, x.layout or graph.arguments[x.position].layout, x.offset)
        if x.fixed is None
        else slot_in_state(x.fixed, x)
        for x in trace.outputs
    ]
    result = structure.mapped(
        trace.result(outputs), lambda x: slot_in_state(x.storage, x) if isinstance(x, Tensor) else x
    )
    return Contents(
        replace(graph, state=list(state.values())),
        _named(list(state), trace),
        _feeds(trace),
        sorted(trace.capture.row_major_arguments),
        sum(draws.blocks for draws in trace.capture.draws.values()),
        tuple(x for x in args if not _is_absorbed(x)),
        {name: x for name, x in kwargs.items() if not _is_absorbed(x)},
        result,
    )


def _is_absorbed(argument: Any) -> bool:
    """Whether it is an object, such as a model or `self`, whose part in the function is all in the graph."""
    return structure.children_of(argument) is None and not isinstance(argument, (Slot, float, *structure.BY_VALUE))


def _feeds(trace: Trace) -> list[list[Any]]:
    all_draws: list[Any] = list(trace.capture.draws.values())
    for draws in all_draws:
        draws.key = SEED, COUNTER  # every call sets its own first
    return [
        [float(read()) if dtype.is_floating_point else read() for read in feed.reads]
        for (dtype, _), feed in trace.capture.feeds.items()
    ]


def _named(storages: list[Storage], trace: Trace) -> dict[str, Storage]:
    """Each by the way that the function reaches it, where that is known."""
    labels = {x.storage: str(place) for place, x in trace.guards.places.items() if isinstance(x, Tensor)}
    named: dict[str, Storage] = {}
    for position, storage in enumerate(storages):
        name = labels.get(storage, f"state{position}")
        while name in named:
            name += "~"
        named[name] = storage
    return named
