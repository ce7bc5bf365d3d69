"""Works out one node of a graph that is still being recorded, one primitive at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dispatch import execute
from dispatch.graph.nodes import Node, Use


def evaluate(wanted: Node, known: dict[Node, Any], read_input: Callable[[Node], Any]) -> None:
    """Add to `known` the buffer of a node, and of all that it needs. Inputs are read anew, since a feed grows."""

    def place(x: Use) -> tuple[Any, int]:
        return known[x.node] if x.node.call else read_input(x.node), x.offset

    unvisited = [wanted]
    while unvisited:
        node = unvisited[-1]
        if missing := [x for _, x, _ in node.uses() if x.call and x not in known]:
            unvisited += missing
            continue
        unvisited.pop()
        if node.call and node not in known:
            known[node] = execute.launch_node(node.call, [place(x) if isinstance(x, Use) else x for x in node.inputs])
