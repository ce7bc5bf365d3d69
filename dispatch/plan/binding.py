"""Builds graphs into things that run, and falls back to their primitives if a kernel fails."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from dispatch import settings
from dispatch.errors import KernelError
from dispatch.fusion.providers import providers
from dispatch.graph.nodes import Graph
from dispatch.plan.plan import Plan
from dispatch.plan.replay import Replay, Scratch, announced, bind
from dispatch.tensor import Storage

_MOST_PLANS = 16


class ForkSafeLock:
    """The lock under which calls share a plan's memory. A fork renews it, as the child lacks the holding thread."""

    _all: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._all.add(self)

    @classmethod
    def renew_all(cls) -> None:
        for mutex in cls._all:
            mutex.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ForkSafeLock.renew_all)


def built(graph: Graph, state: Sequence[Any], plan: Plan | None = None, scratch: Scratch | None = None) -> Replay:
    """If a generated kernel does not build, the graph's primitives run one by one instead."""
    try:
        with announced(graph):
            return bind(plan or Plan(graph, providers(), tf32=settings.allows_tf32()), state, scratch)
    except KernelError as error:
        return _unfused(graph, state, error)


def _unfused(graph: Graph, state: Sequence[Any], error: KernelError) -> Replay:
    warnings.warn(f"A compiled function will run unfused, and more slowly, since {error}", stacklevel=1)
    return bind(Plan(graph, (), generate=False), state)


class BoundPlan:
    """A graph, built and tied to the storages of its state."""

    def __init__(self, graph: Graph, state: list[Storage], replay: Replay, failed: set[Plan]) -> None:
        self._graph, self.state, self.replay, self._failed = graph, state, replay, failed
        self.written_arguments = [n for n, node in enumerate(graph.arguments) if node in graph.updates]
        self.written_state = [storage for storage, node in zip(state, graph.state) if node in graph.updates]

    def feed(self, feeds: Sequence[Sequence[Any]]) -> None:
        self._feeds = feeds
        for position, numbers in enumerate(feeds):
            self.replay.feed(position, numbers)

    def recover(self, error: KernelError, arguments: list[Any]) -> list[Any]:
        """A fused kernel did not launch. The call is made again unfused, unless it may have written state."""
        if not self.replay.plan.generated:
            raise error
        self._failed.add(self.replay.plan)
        self.replay = _unfused(self._graph, [storage.buffer for storage in self.state], error)
        self.feed(self._feeds)
        if self._graph.updates:
            raise error
        return self.replay(arguments)


class Bindings:
    """One function's plans, which share their temporaries. Often a graph recurs, on the same state or on another."""

    def __init__(self, on_build: Callable[[Plan], None]) -> None:
        self.mutex, self._scratch, self._on_build = ForkSafeLock(), Scratch(), on_build
        self._plans: dict[Any, Plan] = {}  # the most recent plans, which are cheap to keep as they hold no tensor
        self._failed: set[Plan] = set()  # plans with a kernel that failed to launch

    def get(self, graph: Graph, state: list[Storage]) -> BoundPlan:
        # The key is text, since 1 == 1.0 and 0.0 == -0.0, plus the primitives, since users' kernels may share a name.
        primitives = tuple(node.call.primitive for node in graph.nodes if node.call)
        identity = repr(graph.fingerprint()), primitives, providers(), settings.threads, settings.allows_tf32()
        with self.mutex.lock:
            plan = self._plans.pop(identity, None)
            plan = Plan(graph, (), generate=False) if plan in self._failed else plan
            replay = built(graph, [storage.buffer for storage in state], plan, self._scratch)
            self._plans[identity] = replay.plan
            if len(self._plans) > _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            if plan is None:
                self._on_build(replay.plan)
        return BoundPlan(graph, state, replay, self._failed)

    def unfused(self, graph: Graph, state: list[Storage]) -> BoundPlan:
        """For a graph that is run once, without waiting for a compiler."""
        replay = bind(Plan(graph, (), generate=False), [storage.buffer for storage in state])
        return BoundPlan(graph, state, replay, self._failed)
