"""Chooses the pairs of kernels to try `loop_fusion` on, and asks the providers whether they want the result.

It is greedy. Each task, in program order, is tried with its latest producers, and with other reductions of the same
input. A pair is refused if a third task lies on a path between the two, since fusing them would make a cycle.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dispatch.devices import Device
from dispatch.fusion.loop_fusion import merged
from dispatch.fusion.providers import Provider
from dispatch.fusion.tasks import Task, in_program_order, inputs_of
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import FAULT, Form, Kernel, Store, Target


class Merger:
    """Takes tasks in program order, and merges each with its producers, or with reductions of the same input."""

    def __init__(self, providers: Sequence[Provider], targets: dict[Device, Target]) -> None:
        self.providers, self.targets = providers, targets
        self.tasks: dict[Task, None] = {}
        self.writers: dict[Buffer, list[Task]] = {}
        self.last_reader: dict[Expr, Task] = {}

    def add(self, task: Task) -> None:
        task.wait_for(writer for buffer in inputs_of(task) for writer in self.writers.get(buffer, ()))
        self.tasks[task] = None
        for buffer in task.work.writes:
            self.writers.setdefault(buffer, []).append(task)
        if isinstance(task.work, Kernel):
            # Only the latest producers: merging an earlier producer would delay it, and all its other consumers.
            latest = [other for other in task.waits_for if other.depth == task.depth - 1]
            for other in [*sorted(latest, key=lambda t: (-t.depth, -t.position))[:8], *self._siblings(task)]:
                if other in self.tasks and other is not task:
                    self._try_merge(other, task)
            self.last_reader.update((load, task) for load in task.work.loads)

    def _siblings(self, task: Task) -> list[Task]:
        """Reductions that make a pass over the same elements."""
        kernel = task.work
        if not isinstance(kernel, Kernel) or kernel.form is not Form.ROWS:
            return []
        wide = [load for load in kernel.loads if load.data.size >= kernel.rows * kernel.columns]
        found = dict.fromkeys(self.last_reader[load] for load in wide if load in self.last_reader)
        return [other for other in found if task.depth - 1 <= other.depth <= task.depth + 1]

    def _try_merge(self, other: Task, task: Task) -> None:
        first, second = other.work, task.work
        if not (isinstance(first, Kernel) and isinstance(second, Kernel)) or other.device is not task.device:
            return
        if task.phase > other.phase + 1:  # one task's results would stay alive through the phases between
            return
        if any(len(self.writers[buffer]) > 1 for buffer in first.writes if buffer in second.reads):
            return
        if (
            other.precedes(task.waits_for - {other})
            or task.precedes([other])
            or (kernel := merged(first, second)) is None
        ):
            return
        target = self.targets[task.device]
        fits = len(kernel.buffers) <= target.most_buffers
        if fits and any(provider.merges(first, second, kernel, target) for provider in self.providers):
            task.work = kernel
            if first.rows * first.columns >= second.rows * second.columns:
                # Run at the producer's position, so that a parameter's update finds its gradient in cache.
                task.position, task.phase = other.position, other.phase
            task.absorb(other)
            del self.tasks[other]
            for buffer in first.writes:
                self.writers[buffer] = [task if writer is other else writer for writer in self.writers[buffer]]

    def finished(self, outputs: set[Buffer]) -> list[Task]:
        """The tasks in order, without the stores that only their own kernel read."""
        readers = Counter(buffer for task in self.tasks for buffer in inputs_of(task))
        kept = []
        for task in reversed(in_program_order(self.tasks)):
            if isinstance(task.work, Kernel):
                stores = tuple(
                    s for s in task.work.stores if readers[s.buffer] or s.buffer in outputs or s.buffer is FAULT
                )
                if len(stores) < len(task.work.stores):
                    readers.subtract(inputs_of(task))
                    task.work = _with_stores(task.work, stores)
                    readers.update(inputs_of(task))
            if task.work.writes:
                kept.append(Task(task.work, task.device, task.nodes, task.position, task.phase))
        return kept[::-1]


def _with_stores(kernel: Kernel, stores: tuple[Store, ...]) -> Kernel:
    """The kernel with only these stores. A matmul or reduction left with only elementwise work becomes a map."""
    kernel = replace(kernel, stores=stores)
    if kernel.inner is None or any(expr.op in ("dot", "reduce") for expr in kernel.exprs):
        return kernel
    by_column = len(kernel.outer_stores) < len(stores)
    if kernel.form is Form.MATMUL or (kernel.form is Form.ROWS and not by_column):
        return replace(kernel, form=Form.MAP, inner=None)
    if kernel.form is Form.ROWS and not (kernel.outer_stores or kernel.amends) and kernel.limit is None:
        return replace(kernel, form=Form.MAP, axes=(*kernel.axes, kernel.inner), inner=None)
    return kernel
