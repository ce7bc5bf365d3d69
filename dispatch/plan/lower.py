"""Gives each stored node its kernels, with the inlined nodes written into them, and merges those kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dispatch import primitives as P
from dispatch.devices import Device
from dispatch.fusion.merging import merged
from dispatch.fusion.providers import Provider
from dispatch.graph.nodes import Graph, Node, Use
from dispatch.ir import index as ix
from dispatch.ir import lowering, values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import FAULT, Form, Kernel, Target
from dispatch.plan.tasks import Move, Task, in_program_order, inputs_of

_FIXED = lowering.Sizes()


class Lowerer:
    def __init__(self, graph: Graph, inlined: set[Node], targets: dict[Device, Target]) -> None:
        self.graph, self.inlined, self.targets = graph, inlined, targets
        self.buffers = {
            node: Buffer(node.layout.dtype, node.layout.size) for node in graph.nodes if node not in inlined
        }
        self._elements: dict[tuple[Node, Expr, Expr], Expr] = {}

    def tasks(self) -> Iterator[Task]:
        for position, node in enumerate(self.graph.nodes):
            if node.call is None or node in self.inlined:
                continue
            out, device, layouts = self.buffers[node], node.layout.device, [layout for _, _, layout in node.uses()]
            if node.call.primitive is P.transfer:
                (use,) = node.inputs
                yield Task(Move(self.buffers[use.node], use.offset, layouts[0], out), device, [node], position)
            elif lowering.has_work(node.call):
                self._elements.clear()
                kernels = lowering.kernels(self._site(node, values.TRUE), out, self.targets[device].gpu)
                nodes = [*dict.fromkeys(inner for inner, _, _ in self._elements), node]
                for kernel in kernels:
                    yield Task(kernel, device, nodes if len(kernels) == 1 else [node], position)

    def _site(self, node: Node, mask: Expr) -> lowering.Site:
        assert node.call is not None
        sources = [
            self._fetcher(use) if isinstance(use, Use) else values.const(use, dtype)
            for use, dtype in zip(node.inputs, node.call.dtypes)
        ]
        return lowering.Site(node.call, sources, _FIXED, mask)

    def _fetcher(self, use: Use) -> lowering.Fetch:
        node, offset = use

        def fetch(address: Expr, mask: Expr) -> Expr:
            key = (node, ix.add(address, offset) if offset else address, mask)
            if node.layout.size == 0:
                return values.const(0, node.layout.dtype)
            if node not in self.inlined:
                return values.load(self.buffers[node], *key[1:])
            if key not in self._elements:
                self._elements[key] = lowering.element(self._site(node, mask), key[1])
            return self._elements[key]

        return fetch


class Merger:
    """Takes tasks in program order, and merges each with those it reads from, or that read the same."""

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
            # Only the latest producers: an earlier one would be held back, and with it all else that reads it.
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
        if any(len(self.writers[buffer]) > 1 for buffer in first.writes if buffer in second.reads):
            return
        if (
            other.precedes(task.waits_for - {other})
            or task.precedes([other])
            or (kernel := merged(first, second)) is None
        ):
            return
        if any(provider.merges(first, second, kernel, self.targets[task.device]) for provider in self.providers):
            task.work, task.nodes, other.nodes = kernel, [], other.nodes + task.nodes
            if first.rows * first.columns >= second.rows * second.columns:
                task.position = other.position  # so an update runs with its gradient, while that is in cache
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
                    task.work = replace(task.work, stores=stores)
                    readers.update(inputs_of(task))
            if task.work.writes:
                kept.append(Task(task.work, task.device, task.nodes, task.position))
        return kept[::-1]
