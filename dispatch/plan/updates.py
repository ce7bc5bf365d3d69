"""Writes new state over the old: straight from the kernel that computes it, wherever that is safe."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from dispatch.devices import Device
from dispatch.fusion.tasks import Task
from dispatch.ir.expr import Buffer
from dispatch.ir.kernel import Kernel, Target


def place_updates(
    tasks: list[Task], updates: list[tuple[Buffer, Buffer, Device]], targets: dict[Device, Target]
) -> dict[Buffer, Buffer]:
    """Order each write of state after the old contents' readers and after every check.

    Appends a copy to `tasks` where it must. Returns the buffers that are to live in their state's memory.
    """
    readers: dict[Buffer, list[Task]] = defaultdict(list)
    writers: dict[Buffer, list[Task]] = defaultdict(list)
    for task in tasks:
        for buffer in task.work.reads:
            readers[buffer].append(task)
        for buffer in task.work.writes:
            writers[buffer].append(task)
    checks = [task for task in tasks if task.checks]
    homes = {}
    for old, new, device in updates:
        if not old.size:
            continue
        writer, earlier = writers[new][0], [*readers[old], *checks]
        others = [task for task in earlier if task is not writer]
        in_place = len(writers[new]) == 1 and _overwrites_safely(writer.work, old, new, targets[device])
        if in_place and not writer.precedes(others):
            homes[new] = old
        else:
            writer = Task(Kernel.of_copy(new, old), device, [], tasks[-1].position)
            earlier += writers[new]
            tasks.append(writer)
        writer.wait_for(earlier)
        assert isinstance(writer.work, Kernel)
        writer.work = replace(writer.work, guarded=writer.work.guarded | {old})
    return homes


def _overwrites_safely(kernel: object, old: Buffer, new: Buffer, target: Target) -> bool:
    """Whether each element of `old` is read only by the iteration that replaces it, and before it does."""
    if not isinstance(kernel, Kernel) or kernel.amends or len(kernel.outer_stores) < len(kernel.stores):
        return False
    if kernel.form.is_template or target.routine_for(kernel):  # a vendor's routine would ignore the fault word
        return False
    addresses = {store.address for store in kernel.stores if store.buffer is new}
    return len(addresses) == 1 and all(load.args[0] in addresses for load in kernel.loads if load.data is old)
