"""Views, and the functions that rearrange or join elements."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.testing.table.drawing import Draw
from autodiff.testing.table.reductions import along
from autodiff.testing.table.rows import ANY, NUMBERS, Accuracy, rows_of

row = rows_of(ANY, Accuracy.BITS)


def of_rank(fewest: int = 0, most: int = 4, *extra: Any) -> Callable[[Draw], Any]:
    """A tensor, and one of `extra` if there are any."""
    return lambda d: [d.x(fewest, most), *([d.pick(*extra)] if extra else [])]


def two_dims(d: Draw) -> list[Any]:
    return [x := d.x(1), d.dim(x), d.dim(x)]


def reshaped(d: Draw) -> list[Any]:
    return [x := d.x(), d.pick(x.shape[::-1], (x.numel(),), (1, *x.shape[1:], *x.shape[:1]))]


def expanded(d: Draw) -> list[Any]:
    return [d.beside(x := d.x()), x.shape]


def as_other(arguments: Callable[[Draw], Any]) -> Callable[[Draw], Any]:
    return lambda d: [(drawn := arguments(d))[0], d.tensor(*drawn[1], constant=True)]


def span(d: Draw) -> list[Any]:
    x, dim = along(1, 1)(d)
    return [x, dim, start := d.between(0, x.shape[dim] - 1), d.between(0, x.shape[dim] - start)]


def pieces(d: Draw) -> list[Any]:
    return [x := d.x(1, 4, 1), d.pick(2, 3, 5), d.dim(x)]


def split(x: Any, size: int, dim: int) -> Any:
    return np.split(x, range(size, x.shape[dim], size), dim)


def several(fewest: int = 0, most: int = 3) -> Callable[[Draw], Any]:
    """A list of tensors of one shape."""
    return lambda d: [[x := d.x(fewest, most), *(d.like(x) for _ in range(d.between(0, 2)))]]


def joined(d: Draw) -> list[Any]:
    x, dim = along(0, 1)(d)
    others = [[d.size() if n == dim % x.ndim else size for n, size in enumerate(x.shape)] for _ in range(d.size())]
    return [[x, *(d.tensor(*shape) for shape in others)], dim]


def vectors(d: Draw) -> list[Any]:
    return [d.tensor(d.size(1)), d.tensor(d.long(1))]


def repeats(d: Draw) -> list[Any]:
    return [x := d.x(0, 3), [d.pick(2, 1, 3, 0) for _ in range(x.ndim + d.pick(1, 0))] or [2]]


def block_diag(a: Any, b: Any) -> Any:
    return np.block([[a, np.zeros((len(a), b.shape[1]), a.dtype)], [np.zeros((len(b), a.shape[1]), a.dtype), b]])


def diag_embed(x: Any, offset: int) -> Any:
    places, side = np.arange(x.shape[-1]), x.shape[-1] + abs(offset)
    result = np.zeros((*x.shape[:-1], side, side), x.dtype)
    result[..., places + max(-offset, 0), places + max(offset, 0)] = x
    return result


def unfold(x: Any, dim: int, size: int, step: int) -> Any:
    windows = np.lib.stride_tricks.sliding_window_view(x, size, dim)
    return windows.take(range(0, x.shape[dim] - size + 1, step), dim % x.ndim)


def restrided(d: Draw) -> list[Any]:
    """A vector that has no gaps once it is cloned, with sizes and strides that fit in it."""
    return [d.tensor(40), *d.pick(((3, 4), (1, 1)), ((2, 3), (0, 7)), ((2, 2, 3), (3, 20, 2)), ((), ()), ((0,), (1,)))]


def as_strided(x: Any, size: Any, stride: Any) -> Any:
    return np.lib.stride_tricks.as_strided(x.copy(), size, [step * x.itemsize for step in stride])


def without_gaps(function: Callable[..., Any], x: Any, *args: Any) -> Any:
    return function(x.clone(), *args)


row("as_strided", restrided, as_strided, call=without_gaps)
row("clone conj conj_physical resolve_conj resolve_neg real Tensor.contiguous", of_rank(), np.copy)
row("detach", of_rank(), np.copy, gradient=False)
row("reshape Tensor.view", reshaped, np.reshape)
row("Tensor.reshape_as Tensor.view_as", as_other(reshaped), lambda x, other: x.reshape(other.shape))
row("broadcast_to Tensor.expand", expanded, np.broadcast_to)
row("Tensor.expand_as", as_other(expanded), lambda x, other: np.broadcast_to(x, other.shape))
row("broadcast_tensors", lambda d: [x := d.x(), d.beside(x)], np.broadcast_arrays)
row("flatten", lambda d: [d.x(2), 0, 1], lambda x, *_: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]))
row("ravel", of_rank(), np.ravel)
row("unflatten", lambda d: [d.tensor(d.long(), 6), 1, (2, 3)], lambda x, dim, sizes: x.reshape(len(x), *sizes))
row("permute", lambda d: [x := d.x(), d.order(x.ndim)], np.transpose)
row("transpose swapdims swapaxes", two_dims, np.swapaxes)
row("movedim moveaxis", two_dims, np.moveaxis)
row("t Tensor.T Tensor.H", of_rank(0, 2), np.transpose)
row("Tensor.mT Tensor.mH adjoint", of_rank(2), np.matrix_transpose)
row("squeeze", of_rank(), np.squeeze)
row("unsqueeze", lambda d: [x := d.x(), d.dim(x, 1)], np.expand_dims)
row("narrow", span, lambda x, dim, start, length: x.take(np.arange(start, start + length), dim))
row("select", lambda d: span(d)[:3], lambda x, dim, index: x.take(index, dim))
row("Tensor.unfold", lambda d: [*along(3, 1)(d), d.pick(2, 3, 1), d.pick(1, 2, 3)], unfold)
row("split_with_sizes", lambda d: [d.tensor(5, d.long()), [2, 0, 3]], lambda x, _: np.split(x, [2, 2]))
row("dsplit", of_rank(3, 4, [1], [2, 3]), np.dsplit)
row("split unsafe_split", pieces, split)
row("chunk unsafe_chunk", pieces, lambda x, count, dim: split(x, -(-x.shape[dim] // count), dim))
row("tensor_split", pieces, np.array_split)
row("hsplit", of_rank(1, 4, [1], [2, 3]), np.hsplit)
row("vsplit", of_rank(2, 4, [1], [2, 3]), np.vsplit)
row("unbind", lambda d: [d.tensor(d.long(), d.size(1)), 1], lambda x, dim: list(np.moveaxis(x, dim, 0)))
row("flip", lambda d: [x := d.x(1), d.dims(x)], np.flip)
row("fliplr", of_rank(2), np.fliplr)
row("flipud", of_rank(1), np.flipud)
row("rot90", of_rank(2, 4, 1, 2, -1), np.rot90)
row("roll", lambda d: [x := d.x(1), d.pick(1, -2, 9), d.pick(d.dim(x), None)], np.roll)
row("tile Tensor.repeat", repeats, np.tile)
row("repeat_interleave", lambda d: [x := d.x(1), d.size(), d.pick(d.dim(x), None)], np.repeat)
row("diagonal", lambda d: [x := d.x(2), d.pick(0, 1, -2), *d.order(x.ndim)[:2]], np.diagonal)
row("linalg.diagonal", of_rank(2), np.linalg.diagonal)
row("diag", of_rank(1, 2, 0, 1, -2), np.diag)
row("diag_embed", of_rank(1, 2, 0, 1, -2), diag_embed)
row("diagflat", of_rank(0, 1, 0, 1, -2), np.diagflat)
row("trace", of_rank(2, 2), np.trace, dtypes=NUMBERS, accuracy=Accuracy.SUMMED)
row("tril", of_rank(2, 4, 0, 1, -2), np.tril)
row("triu", of_rank(2, 4, 0, 1, -2), np.triu)
row("block_diag", lambda d: [d.x(2, 2), d.x(2, 2)], block_diag)
for _name in ("atleast_1d", "atleast_2d", "atleast_3d"):
    row(_name, of_rank(), getattr(np, _name))
row("cat concat concatenate", joined, np.concatenate)
row("stack", lambda d: [parts := several()(d)[0], d.dim(parts[0], 1)], np.stack)
row("hstack", several(), np.hstack)
row("vstack row_stack", several(), np.vstack)
row("dstack", several(), np.dstack)
row("column_stack", several(0, 2), np.column_stack)
row("meshgrid", lambda d: [*vectors(d), {"indexing": d.pick("ij", "xy")}], np.meshgrid)
row("combinations", lambda d: [d.tensor(d.size(2))], lambda x: np.array(list(itertools.combinations(x, 2))))
row("cartesian_prod", vectors, lambda *xs: np.array(list(itertools.product(*xs))))
