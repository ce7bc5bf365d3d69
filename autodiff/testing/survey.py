"""Checks rows of the table in child processes, so that a driver which crashes or hangs fails only one."""

from __future__ import annotations

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

from autodiff.testing.properties import check_row
from autodiff.testing.table import ROWS
from dispatch.devices import Device
from dispatch.settings import cpu_threads

_MOST_WORKERS = 4  # each holds a context on the device
_PATIENCE_SECONDS = 300  # and a second for each example
_COMMAND = "import sys; sys.path[:] = sys.argv[1:]; from autodiff.testing.survey import serve; serve()"


class Outcome(NamedTuple):
    """`status` is "ok", "refused", "wrong" or "crashed". `error` is the worst, as a share of the tolerance."""

    operation: str
    device: str
    status: str
    error: float | None = None
    refused: int = 0  # examples
    detail: str = ""


def _outcome(operation: str, device: str, examples: int, seed: int) -> Outcome:
    try:
        worst, refusals = check_row(ROWS[operation], Device(device), examples, seed)
    except AssertionError as error:
        return Outcome(operation, device, "wrong", detail=str(error))
    except Exception as error:
        return Outcome(operation, device, "crashed", detail=f"{type(error).__name__}: {error}")
    if len(refusals) == examples:
        return Outcome(operation, device, "refused", None, examples, refusals[0])
    return Outcome(operation, device, "ok", worst, len(refusals), refusals[0] if refusals else "")


def serve() -> None:
    """The child's side: a line of JSON in, and a line out."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # drivers print
        for line in sys.stdin:
            print(json.dumps(_outcome(*json.loads(line))), file=replies, flush=True)


class _Worker:
    def __init__(self) -> None:
        self._child: Any = None

    def check(self, operation: str, device: str, examples: int, seed: int) -> Outcome:
        self._child = self._child or subprocess.Popen(
            [sys.executable, "-c", _COMMAND, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={"AUTODIFF_JUNK": "1", "OMP_NUM_THREADS": "1"} | dict(os.environ),
        )
        child: Any = self._child
        alarm = threading.Timer(_PATIENCE_SECONDS + examples, child.kill)
        alarm.start()
        try:
            child.stdin.write(json.dumps([operation, device, examples, seed]).encode() + b"\n")
            outcome = Outcome(*json.loads(child.stdout.readline()))
        except (OSError, ValueError):
            status = child.wait()
            cause = f"was ended by signal {-status}" if status < 0 else f"exited with {status}"
            detail = f"the process {cause}" if alarm.is_alive() else f"no answer in {alarm.interval} s"
            outcome = Outcome(operation, device, "crashed", detail=detail)
        finally:
            alarm.cancel()
        if outcome.status == "crashed":  # the driver may be in no state to go on
            self.stop()
        return outcome

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with child:
                child.kill()


def survey(operations: Sequence[str], devices: Sequence[Device], examples: int, seed: int) -> Iterator[Outcome]:
    """The outcome of each operation on each device, as they finish."""
    workers, idle = [_Worker() for _ in range(min(cpu_threads(), _MOST_WORKERS))], queue.LifoQueue[_Worker]()
    for worker in workers:
        idle.put(worker)

    def check(operation: str, device: Device) -> Outcome:
        worker = idle.get()
        try:
            return worker.check(operation, str(device), examples, seed)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(len(workers))
    try:
        jobs = [pool.submit(check, operation, device) for device in devices for operation in operations]
        yield from (job.result() for job in as_completed(jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()
