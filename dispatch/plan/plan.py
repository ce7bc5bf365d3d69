"""A plan: everything needed to run a graph, except the buffers that it runs on.

`Plan._generate` is the compiler's pipeline. It inlines pointwise nodes, lowers the others to kernels, chooses
layouts, fuses loops, splits long reductions, orders the writes of state, puts several kernels into one launch, and
assigns memory. The result is a list of steps, which `replay` builds and binds to buffers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dispatch.devices import Device
from dispatch.fusion.channels_last import with_channels_last
from dispatch.fusion.grouping import Merger
from dispatch.fusion.providers import Provider
from dispatch.fusion.row_chains import with_row_chains
from dispatch.fusion.tasks import EagerCall, Task, in_program_order, link, runs_eagerly
from dispatch.fusion.widening import widen
from dispatch.graph.nodes import Graph, Node
from dispatch.graph.simplify import simplify, with_own_outputs
from dispatch.ir.expr import Buffer
from dispatch.ir.kernel import Kernel, Target
from dispatch.ir.splitting import split
from dispatch.plan.lower import Lowerer, within_limits
from dispatch.plan.memory import Memory, assign_slots
from dispatch.plan.rematerialisation import rematerialised
from dispatch.plan.steps import Launch, launch_of
from dispatch.plan.updates import place_updates
from dispatch.registry import backend_for


class Plan:
    """Printed, it lists the kernels, what each fused, and the memory. `kernels[i].source` is the generated text.

    If a device has no code generator, `generated` is false and a replay runs the graph's primitives one by one.
    """

    def __init__(self, graph: Graph, providers: Sequence[Provider], generate: bool = True, tf32: bool = False) -> None:
        self.graph, self.tf32 = simplify(graph), tf32
        self.steps: list[Launch | EagerCall] = []
        self.buffers: dict[Node, Buffer] = {}
        self.memory = Memory({}, 0)
        self.devices = list(dict.fromkeys(node.layout.device for node in self.graph.nodes))
        targets = {device: target for device in self.devices if generate and (target := backend_for(device).target())}
        self.generated = generate and len(targets) == len(self.devices)
        for provider in providers if self.generated else ():
            self.graph = provider.rewrite(self.graph)
        self.graph = rematerialised(self.graph) if self.generated else self.graph
        self.graph = with_own_outputs(self.graph, lambda call: runs_eagerly(call, targets.get(call.result.device)))
        if self.generated:
            self._generate(providers, targets)

    def _generate(self, providers: Sequence[Provider], targets: dict[Device, Target]) -> None:
        graph = self.graph
        by_node = {node: targets[node.layout.device] for node in graph.nodes}
        inlined = {node for provider in providers for node in provider.inlined(graph, by_node)}
        inlined = within_limits(graph, inlined, by_node)
        lowerer, merger = Lowerer(graph, inlined, targets, self.tf32), Merger(providers, targets)
        tasks, buffers = list(lowerer.tasks()), lowerer.buffers
        self.buffers, outputs = buffers, {buffers[node] for node in graph.outputs}
        fixed = outputs | _passed(task.work for task in tasks) | {buffers[node] for node in buffers if node.source}
        for task in with_channels_last(tasks, fixed, {device for device in targets if targets[device].gpu}):
            merger.add(task)
        tasks = merger.finished(outputs)
        widen([task for task in tasks if targets[task.device].widens], outputs | _passed(task.work for task in tasks))
        tasks = [part for task in tasks for part in _split(task, targets)]
        link(tasks)
        _align_templates(tasks)
        homes = place_updates(
            tasks, [(buffers[old], buffers[new], old.layout.device) for old, new in graph.updates.items()], targets
        )
        chaining = {
            x: target for x, target in targets.items() if target.gpu and target.packs and _has_horizontal(providers)
        }
        tasks = with_row_chains(tasks, lambda task: chaining.get(task.device)) if chaining else tasks
        for group in _grouped(tasks, providers, targets):
            self.steps.append(_step(group, homes, targets[group[0].device]))
        self.memory = assign_slots(self.steps, [buffers[node] for node in self.dedicated()])

    def dedicated(self) -> list[Node]:
        """The nodes with a slot to themselves, in the order of their slots."""
        graph, passed = self.graph, _passed(self.steps)
        others = [node for node, buffer in self.buffers.items() if node.source or buffer in passed]
        return list(dict.fromkeys([*graph.arguments, *graph.results, *graph.state, *graph.kept, *others]))

    @property
    def kernels(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def scratch_bytes(self) -> int:
        """The memory that holds intermediate values."""
        return sum(size for _, size in self.memory.scratch.values())

    def __str__(self) -> str:
        graph, where = self.graph, " and ".join(map(str, self.devices))
        if not self.generated:
            return f"Plan on {where}, replayed one primitive at a time:\n{graph}"
        lines = [f"Plan on {where}: {len(self.kernels)} kernels"]
        numbers = itertools.count()
        for step in self.steps:
            if isinstance(step, EagerCall):
                lines.append(f"      {step}")
                continue
            lines.append(f"{next(numbers):4}  {step}")
        state, kept, results = (
            sum(node.layout.nbytes for node in nodes) for nodes in (graph.state, graph.kept, graph.results)
        )
        lines.append(
            f"Memory in bytes: {self.scratch_bytes:,} scratch, {state:,} state, {kept:,} gradients, {results:,} results"
        )
        return "\n".join(lines)

    __repr__ = __str__


def _passed(steps: Iterable[object]) -> set[Buffer]:
    """The buffers that eager calls take or give."""
    return {x for step in steps if isinstance(step, EagerCall) for x in (*step.reads, step.result)}


def _step(group: list[Task], homes: dict[Buffer, Buffer], target: Target) -> Launch | EagerCall:
    """The step for a group of tasks. `homes` redirects each in-place update, and its readers, to the state's buffer."""
    if isinstance(work := group[0].work, EagerCall):
        return replace(work, reads=[homes.get(buffer, buffer) for buffer in work.reads])
    kernels = [kernel for task in group for kernel in task.kernels]
    launch = launch_of(group[0].device, kernels, list(dict.fromkeys(x for task in group for x in task.nodes)), homes)
    launch.routine = target.routine_for(launch.parts[0]) if len(kernels) == 1 else None
    return launch


def _split(task: Task, targets: dict[Device, Target]) -> list[Task]:
    if isinstance(task.work, EagerCall):
        return [task]
    kernels = split(task.work, targets[task.device])
    return [Task(kernel, task.device, task.nodes, task.position, task.phase) for kernel in kernels]


def _has_horizontal(providers: Sequence[Provider]) -> bool:
    """Removing the `horizontal` provider gives each kernel a launch of its own, so it turns row chains off too."""
    return any(provider.name == "horizontal" for provider in providers)


def _align_templates(tasks: list[Task]) -> None:
    """Attention's gradient for the values has fewer inputs than the other two, and so could run one launch earlier.

    Delaying it lets all three share a launch.
    """
    templates = [task for task in tasks if isinstance(task.work, Kernel) and task.work.form.is_template]
    for first, second in itertools.pairwise(sorted(templates, key=lambda task: task.position)):
        if set(second.work.reads) < set(first.work.reads) and not second.precedes(first.waits_for):
            second.wait_for(first.waits_for)


def _grouped(tasks: list[Task], providers: Sequence[Provider], targets: dict[Device, Target]) -> list[list[Task]]:
    """The tasks in order, with those that share a launch together. Tasks of one depth never wait for each other."""
    if not any(target.packs for target in targets.values()):
        return [[task] for task in in_program_order(tasks)]

    for task in sorted(tasks, key=lambda task: task.depth):  # a write of state may wait for a later phase
        task.phase = max([task.phase, *(earlier.phase for earlier in task.waits_for)])

    def stage(task: Task) -> tuple[int, int, str, str, bool]:
        alone = isinstance(task.work, EagerCall) or bool(targets[task.device].routine_for(task.work))
        return task.phase, task.depth, str(task.device), task.kernels[0].packing_key if task.kernels else "", alone

    groups: list[list[Task]] = []
    for (*_, alone), members in itertools.groupby(sorted(tasks, key=lambda t: (stage(t), t.position)), stage):
        first, *others = members
        groups.append([first])
        for task in others:
            if not alone and _pack([*groups[-1], task], providers, targets[task.device]):
                groups[-1].append(task)
            else:
                groups.append([task])
    return groups


def _pack(tasks: list[Task], providers: Sequence[Provider], target: Target) -> bool:
    kernels = [kernel for task in tasks for kernel in task.kernels]
    fits = len({buffer for kernel in kernels for buffer in kernel.buffers}) <= target.most_buffers
    return fits and any(provider.packs(kernels, target) for provider in providers)
