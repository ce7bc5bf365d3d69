"""The run-time numbers of a plan, and the assumptions about the same settings."""

from __future__ import annotations

from itertools import chain
from operator import call, is_
from typing import Any

from autodiff.compiler.guards import kinds
from autodiff.optim.built_in import Flags
from autodiff.optim.optimizer import Optimizer
from dispatch.fusion.providers import are_built_in
from dispatch.graph.capture import Capture
from dispatch.plan.binding import BoundPlan


class Numbers:
    """Most numbers come from optimizers' groups. While the groups hold the same objects, none is worked out again."""

    def __init__(self, capture: Capture, optimizers: list[Optimizer]) -> None:
        self._assumptions, self._answers = list(capture.assumptions), list(capture.assumptions.values())
        self._draws, self._feeds = list(capture.draws.values()), [feed.reads for feed in capture.feeds.values()]
        self.optimizers, self._changes = optimizers, 0
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._settings = [*self._groups, *(x.values() for x in self._groups), [object()]]  # the last marks the end
        self._fed: list[Any] | None = None
        unguarded = [x for x in self._assumptions if x is not are_built_in]  # the providers have a guard too
        self._depend_on_groups_alone = not self._draws and all(isinstance(x, Flags) for x in unguarded)

    def are_fed(self) -> bool:
        return self._fed is not None and all(map(is_, chain(*self._settings), self._fed))

    def hold(self) -> bool:
        return list(map(call, self._assumptions)) == self._answers

    def feed(self, bound: BoundPlan) -> None:
        for draws in self._draws:
            draws.key = draws.advance(draws.blocks)
        self._fed, self._changes = None, self._changes + 1
        bound.feed([list(map(call, reads)) for reads in self._feeds])
        # A scheduler changes the settings at each step, so they are remembered only at every sixteenth change.
        if self._depend_on_groups_alone and self._changes % 16 == 1 and all(map(_is_immutable, self._groups)):
            self._fed = list(chain(*self._settings))


def _is_immutable(group: dict[str, Any]) -> bool:
    settings = [x if type(x) is tuple else (x,) for name, x in group.items() if name != "params"]
    return all(map(kinds.is_constant, chain(*settings)))
