"""The pending work of one thread on one device.

Recording an operation is one step down the trie, and gives storages that are filled at the next flush. A *stretch*
is what the program does between two `cut`s, which come at a read of a value, the end of an optimizer's step, a move
off the device, or a write to part of a storage. Where a stretch leaves the paths that have plans, `policy.sample`
may have the rest of it run eagerly, with each composite that is known still as one call. Cuts fall in the same places
either way, so the next stretch starts at the root.

A stretch is also flushed early when it grows long, or when something that is not recorded needs one of its values.
Early flushes happen only while recording, so the operations after an early flush belong to the same sample.

Moving `position` is the last thing that recording does, and `_rewind` undoes the earlier steps. So an exception at
any point, such as Ctrl-C, leaves the operation either recorded or not.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from operator import call
from typing import Any

from dispatch import dtypes, execute, settings
from dispatch import primitives as P
from dispatch.devices import Device
from dispatch.errors import UnsupportedError
from dispatch.graph.composite import Composite
from dispatch.layout import Layout
from dispatch.lazy import policy
from dispatch.lazy.trie import Entry, Operation, Write, is_huge, operands_of
from dispatch.lazy.unfused import UnfusedTrace
from dispatch.primitives.formulas import Formula
from dispatch.primitives.templates import Template
from dispatch.registry import backend_for
from dispatch.storages import pending
from dispatch.storages.pending import LostStorage, PendingStorage, StaleStorage, lock
from dispatch.tensor import DispatchTensor, Storage, new_tensor
from dispatch.tiering.costs import CALLS_TO_DECOMPOSE
from dispatch.tiering.report import reports
from dispatch.wording import user_line

_ORDINARY = frozenset(P.TABLE.values()).difference(P.FAULTS)
_INT64 = range(-(2**63), 2**63)
_MOST_ENTRIES = 1 << 16
_MOST_SKIPPED, _WEIGHT_AFTER_SKIPPING = 1 << 16, 4  # a program that never reads a value is still sampled
_MOST_FRUITLESS = 4  # early flushes of a sample that show no sign of recurring
_MANY_OPERANDS = 8
_SMALL_COPY = 1 << 16  # bytes
_REENTERED = (
    "a signal handler or a finalizer used tensors in the middle of a lazy operation; "
    "have it set a flag, and act on that in the loop"
)
_new: Any = object.__new__


class Trace:
    def __init__(self, device: Device) -> None:
        pending.settle_orphans()
        self.device, self._defers_faults = device, backend_for(device).defers_faults
        self.thread = threading.current_thread()
        self.root = self.position = Entry(None, None, 0)
        self.inputs: dict[Storage, int] = {}  # each input's reference, as `trie` defines it
        self._written: list[Storage] = []
        self._results: list[weakref.ref[Storage]] = []
        self._numbers: list[Any] = []
        self._offsets: list[int] = []
        self._first_key: Any = None
        self._busy = False  # in the middle of recording or running
        self._last_backward = -1  # the stretch that had the latest backward pass
        self._compiler, self._entries = policy.TraceCompiler(device), 0
        self.stretches = 0
        self.skipping = False  # whether the rest of this stretch runs eagerly
        self._skipped_from = self.root
        self._eager = 0  # primitives that were not recorded, and are in no report yet
        self._skipped = 0  # primitives in the rest of this stretch
        self._weight = 0  # how many stretches this one stands for, if it is a sample
        self._fruitless = 0
        self._unknown: Counter[int] = Counter()  # by key, the skipped calls of composites that have no decomposition
        self._earlier_ends: deque[Entry] = deque(maxlen=8)  # of this stretch

    # Recording

    def record(self, operation: P.Call, operands: Sequence[Any]) -> Any:
        """The result of a primitive, or None if it is to run eagerly."""
        if self.skipping:
            self._eager += 1
            self._skipped += 1
            if operation.is_large:
                self._skipped_from.large += 1
            if self._skipped >= _MOST_SKIPPED:
                self._stop_skipping()
            return None
        storages, offsets, numbers = [], [], []
        for x in operands:
            if isinstance(x, DispatchTensor):
                storages.append(x.storage)
                offsets.append(x.offset)
            elif type(x) is int and x not in _INT64:
                return None
            else:
                numbers.append(x)
        is_plain = operation.primitive in _ORDINARY and operation.result.dtype is not dtypes.int64
        if (is_plain and len(storages) < _MANY_OPERANDS) or self._can_wait(operation, storages):
            with lock:
                if entry := self._next(operation, operation):
                    results = self._append(entry, operation, storages, offsets, numbers, (operation.result,))
                    if results is not None:
                        return new_tensor(results[0], operation.result)
        self._eager += 1
        return None

    def _stop_skipping(self) -> None:
        self.cut()
        self._weight = _WEIGHT_AFTER_SKIPPING

    def _can_wait(self, operation: P.Call, storages: list[Storage]) -> bool:
        """Whether to record a primitive, as opposed to running it at once.

        If the device checks indices immediately, arithmetic on computed indices runs at once, to spare the check a
        flush. So does stacking a batch of computed samples, since which of them share a storage differs at each step.
        """
        if operation.primitive in P.FAULTS:
            return self._defers_faults
        if operation.primitive not in _ORDINARY:
            return isinstance(operation.primitive, Formula | Template)  # a user's kernel may check its accesses
        is_known = all(type(storage) is Storage for storage in storages)
        return not is_known or (self._defers_faults and len(storages) < _MANY_OPERANDS)

    def write(self, target: DispatchTensor, source: DispatchTensor) -> bool:
        """Record a write, or return False if it is to run eagerly."""
        if target.layout.size < target.storage.layout.size:
            self.cut()  # a plan would copy the rest of the storage, which may be a whole replay buffer
            return False
        if self.skipping or target.storage.loans:
            return False
        operation, storages = Write(target.layout, source.layout), [target.storage, source.storage]
        with lock:
            entry = self._next(operation, operation)
            offsets = [target.offset, source.offset]
            return entry is not None and self._append(entry, operation, storages, offsets, (), (), (0,)) is not None

    def wants(self, key: int, description: Any) -> bool:
        """Whether a composite with this key is worth decomposing: it would be recorded now, or it keeps recurring."""
        with lock:
            if not self.skipping and self._next(key, description) is not None:
                return True
        if len(self._unknown) > _MOST_ENTRIES:
            self._unknown.clear()
        self._unknown[key] += 1
        return self._unknown[key] >= CALLS_TO_DECOMPOSE

    def apply(
        self, composite: Composite, storages: list[Storage], offsets: list[int], given: Sequence[Any] = ()
    ) -> list[Storage] | None:
        """The results of a composite, or None if its parts are to be run instead."""
        if not self.skipping:
            results = self._record_composite(composite, storages, offsets, given)
            if results is not None or not self.skipping:
                return results
        runner = execute.active.eager_plans.runner_in_lazy_mode(composite)
        if (results := composite.run_now(storages, offsets, given, runner)) is not None:
            self._eager += len(composite.calls)
            self._skipped += len(composite.calls)
            if self._skipped >= _MOST_SKIPPED:
                self._stop_skipping()
        return results

    def _record_composite(
        self, composite: Composite, storages: list[Storage], offsets: list[int], given: Sequence[Any]
    ) -> list[Storage] | None:
        written = [n for n, _ in composite.writes] if composite.writes else ()
        if written and not composite.can_overwrite(storages):
            return None
        if composite.checks is not None:
            composite.checks(storages, offsets)
        with lock:
            # Feeds call the user's objects, which may flush, so they are read first. Random draws advance a
            # generator, so they wait until the call is sure to be recorded.
            numbers = () if composite.draws or not composite.reads else composite.numbers(given)
            if (entry := self._next(composite.key, composite)) is None:
                return None
            results = self._append(entry, composite, storages, offsets, numbers, composite.results, written, given)
            if results is not None and written:
                for n, count in composite.writes:
                    storages[n].writes += count
                if any(storages[n].loans for n in written):
                    self.flush()
            return results

    def _next(self, key: Any, description: Any) -> Entry | None:
        """The entry for the next operation, or None if the rest of the stretch is to run eagerly."""
        position = self.position
        if position.long and key == self._first_key:
            self.flush()  # a loop that never reads is cut at its own period, so that its traces recur
            position = self.position
        entry = position.children.get(key)
        return entry if entry is not None and entry.open else self._unplanned(key, description)

    def _unplanned(self, key: Any, description: Any) -> Entry | None:
        position = self.position
        if (entry := position.children.get(key)) is None:
            if position.children:
                for report in reports:
                    report.note_novel(user_line(), description)
            entry = position.children[key] = Entry(position, key, self.stretches)
            self._entries += 1
        if not (self._weight or entry.open or settings.compiles_always or execute.active.free_plans):
            self._weight = policy.sample(entry, self.stretches)
            if not self._weight:
                if self.inputs or position is not self.root:
                    self._rewind()
                    self.flush()
                self.skipping, self._skipped_from = True, entry
                return None
        return entry

    def _append(
        self,
        entry: Entry,
        operation: Any,
        storages: list[Storage],
        offsets: list[int],
        numbers: Sequence[Any],
        layouts: Sequence[Layout],
        written: Sequence[int] = (),
        given: Sequence[Any] = (),
    ) -> list[Storage] | None:
        if self._busy:
            raise UnsupportedError(_REENTERED)
        try:
            self._busy = True
            content, inputs = [operation], self.inputs
            for storage in storages:
                if type(storage) is PendingStorage and storage.trace is self:
                    content.append(storage.slot)
                elif (reference := inputs.get(storage)) is not None:
                    content.append(reference)
                elif type(storage) is Storage and not storage.loans:
                    inputs[storage] = ~len(inputs)
                    content.append(storage.layout)
                else:
                    offsets = offsets.copy()  # the caller's offsets must still match the caller's storages
                    if (layout := self._enrol_unusual(operation, storage, len(content) - 1, offsets, written)) is None:
                        self._rewind()
                        return None
                    content.append(layout)
            if content != entry.content and (entry := self._sibling(entry, content)) is None:  # type: ignore[assignment]
                return None
            if self.position is self.root:
                pending.traces[self], self._first_key = None, entry.gate.key
            if written:
                self._will_write([storages[n] for n in written])
            self._offsets += offsets
            self._numbers += operation.numbers(given) if type(operation) is Composite and operation.draws else numbers
            results, slots = [], self._results
            for layout in layouts:
                storage = _new(PendingStorage)
                storage.layout, storage.trace, storage.slot = layout, self, len(slots)
                storage.writes = storage.data_writes = storage.loans = 0
                storage.refusal = None
                slots.append(weakref.ref(storage))
                results.append(storage)
            self.position = entry
        except BaseException:
            self._rewind()
            raise
        finally:
            self._busy = False
        if entry.full:
            self.flush()
        return results

    def _enrol_unusual(
        self, operation: Operation, storage: Storage, position: int, offsets: list[int], written: Sequence[int]
    ) -> Layout | None:
        """Make an input of a storage that another thread is to produce, or that another library can write to.

        A lent storage is copied now. Returns None where the copy would cost more than running the operation eagerly.
        """
        if storage.actual is not storage:
            return None
        buffer = storage.buffer
        if storage.loans and position not in written:
            layout = operands_of(operation)[position]
            span = layout.span
            if span.nbytes > _SMALL_COPY and (_is_table(operation, position) or span.size > 4 * layout.size):
                return None
            copy = execute.snapshot((buffer, offsets[position] - layout.before), span)
            storage, offsets[position] = Storage(copy, span), layout.before
        self.inputs[storage] = ~len(self.inputs)
        return storage.layout

    def _sibling(self, gate: Entry, content: list[Any]) -> Entry | None:
        """The entry for an operation whose operands differ from those of its first visit to this place in the trie."""
        if is_huge(content[0]):
            self._rewind()
            return None
        entry = self._unplanned(tuple(content), content[0]) if gate.content else gate
        if entry is not None and not entry.content:
            entry.gate = gate
            entry.define(content)
        return entry

    def _will_write(self, storages: list[Storage]) -> None:
        for other in [trace for trace in pending.traces if trace is not self]:
            if not other.inputs.keys().isdisjoint(storages):
                other.flush()
        self._written += (real := [storage for storage in storages if type(storage) is Storage])
        for storage in real:
            storage.trace, storage.__class__ = self, StaleStorage

    def _rewind(self) -> None:
        """Forget whatever a half-recorded operation has added."""
        totals, self._busy = self.position.totals, False
        while len(self.inputs) > totals.inputs:
            self.inputs.popitem()[0].__class__ = Storage  # in case it was to be written
        if not totals.entries:
            pending.traces.pop(self, None)
        del self._results[totals.results :], self._numbers[totals.numbers :], self._offsets[totals.offsets :]

    # Flushing

    def cut(self) -> None:
        """Flush, and start a new stretch."""
        try:
            if self in pending.traces:
                self.flush()
        finally:
            self.stretches += 1
            self.skipping, self._skipped, self._weight, self._fruitless = False, 0, 0, 0
            self._earlier_ends.clear()
            if self._eager:
                self.report_eager()
        if self._entries > _MOST_ENTRIES:
            with lock:
                self._entries = self.root.prune()
                if self._entries > _MOST_ENTRIES // 2:
                    self.root.children, self._entries = {}, 0

    def after_backward(self) -> None:
        """Cut a loop that has no cut of its own, such as one that accumulates gradients or updates by hand."""
        if self._last_backward == self.stretches:
            self.cut()
        self._last_backward = self.stretches

    def report_eager(self) -> None:
        for report in reports:
            report.unfused_operations += self._eager
        self._eager = 0

    def flush(self) -> None:
        """Run all that has been recorded."""
        with lock:
            if self not in pending.traces:
                return
            if self._busy:
                raise UnsupportedError(_REENTERED)
            end, line, results = self.position, user_line(), list(map(call, self._results))
            plan = end.ending and end.ending.plan
            if not (plan and plan.fits(results, self._offsets)):
                plan = self._plan_for(end, results, line)
            weight = self._weight or 1
            self._run(plan or UnfusedTrace(end), results)
            self._earlier_ends.append(end)
            if plan is not None:
                self._weight = 0
                self._compiler.work += end.ending.eager_seconds  # type: ignore[union-attr]
            for report in reports:
                report.flushes[line] += weight
                if plan is None:
                    report.unfused_operations += end.totals.primitives
                else:
                    report.fused_operations += end.totals.primitives

    def _plan_for(self, end: Entry, results: list[Any], line: str) -> Any:
        """A new plan, if the policy wants one. Compiling may be interrupted, and the trace then stays pending."""
        weight, is_free = self._weight or 1, execute.active.free_plans > 0
        plan = self._compiler.consider(end, results, self._offsets, weight, settings.compiles_always or is_free)
        execute.active.free_plans -= is_free
        assert end.ending is not None
        if plan is not None:
            policy.open_paths([*self._earlier_ends, end])
        elif end.ending.obstacle or end.ending.samples == 1:
            self._fruitless += 1
            if self._fruitless >= _MOST_FRUITLESS:
                self._weight = 0
        for report in reports:
            if plan is None:
                report.note_unfused(line, end.ending.obstacle or "not repeated enough to repay compiling", weight)
            else:
                report.plans_compiled += 1
        return plan

    def _run(self, work: Callable[..., None], results: list[Any]) -> None:
        """Writes in place can be neither undone nor repeated, so Ctrl-C waits for the end."""
        interrupts: list[Any] = []
        handler = _defer_interrupts(interrupts)
        try:
            self._busy = True
            work(self.inputs, results, self._numbers, self._offsets)
        except BaseException as error:
            error.add_note("It arose in lazy work that was recorded earlier, and the rest of that work was dropped")
            for storage in [x for x in results if x is not None and type(x) is not Storage]:
                storage.__class__ = LostStorage
            raise
        finally:
            try:
                self._clear(handler)
            except BaseException:  # from another signal's handler, such as a timeout's
                self._clear(handler)
                raise
            if interrupts:
                handler(*interrupts[0])

    def _clear(self, handler: Any) -> None:
        """Start again at the root, and put back the handler of Ctrl-C. Calling this twice is safe."""
        for storage in self._written:
            storage.__class__ = Storage
        self.inputs, self._written, self._results, self._numbers, self._offsets = {}, [], [], [], []
        self.position, self._busy = self.root, False
        pending.traces.pop(self, None)
        if handler is not None:
            _signal.signal(_signal.SIGINT, handler)


def _defer_interrupts(interrupts: list[Any]) -> Any:
    """Collect Ctrl-C in a list, and return the handler to put back. Other threads are never interrupted.

    The public `signal.signal` converts its arguments to enums, which makes this take 13 µs a flush in place of 1.7.
    """
    if not callable(_signal.getsignal(_signal.SIGINT)):
        return None
    try:
        return _signal.signal(_signal.SIGINT, lambda *arguments: interrupts.append(arguments))
    except ValueError:
        return None


def _is_table(operation: Operation, position: int) -> bool:
    if isinstance(operation, Composite):
        return position in operation.looked_up
    return isinstance(operation, P.Call) and operation.primitive is P.gather and position == 0
