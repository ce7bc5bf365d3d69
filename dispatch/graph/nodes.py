"""A captured function. Each node is the immutable contents of one storage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from dispatch.layout import Layout
from dispatch.primitives import Call


class Source(StrEnum):
    """Where a node that is not computed comes from."""

    ARGUMENT = "argument"  # a different buffer at each call
    STATE = "state"  # a buffer that existed before, such as a parameter's
    CONSTANT = "constant"
    FEED = "feed"  # numbers that the host reads at each call


@dataclass(eq=False, slots=True)
class Node:
    layout: Layout
    call: Call | None = None
    inputs: tuple[Any, ...] = ()  # a `Use` or a number for each operand; the call holds their layouts
    source: Source | None = None
    data: Any = None  # a constant's array
    line: str = ""  # the user's file and line
    phase: int = 0  # how many fences come before it; see `Capture.fence`

    @property
    def name(self) -> str:
        return self.call.primitive.name if self.call else str(self.source)

    def uses(self) -> Iterator[tuple[int, Node, Layout]]:
        """The position, the node and the layout of each tensor operand."""
        for position, use in enumerate(self.inputs):
            if isinstance(use, Use):
                yield position, use.node, self.call.operands[position]  # type: ignore[union-attr, misc]

    def key(self, rename: Any = lambda node: node) -> tuple[Any, ...]:
        """Equal for two nodes that apply the same operation to the same operands."""
        facts = (self.layout.shape, self.layout.dtype, self.layout.device)
        if self.call is None:
            return (self.source, *facts, None if self.data is None else self.data.tobytes())
        operands = [
            (rename(use.node), use.offset, layout.shape, layout.strides) if isinstance(use, Use) else repr(use)  # type: ignore[union-attr]
            for use, layout in zip(self.inputs, self.call.operands)
        ]
        return (self.call.primitive, self.call.attrs, *facts, *operands)


class Use(NamedTuple):
    """An operand: a view of a node's contents that starts at `offset`."""

    node: Node
    offset: int = 0


def remapped_inputs(node: Node, new: Mapping[Node, Node]) -> tuple[Any, ...]:
    """The node's inputs, with each operand's node replaced by the `new` one."""
    return tuple(Use(new[x.node], x.offset) if isinstance(x, Use) else x for x in node.inputs)


def computed(call: Call, inputs: Any, line: str = "") -> Node:
    return Node(call.result, call, tuple(inputs), line=line)


@dataclass
class Graph:
    """Nodes in an order that they can run in, and what becomes of them."""

    nodes: list[Node]
    arguments: list[Node] = field(default_factory=list)
    state: list[Node] = field(default_factory=list)
    feeds: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)  # each goes to a new buffer at each call
    kept: list[Node] = field(default_factory=list)  # each goes to a buffer that the next call overwrites
    updates: dict[Node, Node] = field(default_factory=dict)  # an argument or state, and its new contents

    @property
    def outputs(self) -> list[Node]:
        return [*self.results, *self.kept, *self.updates.values()]

    def rebuilt(self, nodes: list[Node], new: dict[Node, Node]) -> Graph:
        """The same function from other nodes. `new` maps each output that was replaced."""
        results, kept = ([new.get(node, node) for node in group] for group in (self.results, self.kept))
        updates = {old: new.get(value, value) for old, value in self.updates.items()}
        return Graph(nodes, self.arguments, self.state, self.feeds, results, kept, updates)

    def fingerprint(self) -> list[Any]:
        """Equal for two graphs that compute the same. It starts with an entry for each node."""
        number = {node: n for n, node in enumerate(self.nodes)}
        roles = (self.arguments, self.state, self.feeds, self.results, self.kept, self.updates, self.updates.values())
        return [node.key(number.get) for node in self.nodes] + [[number[node] for node in role] for role in roles]

    def __str__(self) -> str:
        names = {node: f"%{n}" for n, node in enumerate(self.nodes)}
        lines = [f"{names[node]} = {_describe(node, names)}" for node in self.nodes]
        lines += [f"update {names[old]} to {names[value]}" for old, value in self.updates.items()]
        lines += [f"keep {names[node]}" for node in self.kept]
        return "\n".join([*lines, f"return {', '.join(names[node] for node in self.results)}"])


def _describe(node: Node, names: dict[Node, str]) -> str:
    if node.call is None:
        shown = f" {np.array2string(node.data, threshold=6)}" if node.data is not None and node.data.ndim < 2 else ""
        return f"{node.source}{shown}: {node.layout} on {node.layout.device}"
    operands = [repr(use) for use in node.inputs]
    for position, operand, layout in node.uses():
        plain = layout.contiguous and layout.shape == operand.layout.shape
        operands[position] = names[operand] + ("" if plain else f" as {list(layout.shape)}")
    attrs = [f"{name}={value}" for name, value in zip(node.call.primitive.attrs, node.call.attrs)]
    return f"{node.name}({', '.join(operands + attrs)}): {node.layout}"
