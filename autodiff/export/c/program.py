"""Plans a function for export, and gives each of its buffers a place in C."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from autodiff.compiler import structure
from autodiff.export.c.literals import c_type, number, quoted
from autodiff.functions.generator import default_generator
from autodiff.plans.contents import COUNTER, SEED, Contents, Slot
from autodiff.plans.settings import Expression
from autodiff.plans.writing import refusal
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.dtypes import DType
from dispatch.fusion.providers import Provider
from dispatch.fusion.tasks import EagerCall
from dispatch.graph.nodes import Graph, Node, Source, Use, computed
from dispatch.ir.expr import Buffer
from dispatch.ir.kernel import FAULT
from dispatch.layout import Layout
from dispatch.plan.portable import CFunction, PortablePlan
from dispatch.plan.steps import Launch
from dispatch.tensor import new_tensor


class CPort(NamedTuple):
    """A parameter of the C function. `origin` is where it is among the Python function's arguments or results."""

    name: str
    origin: str
    layout: Layout
    written: bool


class State(NamedTuple):
    name: str
    array: np.ndarray
    dtype: DType
    written: bool


class CProgram:
    """`arrays` are the model struct's members, `constants` are static arrays, and `statements` run the plan once."""

    def __init__(self, contents: Contents, providers: Sequence[Provider]) -> None:
        results = list(_slots(contents.result, "result"))
        self._contents, self._plan = contents, _planned(contents.graph, [slot for _, slot in results], providers)
        graph = self._plan.graph
        self.settings = contents.settings.values
        self.arrays: dict[str, tuple[DType, int]] = {}
        self.constants: dict[str, Node] = {}
        self.state: list[State] = []
        self.random: str | None = None  # the array with the seed and the counter
        self._places: dict[Buffer, str] = {FAULT: "&fault"}
        self._nodes = {buffer: node for node, buffer in self._plan.buffers.items()}

        given = [*_slots(contents.args, "args"), *_slots(contents.kwargs, "kwargs")]
        origins = {slot.position: origin for origin, slot in reversed(given)}
        self.ports = [
            *(CPort(f"input{n}", origins[n], x.layout, x in graph.updates) for n, x in enumerate(graph.arguments)),
            *(CPort(f"output{n}", origin, slot.layout, True) for n, (origin, slot) in enumerate(results)),
        ]
        for node, port in zip([*graph.arguments, *graph.results], self.ports, strict=True):
            self._places[self._plan.buffers[node]] = port.name
        self._place_state()
        self.kernels, functions = self._plan.in_c()
        self.statements = list(self._feeding())
        for launch, function in zip(self._plan.kernels, functions):
            self.statements += self._calling(launch, function)
        if self.random:
            self.statements.append(
                f"{self.random}[1] = (int64_t)((uint64_t){self.random}[1] + {contents.random_blocks});"
            )

    def _array(self, name: str, dtype: DType, size: int) -> str:
        """A member that holds at least `size` elements."""
        self.arrays[name] = dtype, max(size, self.arrays.get(name, (dtype, 1))[1])
        return f"model->{name}"

    def _place_state(self) -> None:
        contents, graph = self._contents, self._plan.graph
        for n, (node, (name, storage)) in enumerate(zip(graph.state, contents.state.items(), strict=True)):
            layout, written = node.layout, node in graph.updates
            self.state.append(State(name, execute.to_host(new_tensor(storage, storage.layout)), layout.dtype, written))
            place = self._array(f"state{n}", layout.dtype, layout.size) if written else f"model->weights[{n}]"
            self._places[self._plan.buffers[node]] = place if written else f"(const {c_type(layout.dtype)} *){place}"
        if any(x in (SEED, COUNTER) for numbers in contents.feeds for x in numbers):
            name = "random_state"
            while name in contents.state:
                name += "~"
            self.random = self._array(f"state{len(self.state)}", dtypes.int64, 2)
            key = np.array([x % 2**64 for x in default_generator.advance(0)], np.uint64).view(np.int64)
            self.state.append(State(name, key, dtypes.int64, True))

    def _place(self, buffer: Buffer) -> str:
        if buffer in self._places:
            return self._places[buffer]
        if (node := self._nodes.get(buffer)) and node.source is Source.CONSTANT:
            self.constants[name := f"constant{len(self.constants)}"] = node
            return self._places.setdefault(buffer, f"{name}.values")
        # A slot has an array for each dtype that it holds, since C does not let one type's memory be read as another.
        return self._array(f"scratch{self._plan.memory.slots[buffer]}_{buffer.dtype.name}", buffer.dtype, buffer.size)

    def _feeding(self) -> Iterator[str]:
        drawn, formulas = {SEED: f"{self.random}[0]", COUNTER: f"{self.random}[1]"}, self._contents.settings.formulas
        for n, (node, numbers) in enumerate(zip(self._plan.graph.feeds, self._contents.feeds, strict=True)):
            place, dtype = self._place(self._plan.buffers[node]), node.layout.dtype
            for m, x in enumerate(numbers):
                value = self._formula(formulas[n, m]) if (n, m) in formulas else drawn.get(x) or number(x, dtype)
                yield f"{place}[{m}] = ({c_type(dtype)}){value};"

    def _formula(self, formula: Expression) -> str:
        if isinstance(formula, list):
            sign, left, right = formula
            return f"({self._formula(left)} {sign} {self._formula(right)})"
        return f"model->settings[{list(self.settings).index(formula)}]" if isinstance(formula, str) else number(formula)

    def _calling(self, launch: Launch, function: CFunction) -> Iterator[str]:
        passed = [self._place(buffer) + f" + {offset}" * bool(offset) for buffer, offset in launch.arguments]
        taken = Counter[DType]()
        for dtype, size in function.work:
            passed.append(self._array(f"work{taken[dtype]}_{dtype.name}", dtype, size))
            taken[dtype] += 1
        yield f"/* {quoted(' '.join(dict.fromkeys(launch.operations)))[1:-1]} */"
        yield f"{function.name}({', '.join(passed)});"
        if launch.checks:  # state is written only after the last check
            yield "if (fault) return status_of_fault(fault);"


def _slots(value: Any, origin: str) -> Iterator[tuple[str, Slot]]:
    """The tensors in a container, each with the subscripts that lead to it."""
    if isinstance(value, Slot):
        yield origin, value
    for n, (key, child) in enumerate((structure.children_of(value) or {}).items()):
        yield from _slots(child, f"{origin}[{key!r}]" if type(key) in (int, str) else f"{origin}[item {n}]")


def _planned(graph: Graph, results: list[Slot], providers: Sequence[Provider]) -> PortablePlan:
    """Results may be views, even of state, so C gets a row-major copy of each, which the planner drops if it can."""
    owners = [graph.updates.get(node, node) for node in (*graph.arguments, *graph.results, *graph.state)]
    copies = [
        computed(P.cast.check((x.layout,), (x.layout.dtype,)), [Use(owners[x.position], x.offset)]) for x in results
    ]
    plan = PortablePlan(replace(graph, nodes=[*graph.nodes, *copies], results=copies), providers)
    for step in plan.steps:
        if isinstance(step, EagerCall):
            line = next((f" at {x.line}" for x in plan.graph.nodes if x.call is step.call and x.line), "")
            reason = f"{step.call.primitive}{line} is a library's routine, which has no generated kernel"
            raise refusal(f"{reason}; compute it outside, and pass in its result", "exported")
    return plan
