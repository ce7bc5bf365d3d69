"""The sparse gradient of a table: only the rows that were looked up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autodiff.sparse.tensor import SparseTensor
from autodiff.tape.graph import GradNode, Saved
from autodiff.tape.record import enable
from autodiff.tensor_class import Tensor
from dispatch.tensor import DISABLED


class _LookUp(GradNode):
    __slots__ = ("ids", "padding")
    ids: Saved
    padding: int | None

    def backward(self, gradient: Tensor, needed: Sequence[bool]) -> Sequence[Any]:
        ids, shape = self.ids.restore(self).flatten().to(gradient.device).long(), self.parents[0].layout.shape
        rows = gradient.reshape(len(ids), shape[1])
        if self.padding is not None:
            (kept,) = (ids != self.padding).nonzero(as_tuple=True)
            ids, rows = ids.index_select(0, kept), rows.index_select(0, kept)
        return [SparseTensor(ids.unsqueeze(0), rows, shape)]


def tracked_sparsely(rows: Tensor, table: Tensor, ids: Tensor, padding: int | None) -> Tensor:
    """The `rows` that were read at `ids`, with a history that gives a sparse gradient to the table, which is a leaf."""
    context: Any = table.context
    node, result = _LookUp("embedding", rows.layout, [context.node]), rows.detach()
    node.ids, node.padding = Saved(ids, DISABLED), padding
    enable(result, node, [context])
    return result
