"""Draws a graph as SVG, in layers from its inputs down to its results."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from html import escape
from statistics import fmean

from dispatch.graph.nodes import Graph, Node

MOST_NODES = 400
_BOX_HEIGHT, _LAYER_HEIGHT, _GAP, _LETTER_WIDTH, _SWEEPS = 36, 66, 14, 6.8, 4
_COLOURS = {"argument": "#cfe3fa", "state": "#fde6b8", "constant": "#e6e6e6", "feed": "#e6e6e6", "output": "#cdeccf"}


class DrawnGraph(Graph):
    """A graph that prints as text, and that a notebook draws."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_svg_(self) -> str | None:
        """None, so that a notebook shows the text, if a picture would be too large to read."""
        return svg(self) if len(self.nodes) <= MOST_NODES else None


@dataclass(eq=False)
class _Box:
    """A node's box or, if `lines` is empty, a dummy node where a long edge crosses a layer."""

    lines: tuple[str, ...] = ()
    colour: str = "#ffffff"
    tip: str = ""
    layer: int = 0
    x: float = 0.0
    above: list[_Box] = field(default_factory=list)
    below: list[_Box] = field(default_factory=list)

    @property
    def width(self) -> float:
        return max(map(len, self.lines)) * _LETTER_WIDTH + _GAP if self.lines else 0

    @property
    def top(self) -> int:
        return _GAP + self.layer * _LAYER_HEIGHT


def svg(graph: Graph) -> str:
    layers = _layers(_boxes(graph))
    for _ in range(_SWEEPS):
        for layer in layers:
            _place(layer, [box.above for box in layer])
        for layer in reversed(layers):
            _place(layer, [box.below + box.above for box in layer])
    boxes = list(itertools.chain(*layers))
    left = min((box.x - box.width / 2 for box in boxes), default=0) - _GAP
    width = max((box.x + box.width / 2 for box in boxes), default=0) + _GAP - left
    height = len(layers) * _LAYER_HEIGHT
    edges = " ".join(_edge(source, box) for box in boxes for source in box.above)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        f'viewBox="{left:.0f} 0 {width:.0f} {height}" font-family="monospace" font-size="11" text-anchor="middle">'
        f'<rect x="{left:.0f}" width="{width:.0f}" height="{height}" fill="#ffffff"/>'
        f'<path d="{edges}" fill="none" stroke="#777777"/>{"".join(_drawn(box) for box in boxes if box.lines)}</svg>'
    )


def _boxes(graph: Graph) -> list[_Box]:
    """A box for each node and output, in topological order."""
    boxes: dict[Node, _Box] = {}
    for number, (node, text) in enumerate(zip(graph.nodes, str(graph).splitlines())):
        above = list(dict.fromkeys(boxes[operand] for _, operand, _ in node.uses()))
        colour = _COLOURS[node.source] if node.source else "#ffffff"
        boxes[node] = _Box((f"%{number} {node.name}", str(node.layout)), colour, text, above=above)
    ends = [("return", node) for node in graph.results] + [("gradient", node) for node in graph.kept]
    ends += [(f"update %{graph.nodes.index(old)}", new) for old, new in graph.updates.items()]
    return [*boxes.values(), *(_Box((role,), _COLOURS["output"], role, above=[boxes[node]]) for role, node in ends)]


def _layers(boxes: list[_Box]) -> list[list[_Box]]:
    """Give each box a layer, and lead the edges that skip layers through points, so that they pass between boxes."""
    first_reader: dict[_Box, int] = {}
    for box in boxes:
        box.layer = max((source.layer + 1 for source in box.above), default=0)
    for box in reversed(boxes):  # each goes just above its first reader, which keeps a parameter near its use
        box.layer = first_reader.get(box, box.layer + 1) - 1
        first_reader.update((source, min(first_reader.get(source, box.layer), box.layer)) for source in box.above)
    layers: list[list[_Box]] = [[] for _ in range(max((box.layer + 1 for box in boxes), default=0))]
    trails = {box: [box] for box in boxes}  # shared by all the edges from one box
    for box in boxes:
        layers[box.layer].append(box)
        for source in box.above:
            trail = trails[source]
            while trail[-1].layer < box.layer - 1:
                trail.append(_Box(layer=trail[-1].layer + 1, above=[trail[-1]]))
                layers[trail[-1].layer].append(trail[-1])
        box.above = [trails[source][box.layer - 1 - source.layer] for source in box.above]
    for box in itertools.chain(*layers):
        for source in box.above:
            source.below.append(box)
    return layers


def _place(layer: list[_Box], neighbours: list[list[_Box]]) -> None:
    """Put each box as near to the middle of its neighbours as the others allow."""
    wanted = {box: fmean(other.x for other in near) if near else box.x for box, near in zip(layer, neighbours)}
    layer.sort(key=wanted.__getitem__)
    edge = -float("inf")
    for box in layer:
        box.x = max(wanted[box], edge + box.width / 2)
        edge = box.x + box.width / 2 + _GAP
    pushed = fmean(box.x - wanted[box] for box in layer)
    for box in layer:
        box.x -= pushed


def _edge(source: _Box, box: _Box) -> str:
    start, end = source.top + _BOX_HEIGHT, box.top
    middle, onward = (start + end) // 2, "" if box.lines else f"v{_BOX_HEIGHT}"
    return f"M{source.x:.0f} {start}C{source.x:.0f} {middle} {box.x:.0f} {middle} {box.x:.0f} {end}{onward}"


def _drawn(box: _Box) -> str:
    first = box.top + 29 - 7 * len(box.lines)
    texts = [f'<text x="{box.x:.0f}" y="{first + 14 * n}">{escape(line)}</text>' for n, line in enumerate(box.lines)]
    return (
        f'<g><title>{escape(box.tip)}</title><rect x="{box.x - box.width / 2:.0f}" y="{box.top}" '
        f'width="{box.width:.0f}" height="{_BOX_HEIGHT}" rx="5" fill="{box.colour}" stroke="#555555"/>'
        f"{''.join(texts)}</g>"
    )
