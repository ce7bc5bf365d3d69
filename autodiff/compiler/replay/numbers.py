"""The run-time numbers of a plan, and the assumptions about the same settings."""

from __future__ import annotations

from operator import call
from typing import Any

from autodiff.base import trees
from autodiff.compiler.guards import kinds
from autodiff.optim.built_in import Flags
from dispatch.fusion.providers import are_built_in
from dispatch.graph.capture import Capture
from dispatch.plan.binding import BoundPlan


class Numbers:
    """Most come from optimizers' groups. While those compare equal to their copies, no number is worked out again."""

    def __init__(self, capture: Capture, groups: list[dict[str, Any]]) -> None:
        self._assumptions, self._answers = list(capture.assumptions), list(capture.assumptions.values())
        self._draws, self._feeds = list(capture.draws.values()), [feed.reads for feed in capture.feeds.values()]
        self.groups, self._changes = groups, 0
        self.fed: list[dict[str, Any]] | None = None  # the copies
        unguarded = [x for x in self._assumptions if x is not are_built_in]  # the providers have a guard too
        self._depend_on_groups_alone = not self._draws and all(isinstance(x, Flags) for x in unguarded)

    def hold(self) -> bool:
        return list(map(call, self._assumptions)) == self._answers

    def feed(self, bound: BoundPlan) -> None:
        for draws in self._draws:
            draws.key = draws.advance(draws.blocks)
        self.fed = None
        bound.feed([list(map(call, reads)) for reads in self._feeds])
        if self._depend_on_groups_alone and self._is_time_to_copy():
            self.fed = _copies(self.groups)

    def _is_time_to_copy(self) -> bool:
        """Under a schedule a copy would be wasted, so one is made only at every sixteenth change."""
        self._changes += 1
        return self._changes % 16 == 1


def _copies(groups: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """None if a setting can change in place, as an array can, since comparing with a copy would then miss that."""
    settings = [{**group, "params": None} for group in groups]
    values = trees.leaves(settings)
    if not all(map(kinds.is_constant, values)):
        return None
    return [{**copy, "params": group["params"]} for copy, group in zip(trees.filled(settings, values), groups)]
