"""Batches of sequences with different lengths: padded, or packed for a recurrent layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from autodiff.functions.creation import tensor
from autodiff.functions.shapes import pad_dim, stack
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.arguments import require_choice
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.errors import ArgumentError, ShapeError


class _PackedFields(NamedTuple):
    """The fields of `PackedSequence`, in a class of their own since a `NamedTuple` cannot define `__new__`."""

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_PackedFields):
    """Sequences without padding: each time step's elements in turn, the longest sequence first."""

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if unsorted_indices is None and sorted_indices is not None:
            unsorted_indices = sorted_indices.argsort()
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def to(self, *args: Any, **options: Any) -> PackedSequence:
        """With its data moved or converted. `batch_sizes` stays on the CPU."""
        data = self.data.to(*args, **options)
        orders = [None if x is None else x.to(data.device) for x in (self.sorted_indices, self.unsorted_indices)]
        return PackedSequence(data, self.batch_sizes, *orders)


@checks_settings
def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Stack sequences as (time, batch, ...), padding each to the longest."""
    require_choice("padding_side", padding_side, ("right", "left"))
    parts = list(sequences)
    if not parts or any(x.ndim == 0 for x in parts):
        raise ShapeError("pad_sequence needs at least one sequence, each with a time dimension")
    longest, padded = max(x.shape[0] for x in parts), []
    for x in parts:
        missing = longest - x.shape[0]
        before, after = (0, missing) if padding_side == "right" else (missing, 0)
        padded.append(pad_dim(x, 0, before, after, value=padding_value))
    return stack(padded, 0 if batch_first else 1)


@checks_settings
def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False
) -> list[Tensor]:
    """Undoes `pad_sequence`."""
    rows = padded_sequences.unbind(0 if batch_first else 1)
    return [row.narrow(0, 0, length) for row, length in zip(rows, _on_host(lengths), strict=True)]


def _on_host(lengths: Tensor | Sequence[int]) -> np.ndarray:
    if not isinstance(lengths, Tensor):
        return np.array([int(n) for n in lengths], np.int64)
    remedy = "Keep the batch padded, and leave the padding out with a mask or a loss's ignore_index"
    return execute.to_host(lengths, "packing or unpacking sequences", remedy).astype(np.int64)


@checks_settings
def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Drop the padding of (time, batch, ...). With `enforce_sorted` the lengths must not increase."""
    x, counts = input.transpose(0, 1) if batch_first else input, _on_host(lengths)
    if counts.shape != x.shape[1:2] or not counts.size or counts.min() < 1 or counts.max() > x.shape[0]:
        raise ShapeError(
            f"pack_padded_sequence: a {input.layout} needs a length from 1 to {x.shape[0]} for each sequence, "
            f"not {counts.tolist()}"
        )
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise ArgumentError("pack_padded_sequence: the lengths must not increase, unless enforce_sorted=False")
    order = np.argsort(-counts, kind="stable")
    times, ranks = np.nonzero(np.arange(counts.max())[:, None] < counts[order])
    data = x.flatten(0, 1).index_select(0, tensor(times * len(counts) + order[ranks], device=x.device))
    orders = () if enforce_sorted else (order, np.argsort(order))
    return PackedSequence(data, tensor(np.bincount(times)), *(tensor(o, device=x.device) for o in orders))


@checks_settings
def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Undoes `pack_padded_sequence`. Gives the padded batch, and the lengths on the CPU."""
    sizes, data = _on_host(sequence.batch_sizes), sequence.data
    if total_length is not None and total_length < len(sizes):
        raise ArgumentError(f"total_length {total_length} is less than the longest sequence, {len(sizes)}")
    sizes = np.pad(sizes, (0, (total_length or len(sizes)) - len(sizes)))
    ranks = np.arange(sizes[0]) if sequence.unsorted_indices is None else _on_host(sequence.unsorted_indices)
    is_real = ranks < sizes[:, None]
    rows = np.where(is_real, (sizes.cumsum() - sizes)[:, None] + ranks, data.shape[0])  # the last row is padding
    picked = pad_dim(data, 0, 0, 1, value=padding_value).index_select(0, tensor(rows.ravel(), device=data.device))
    padded = picked.reshape(*rows.shape, *data.shape[1:])
    return padded.transpose(0, 1) if batch_first else padded, tensor(is_real.sum(0))


@checks_settings
def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack a list of sequences."""
    return pack_padded_sequence(pad_sequence(sequences), [x.shape[0] for x in sequences], False, enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """Undoes `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
