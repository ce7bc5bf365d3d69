"""Rematerialisation: in a graph that needs much memory, a large pointwise value is computed again rather than kept.

The values that count are those alive at the graph's peak, which for a training step is about where backward starts.
A value is dropped if a few pointwise operations give it from values that are kept anyway, as GELU's result follows
from its input. Its readers after the peak get a copy of those operations, which the plan may not merge or run early.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from dispatch import primitives as P
from dispatch.graph.nodes import Graph, Node, remapped_inputs
from dispatch.graph.simplify import without_dead_nodes
from dispatch.ir.lowering import is_pointwise

_LARGE, _HIGH_PEAK = 4 << 20, 512 << 20  # bytes; below that peak, the time matters more than the memory
_MOST_OPERATIONS, _COSTLY = 40, 12  # the limit for recomputing one value; the operations that exp and its like count as


def rematerialised(graph: Graph) -> Graph:
    large = {node for node in graph.nodes if node.call and node.layout.nbytes >= _LARGE}
    if sum(node.layout.nbytes for node in large) < _HIGH_PEAK:
        return graph
    last = {x: n for n, node in enumerate(graph.nodes) for _, x, _ in node.uses()}
    last.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
    height, peak = _peak(graph, large, last)
    if height < _HIGH_PEAK:
        return graph
    alive = {node for node in graph.nodes[:peak] if last.get(node, 0) >= peak}
    return _with_copies(graph, peak, _recomputable(graph.nodes[:peak], large, alive, set(graph.outputs)))


def _peak(graph: Graph, large: set[Node], last: dict[Node, int]) -> tuple[int, int]:
    """The most bytes that are alive at once, and before which node."""
    changes = [0] * (len(graph.nodes) + 2)
    for n, node in enumerate(graph.nodes):
        if node in large:
            changes[n + 1] += node.layout.nbytes
            changes[last.get(node, n) + 1] -= node.layout.nbytes
    return max((height, n) for n, height in enumerate(itertools.accumulate(changes)))


def _recomputable(nodes: list[Node], large: set[Node], alive: set[Node], outputs: set[Node]) -> set[Node]:
    """The large nodes that are cheap to recompute from small values, inputs, and large values that stay `alive`."""
    costs: dict[Node, float] = {}  # operations to recompute each large value after the peak, or 0 if it is kept
    for node in nodes:
        if node.call is None or node not in large:
            continue
        cost = math.inf
        if is_pointwise(node.call) and node.call.primitive is not P.matmul and node not in outputs:
            cost = _COSTLY if getattr(node.call.primitive, "costly", False) else 1
            cost += sum(costs.get(x, 0) for x in {x for _, x, _ in node.uses()})
        costs[node] = 0 if cost > _MOST_OPERATIONS and node in alive else cost
    return {node for node, cost in costs.items() if 0 < cost <= _MOST_OPERATIONS}


def _with_copies(graph: Graph, peak: int, dropped: set[Node]) -> Graph:
    new = {node: node for node in graph.nodes if node.call is None}
    nodes, fences, phase = list[Node](), 0, 0

    def emit(node: Node) -> None:
        for _, operand, _ in node.uses():
            if operand not in new:
                emit(operand)
        if node.call is not None:
            new[node] = replace(node, inputs=remapped_inputs(node, new), phase=phase + fences)
        nodes.append(new[node])

    for n, node in enumerate(graph.nodes):
        if n == peak:  # from here on, a reader of a dropped value finds none, and emits a copy
            for forgotten in dropped:
                del new[forgotten]
        fences += any(operand not in new for _, operand, _ in node.uses())
        phase = max(phase, node.phase)
        emit(node)
    return without_dead_nodes(graph.rebuilt(nodes, new))
