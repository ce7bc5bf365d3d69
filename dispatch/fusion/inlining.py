"""Producer-consumer fusion: whether a pointwise node is stored, or recomputed inside each kernel that reads it.

A backward pass over the graph finds the nodes that must be stored, and how many elements of each are read in all. A
forward pass then inlines a node if each of its elements is read at most once, or if it is cheap enough to repeat. A
matmul reads each element many times, so only what amounts to addressing is inlined into its operands.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from dispatch import primitives as P
from dispatch.graph.nodes import Graph, Node
from dispatch.graph.simplify import is_copy
from dispatch.ir.kernel import Target
from dispatch.ir.lowering import is_pointwise
from dispatch.ir.programs.program import Program
from dispatch.layout import Layout, collapse
from dispatch.primitives.routines import Routine
from dispatch.primitives.templates import Template, attention, attention_gradient

_CHEAP = 8  # operations that are worth repeating to save a pass over memory
_COSTLY = 12  # what exp and its like count as
_LONGEST = 80  # bounds the size of an expression, and the depth to which lowering recurses
_BROADCAST = 16  # a node that is read this many times over is computed once


class _Cost(NamedTuple):
    operations: int
    reads: frozenset[Node]
    depth: int = 0  # of the expression; unlike `operations`, it counts copies


def choose_inlined(graph: Graph, targets: dict[Node, Target]) -> set[Node]:
    stored, factors, demand = _requirements(graph, targets)
    crossing = {operand for node in graph.nodes for _, operand, _ in node.uses() if operand.phase < node.phase}
    costs: dict[Node, _Cost] = {}  # of the inlined nodes
    for node in graph.nodes:
        if node.call is None or node in stored or not is_pointwise(node.call):
            continue
        cost, size = _cost(node, costs), node.layout.size
        large_reads = sum(2 * read.layout.size > size for read in cost.reads)
        if node in factors:
            inline = True
        elif node in crossing and large_reads > 1:  # inlining would keep several large inputs alive into a later phase
            inline = False
        elif demand[node] <= size:
            inline = cost.operations <= _LONGEST
        elif demand[node] >= _BROADCAST * size and cost.reads:
            inline = cost.operations == 0
        else:
            inline = cost.operations <= _CHEAP and large_reads <= 1
        if inline and cost.depth <= _LONGEST:
            costs[node] = cost
    return set(costs)


def _cost(node: Node, costs: dict[Node, _Cost]) -> _Cost:
    assert node.call is not None
    costly = node.call.primitive is P.gather or getattr(node.call.primitive, "costly", False)
    operations = 0 if is_copy(node) else _COSTLY if costly else 1
    reads, depth = frozenset[Node](), 0
    for (operand, _), (position, layout) in {(x, view): (n, view) for n, x, view in node.uses()}.items():
        cost = costs.get(operand, _Cost(0, frozenset((operand,))))
        repeats = max(_elements_read(node, position, layout) // max(node.layout.size, 1), 1)
        operations += repeats * cost.operations + repeats - 1
        reads, depth = reads | cost.reads, max(depth, cost.depth)
    return _Cost(operations, reads, depth + 1)


def _elements_read(node: Node, position: int, layout: Layout) -> int:
    assert node.call is not None
    primitive = node.call.primitive
    if primitive is P.matmul:
        return node.layout.size * layout.shape[-1 - position]
    if primitive in (P.scatter, P.scatter_add) and position and is_pointwise(node.call):
        return node.layout.size * layout.shape[node.call.attrs[0]]
    if primitive is P.random_bits:
        return node.layout.size * _BROADCAST  # so the counter is stored, and all draws of one size share a kernel
    one_each = isinstance(primitive, P.Elementwise) or primitive in (P.gather, P.window)
    return node.layout.size if one_each else layout.size


def _interleaves(copy: Node) -> bool:
    """Whether copies gather very short runs, as pooling's gradient does. A CPU could not vectorise its readers."""
    while is_copy(copy):
        ((_, copy, layout),) = copy.uses()
        runs = collapse(layout.shape, layout.strides)
        if len(runs) > 1 and runs[-1][0] <= 4 and layout.size > 1024:
            return True
    return False


def _is_addressing(node: Node, target: Target) -> bool:
    """Whether a matmul should fuse a node into its loads, which read each element many times.

    Fused padding costs a GPU one comparison, but stops a CPU from loading vectors. A copy of another matmul's result
    is better stored, since a generated matmul writes in any order at no cost.
    """
    if node.call is not None and node.call.primitive is P.window:
        return node.call.attrs[1]  # storing a sparse window would also copy the gaps between its rows
    return node.inputs[0].node.name != "matmul" if is_copy(node) else node.name == "pad" and target.gpu


def _needs_memory(node: Node, operand: Node) -> bool:
    """Whether a node reads an operand in a way that folds badly into an expression."""
    primitive = node.call and node.call.primitive
    scattered = primitive in (P.argsort, P.transfer) or isinstance(primitive, Program | Routine | Template)
    return scattered or (primitive is P.pad and operand.layout.size > 1 and is_copy(operand))


def _requirements(graph: Graph, targets: dict[Node, Target]) -> tuple[set[Node], set[Node], Counter[Node]]:
    """The nodes that must be stored, those that matmuls load, and how many elements are read from each in all."""
    stored, factors, computed_on = set(graph.outputs), set[Node](), set[Node]()
    demand: Counter[Node] = Counter()
    attended = set[Node]()  # copies inlined into attention's loads, such as grouped-query attention's repeated heads
    for node in reversed(graph.nodes):
        if node.call is None:
            continue
        if node in factors:
            must_store = not _is_addressing(node, targets[node])
        else:
            must_store = not targets[node].gpu and node in computed_on and _interleaves(node)
        if must_store:
            stored.add(node)
        multiplies = node.call.primitive is P.matmul and not is_pointwise(node.call)
        reads = {(operand, node.inputs[n].offset, layout): n for n, operand, layout in node.uses()}
        for (operand, _, layout), position in reads.items():
            demand[operand] += _elements_read(node, position, layout)
            if not is_copy(node):
                computed_on.add(operand)
            if multiplies or (node in factors and node not in stored):
                factors.add(operand)
            if is_copy(operand) and (node in attended or node.call.primitive in (attention, attention_gradient)):
                attended.add(operand)
            elif node in attended or _needs_memory(node, operand):
                stored.add(operand)
    return stored, factors, demand
