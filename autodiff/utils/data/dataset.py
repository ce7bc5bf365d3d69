"""Datasets, and ways to cut and join them."""

from __future__ import annotations

import itertools
import math
import operator
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from autodiff.functions.creation import tensor
from autodiff.functions.generator import Generator
from autodiff.tensor_class import Tensor
from autodiff.utils.data.sampler import host_random, shuffled
from dispatch.errors import ArgumentError, DTypeError, IndexingError, ShapeError, UnsupportedError

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """The base of datasets that are read by index. A subclass writes `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> Sample:
        raise UnsupportedError(f"{type(self).__name__} must define __getitem__()")

    def __add__(self, other: Any) -> Dataset[Sample]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample]):
    """The base of datasets that are read as a stream. A subclass writes `__iter__`."""

    def __iter__(self) -> Iterator[Sample]:
        raise UnsupportedError(f"{type(self).__name__} must define __iter__()")

    def __add__(self, other: Any) -> Dataset[Sample]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """The rows of tensors of one length. A loader takes each batch with one gather, on the tensors' device."""

    def __init__(self, *tensors: Tensor) -> None:
        if not all(isinstance(t, Tensor) for t in tensors):
            raise DTypeError("TensorDataset: expected tensors; convert each with autodiff.tensor()")
        if len({t.shape[:1] for t in tensors}) != 1 or not tensors[0].ndim:
            raise ShapeError(f"TensorDataset: expected tensors of one length, got {[tuple(t.shape) for t in tensors]}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(t[index] for t in self.tensors)

    def __len__(self) -> int:
        return self.tensors[0].shape[0]


class Subset(Dataset[Sample]):
    """The samples of a dataset at the given indices."""

    def __init__(self, dataset: Any, indices: Sequence[int] | Tensor) -> None:
        self.dataset = dataset
        self.indices = indices.tolist() if isinstance(indices, Tensor) else indices

    def __getitem__(self, index: Any) -> Sample:
        return self.dataset[[self.indices[i] for i in index] if isinstance(index, list) else self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Sample]):
    """Indexed datasets, end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(map(is_stream, self.datasets)):
            raise ArgumentError("ConcatDataset: expected one or more indexed datasets; ChainDataset joins streams")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: Any) -> Sample:
        if not -len(self) <= index < len(self):
            raise IndexingError(f"ConcatDataset: index {index} is out of range for {len(self)} samples")
        index %= len(self)
        part = bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Sample]):
    """Streams, end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def random_split(dataset: Any, lengths: Sequence[float], generator: Generator | None = None) -> list[Subset[Any]]:
    """Cut a dataset at random into subsets. `lengths` are counts, or fractions that add up to 1."""
    total, counts = len(dataset), list(lengths)
    if math.isclose(sum(counts), 1):
        counts = [math.floor(total * fraction) for fraction in counts]
        for extra in range(total - int(sum(counts))):
            counts[extra % len(counts)] += 1
        if 0 in counts:
            warnings.warn(f"random_split: {total} samples leave a subset empty: {counts}", stacklevel=2)
    if sum(counts) != total or any(count < 0 or count != int(count) for count in counts):
        raise ArgumentError(f"random_split: lengths {list(lengths)} must add up to the {total} samples, or to 1")
    order = shuffled(total, host_random(generator))
    return [Subset(dataset, list(itertools.islice(order, int(count)))) for count in counts]


def is_stream(dataset: Any) -> bool:
    """Whether a dataset is read by iterating, and not by index."""
    indexed = getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__
    return isinstance(dataset, IterableDataset) or (not indexed and isinstance(dataset, Iterable))


def samples_at(dataset: Any, indices: Sequence[Any]) -> Any:
    """The samples of a batch, in one call if the dataset has `__getitems__`."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    if _reads_as(dataset, Subset):
        return samples_at(dataset.dataset, [dataset.indices[i] for i in indices])
    return [dataset[i] for i in indices]


def gatherer(dataset: Any) -> Callable[[Sequence[int]], Any] | None:
    """A function from indices to their collated batch, if the dataset is the rows of tensors."""
    if _reads_as(dataset, TensorDataset):
        return lambda indices: _rows(dataset.tensors, indices)
    if isinstance(dataset, Tensor):
        return lambda indices: _rows([dataset], indices)[0]
    if _reads_as(dataset, Subset) and (inner := gatherer(dataset.dataset)):
        return lambda indices: inner([dataset.indices[i] for i in indices])
    return None


def _reads_as(dataset: Any, base: type[Dataset[Any]]) -> bool:
    """False for a subclass that reads its samples in its own way, such as with a transform."""
    return getattr(type(dataset), "__getitem__", None) is base.__getitem__ and not hasattr(dataset, "__getitems__")


def _rows(tensors: Sequence[Tensor], indices: Sequence[int]) -> list[Tensor]:
    positions, length = np.fromiter(map(operator.index, indices), np.int64), tensors[0].shape[0]
    if (outside := positions[(positions < -length) | (positions >= length)]).size:
        raise IndexingError(f"DataLoader: index {outside[0]} is out of range for {length} samples")
    positions[positions < 0] += length
    uploaded = {device: tensor(positions, device=device) for device in {t.device for t in tensors}}
    return [t.index_select(0, uploaded[t.device]) for t in tensors]
