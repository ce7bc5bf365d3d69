"""An epoch whose batches can be taken several at a time, stacked, as a compiled function's `many` wants them."""

from __future__ import annotations

import itertools
from typing import Any

from autodiff.base import trees
from autodiff.utils.data.collate import default_collate
from autodiff.utils.data.dataloader import DataLoader
from autodiff.utils.data.dataset import gatherer
from autodiff.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler

_MOST_BYTES = 16 << 20  # the most bytes that are gathered at once


class _Stacked:
    """Batches that are stacked already."""

    def __init__(self, batches: Any) -> None:
        self._batches, self._taken, self._count = batches, 0, len(trees.tensors(batches)[0])

    def take(self, most: int) -> tuple[Any, int]:
        """Up to `most` batches, and their number. One alone is not stacked."""
        start, count = self._taken, min(most, self._count - self._taken)
        self._taken += count
        index = start if count == 1 else slice(start, start + count)
        return trees.mapped(lambda x: x[index], self._batches), count


class _Gathered:
    """The rows of tensors, which one gather takes for many batches."""

    def __init__(self, loader: DataLoader[Any], gather: Any) -> None:
        self._requests, self._gather, self._size = loader._requests()[1], gather, loader.batch_sampler.batch_size
        self._left = len(loader.batch_sampler.sampler) // self._size  # full batches, without a short last one
        self._most = max(_MOST_BYTES // max(self._size * sum(x.nbytes for x in trees.tensors(gather([0]))), 1), 1)

    def take(self, most: int) -> tuple[Any, int]:
        requests = list(itertools.islice(self._requests, max(min(most, self._most, self._left), 1)))
        self._left -= (count := len(requests))
        if count <= 1:
            return self._gather(requests[0]) if count else None, count
        rows = self._gather(list(itertools.chain.from_iterable(requests)))
        return trees.mapped(lambda x: x.unflatten(0, (count, self._size)), rows), count


def stacks_of(loader: Any) -> _Stacked | _Gathered | None:
    """Begin an epoch, as `iter(loader)` would, and give its stacks; None if reading ahead could change the batches."""
    if callable(getattr(loader, "stacked", None)):
        return _Stacked(loader.stacked())
    if type(loader) is not DataLoader or loader.collate_fn is not default_collate:
        return None
    sampler, gather = loader.batch_sampler, gatherer(loader.dataset)
    is_plain = type(sampler) is BatchSampler and type(sampler.sampler) in (RandomSampler, SequentialSampler)
    return _Gathered(loader, gather) if is_plain and gather and len(loader.dataset) else None
