"""Reading and writing by index or mask, and counting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.testing.table.drawing import Draw
from autodiff.testing.table.reductions import along
from autodiff.testing.table.rows import ANY, FLOATS, INTEGERS, NUMBERS, Accuracy, rows_of
from dispatch import dtypes
from dispatch.layout import replaced

row, summed = rows_of(ANY, Accuracy.BITS), rows_of(NUMBERS, Accuracy.SUMMED)
counted = rows_of(NUMBERS, Accuracy.EQUAL, compiles=False, special=False, gradient=False)


def gathered(d: Draw) -> list[Any]:
    x, dim = along(1, 1)(d)
    return [x, dim, d.index(x.shape[dim], *replaced(x.shape, dim % x.ndim, d.size()))]


def scattered(d: Draw) -> list[Any]:
    return [*(drawn := gathered(d)), d.like(drawn[2])]


def selected(d: Draw) -> list[Any]:
    x, dim = along(1, 1)(d)
    return [x, dim, d.index(x.shape[dim], d.size())]


def inserted(d: Draw) -> list[Any]:
    x, dim, index = selected(d)
    return [x, dim, index, d.tensor(*replaced(x.shape, dim % x.ndim, len(index)))]


def subscripted(d: Draw) -> list[Any]:
    x = d.x(2, 4, 1)
    rows, columns = (d.index(n, 3, low=-n) for n in x.shape[:2])
    every, odd = slice(None), slice(1, None, 2)
    return [x, d.pick((odd,), (-1, None), (..., odd), (rows,), (every, columns), (rows, columns), (rows, None, odd))]


def put(d: Draw) -> list[Any]:
    x, count = d.x(1, 3, 1), d.size()
    return [x, (d.index(len(x), count, low=-len(x)),), d.tensor(count, *x.shape[1:]), d.flag()]


def written(x: Any, key: Any, values: Any, combine: Any = None) -> Any:
    """One element after another, so the last of repeated places wins."""
    result, places = x.flatten(), np.arange(x.size).reshape(x.shape)[key]
    for place, value in zip(np.ravel(places), np.broadcast_to(values, np.shape(places)).flat):
        result[place] = combine(result[place], value) if combine else value
    return result.reshape(x.shape)


def scatter(x: Any, dim: int, index: Any, source: Any, combine: Any = None) -> Any:
    key = list(np.indices(index.shape))
    key[dim] = index
    return written(x, tuple(key), source, combine)


def insert(x: Any, dim: int, index: Any, source: Any, combine: Any = None) -> Any:
    return written(x, (*[slice(None)] * (dim % x.ndim), index), source, combine)


def on_a_copy(function: Callable[..., Any], x: Any, *args: Any, **keywords: Any) -> Any:
    """For an operation that only has an in-place form."""
    function(copy := x.clone(), *args, **keywords)
    return copy


def runs(x: Any, return_counts: bool) -> Any:
    starts = np.flatnonzero(np.append(True, x[1:] != x[:-1]))
    return x[starts], np.diff(starts, append=len(x))


_COMBINE = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}

row("gather", gathered, lambda x, dim, index: np.take_along_axis(x, index, dim))
row("take_along_dim", lambda d: [(g := gathered(d))[0], g[2], g[1]], np.take_along_axis)
row("index_select", selected, lambda x, dim, index: x.take(index, dim))
row("take", lambda d: [x := d.x(least=1), d.index(x.numel(), *d.shape(0, 2), low=-x.numel())], np.take)
row("Tensor.__getitem__", subscripted, lambda x, key: x[key])
row("Tensor.__setitem__", lambda d: [*subscripted(d), d.pick(d.tensor(), d.number())], written, call=on_a_copy)
row("Tensor.copy_", lambda d: [x := d.x(), d.beside(x)], lambda x, y: np.broadcast_to(y, x.shape), call=on_a_copy)
row("Tensor.fill_", lambda d: [d.x(), d.number()], np.full_like, call=on_a_copy)
row("Tensor.zero_", lambda d: [d.x()], np.zeros_like, call=on_a_copy)
row(
    "Tensor.fill_diagonal_",
    lambda d: [d.x(2, 2), d.number()],
    lambda x, v: np.where(np.eye(*x.shape), v, x),
    call=on_a_copy,
)
row("fill", lambda d: [d.x(), d.number()], np.full_like)
row("select_scatter", lambda d: [x := d.x(1, 3, 1), d.tensor(*x.shape[1:]), 0, -1], lambda x, y, _, n: written(x, n, y))
row(
    "slice_scatter",
    lambda d: [d.tensor(n := d.long(), 6), d.tensor(n, 2), 1, 1, 5, 2],
    lambda x, y, *_: written(x, np.s_[:, 1:5:2], y),
)
row(
    "diagonal_scatter",
    lambda d: [x := d.x(2, 2), d.tensor(min(x.shape))],
    lambda x, y: written(x, np.diag_indices(len(y)), y),
)
row(
    "nonzero_static",
    lambda d: [d.x(1), {"size": d.long()}],
    lambda x, size: np.concatenate([np.argwhere(x), np.full((size, x.ndim), -1)])[:size],
)
row("scatter", scattered, scatter)
row("index_copy", inserted, insert)
row("index_fill", lambda d: [*selected(d), d.number()], insert)
row("masked_fill", lambda d: [x := d.x(), d.mask(x), d.number()], lambda x, mask, value: np.where(mask, value, x))
row("Tensor.where", lambda d: [x := d.x(), d.mask(x), d.beside(x)], lambda x, mask, y: np.where(mask, x, y))
row(
    "masked_scatter",
    lambda d: [x := d.x(1), d.like(x, dtype=dtypes.bool), d.like(x)],
    lambda x, m, y: written(x, m, y.ravel()[: m.sum()]),
)
row("masked_select", lambda d: [x := d.x(), d.mask(x)], lambda x, m: x[np.broadcast_to(m, x.shape)], compiles=False)
summed("scatter_add", scattered, lambda *args: scatter(*args, np.add))  # type: ignore[call-arg]
summed(
    "scatter_reduce",
    lambda d: [*scattered(d), d.pick(*_COMBINE)],
    lambda x, dim, i, y, how: scatter(x, dim, i, y, _COMBINE[how]),
)
summed("index_add", inserted, lambda *args: insert(*args, np.add))  # type: ignore[call-arg]
summed(
    "index_reduce",
    lambda d: [*inserted(d), d.pick(*_COMBINE)],
    lambda x, dim, i, y, how: insert(x, dim, i, y, _COMBINE[how]),
)
summed(
    "put",
    lambda d: [x := d.x(least=1), d.index(x.numel(), n := d.size(), low=-x.numel()), d.tensor(n), d.flag()],
    lambda x, i, y, accumulate: written(x.ravel(), i, y, np.add if accumulate else None).reshape(x.shape),
)
summed("index_put", put, lambda x, key, values, accumulate: written(x, key, values, np.add if accumulate else None))
row(
    "F.embedding",
    lambda d: [d.index(n := d.long(1), *d.shape(0, 2)), d.tensor(n, d.size())],
    lambda i, w: w[i],
    dtypes=FLOATS,
)
row(
    "F.one_hot",
    lambda d: [d.index(n := d.long(1), *d.shape(0, 2)), n],
    lambda i, n: np.eye(n, dtype=np.int64)[i],
    dtypes=INTEGERS[:1],
)
row("unravel_index", lambda d: [d.index(24, d.long()), (2, 3, 4)], np.unravel_index, dtypes=INTEGERS[:1])

counted("nonzero argwhere", lambda d: [d.x()], np.argwhere, dtypes=ANY, special=True)
counted("unique", lambda d: [d.x(1), {"return_inverse": True, "return_counts": True}], np.unique)
counted("unique_consecutive", lambda d: [d.x(1, 1, 1), {"return_counts": True}], runs)
counted("bincount", lambda d: [d.x(1, 1, low=0)], np.bincount, dtypes=INTEGERS)
counted(
    "histc", lambda d: [d.x(), 4, -2, 2], lambda x, bins, *ends: np.histogram(x, bins, ends)[0] * 1.0, dtypes=FLOATS[:2]
)
counted(
    "histogram",
    lambda d: [d.x(), 4, {"range": (-2, 2)}],
    lambda x, bins, range: [part * 1.0 for part in np.histogram(x, bins, range)],
    dtypes=FLOATS[:2],
    compiles=True,
)
