"""Storages whose values wait for a flush, and the barriers that hide the delay from code outside the trace.

A storage that a trace will produce or overwrite has another class until the flush, with a `buffer` property that
flushes. So no reader can get an old value. A storage that a trace only reads is left as it is, and whoever writes
to memory without recording calls `settle` first.
"""

from __future__ import annotations

import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

from dispatch.errors import KernelError
from dispatch.tensor import Storage

if TYPE_CHECKING:
    from dispatch.lazy.fused import FusedComposite, FusedTrace
    from dispatch.lazy.trace import Trace

lock = threading.RLock()
"""Held to record and to flush, since any thread may flush any trace."""

traces: dict[Trace, None] = {}
"""The traces with recorded work that has not run yet."""

plans: weakref.WeakSet[FusedTrace | FusedComposite] = weakref.WeakSet()

raw_buffer, set_raw_buffer = vars(Storage)["buffer"].__get__, vars(Storage)["buffer"].__set__


class StaleStorage(Storage):
    """An input that its `trace` will overwrite."""

    __slots__ = ()

    @property
    def buffer(self) -> Any:
        self.trace.flush()
        return self.buffer  # the flush has changed the class


class PendingStorage(StaleStorage):
    """The result that its `trace` will produce in `slot`."""

    __slots__ = ()


class LostStorage(Storage):
    """The result of a flush that failed."""

    __slots__ = ()

    @property
    def buffer(self) -> Any:
        raise KernelError("this tensor has no values, since an earlier error stopped the lazy work that was to make it")


def settle(storage: Storage) -> None:
    """Run all recorded work that reads, writes or produces a storage."""
    for trace in list(traces):
        if storage in trace.inputs or (type(storage) is PendingStorage and storage.trace is trace):
            trace.flush()


def settle_all() -> None:
    """Run all recorded work, of every thread."""
    for trace in list(traces):
        trace.flush()


def settle_orphans() -> None:
    """Run the work of the threads that have ended, which would otherwise keep its inputs alive for ever."""
    for trace in list(traces):
        if not trace.thread.is_alive():
            trace.flush()


class Loan:
    """Marks a storage as visible to another library, for as long as this object lives."""

    __slots__ = ("__array_struct__", "array", "storage")
    __array_struct__: Any  # with this and `array`, a loan can be the base of a NumPy array
    array: Any

    def __init__(self, storage: Storage) -> None:
        with lock:
            if traces:
                settle(storage)
            storage.loans += 1
            self.storage = storage

    def __del__(self) -> None:
        if hasattr(self, "storage"):
            self.storage.loans -= 1


def release_memory() -> None:
    with lock:
        for plan in list(plans):
            plan.release()


def _before_fork() -> None:
    """A child cannot use its parent's GPU, nor wait for a thread that held the lock."""
    lock.acquire()
    settle_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lock.release, after_in_child=lock.release)
