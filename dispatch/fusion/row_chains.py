"""Vertical fusion on a GPU: dependent kernels that work row by row, as a narrow perceptron's do, become one launch.

A block takes a few rows of the batch through every *stage*, with a barrier between two. That is right if each value
that passes between stages is stored and loaded by the block that owns its row, which is proved from the addresses.
Those values are still stored, since weight gradients need most of them, and are read back from the cache.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from dispatch.fusion.tasks import Task
from dispatch.ir import index as ix
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import FAULT, ROW_GROUP, Form, Kernel, Target
from dispatch.layout import ceil_div

_MOST_WORK = 1 << 14  # for one row of one stage, since every block loads all of a matmul's weight
_MOST_STAGES, _MOST_MATMULS = 12, 6  # a longer kernel would take seconds to build
_MOST_ROWS, _TILE_ROWS = 64, 8  # for a block
_STAGES_A_LAUNCH = 1.25  # the most stages per launch replaced; a chain serialises kernels that could run side by side
_REACH = 200  # how many later tasks are looked at


def with_row_chains(tasks: list[Task], target_of: Callable[[Task], Target | None]) -> list[Task]:
    """The tasks in order, each chain as one task. `target_of` gives None for a task that must not start a chain."""
    remaining, done = sorted(tasks, key=lambda task: task.depth)[::-1], []  # a stack: the next task is last
    while remaining:
        first, later = remaining.pop(), remaining[: -_REACH - 1 : -1]
        chain = _chain_from(first, later, target) if (target := target_of(first)) else None
        if chain is None:
            first.depth = max((earlier.depth + 1 for earlier in first.waits_for), default=0)
            done.append(first)
            continue
        before = [task for task in later if task not in chain.tasks and task not in chain.blocked]
        remaining[-len(later) :] = [*before, chain.as_task(), *(task for task in later if task in chain.blocked)][::-1]
    return done


def _chain_from(first: Task, later: list[Task], target: Target) -> _Chain | None:
    """A chain that starts at a matmul, if it saves time.

    A task that depends on the chain and cannot join it is `blocked`. So is all that depends on a blocked task, since
    joining would make a cycle.
    """
    if not isinstance(first.work, Kernel) or first.work.form is not Form.MATMUL:
        return None
    batch = ix.extent(first.work.axes[-2])
    choices = [rows for rows in range(_MOST_ROWS, 0, -1) if batch % rows == 0 and batch // rows <= 2 * target.units]
    rows = min(choices, key=lambda rows: ceil_div(batch // rows, target.units) * max(rows, _TILE_ROWS), default=None)
    if rows is None or not (chain := _Chain(batch, rows, target)).add(first):
        return None
    for task in later:
        follows = not task.waits_for.isdisjoint(chain.tasks)
        if not task.waits_for.isdisjoint(chain.blocked) or (follows and not chain.add(task)):
            chain.blocked.add(task)
    return chain if len(chain.tasks) > 2 and len(chain.tasks) <= _STAGES_A_LAUNCH * max(chain.tasks.values()) else None


class _Chain:
    def __init__(self, batch: int, rows: int, target: Target) -> None:
        self.batch, self.rows, self.target = batch, rows, target
        self.group = ix.var(ROW_GROUP, batch // rows)
        self.tasks: dict[Task, int] = {}  # each member's depth in the chain, in launches, counted from 1
        self.blocked: set[Task] = set()  # tasks outside the chain that depend on it
        self.stages: list[Kernel] = []
        self._is_local: dict[Buffer, bool] = {}  # for each written buffer, whether a block stores only its own rows

    def as_task(self) -> Task:
        """Contract the chain into its last task, which takes over every member's stages and dependencies."""
        *_, last = members = self.tasks.keys()
        last.stages, last.nodes = self.stages, [node for task in members for node in task.nodes]
        last.waits_for = {earlier for task in members for earlier in task.waits_for} - members
        last.awaited_by = {later for task in members for later in task.awaited_by} - members
        for links in [x.awaited_by for x in last.waits_for] + [x.waits_for for x in last.awaited_by]:
            links.difference_update(members)
            links.add(last)
        return last

    def add(self, task: Task) -> bool:
        first = next(iter(self.tasks), task)
        if (task.device, task.phase) != (first.device, first.phase) or (stage := self._stage_of(task)) is None:
            return False
        stages = [*self.stages, stage]
        fits = len({buffer for x in stages for buffer in x.buffers}) <= self.target.most_buffers
        is_short = len(stages) <= _MOST_STAGES and sum(x.form is Form.MATMUL for x in stages) <= _MOST_MATMULS
        passed = [load for load in stage.loads if load.data in self._is_local]
        if not (fits and is_short and all(self._is_local[x.data] and self._owns(x.data, x.args[0]) for x in passed)):
            return False
        for buffer, address, *_ in stage.stores:
            self._is_local[buffer] = self._is_local.get(buffer, True) and self._owns(buffer, address)
        self.stages, self.tasks[task] = stages, 1 + max((self.tasks.get(x, 0) for x in task.waits_for), default=0)
        return True

    def _owns(self, buffer: Buffer, address: Expr) -> bool:
        share, rest = divmod(buffer.size, ix.extent(self.group))
        return not rest and ix.floordiv(address, share) is ix.normal(self.group)

    def _stage_of(self, task: Task) -> Kernel | None:
        """The kernel for one block's rows, if its outermost loop runs through the batch."""
        kernel = task.work
        if task.stages or not isinstance(kernel, Kernel) or kernel.form not in (Form.MAP, Form.ROWS, Form.MATMUL):
            return None
        outer = next((axis for axis in kernel.axes if ix.extent(axis) > 1), kernel.axes[0])
        is_plain = not (kernel.amends or kernel.guarded or FAULT in kernel.writes)
        is_by_row = outer is kernel.axes[-2] if kernel.form is Form.MATMUL else True
        is_narrow = kernel.rows * kernel.columns <= _MOST_WORK * self.batch
        if (
            not (is_plain and is_by_row and is_narrow)
            or ix.extent(outer) % self.batch
            or self.target.routine_for(kernel)
        ):
            return None
        own = ix.var(outer.data, ix.extent(outer) // ix.extent(self.group))
        stage = kernel.substituted({outer: ix.ravel((self.group, own))})
        axes = tuple(own if axis is outer else axis for axis in kernel.axes)
        return replace(stage, axes=axes, row_groups=ix.extent(self.group), follows=bool(self.stages))
