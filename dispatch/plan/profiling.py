"""Times each kernel, eager operation and transfer."""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from dispatch import execute
from dispatch.devices import Device
from dispatch.registry import backend_for
from dispatch.tiering.report import LazyReport, reports


class Span(NamedTuple):
    name: str
    device: Device
    start: float  # in seconds, on the host's clock
    seconds: float


class Profile(execute.Watcher):
    """What ran inside a `with profile()` block. It prints as a table, followed by its `lazy` report."""

    def __init__(self) -> None:
        self.events: list[Span] = []
        self.lazy = LazyReport()

    def work(self, name: str, device: Device, do: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result, seconds = backend_for(device).timed(do)
        self.events.append(Span(name, device, start, seconds))
        return result

    def table(self, rows: int | None = 30) -> str:
        """The kernels and transfers that took longest in all."""
        times = defaultdict(list)
        for event in self.events:
            times[event.name, event.device].append(event.seconds * 1e6)
        whole = sum(map(sum, times.values())) or 1
        lines = [f"{'share':>6} {'total µs':>11} {'calls':>6} {'each µs':>10}  {'device':9} work"]
        for (name, device), each in sorted(times.items(), key=lambda item: -sum(item[1]))[:rows]:
            total, calls = sum(each), len(each)
            lines.append(f"{total / whole:6.1%} {total:11.1f} {calls:6} {total / calls:10.1f}  {device!s:9} {name}")
        return "\n".join(lines)

    def __str__(self) -> str:
        was_lazy = self.lazy.fused_operations or self.lazy.unfused_operations
        return f"{self.table()}\n{self.lazy}" if was_lazy else self.table()

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file that Perfetto and chrome://tracing open."""
        events = [
            {"name": e.name, "ph": "X", "pid": 0, "tid": str(e.device), "ts": e.start * 1e6, "dur": e.seconds * 1e6}
            for e in self.events
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))


@contextmanager
def profile() -> Iterator[Profile]:
    """Time this thread's work. Kernels are launched one at a time and waited for, so the whole runs slower."""
    with execute.watched(found := Profile()):
        reports.append(found.lazy)
        try:
            yield found
            execute.cut()
        finally:
            reports.remove(found.lazy)
