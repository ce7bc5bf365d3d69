"""Turns a long sum of matmuls into one matmul of concatenated operands.

That is the gradient of a weight that a loop uses at every step. As one matmul it does the same arithmetic
without a pass over the weight's gradient, or a launch, for each step.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from dispatch import primitives as P
from dispatch.graph.nodes import Graph, Node, Use, computed
from dispatch.graph.simplify import rewritten, without_dead_nodes
from dispatch.layout import Layout, layout_of

_FEWEST = 4
_DEEP = 512  # a matmul with a longer inner dimension already outweighs the pass over its result


class _Term(NamedTuple):
    matmul: Node
    transposed: bool


def _transposed(layout: Layout) -> Layout:
    return layout_of(layout.shape[::-1], layout.dtype, layout.device, layout.strides[::-1])


def join_summed_matmuls(graph: Graph) -> Graph:
    sums = {node: terms for node, terms in _find_sums(graph).items() if len(terms) >= _FEWEST}
    if not sums:
        return graph
    originals, new = iter(graph.nodes), dict[Node, Node]()

    def join(node: Node, nodes: list[Node]) -> Node:
        original = next(originals)
        if original in sums:
            node = _one_matmul([_Term(new[matmul], flag) for matmul, flag in sums[original]], node.line, nodes)
        nodes.append(new.setdefault(original, node))
        return node

    return without_dead_nodes(rewritten(graph, join))


def _find_sums(graph: Graph) -> dict[Node, list[_Term]]:
    """Each node that is a sum of matmuls which nothing else reads."""
    readers = Counter([operand for node in graph.nodes for _, operand, _ in node.uses()] + graph.outputs)
    sums: dict[Node, list[_Term]] = {}

    def is_term(operand: Node, total: Node) -> bool:
        return operand in sums and readers[operand] == 1 and operand.phase == total.phase

    for node in graph.nodes:
        primitive, uses = node.call and node.call.primitive, list(node.uses())
        if node.layout.ndim != 2 or node.layout.dtype.computed is not node.layout.dtype:
            continue
        if primitive is P.matmul and uses[0][2].shape[-1] < _DEEP:
            sums[node] = [_Term(node, False)]
        elif primitive is P.add and len(uses) == 2 and all(is_term(x, node) for _, x, _ in uses):
            whole = all((view.shape, view.dtype) == (node.layout.shape, node.layout.dtype) for _, _, view in uses)
            if whole and all(view is x.layout or view is _transposed(x.layout) for _, x, view in uses):
                first, second = (
                    sums.pop(x) if view is x.layout else [_Term(p, not flag) for p, flag in sums.pop(x)]
                    for _, x, view in uses
                )
                first.extend(second)
                sums[node] = first
    return sums


def _one_matmul(terms: list[_Term], line: str, nodes: list[Node]) -> Node:
    """Both sides are stacked along rows of the shared dimension, so that each step stores one contiguous block."""
    sides: list[list[tuple[Use, Layout]]] = [[], []]
    for matmul, transposed in terms:
        (_, _, left), (_, _, right) = matmul.uses()
        sides[transposed].append((matmul.inputs[0], _transposed(left)))
        sides[not transposed].append((matmul.inputs[1], right))
    left_stack, right_stack = (
        computed(P.concat.check(tuple(layout for _, layout in side), (0,)), [use for use, _ in side], line)
        for side in sides
    )
    nodes += [left_stack, right_stack]
    call = P.matmul.check((_transposed(left_stack.layout), right_stack.layout), ())
    return computed(call, [Use(left_stack), Use(right_stack)], line)
