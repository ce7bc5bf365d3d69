"""Units of work while a plan is being made, and the order among them.

Tasks form a dependency graph, which fusion keeps contracting. Merging two tasks makes a cycle if a third lies between
them, so reachability is asked often. Each task therefore keeps a depth that is a topological order, and a search visits
only the tasks between two depths. At the end, list scheduling puts the tasks in a sequence.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field

from dispatch.devices import Device
from dispatch.execute import venue
from dispatch.graph.nodes import Node
from dispatch.ir.expr import Buffer
from dispatch.ir.kernel import FAULT, Kernel, Target
from dispatch.primitives import Call, transfer
from dispatch.primitives.routines import Routine

_SEARCH_BUDGET = 400


@dataclass(frozen=True)
class EagerCall:
    """A call that a plan runs as eager mode would, between its kernels: a transfer, or a library's routine."""

    call: Call
    reads: list[Buffer]
    offsets: list[int]
    result: Buffer

    @property
    def writes(self) -> list[Buffer]:
        return [self.result]

    def __str__(self) -> str:
        if self.call.primitive is not transfer:
            return f"call of {self.call}{venue(self.call)}"
        return f"transfer of {self.call.layout(0)} from {self.call.layout(0).device}"


def runs_eagerly(call: Call, target: Target | None) -> bool:
    """Whether a plan runs the call as an `EagerCall`, whose result comes in a new buffer each time."""
    return call.primitive is transfer or isinstance(call.primitive, Routine) or bool(target and target.leaves(call))


@dataclass(eq=False)
class Task:
    """A kernel or an eager call, with the nodes that it computes. Its depth exceeds that of every task it waits for."""

    work: Kernel | EagerCall
    device: Device
    nodes: list[Node]
    position: int = 0  # in the program
    phase: int = 0  # of the node at that position
    depth: int = 0
    waits_for: set[Task] = field(default_factory=set)
    awaited_by: set[Task] = field(default_factory=set)
    stages: list[Kernel] = field(default_factory=list)  # a row chain's kernels, which run in place of `work`

    @property
    def kernels(self) -> list[Kernel]:
        return self.stages or ([self.work] if isinstance(self.work, Kernel) else [])

    @property
    def checks(self) -> bool:
        return self.work.call.primitive.raises if isinstance(self.work, EagerCall) else FAULT in self.work.writes

    def wait_for(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task is not self:
                self.waits_for.add(task)
                task.awaited_by.add(self)
                self._deepen(task.depth + 1)

    def _deepen(self, depth: int) -> None:
        pending = [(self.depth, id(self), self, depth)]
        while pending:
            _, _, task, depth = heapq.heappop(pending)
            if task.depth < depth:
                task.depth = depth
                for later in task.awaited_by:
                    heapq.heappush(pending, (later.depth, id(later), later, depth + 1))

    def precedes(self, tasks: Iterable[Task]) -> bool:
        """Whether any of `tasks` may wait for this one. A long search gives up and says yes."""
        pending = [task for task in tasks if task.depth > self.depth] if self.awaited_by else []
        seen = set(pending)
        while pending and len(seen) < _SEARCH_BUDGET:
            task = pending.pop()
            if self in task.waits_for:
                return True
            earlier = {other for other in task.waits_for if other.depth > self.depth} - seen
            seen |= earlier
            pending.extend(earlier)
        return bool(pending)

    def absorb(self, other: Task) -> None:
        """Take over an earlier task's nodes and its place in the order."""
        self.nodes = other.nodes + self.nodes
        for task in other.waits_for:
            task.awaited_by.discard(other)
        for task in other.awaited_by:
            task.waits_for.discard(other)
        self.wait_for(other.waits_for)
        self.depth = max((task.depth + 1 for task in self.waits_for), default=0)
        for task in other.awaited_by:
            task.wait_for([self])


def link(tasks: Iterable[Task]) -> None:
    """Make each task wait for the earlier ones that store what it reads."""
    writers: dict[Buffer, list[Task]] = {}
    for task in tasks:
        task.wait_for(writer for buffer in inputs_of(task) for writer in writers.get(buffer, ()))
        for buffer in task.work.writes:
            writers.setdefault(buffer, []).append(task)


def inputs_of(task: Task) -> list[Buffer]:
    return task.work.reads + (task.work.writes if isinstance(task.work, Kernel) and task.work.amends else [])


def in_program_order(tasks: Iterable[Task]) -> list[Task]:
    """A topological order close to the program's own, which keeps data in cache and few buffers alive."""
    number = {task: n for n, task in enumerate(tasks)}
    urgency: dict[Task, int] = {}  # a task is as urgent as anything that waits for it
    for task in sorted(number, key=lambda task: -task.depth):
        urgency[task] = min([task.position, *(urgency[later] for later in task.awaited_by)])
    waiting = {task: len(task.waits_for) for task in number}
    ready = sorted((urgency[task], task.position, number[task], task) for task, count in waiting.items() if not count)
    ordered = []
    while ready:
        ordered.append(task := heapq.heappop(ready)[-1])
        for later in task.awaited_by:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, (urgency[later], later.position, number[later], later))
    assert len(ordered) == len(number), "the tasks wait for each other in a cycle"
    return ordered
