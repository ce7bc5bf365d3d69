"""Rewrites that keep a graph's results: no copies, no repeats and no dead nodes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dispatch import primitives as P
from dispatch.graph.nodes import Graph, Node, Source, Use, computed


def simplify(graph: Graph) -> Graph:
    return without_dead_nodes(_shared(without_dead_nodes(graph)))


def _kept(node: Node, nodes: list[Node]) -> Node:
    nodes.append(node)
    return node


def rewritten(
    graph: Graph, rewrite: Callable[[Node, list[Node]], Node] = _kept, replacements: dict[Node, Node] | None = None
) -> Graph:
    """Pass each node through `rewrite(node, nodes)`, which returns its replacement and appends what is new."""
    new = dict(replacements or {})
    nodes: list[Node] = []
    for node in graph.nodes:
        changed = any(new[operand] is not operand for _, operand, _ in node.uses())
        inputs = tuple(Use(new[use.node], use.offset) if isinstance(use, Use) else use for use in node.inputs)
        new[node] = rewrite(replace(node, inputs=inputs) if changed else node, nodes)
    return graph.rebuilt(nodes, new)


def is_copy(node: Node) -> bool:
    return (
        node.call is not None
        and node.call.primitive is P.cast
        and node.inputs[0].node.layout.dtype is node.layout.dtype
    )


def _shared(graph: Graph) -> Graph:
    seen: dict[Any, Node] = {}

    def share(node: Node, nodes: list[Node]) -> Node:
        if is_copy(node):
            ((_, original, layout),) = node.uses()
            if layout.contiguous and layout.size == original.layout.size:
                return original
        if node.source in (None, Source.CONSTANT) and (earlier := seen.setdefault(node.key(), node)) is not node:
            return earlier
        nodes.append(node)
        return node

    return rewritten(graph, share)


def without_dead_nodes(graph: Graph) -> Graph:
    """Checks stay although nothing reads them, so that a compiled function raises where the eager one does."""
    live = {*graph.outputs, *graph.arguments, *graph.state, *graph.feeds}
    for node in reversed(graph.nodes):
        if node in live or (node.call and node.call.primitive.raises):
            live.add(node)
            live.update(operand for _, operand, _ in node.uses())
    return graph.rebuilt([node for node in graph.nodes if node in live], {})


def with_own_outputs(graph: Graph, has_no_kernel: Callable[[P.Call], bool] = lambda call: False) -> Graph:
    """Copy outputs as needed, so that each is computed by a kernel of this graph and goes to one place."""
    nodes, taken = list(graph.nodes), set()

    def own(node: Node) -> Node:
        if node in taken or node.call is None or has_no_kernel(node.call):
            node = computed(P.cast.check((node.layout,), (node.layout.dtype,)), [Use(node)], node.line)
            nodes.append(node)
        taken.add(node)
        return node

    updates = {old: own(value) for old, value in graph.updates.items() if value is not old}
    return replace(
        graph, nodes=nodes, updates=updates, kept=[*map(own, graph.kept)], results=[*map(own, graph.results)]
    )
