"""Orders in which to visit a dataset. Each yields its indices as they are asked for."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from autodiff.functions.creation import tensor
from autodiff.functions.generator import Generator, random_bits
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.devices import CPU
from dispatch.dtypes import float64
from dispatch.errors import ArgumentError, UnsupportedError

Index = TypeVar("Index", covariant=True)

_CHUNK = 4096
_MOST_SHUFFLED_AT_ONCE = 1 << 24


def host_random(generator: Generator | None) -> np.random.Generator:
    """A NumPy generator, seeded by one draw from `generator`, whose later draws do not depend on how much is read."""
    execute.refuse_capture("loading or shuffling data", "pass each batch to it as an argument")
    return np.random.default_rng(random_bits((4,), CPU, generator).numpy().view(np.uint32))


def shuffled(count: int, random: np.random.Generator) -> Iterator[int]:
    """`range(count)` in a random order. A very long one takes memory only for what has been read."""
    if count <= _MOST_SHUFFLED_AT_ONCE:
        order = random.permutation(count)
        for start in range(0, count, _CHUNK):
            yield from order[start : start + _CHUNK].tolist()
        return
    swapped: dict[int, int] = {}  # Fisher and Yates's shuffle, keeping only the places that it has disturbed
    for start in range(0, count, _CHUNK):
        picks = random.integers(np.arange(start, min(start + _CHUNK, count)), count)
        for place, pick in enumerate(picks.tolist(), start):
            yield swapped.get(pick, pick)
            swapped[pick] = swapped.get(place, place)
            swapped.pop(place, None)


def in_batches(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    """Lists of `size` items, and a shorter last one unless it is dropped."""
    items = iter(items)
    while len(batch := list(itertools.islice(items, size))) >= (size if drop_last else 1):
        yield batch


def batch_count(items: int, size: int, drop_last: bool) -> int:
    """How many lists `in_batches` gives."""
    return items // size if drop_last else -(-items // size)


def positive(value: Any, what: str) -> int:
    """`value`, which must be a positive integer."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ArgumentError(f"{what} must be a positive integer, got {value!r}")
    return int(value)


class Sampler(Generic[Index]):
    """The base of samplers. A subclass writes `__iter__`, and `__len__` if it knows it."""

    def __init__(self, data_source: Sized | None = None) -> None:
        """Older subclasses pass their dataset here. It is not stored, so they must keep it themselves."""

    def __iter__(self) -> Iterator[Index]:
        raise UnsupportedError(f"{type(self).__name__} must define __iter__()")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Every index in a new random order, or `num_samples` of them, with or without replacement."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        positive(len(data_source), "RandomSampler: the dataset's length")
        positive(self.num_samples, "RandomSampler: num_samples")

    @property
    def num_samples(self) -> int:
        """How many indices a pass draws."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._endless(host_random(self.generator)), self.num_samples)

    def _endless(self, random: np.random.Generator) -> Iterator[int]:
        while count := len(self.data_source):
            yield from random.integers(count, size=_CHUNK).tolist() if self.replacement else shuffled(count, random)

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given indices, in a new random order."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        indices = self.indices.tolist() if isinstance(self.indices, Tensor) else self.indices
        return (indices[i] for i in shuffled(len(indices), host_random(self.generator)))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each as likely as its weight."""

    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: Generator | None = None
    ) -> None:
        self.weights = tensor(weights, dtype=float64, device=CPU)
        self.num_samples = positive(num_samples, "WeightedRandomSampler: num_samples")
        self.replacement, self.generator = replacement, generator
        values = self.weights.numpy()
        if values.ndim != 1 or not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
            raise ArgumentError("WeightedRandomSampler: weights must be a flat list, finite, not negative, not all 0")
        if not replacement and num_samples > np.count_nonzero(values):
            raise ArgumentError(
                f"WeightedRandomSampler: cannot draw {num_samples} without replacement, "
                f"as only {np.count_nonzero(values)} weights are above 0"
            )

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._drawn(host_random(self.generator)), self.num_samples)

    def _drawn(self, random: np.random.Generator) -> Iterator[int]:
        weights = self.weights.numpy()
        if not self.replacement:  # a race of exponential clocks, each as fast as its weight
            yield from np.argsort(-weights / random.exponential(size=len(weights))).tolist()
            return
        totals = weights.cumsum()
        totals /= totals[-1]
        while True:
            yield from totals.searchsorted(random.random(_CHUNK), side="right").tolist()

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """Another sampler's indices, in lists of `batch_size`."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, positive(batch_size, "batch_size"), drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return in_batches(iter(self.sampler), self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return batch_count(len(self.sampler), self.batch_size, self.drop_last)
