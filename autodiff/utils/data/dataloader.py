"""The loader: a dataset and a sampler in, batches out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic

from autodiff.functions.generator import Generator
from autodiff.utils.data.collate import default_collate, default_convert
from autodiff.utils.data.dataset import Sample, gatherer, is_stream, samples_at
from autodiff.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    batch_count,
    host_random,
    in_batches,
    positive,
)
from autodiff.utils.data.workers import Workers
from dispatch import execute
from dispatch.errors import ArgumentError


@dataclass(frozen=True)
class Reader:
    """The part of a loader that turns requests into batches, in this process or in a worker."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool

    def batches(self, requests: Iterator[Any]) -> Iterator[Any]:
        """A batch for each request, which is its indices; a stream's requests only ask for the next."""
        if is_stream(self.dataset):
            items = in_batches(self.dataset, self.batch_size, self.drop_last) if self.batch_size else self.dataset
            return (self.collate(item) for _, item in zip(requests, items))
        if self.batched:
            return (self._batch(indices) for indices in requests)
        return (self.collate(self.dataset[index]) for index in requests)

    def _batch(self, indices: Any) -> Any:
        """Each sample may take its own random path, which would keep a lazy trace from ever recurring."""
        with execute.laziness(False):
            return self.collate(samples_at(self.dataset, indices))


class DataLoader(Generic[Sample]):
    """Gives a dataset's samples in batches, once for each `for` loop over it.

    `num_workers` processes read ahead, each by `prefetch_factor` batches. With `persistent_workers` they and their
    copies of the dataset last from one pass to the next. `pin_memory`, `pin_memory_device` and `in_order` are hints
    that change nothing here.
    """

    _workers: Workers | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        ordered = bool(shuffle) or sampler is not None
        _refuse(num_workers < 0 or timeout < 0, "num_workers and timeout must be 0 or more")
        _refuse(prefetch_factor is not None and not num_workers, "prefetch_factor needs num_workers above 0")
        _refuse(shuffle and sampler is not None, "give shuffle or a sampler, not both")
        _refuse(batch_size is None and drop_last, "drop_last needs a batch_size")
        if batch_sampler is not None:
            _refuse(
                batch_size != 1 or ordered or drop_last,
                "a batch_sampler replaces batch_size, shuffle, sampler and drop_last",
            )
            batch_size = None
        elif batch_size is not None:
            batch_size = positive(batch_size, "DataLoader: batch_size")
        if is_stream(dataset):
            _refuse(
                ordered or batch_sampler is not None,
                "an iterable dataset sets its own order; it takes no shuffle or sampler",
            )
        else:
            if sampler is None:
                sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
            if batch_size is not None:
                batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        if num_workers:
            prefetch_factor = 2 if prefetch_factor is None else positive(prefetch_factor, "DataLoader: prefetch_factor")
        self.dataset, self.batch_size, self.drop_last, self.generator = dataset, batch_size, drop_last, generator
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self._batched = batch_size is not None or batch_sampler is not None
        self.collate_fn = collate_fn or (default_collate if self._batched else default_convert)
        self.num_workers, self.prefetch_factor, self.timeout = num_workers, prefetch_factor, timeout
        self.worker_init_fn, self.multiprocessing_context = worker_init_fn, multiprocessing_context
        self.pin_memory, self.persistent_workers = pin_memory, persistent_workers

    def __setattr__(self, name: str, value: Any) -> None:
        fixed = ("dataset", "batch_size", "drop_last", "sampler", "batch_sampler")
        _refuse(name in fixed and name in vars(self), f"{name} cannot be changed; make a new loader")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None}  # a copy starts its own

    def __len__(self) -> int:
        if not is_stream(self.dataset):
            return len(self.batch_sampler if self._batched else self.sampler)
        return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)

    def _requests(self) -> tuple[Any, Iterator[Any]]:
        """Begins an epoch. Gives what seeds the workers, and the indices of each batch."""
        random = host_random(self.generator)  # drawn even without workers, so that they do not change the shuffle
        if is_stream(self.dataset):
            requests: Iterator[Any] = itertools.repeat(None)
        else:
            requests = iter(self.batch_sampler if self._batched else self.sampler)
            # Take the first request now, as workers would, since a lazy sampler draws its seed at that request.
            requests = itertools.chain(list(itertools.islice(requests, 1)), requests)
        return random, requests

    def __iter__(self) -> Iterator[Any]:
        random, requests = self._requests()
        if self._batched and self.collate_fn is default_collate and (gather := gatherer(self.dataset)):
            return map(gather, requests)  # quicker than a worker could hand it over
        reader = Reader(self.dataset, self.collate_fn, self._batched, self.batch_size, self.drop_last)
        if self.num_workers:
            return self._prefetched(reader, requests, seed=int(random.integers(1 << 62)))
        return reader.batches(requests)

    def _prefetched(self, reader: Reader, requests: Iterator[Any], seed: int) -> Iterator[Any]:
        workers = self._workers
        if workers is None or not workers.can_serve(self):
            workers = Workers(self, reader, seed)
        self._workers = workers if self.persistent_workers else None
        return workers.batches(requests, seed, self.prefetch_factor or 1, self.timeout or None)


def _refuse(wrong: Any, problem: str) -> None:
    if wrong:
        raise ArgumentError(f"DataLoader: {problem}")
