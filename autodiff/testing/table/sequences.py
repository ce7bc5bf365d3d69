"""Operations on sequences: alignment, bags of embeddings and multi-head attention."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from autodiff.testing.table.drawing import Draw
from autodiff.testing.table.layers import attention, row
from autodiff.testing.table.reductions import log_softmax
from autodiff.testing.table.rows import FLOATS


def transcribed(d: Draw) -> list[Any]:
    frames, lengths = [d.pick(4, 3) for _ in range(2)], [d.pick(2, 1, 0) for _ in range(2)]
    return [d.tensor(4, 2, 3), d.index(3, 2, 2, low=1), frames, lengths, 0, "none"]


def ctc(scores: Any, targets: Any, frames: Any, lengths: Any, blank: int, reduction: str) -> Any:
    """Tries every path."""
    logs, totals = log_softmax(scores, 2), np.zeros(len(targets))
    for n, (count, length) in enumerate(zip(frames, lengths)):
        for path in itertools.product(range(logs.shape[2]), repeat=count):
            if [label for label, _ in itertools.groupby(path) if label != blank] == targets[n, :length].tolist():
                totals[n] += np.exp(logs[range(count), n, path].sum())
    return -np.log(totals)


def bagged(d: Draw) -> list[Any]:
    table, options = d.tensor(d.size(1), d.size(1)), {"mode": d.pick("sum", "mean", "max")}
    if d.flag():
        return [d.index(len(table), d.size(1), d.size(1)), table, None, options]
    ids = d.index(len(table), d.long(1))
    return [ids, table, d.laid_out(np.sort([0, *d.numbers.integers(0, len(ids) + 1, 3)])), options]


def embedding_bag(ids: Any, table: Any, offsets: Any, mode: str) -> Any:
    bags = ids if offsets is None else np.split(ids, offsets[1:])
    return np.array([getattr(table[bag], mode)(0) if len(bag) else np.zeros(table.shape[1]) for bag in bags])


def projected(d: Draw) -> list[Any]:
    queries, keys, batch = d.size(1), d.size(1), d.pick(2, 1)
    query, key, value, inner, outer = (
        d.tensor(*shape, low=-1, high=1)
        for shape in ((queries, batch, 4), (keys, batch, 4), (keys, batch, 4), (12, 4), (4, 4))
    )
    return [query, key, value, 4, 2, inner, None, None, None, False, 0.0, outer, None]


def multi_head(query: Any, key: Any, value: Any, size: int, heads: int, inner: Any, *rest: Any) -> Any:
    parts = [x @ weight.T for x, weight in zip((query, key, value), np.split(inner, 3))]
    mixed = attention(*(x.reshape(*x.shape[:2], heads, -1).transpose(1, 2, 0, 3) for x in parts))
    return mixed.transpose(2, 0, 1, 3).reshape(query.shape) @ rest[-2].T


# The last two round what they hand from one operation to the next, so they are compared in the wide floats.
row("embedding_bag", bagged, embedding_bag)
row("ctc_loss", transcribed, ctc, call=lambda f, x, *rest: f(x.log_softmax(2), *rest), dtypes=FLOATS[:2])
row("multi_head_attention_forward", projected, multi_head, call=lambda f, *args: f(*args)[0], dtypes=FLOATS[:2])
