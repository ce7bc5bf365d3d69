"""What a plan's file holds, as objects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from autodiff.plans.settings import SavedSettings
from dispatch.graph.nodes import Graph
from dispatch.layout import Layout
from dispatch.tensor import Storage

FORMAT = 1
VERSION_KEY, PLAN_KEY = "autodiff.plan.format", "autodiff.plan"
SEED, COUNTER = "seed", "counter"  # in a feed, these stand for the default generator's seed and counter at each call


class Slot:
    """A tensor that is passed or returned. `position` counts the graph's arguments, then its results and its state."""

    __slots__ = ("layout", "offset", "position")

    def __init__(self, position: int, layout: Layout, offset: int = 0) -> None:
        self.position, self.layout, self.offset = position, layout, offset


@dataclass
class Contents:
    """A function that needs no Python. `args`, `kwargs` and `result` are containers of slots and plain values."""

    graph: Graph  # before any provider has rewritten it
    state: dict[str, Storage]  # in the order of `graph.state`
    feeds: list[list[Any]]
    row_major: list[int]  # the arguments whose strides decide what is read or written, which must be contiguous
    random_blocks: int  # how far a call advances the generator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    settings: SavedSettings  # how the numbers in `feeds` follow from the optimizers' settings
