"""Builds a graph into something that runs."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from dispatch.errors import KernelError
from dispatch.fusion.providers import providers
from dispatch.graph.nodes import Graph
from dispatch.plan.plan import Plan
from dispatch.plan.replay import Replay, announced, bind
from dispatch.tensor import Storage

_MOST_PLANS = 16


class Turn:
    """The lock under which calls share a plan's memory. A forked child gets a new one, as its holder is gone."""

    _all: weakref.WeakSet[Turn] = weakref.WeakSet()

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._all.add(self)

    @classmethod
    def renew_all(cls) -> None:
        for turn in cls._all:
            turn.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Turn.renew_all)


def built(graph: Graph, state: Sequence[Any], tf32: bool, plan: Plan | None = None) -> Replay:
    """If a generated kernel does not build, the graph's primitives run one by one instead."""
    try:
        with announced(graph):
            return bind(plan or Plan(graph, providers(), tf32=tf32), state)
    except KernelError as error:
        return unfused(graph, state, error)


def unfused(graph: Graph, state: Sequence[Any], error: KernelError) -> Replay:
    warnings.warn(f"A compiled function will run unfused, and more slowly, since {error}", stacklevel=1)
    return bind(Plan(graph, (), generate=False), state)


class Replays:
    """One function's replays. Often a guard fails and the graph is the same, or differs only in its state."""

    def __init__(self) -> None:
        self._plans: dict[Any, Plan] = {}  # the latest few, since a plan holds no tensor
        self._bound: weakref.WeakValueDictionary[Any, Replay] = weakref.WeakValueDictionary()

    def get(self, graph: Graph, identity: Any, tf32: bool, state: Sequence[Storage]) -> tuple[Replay, bool]:
        """A replay, and whether it took a new plan. `identity` is equal only for graphs that share one."""
        plan = self._plans.pop(identity, None)
        replay = self._bound.get((plan, *state))
        if replay is None:
            replay = built(graph, [storage.buffer for storage in state], tf32, plan)
            self._bound[replay.plan, *state] = replay
        self._plans[identity] = replay.plan
        if len(self._plans) > _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        return replay, plan is None
