"""Counts a replay's writes as eager mode would, so that a later backward pass accepts and refuses the same values."""

from __future__ import annotations

from autodiff.tape.graph import DataAlias
from autodiff.tape.record import alias_of
from autodiff.tensor_class import Tensor
from dispatch.storages import retyping
from dispatch.tensor import Storage

Counts = tuple[int, int, int]
"""Counts of a storage's writes: in all, through any `.data`, and through the `.data` that one tensor comes from."""


def counts_of(tensor: Tensor) -> Counts:
    alias = alias_of(tensor)
    return tensor.storage.writes, tensor.storage.data_writes, alias.writes if alias else 0


class Versions:
    """How much one call adds to each write count. It is made after the captured call, from the counts before it."""

    def __init__(
        self, state: dict[Storage, tuple[int, int]], aliases: dict[DataAlias, int], given: list[tuple[Tensor, Counts]]
    ) -> None:
        self._state = [
            (x, x.writes - all_, x.data_writes - data) for x, (all_, data) in state.items() if x.writes > all_
        ]
        self._aliases = [(x, x.writes - before) for x, before in aliases.items() if x.writes > before]
        moves = [[new - old for new, old in zip(counts_of(x), before)] for x, before in given]
        self._arguments = [(n, move) for n, move in enumerate(moves) if any(move)]

    def count_state(self) -> None:
        for storage, writes, data_writes in self._state:
            if storage.loans:
                for other in {*retyping.sharing(storage)} - {storage}:
                    other.writes += writes
                    other.data_writes += data_writes
            storage.writes += writes
            if data_writes:
                storage.data_writes += data_writes
        for alias, writes in self._aliases:
            alias.writes += writes

    def count_arguments(self, given: list[Tensor], before: list[Counts]) -> None:
        """The counts are set and not added to, since arguments may share a storage, and copying back counts too."""
        for n, move in self._arguments:
            storage, counts = given[n].storage, [old + more for old, more in zip(before[n], move)]
            storage.writes, storage.data_writes = counts[:2]
            if alias := alias_of(given[n]):
                alias.writes = counts[2]
