"""Runs a graph one primitive at a time, with the kernels and so the bits of eager mode."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from dispatch import dtypes, execute
from dispatch.backend import Place
from dispatch.graph.nodes import Graph, Node, Use
from dispatch.registry import backend_for

_RUNS_BEFORE_SCRIPT = 4  # writing a script takes about as long as that many runs without one


class Schedule:
    """A graph as a list of steps: a node, then the writes and frees that follow it, each placed as early as is safe."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._runs = graph, 0
        readers = Counter(x for node in graph.nodes for _, x, _ in node.uses())
        self.read = [n for n, node in enumerate(graph.arguments) if readers[node] or node in graph.updates]
        last = {node: n for n, node in enumerate(graph.nodes)}
        last.update((x, n) for n, node in enumerate(graph.nodes) for _, x, _ in node.uses())
        writes, frees = defaultdict(list), defaultdict(list)
        for old, new in graph.updates.items():
            last[new] = max(last[old], last[new])
            writes[last[new]].append((old, new))
        for node in last.keys() - {*graph.results, *graph.arguments}:
            frees[last[node]].append(node)
        self.steps = [(node, writes[n], frees[n]) for n, node in enumerate(graph.nodes) if node.call or n in writes]

    def __call__(self, places: Sequence[Any], numbers: Sequence[Any] = ()) -> list[Any]:
        """The buffers of the results, given a place for each operand that is `read`."""
        if self._runs >= _RUNS_BEFORE_SCRIPT and execute.active.watcher is None:
            return self._script(places, numbers)
        self._runs += 1
        return self._interpret(places, numbers)

    @cached_property
    def _script(self) -> Callable[[Sequence[Any], Sequence[Any]], list[Any]]:
        return backend_for(self.graph.nodes[0].layout.device).prepare_schedule(self) or self._interpret

    def _interpret(self, places: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        graph = self.graph
        values: dict[Node, Place] = dict(zip(graph.arguments, places))
        for node in graph.feeds:
            fed, numbers = numbers[: node.layout.size], numbers[node.layout.size :]
            values[node] = backend_for(node.layout.device).upload(dtypes.array_of(fed, node.layout.dtype)), 0
        for node, writes, frees in self.steps:
            if node.call is not None:
                values[node] = execute.launch_node(node.call, [_place(values, x) for x in node.inputs]), 0
            for old, new in writes:
                execute.overwrite(old.layout, values[old], old.layout, values[new])
            for unused in frees:
                values.pop(unused, None)
        return [values[node][0] for node in graph.results]


def _place(values: dict[Node, Place], operand: Any) -> Any:
    if type(operand) is not Use:
        return operand
    if operand.node not in values:
        values[operand.node] = backend_for(operand.node.layout.device).upload(operand.node.data), 0
    buffer, offset = values[operand.node]
    return buffer, offset + operand.offset
