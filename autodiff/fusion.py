"""The providers that decide what shares a kernel, and tools for writing one that replaces a pattern."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.errors import ArgumentError
from dispatch.fusion.providers import Provider, providers, register, remove
from dispatch.graph.capture import Capture
from dispatch.graph.nodes import Graph, Node, Source
from dispatch.graph.simplify import rewritten, simplify

__all__ = ["Graph", "Node", "Provider", "operands", "providers", "register", "remove", "replace_nodes"]

Match = tuple[Callable[..., Tensor], Sequence[Node]]


def operands(node: Node) -> list[Node | None]:
    """For each operand, the node that it is; None for a number, or for a view in another shape or order."""
    whole = {n: x for n, x, view in node.uses() if view.contiguous and view.shape == x.layout.shape}
    return [whole.get(position) for position in range(len(node.inputs))]


def replace_nodes(graph: Graph, match: Callable[[Node], Match | None]) -> Graph:
    """Where `match(node)` gives a function and its input nodes, replace the node with that function of them."""

    def rewrite(node: Node, nodes: list[Node]) -> Node:
        if (found := match(node) if node.call else None) is None:
            nodes.append(node)
            return node
        function, inputs = found
        capture = Capture()
        with execute.capturing(capture), no_grad():
            result = execute.copy(function(*[capture.argument(x.layout) for x in inputs]))
        if (result.shape, result.dtype, result.device) != (node.layout.shape, node.layout.dtype, node.layout.device):
            raise ArgumentError(f"a provider would replace {node.name}, a {node.layout}, with a {result.layout}")
        inner = capture.graph([capture.contents(result.storage)])
        if inner.state or inner.feeds or inner.updates:
            raise ArgumentError(f"a provider's replacement for {node.name} may only compute from the nodes it is given")
        computed = Graph([x for x in inner.nodes if x.source is not Source.ARGUMENT], results=inner.results)
        inner = rewritten(computed, replacements=dict(zip(inner.arguments, inputs)))
        nodes.extend(inner.nodes)
        return inner.results[0]

    return simplify(rewritten(graph, rewrite))
