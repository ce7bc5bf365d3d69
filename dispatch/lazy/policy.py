"""Decides which stretches are recorded, and which traces are compiled.

Recording a trace that has no plan only costs time, so such traces are *sampled*: most visits run eagerly, and a
recorded visit stands for the skipped ones. A trace is compiled once the eager work that it stands for repays
compiling. It is the ski-rental problem: a trace's *rent* is the time that a plan would have saved so far, and
compiling is the purchase. From then on its path in the trie is *open*, which means that every visit to it is recorded.
All seconds here are the estimates of `costs`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dispatch import primitives as P
from dispatch.devices import Device
from dispatch.lazy.trie import Entry, calls_of
from dispatch.registry import backend_for, discover
from dispatch.tiering.costs import LEAST_SAVING, compile_seconds, eager_seconds
from dispatch.tiering.report import warn_of_failure

if TYPE_CHECKING:
    from dispatch.lazy.fused import FusedTrace, Scratch

_FIRST_SAMPLE_IF_RARE = 32  # in visits
_RARE = 8  # stretches between two visits
_LARGE_IF_HEAVY = 8  # large primitives per visit, from which the cost of recording in vain is negligible
_SAMPLE_SPACING = 13  # in visits; the gap stays odd and keeps growing, so that samples avoid a loop's own period

_ENTRY_SECONDS, _FLUSH_SECONDS = 6e-6, 40e-6  # what a trace costs the host even when it has a plan
_MAIN_SHARE = 1 / 8  # a trace with this share of the unfused work counts as the program's main loop
_RENT_IF_MAIN, _RENT = 0.5, 2.0  # the seconds that a plan would have saved, for each second of compiling
_FREE_SECONDS, _SHARE_OF_WORK = 2.0, 0.4  # all compiling may take these seconds plus this share of the eager time
_MOST_PLANS = 64


def sample(entry: Entry, now: int) -> int:
    """Count a visit to an entry without a plan. Returns how many visits this one stands for, or 0 to run it eagerly."""
    entry.visits += 1
    visits = entry.visits
    if visits < entry.due:
        return 0
    if visits < _FIRST_SAMPLE_IF_RARE and now - entry.born > _RARE * visits and entry.large < _LARGE_IF_HEAVY * visits:
        return 0
    weight, entry.sampled = visits - entry.sampled, visits
    entry.due = visits + min(visits, _SAMPLE_SPACING + visits // 32 * 2)
    return weight


class Ending:
    """What is known of the traces that end at one entry."""

    def __init__(self, entry: Entry, offsets: Sequence[int], unfused_before: float, gpu: bool) -> None:
        self.entry, self.unfused_before, self._gpu = entry, unfused_before, gpu
        self.plan: FusedTrace | None = None
        self.live: set[int] = set()  # the results that have been alive at any flush
        self.offsets, self.varying = list(offsets), set[int]()  # the first flush's, and which have changed since
        self.samples, self.rent = 0, 0.0
        self.obstacle: str | None = None  # why it will never be compiled

    @cached_property
    def calls(self) -> list[P.Call]:
        return [call for entry in self.entry.path() for call in calls_of(entry.content[0])]

    @cached_property
    def eager_seconds(self) -> float:
        return sum(eager_seconds(call, self._gpu) for call in self.calls)

    @cached_property
    def compile_seconds(self) -> float:
        return compile_seconds(self.calls)

    def observe(self, results: Sequence[Any], offsets: Sequence[int]) -> None:
        """Accumulate live results and changed offsets, so that one plan serves all variants and is not replaced."""
        self.samples += 1
        self.live.update(n for n, storage in enumerate(results) if storage is not None)
        self.varying.update(n for n, offset in enumerate(offsets) if offset != self.offsets[n])


class TraceCompiler:
    """Compiles the traces of one thread on one device, when the estimated saving outweighs the time to compile."""

    def __init__(self, device: Device) -> None:
        self._device, self._gpu = device, discover(device.type)[device.index].gpu
        self._planned: list[Ending] = []
        self._scratch: Scratch | None = None
        self.work = 0.0  # eager seconds of all traces, fused or not
        self._unfused = self._spent = 0.0

    def consider(
        self, end: Entry, results: Sequence[Any], offsets: Sequence[int], weight: int, always: bool
    ) -> FusedTrace | None:
        """Count a flush that no plan fits, and compile one if the time has come."""
        ending = end.ending = end.ending or Ending(end, offsets, self._unfused, self._gpu)
        ending.observe(results, offsets)
        seconds = weight * ending.eager_seconds
        saving = seconds - weight * (_FLUSH_SECONDS + _ENTRY_SECONDS * end.totals.entries)
        ending.rent += saving
        self._unfused += max(saving, 0)
        self.work += seconds
        if not always and saving < LEAST_SAVING * seconds:
            ending.obstacle = "too little work to gain from fusing"
        if ending.obstacle is None and (always or self._repays(ending)):
            return self._compile(ending)
        return None

    def _repays(self, ending: Ending) -> bool:
        is_main = ending.rent >= _MAIN_SHARE * (self._unfused - ending.unfused_before)
        cost = ending.compile_seconds
        affordable = self._spent + cost <= _FREE_SECONDS + _SHARE_OF_WORK * self.work
        return ending.samples > 1 and affordable and ending.rent >= cost * (_RENT_IF_MAIN if is_main else _RENT)

    def _compile(self, ending: Ending) -> FusedTrace | None:
        if backend_for(self._device).target() is None:
            ending.obstacle = f"{self._device} has no kernel generator"
            return None
        self._retire(ending)
        if len(self._planned) >= _MOST_PLANS:
            self._retire(min(self._planned, key=lambda other: other.plan.last_run if other.plan else 0))
        from dispatch.lazy.fused import FusedTrace, Scratch  # which imports the planner, and a short job never needs it

        self._scratch = self._scratch or Scratch()
        try:
            ending.plan = FusedTrace(ending.entry, sorted(ending.live), ending.offsets, ending.varying, self._scratch)
        except Exception as error:  # the work must still be done, and eager kernels need less memory and no compiler
            ending.obstacle = f"compiling it failed with {type(error).__name__}"
            warn_of_failure(error, "A lazy trace")
            return None
        self._spent += ending.compile_seconds
        self._planned.append(ending)
        return ending.plan

    def _retire(self, ending: Ending) -> None:
        ending.plan, ending.rent, ending.unfused_before = None, 0.0, self._unfused
        if ending in self._planned:
            self._planned.remove(ending)


def open_paths(ends: Iterable[Entry]) -> None:
    """From now on, record every visit that may lead to one of these entries."""
    for end in ends:
        for entry in end.path():
            entry.open = entry.gate.open = True
