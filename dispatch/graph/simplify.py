"""Rewrites that keep a graph's results: copy propagation, and the elimination of common subexpressions and dead code.

Each is one pass in topological order through `rewritten`. None reassociates arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dispatch import primitives as P
from dispatch.graph.nodes import Graph, Node, Source, Use, computed, remapped_inputs
from dispatch.layout import Layout, layout_of


def simplify(graph: Graph) -> Graph:
    return without_dead_nodes(_shared(_unstacked(without_dead_nodes(graph))))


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
        new[node] = rewrite(replace(node, inputs=remapped_inputs(node, new)) if changed else node, nodes)
    return graph.rebuilt(nodes, new)


def is_copy(node: Node) -> bool:
    return (
        node.call is not None
        and node.call.primitive is P.cast
        and node.inputs[0].node.layout.dtype is node.layout.dtype
    )


def _unstacked(graph: Graph) -> Graph:
    """Redirect a read of one part of `stack(tensors, -1)` to the original tensor, so the stack does not stop fusion."""

    def bypass(node: Node, nodes: list[Node]) -> Node:
        if (call := node.call) and (isinstance(call.primitive, P.Elementwise) or call.primitive in (P.cast, P.concat)):
            inputs, operands = list(node.inputs), list(call.operands)
            for position, _, layout in node.uses():
                if found := _stacked_part(inputs[position], layout, nodes):
                    inputs[position], operands[position] = found
            if operands != list(call.operands) or inputs != list(node.inputs):
                node = replace(node, call=replace(call, operands=tuple(operands), launch=None), inputs=tuple(inputs))
        return _kept(node, nodes)

    return rewritten(graph, bypass) if any(map(_is_stack, graph.nodes)) else graph


def _is_stack(node: Node) -> bool:
    if node.call is None or node.call.primitive is not P.concat or node.call.attrs != (node.layout.ndim - 1,):
        return False
    return len(node.inputs) > 1 and all(x.shape[-1] == 1 and x.dtype is node.layout.dtype for _, _, x in node.uses())


def _stacked_part(use: Use, layout: Layout, nodes: list[Node]) -> tuple[Use, Layout] | None:
    """A view of a stack as a view of one stacked tensor, or None unless all its elements lie in that tensor."""
    stack, count = use.node, len(use.node.inputs)
    if not (layout.size and _is_stack(stack)) or any(n > 1 and s % count for n, s in zip(layout.shape, layout.strides)):
        return None
    start, position = divmod(use.offset, count)
    part, shown = stack.inputs[position], stack.call.layout(position)  # type: ignore[union-attr]
    if not shown.contiguous:
        part = Use(_kept(computed(P.cast.check((shown,), (shown.dtype,)), [part], stack.line), nodes))
    strides = tuple(stride // count for stride in layout.strides)
    return Use(part.node, part.offset + start), layout_of(layout.shape, layout.dtype, layout.device, strides)


def _shared(graph: Graph) -> Graph:
    seen: dict[Any, Node] = {}

    def share(node: Node, nodes: list[Node]) -> Node:
        if is_copy(node):
            ((_, original, layout),) = node.uses()
            if layout.contiguous and layout.size == original.layout.size:
                return original
        if node.source not in (None, Source.CONSTANT):
            return _kept(node, nodes)
        first = seen.setdefault((node.key(), node.phase if node.call else 0), node)
        return _kept(node, nodes) if first is node else first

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
