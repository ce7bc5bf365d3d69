"""Arithmetic on coordinates: an int64 matrix with a row for each sparse dimension and a column for each entry."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autodiff.functions.shapes import stack
from autodiff.tensor_class import Tensor
from dispatch import execute

_OUTSIDE = "Do that outside, and pass the result in"


def flattened(coordinates: Tensor, shape: Sequence[int]) -> Tensor:
    """Each entry's position among the sparse dimensions, in row-major order."""
    positions = coordinates[0]
    for dim in range(1, len(coordinates)):
        positions = positions * shape[dim] + coordinates[dim]
    return positions


def unflattened(positions: Tensor, sizes: Sequence[int]) -> Tensor:
    return stack([positions // max(math.prod(sizes[dim + 1 :]), 1) % max(n, 1) for dim, n in enumerate(sizes)])


def summed(entries: Tensor, slots: Tensor, count: int) -> Tensor:
    """`count` rows, each the sum of the entries that name it."""
    return entries.new_zeros(count, *entries.shape[1:]).index_add(0, slots, entries)


def distinct(positions: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct positions in order, and the slot of each entry among them. The host finds how many there are."""
    found, slots = np.unique(
        execute.to_host(positions, "merging a sparse tensor's entries", _OUTSIDE), return_inverse=True
    )
    return execute.from_host(found, positions.device), execute.from_host(slots.astype(np.int64), positions.device)


def matches(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """All pairs of places at which two vectors are equal, where `right` is sorted."""
    wanted, keys = (execute.to_host(x, "a product of two sparse tensors", _OUTSIDE) for x in (left, right))
    starts = np.searchsorted(keys, wanted)
    counts = np.searchsorted(keys, wanted, side="right") - starts
    firsts = np.repeat(np.arange(len(wanted), dtype=np.int64), counts)
    seconds = np.arange(len(firsts), dtype=np.int64) + np.repeat(starts - (counts.cumsum() - counts), counts)
    return execute.from_host(firsts, left.device), execute.from_host(seconds, left.device)


def compressed(rows: Tensor, count: int) -> Tensor:
    """Where each of `count` rows starts among entries in order, and where the last ends."""
    return summed(rows.new_ones(len(rows)), rows + 1, count + 1).cumsum(0)


def expanded(starts: Tensor, count: int) -> Tensor:
    """The inverse of `compressed`: the row of each of `count` entries."""
    later = starts[1:]
    return summed(later.new_ones(len(later)), later, count + 1).cumsum(0)[:count]
