"""A plan for a machine of which nothing is known, whose kernels are written out as source and never run here."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dispatch import primitives as P
from dispatch.devices import CPU, Device
from dispatch.dtypes import DType
from dispatch.fusion.providers import Provider
from dispatch.graph.nodes import Graph, Node, remapped_inputs
from dispatch.graph.simplify import simplify
from dispatch.ir.kernel import Target
from dispatch.layout import Layout, layout_of
from dispatch.plan.plan import Plan

TARGET = Target(gpu=False, units=1, packs=False, most_buffers=100)  # C promises a function only 127 parameters
_GENERATOR = "backends.codegen.portable"  # found by name, as every backend is


class CFunction(NamedTuple):
    """A kernel in C. It takes its launch's arguments, and then an array with any contents for each of `work`."""

    name: str
    work: tuple[tuple[DType, int], ...]


class PortablePlan(Plan):
    """For one thread of a CPU, whichever devices the graph is on."""

    def __init__(self, graph: Graph, providers: Sequence[Provider]) -> None:
        graph = simplify(_on_cpu(graph))
        for provider in providers:
            graph = provider.rewrite(graph)
        super().__init__(graph, (), generate=False)
        self.generated = True
        self._generate(providers, {CPU: TARGET})

    def in_c(self) -> tuple[str, list[CFunction]]:
        """The text that defines the kernels, and the function for each of `kernels`."""
        return importlib.import_module(_GENERATOR).program(self.kernels)


def _on_cpu(graph: Graph) -> Graph:
    def moved(x: Any) -> Any:
        if isinstance(x, Layout):
            return layout_of(x.shape, x.dtype, CPU, x.strides)
        return CPU if isinstance(x, Device) else x

    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if call := node.call:
            operands, attrs = tuple(map(moved, call.operands)), tuple(map(moved, call.attrs))
            if call.primitive is P.transfer:
                call = P.cast.check(operands, (node.layout.dtype,))
            else:
                call = P.Call(call.primitive, operands, attrs, call.dtypes, moved(call.result))
        inputs = remapped_inputs(node, new)
        new[node] = replace(node, layout=moved(node.layout), call=call, inputs=inputs)
    roles = (graph.nodes, graph.arguments, graph.state, graph.feeds, graph.results, graph.kept)
    nodes, arguments, state, feeds, results, kept = ([new[node] for node in role] for role in roles)
    return Graph(nodes, arguments, state, feeds, results, kept, {new[a]: new[b] for a, b in graph.updates.items()})
