"""Processes that read batches ahead of the training loop."""

from __future__ import annotations

import gc
import itertools
import multiprocessing
import os
import random
import signal
import socket
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.functions.generator import default_generator
from autodiff.utils.data.channel import Channel, Frames, packed, unpacked
from dispatch.errors import AutodiffError

if TYPE_CHECKING:
    from autodiff.utils.data.dataloader import Reader


class WorkerError(AutodiffError, RuntimeError):
    """A loader's worker died, or took too long."""


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's place among its loader's workers, its seed, and its own copy of the dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_this_worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Inside a loader's worker, which one it is; elsewhere None. A stream uses it to take only its share."""
    return _this_worker


@dataclass(frozen=True)
class _Begin:
    """Tells a worker that a pass begins, and which earlier ones may still ask for batches."""

    seed: int
    unfinished: frozenset[int]


class Workers:
    """A loader's workers. They stop after one pass, or if they are persistent, when this object is dropped."""

    def __init__(self, loader: Any, reader: Reader, seed: int) -> None:
        self._settings, self._persistent = _settings_of(loader), loader.persistent_workers
        self._numbers, self._unfinished = itertools.count(), set[int]()
        self._workers: list[_Worker] = []
        self._stop = weakref.finalize(self, _stop_all, self._workers, os.getpid())
        try:
            for n in range(loader.num_workers):
                info = WorkerInfo(n, loader.num_workers, seed + n, loader.dataset)
                self._workers.append(_Worker(loader, reader, info))
        except BaseException:
            self._stop()
            raise

    def can_serve(self, loader: Any) -> bool:
        """Whether all the workers still run, and were started with the settings that the loader has now."""
        return self._settings == _settings_of(loader) and not any(worker.stopped for worker in self._workers)

    def batches(self, requests: Iterator[Any], seed: int, ahead: int, timeout: float | None) -> Iterator[Any]:
        """One pass's batches, in order."""
        batches = self._one_pass(requests, seed, ahead, timeout)
        next(batches)  # runs to the first wait, so that the workers are busy before a batch is asked for
        return batches

    def _one_pass(self, requests: Iterator[Any], seed: int, ahead: int, timeout: float | None) -> Iterator[Any]:
        waiting: deque[tuple[_Worker, list[Frames]]] = deque()

        def ask(worker: _Worker) -> None:
            for request in itertools.islice(requests, 1):
                waiting.append((worker, worker.ask(number, request)))

        self._unfinished.add(number := next(self._numbers))
        try:
            for n, worker in enumerate(self._workers):
                worker.send(number, _Begin(seed + n, frozenset(self._unfinished)))
            for worker in self._workers * ahead:
                ask(worker)
            yield None
            while waiting:
                worker, slot = waiting.popleft()
                for batch in worker.receive(slot, timeout):
                    ask(worker)
                    yield batch
        finally:
            self._unfinished.remove(number)
            if not self._persistent:
                self._stop()


def _settings_of(loader: Any) -> list[Any]:
    names = ("num_workers", "persistent_workers", "collate_fn", "worker_init_fn", "multiprocessing_context")
    return [os.getpid(), *(getattr(loader, name) for name in names)]


def _stop_all(workers: list[_Worker], owner: int) -> None:
    if os.getpid() == owner:  # a fork inherits the list, but not the workers
        for worker in workers:
            worker.stop()


def _context(chosen: Any) -> Any:
    """Forking where it is safe, so that a dataset need not be picklable and a script needs no main guard."""
    if chosen is None and sys.platform == "linux":
        chosen = "fork"
    return multiprocessing.get_context(chosen) if chosen is None or isinstance(chosen, str) else chosen


class _Worker:
    """The training process's end of one worker."""

    def __init__(self, loader: Any, reader: Reader, info: WorkerInfo) -> None:
        context = _context(loader.multiprocessing_context)
        self._name = f"DataLoader worker {info.id}"
        self._slots: deque[list[Frames]] = deque()  # one for each request that is not yet answered
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        arguments = (theirs, ours, reader, info, loader.worker_init_fn)
        self._process = context.Process(target=_serve, args=arguments, name=self._name, daemon=True)
        with theirs:
            self._process.start()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """A failure or Ctrl-C may leave half a message in the channel, so no later pass can use this worker."""
        try:
            yield
        except BaseException:
            self.stop()
            raise

    def send(self, number: int, message: Any) -> None:
        with self._talking(), suppress(OSError):  # if it has died, `receive` says so
            self._channel.send(packed((number, message)))

    def ask(self, number: int, request: Any) -> list[Frames]:
        """Request a batch for the pass of this number. Gives the slot that its answer will go to."""
        with self._talking():
            self._slots.append([])
            self.send(number, request)
        return self._slots[-1]

    def receive(self, slot: list[Frames], timeout: float | None) -> list[Any]:
        """The slot's batch in a list, which is empty once its stream has ended.

        Answers come in the order of the requests, so those of another pass, even a dropped one, may come first.
        """
        with self._talking():
            while not slot:
                self._slots[0].append(self._next_answer(timeout))
                self._slots.popleft()
        batches = unpacked(slot.pop())
        if isinstance(batches, Exception):
            raise batches
        return batches

    def _next_answer(self, timeout: float | None) -> Frames:
        try:
            if self._channel.has_message(timeout):
                return self._channel.receive()
        except (EOFError, OSError):
            self._process.join(1)
            raise WorkerError(
                f"{self._name} died with exit code {self._process.exitcode}; try num_workers=0 to see why"
            ) from None
        raise WorkerError(f"{self._name} gave no batch within the timeout of {timeout} seconds")

    @property
    def stopped(self) -> bool:
        return self._channel.closed

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._channel.close()


def _serve(
    end: socket.socket,
    parents_end: socket.socket,
    reader: Reader,
    info: WorkerInfo,
    prepare: Callable[[int], Any] | None,
) -> None:
    """A worker's life: answer each request until the training process stops it or dies."""
    parents_end.close()
    gc.freeze()  # inherited garbage may hold a device's buffers, and freeing those would call its driver
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the training process to handle
    _become(info)
    failure = _prepared(prepare, info)
    channel, passes = Channel(end), dict[int, _Pass]()
    with ThreadPoolExecutor(1) as sender:  # so that a full socket does not hold up the next batch
        for number, message in _received(channel):
            if isinstance(message, _Begin):
                passes = {n: each for n, each in passes.items() if n in message.unfinished}
                passes[number] = _Pass(reader, info)
                if prepare is None:  # `worker_init_fn` may have chosen seeds of its own
                    _become(replace(info, seed=message.seed))
            else:
                sender.submit(channel.send, failure or passes[number].answer(message))


def _become(info: WorkerInfo) -> None:
    global _this_worker
    _this_worker = info
    default_generator.manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(info.seed % 2**32)


def _prepared(prepare: Callable[[int], Any] | None, info: WorkerInfo) -> Frames | None:
    """Call `worker_init_fn`. If it fails, its error is the answer to every request."""
    try:
        if prepare is not None:
            prepare(info.id)
    except Exception as error:
        return _packed_error(error, info)
    return None


def _received(channel: Channel) -> Iterator[Any]:
    with suppress(EOFError, OSError):
        while True:
            yield unpacked(channel.receive())


class _Pass:
    """A worker's place in one pass over its dataset."""

    def __init__(self, reader: Reader, info: WorkerInfo) -> None:
        self._requests = requests = list[Any]()  # the reader takes one for each batch
        self._answers = _answers(reader, info, (requests.pop() for _ in itertools.count()))

    def answer(self, request: Any) -> Frames:
        """The batch in a list, or an error. After an error or the end of a stream, the list is empty."""
        self._requests[:] = [request]
        return next(self._answers, packed([]))


def _answers(reader: Reader, info: WorkerInfo, requests: Iterator[Any]) -> Iterator[Frames]:
    try:
        for batch in reader.batches(requests):
            yield packed([batch])
    except Exception as error:
        yield _packed_error(error, info)


def _packed_error(error: Exception, info: WorkerInfo) -> Frames:
    """An error as the training process will raise it, with the worker's traceback."""
    note = f"Raised in DataLoader worker {info.id}:\n{''.join(traceback.format_exception(error))}"
    try:
        error.add_note(note)
        unpacked(frames := packed(error))
    except Exception:
        return packed(WorkerError(note))
    return frames
