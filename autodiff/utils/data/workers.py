"""Processes that read batches ahead of the training loop."""

from __future__ import annotations

import gc
import itertools
import multiprocessing
import pickle
import random
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.functions.generator import default_generator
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


def prefetched(loader: Any, reader: Reader, requests: Iterator[Any], seed: int) -> Iterator[Any]:
    """Start the loader's workers and give their batches in order. They stop when the iterator ends or is dropped."""
    batches = _in_turn(loader, reader, requests, seed)
    next(batches)  # runs it as far as the first wait, so that they are at work before a batch is asked for
    return batches


def _in_turn(loader: Any, reader: Reader, requests: Iterator[Any], seed: int) -> Iterator[Any]:
    waiting: deque[_Worker] = deque()

    def ask(worker: _Worker) -> None:
        for request in itertools.islice(requests, 1):
            worker.send(request)
            waiting.append(worker)

    with ExitStack() as running:
        workers = []
        for number in range(loader.num_workers):
            workers.append(
                _Worker(loader, reader, WorkerInfo(number, loader.num_workers, seed + number, loader.dataset))
            )
            running.callback(workers[-1].stop)
        for worker in workers * loader.prefetch_factor:
            ask(worker)
        yield None
        while waiting:
            worker = waiting.popleft()
            for batch in worker.receive(loader.timeout or None):
                ask(worker)
                yield batch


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
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, self._pipe, reader, info, loader.worker_init_fn)
        self._process = context.Process(target=_serve, args=arguments, name=self._name, daemon=True)
        with theirs:
            self._process.start()

    def send(self, request: Any) -> None:
        with suppress(ConnectionError):  # if it has died, `receive` says so
            self._pipe.send(request)

    def receive(self, timeout: float | None) -> list[Any]:
        """Its next batch in a list, which is empty once its stream has ended."""
        try:
            answer = self._pipe.recv_bytes() if self._pipe.poll(timeout) else None
        except (EOFError, OSError):
            self._process.join(1)
            raise WorkerError(
                f"{self._name} died with exit code {self._process.exitcode}; try num_workers=0 to see why"
            ) from None
        if answer is None:
            raise WorkerError(f"{self._name} gave no batch within the timeout of {timeout} seconds")
        batches = pickle.loads(answer)
        if isinstance(batches, Exception):
            raise batches
        return batches

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(
    pipe: Connection, parents_end: Connection, reader: Reader, info: WorkerInfo, prepare: Callable[[int], Any] | None
) -> None:
    """A worker's life: answer each request until the training process stops it or dies."""
    global _this_worker
    _this_worker = info
    parents_end.close()
    gc.freeze()  # inherited garbage may hold a device's buffers, and freeing those would call its driver
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the training process to handle
    default_generator.manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(info.seed % 2**32)
    answers = _answers(reader, info, prepare, _received(pipe))
    with ThreadPoolExecutor(1) as sender:  # so that a full pipe does not hold up the next batch
        for answer in answers:
            sender.submit(pipe.send_bytes, answer)


def _received(pipe: Connection) -> Iterator[Any]:
    with suppress(EOFError, OSError):
        while True:
            yield pipe.recv()


def _answers(
    reader: Reader, info: WorkerInfo, prepare: Callable[[int], Any] | None, requests: Iterator[Any]
) -> Iterator[bytes]:
    """One for each request: its batch in a list, an empty list after the end of a stream, or an error."""
    try:
        if prepare is not None:
            prepare(info.id)
        for batch in reader.batches(requests):
            yield pickle.dumps([batch], pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        yield _pickled(error, info)
    for _ in itertools.chain([None], requests):  # the first is the request that found the end
        yield pickle.dumps([])


def _pickled(error: Exception, info: WorkerInfo) -> bytes:
    """An error as the training process will raise it, with the worker's traceback."""
    note = f"Raised in DataLoader worker {info.id}:\n{''.join(traceback.format_exception(error))}"
    try:
        error.add_note(note)
        pickle.loads(packed := pickle.dumps(error))
    except Exception:
        return pickle.dumps(WorkerError(note))
    return packed
