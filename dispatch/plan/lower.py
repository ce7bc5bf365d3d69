"""Gives each stored node its kernels, with the inlined nodes written into them.

Lowering is on demand. A stored node asks its operands for the element at an address. A stored operand answers with a
load, and an inlined one with its own expression at that address, which asks its operands in turn. That is all of
producer fusion: an inlined node never has a buffer.
"""

from __future__ import annotations

from collections.abc import Iterator

from dispatch import primitives as P
from dispatch.devices import Device
from dispatch.fusion.tasks import EagerCall, Task, runs_eagerly
from dispatch.graph.nodes import Graph, Node, Use
from dispatch.ir import index as ix
from dispatch.ir import lowering, values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import Target

_FIXED = lowering.Sizes()
_OWN_BUFFERS = 4  # buffers beyond a kernel's inputs: its result, and a sorted scatter's three temporaries


def within_limits(graph: Graph, inlined: set[Node], targets: dict[Node, Target]) -> set[Node]:
    """The subset of `inlined` that can stay inlined without any kernel taking more buffers than its device allows."""
    while excess := _excess(graph, inlined, targets):  # repeat, since a newly stored node is a buffer for other readers
        inlined = inlined - excess
    return inlined


def _excess(graph: Graph, inlined: set[Node], targets: dict[Node, Target]) -> set[Node]:
    """The inlined nodes to store. Where a node reads too many buffers, the operands that read the most are stored."""
    reads: dict[Node, set[Node]] = {}  # the stored nodes behind each inlined one
    excess = set()
    for node in graph.nodes:
        if node.call is None or node.call.primitive is P.concat:  # whose pieces each have a kernel
            continue
        behind = {operand: reads.get(operand, {operand}) for _, operand, _ in node.uses()}
        while len(found := set().union(*behind.values())) + _OWN_BUFFERS > targets[node].most_buffers:
            widest = max(behind, key=lambda operand: len(behind[operand]))
            if len(behind[widest]) == 1:
                break
            behind[widest] = reads[widest] = {widest}
            excess.add(widest)
        if node in inlined:
            reads[node] = found
    return excess


class Lowerer:
    def __init__(self, graph: Graph, inlined: set[Node], targets: dict[Device, Target], tf32: bool) -> None:
        self.graph, self.inlined, self.targets, self.tf32 = graph, inlined, targets, tf32
        self.buffers = {
            node: Buffer(node.layout.dtype, node.layout.size) for node in graph.nodes if node not in inlined
        }
        self._elements: dict[tuple[Node, Expr, Expr], Expr] = {}

    def tasks(self) -> Iterator[Task]:
        phase = 0
        for position, node in enumerate(self.graph.nodes):
            phase = max(phase, node.phase)  # a node made by a rewrite takes the phase of the nodes before it
            if node.call is None or node in self.inlined:
                continue
            out, device = self.buffers[node], node.layout.device
            if runs_eagerly(node.call, self.targets[device]):
                reads, offsets = [self.buffers[use.node] for use in node.inputs], [use.offset for use in node.inputs]
                yield Task(EagerCall(node.call, reads, offsets, out), device, [node], position, phase)
            elif lowering.has_work(node.call):
                self._elements.clear()
                kernels = lowering.kernels(self._site(node, values.TRUE), out, self.targets[device].gpu)
                nodes = [*dict.fromkeys(inner for inner, _, _ in self._elements), node]
                for kernel in kernels:
                    yield Task(kernel, device, nodes if len(kernels) == 1 else [node], position, phase)

    def _site(self, node: Node, mask: Expr) -> lowering.Site:
        assert node.call is not None
        sources = [
            self._fetcher(use) if isinstance(use, Use) else values.const(use, dtype)
            for use, dtype in zip(node.inputs, node.call.dtypes)
        ]
        return lowering.Site(node.call, sources, _FIXED, mask, self.tf32)

    def _fetcher(self, use: Use) -> lowering.Fetch:
        node, offset = use

        def fetch(address: Expr, mask: Expr) -> Expr:
            key = (node, ix.add(address, offset) if offset else address, mask)
            if node.layout.size == 0:
                return values.const(0, node.layout.dtype)
            if node not in self.inlined:
                return values.load(self.buffers[node], *key[1:])
            if key not in self._elements:
                self._elements[key] = lowering.element(self._site(node, mask), key[1])
            return self._elements[key]

        return fetch
