"""Assigns buffers to slots. Temporaries that are never alive together share one.

Small ones are assigned in order of time, each to a slot that was just freed and may still be in cache. Large ones are
assigned in order of size, which wastes less.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from dispatch.devices import Device
from dispatch.fusion.tasks import EagerCall
from dispatch.ir.expr import Buffer
from dispatch.ir.kernel import FAULT
from dispatch.plan.steps import Launch

_LARGE = 4 << 20  # bytes


@dataclass
class Memory:
    """Slots are whole allocations, so no device needs sub-buffers and a checker still sees every overrun."""

    slots: dict[Buffer, int]
    count: int
    scratch: dict[int, tuple[Device, int]] = field(default_factory=dict)  # each shared slot's device and bytes


def assign_slots(steps: Sequence[Launch | EagerCall], dedicated: Sequence[Buffer]) -> Memory:
    """`dedicated` buffers take the first slots, in order."""
    memory = Memory({buffer: slot for slot, buffer in enumerate(dedicated)}, len(dedicated))
    _assign_large(memory, steps)
    large = set(memory.scratch)
    last_use = {buffer: step for step in steps for buffer in (*step.reads, *step.writes)}
    free: dict[Device, list[tuple[int, int]]] = defaultdict(list)  # sorted (bytes, slot)
    for step in steps:
        if isinstance(step, Launch):
            for buffer in step.writes:
                if buffer not in memory.slots and buffer is not FAULT:
                    _take(memory, buffer, step.device, free[step.device])
            step.slots = [None if buffer is FAULT else memory.slots[buffer] for buffer, _ in step.arguments]
        for buffer in dict.fromkeys((*step.reads, *step.writes)):
            if last_use[buffer] is step and (slot := memory.slots.get(buffer)) in memory.scratch and slot not in large:
                device, size = memory.scratch[slot]
                bisect.insort_left(free[device], (size, slot), key=lambda entry: entry[0])
    return memory


def _assign_large(memory: Memory, steps: Sequence[Launch | EagerCall]) -> None:
    """Assign the large buffers, largest first, each to the smallest slot that is free for its whole lifetime."""
    births: dict[Buffer, tuple[int, Device]] = {}
    for n, step in enumerate(steps):
        for buffer in step.writes if isinstance(step, Launch) else ():
            if buffer not in memory.slots and _bytes(buffer) >= _LARGE:
                births.setdefault(buffer, (n, step.device))  # type: ignore[union-attr]
    deaths = {buffer: n for n, step in enumerate(steps) for buffer in (*step.reads, *step.writes)} if births else {}
    busy: dict[int, int] = {}  # for each slot, a bit for each step
    for buffer in sorted(births, key=_bytes, reverse=True):
        birth, device = births[buffer]
        life = (2 << deaths[buffer]) - (1 << birth)
        free = (slot for slot in reversed(busy) if memory.scratch[slot][0] is device and not busy[slot] & life)
        if (slot := next(free, memory.count)) == memory.count:
            memory.scratch[slot] = device, _bytes(buffer)
            memory.count += 1
        memory.slots[buffer], busy[slot] = slot, busy.get(slot, 0) | life


def _bytes(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def _take(memory: Memory, buffer: Buffer, device: Device, free: list[tuple[int, int]]) -> None:
    """Give a buffer the smallest free slot that fits (the latest freed, for the cache), or else grow the largest.

    A slot that is over four times too large or too small is left for a better match.
    """
    need = _bytes(buffer)
    position = min(bisect.bisect_left(free, need, key=lambda entry: entry[0]), len(free) - 1)
    if free and need // 4 <= free[position][0] <= 4 * need:
        size, slot = free.pop(position)
    else:
        size, slot = need, memory.count
        memory.count += 1
    memory.slots[buffer] = slot
    memory.scratch[slot] = (device, max(size, need))
