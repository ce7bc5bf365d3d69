"""Deals a dataset's indices out to the ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sized

import numpy as np

from autodiff.distributed.world import require_rank, world
from autodiff.utils.data.sampler import Sampler, batch_count, shuffled


class DistributedSampler(Sampler[int]):
    """Every `num_replicas`-th index of an order that all ranks share. Call `set_epoch` for a new order.

    So that all get equally many, the first few are repeated, or with `drop_last` the last few are left out.
    With `pad=False` each index comes exactly once, and some ranks get one fewer.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        self.num_replicas = world().size if num_replicas is None else num_replicas
        self.rank = world().rank if rank is None else rank
        require_rank(self.rank, self.num_replicas, "DistributedSampler: rank")
        self.dataset, self.shuffle, self.seed, self.drop_last, self.pad = dataset, shuffle, seed, drop_last, pad
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. It depends on `seed` and this number alone."""
        self.epoch = epoch

    @property
    def total_size(self) -> int:
        """How many indices all the ranks draw in an epoch."""
        count = len(self.dataset)
        if self.pad or self.drop_last:
            return batch_count(count, self.num_replicas, self.drop_last) * self.num_replicas
        return count

    def _order(self) -> Iterator[int]:
        count, random = len(self.dataset), np.random.default_rng([self.seed % 2**64, self.epoch])
        return shuffled(count, random) if self.shuffle else iter(range(count))

    def __iter__(self) -> Iterator[int]:
        repeated = itertools.chain.from_iterable(self._order() for _ in range(self.num_replicas))
        return itertools.islice(repeated, self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return len(range(self.rank, self.total_size, self.num_replicas))

    num_samples = property(__len__)
