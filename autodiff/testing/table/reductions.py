"""Reductions, scans and orderings."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autodiff.testing.table.drawing import Draw
from autodiff.testing.table.rows import ANY, FLOATS, NUMBERS, Accuracy, rows_of

summed, equal = rows_of(FLOATS, Accuracy.SUMMED), rows_of(NUMBERS, Accuracy.EQUAL)
finite = rows_of(FLOATS, Accuracy.SUMMED, special=False)


def over(least: int = 0, fewest: int = 0, **options: Any) -> Callable[[Draw], Any]:
    """A tensor, some of its dimensions and `keepdim`."""

    def arguments(d: Draw) -> list[Any]:
        long = [d.pick(4099, 3000), d.size(1)][:: d.pick(1, -1)]
        x = d.x(fewest, 4, least, **options) if options or d.between(0, 5) < 5 else d.tensor(*long, low=0)
        return [x, {"dim": d.dims(x), "keepdim": d.flag()}]

    return arguments


def along(least: int = 0, fewest: int = 0, keep: bool = False, **options: Any) -> Callable[[Draw], Any]:
    """A tensor, one of its dimensions, and perhaps `keepdim`."""
    return lambda d: [x := d.x(fewest, 4, least, **options), d.dim(x), *[d.flag()] * keep]


def reduced(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    def reference(x: Any, dim: Any, keepdim: bool = False) -> Any:
        return function(x, axis=dim if x.ndim else None, keepdims=keepdim, **options)

    return reference


def scanned(function: Callable[..., Any]) -> Callable[..., Any]:
    """A 0-d tensor counts as one element."""
    return lambda x, dim: function(np.atleast_1d(x), axis=dim).reshape(x.shape)


def both(*references: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **keywords: [reference(*args, **keywords) for reference in references]


def logsumexp(x: Any, axis: Any, keepdims: bool = True) -> Any:
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def log_softmax(x: Any, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - logsumexp(shifted, axis)


def softmax(x: Any, axis: int) -> Any:
    return np.exp(log_softmax(x, axis))


def norm(x: Any, p: float, dim: Any = None, keepdim: bool = False) -> Any:
    return (
        reduced(np.max)(abs(x), dim, keepdim) if p == np.inf else reduced(np.sum)(abs(x) ** p, dim, keepdim) ** (1 / p)
    )


def normed(d: Draw) -> list[Any]:
    return [x := d.x(least=1), d.pick(2, 1, 3, np.inf), d.dim(x), d.flag()]


def order(x: Any, dim: int, descending: bool = False) -> Any:
    """Stable in both directions, with NaN as the greatest."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, dim, kind="stable")


def ordered(x: Any, dim: int, descending: bool = False, chosen: Any = None, keepdim: bool = True) -> Any:
    """The values and indices at `chosen` places of the order."""
    indices = order(x, dim, descending)
    indices = indices if chosen is None else indices.take(chosen, dim)
    return [y if keepdim else y.squeeze(dim) for y in (np.take_along_axis(x, indices, dim), indices)]


def ranked(d: Draw) -> list[Any]:
    x, dim = along(1, 1)(d)
    return [x, d.between(1, x.shape[dim]), dim, d.flag()]


def lower_median(quantile: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim, keepdim: quantile(x, 0.5, dim, keepdims=keepdim, method="lower")


def mode(x: Any, dim: int, keepdim: bool) -> Any:
    def commonest(line: Any) -> Any:
        values, counts = np.unique(line, return_counts=True)
        return values[counts.argmax(), None]

    modes = np.apply_along_axis(commonest, dim, x)
    return modes if keepdim else modes.squeeze(dim)


def values_at_indices(function: Callable[..., Any], x: Any, dim: int, keepdim: bool) -> Any:
    """Any index of an equal element is right, so this gives the values twice: as returned, and as indexed."""
    values, indices = function(x, dim, keepdim)
    return values, x.gather(dim, indices if keepdim else indices.unsqueeze(dim)).reshape(values.shape)


def running(extreme: Any) -> Callable[..., Any]:
    """The last of equal extremes gives the index."""

    def reference(x: Any, dim: int) -> Any:
        values, places = extreme.accumulate(x, dim), np.indices(x.shape)[dim]
        return values, np.maximum.accumulate(np.where((x == values) | (x != x), places, 0), dim)

    return reference


def quantiles(d: Draw) -> list[Any]:
    x, dim = along(1, 1)(d)
    return [x, d.pick(0.5, 0.25, 1.0), dim, {"interpolation": d.pick("linear", "lower", "higher", "midpoint")}]


def edges(d: Draw) -> Any:
    return d.laid_out(np.sort(d.array([d.long()], d.dtype, -3, 3, tame=True).astype(float)).astype(d.dtype.numpy))


def renorm(x: Any, p: float, dim: int, most: float) -> Any:
    norms = norm(x, p, tuple(set(range(x.ndim)) - {dim % x.ndim}), True)
    return np.where(norms > most, x * most / (norms + 1e-7), x)


mean, var, std = reduced(np.mean), reduced(np.var, ddof=1), reduced(np.std, ddof=1)
summed("sum", over(), reduced(np.sum), dtypes=ANY)
summed("prod", over(low=0.8, high=1.2), reduced(np.prod), dtypes=ANY)
summed("mean", over(), mean)
summed("nansum", over(), reduced(np.nansum))
summed("nanmean", over(), reduced(np.nanmean))
summed("Tensor.sum_to_size", lambda d: [x := d.x(2), (1, *x.shape[2:])], lambda x, size: x.sum((0, 1)).reshape(size))
summed("logsumexp special.logsumexp", over(), reduced(logsumexp))
summed("softmax special.softmax F.softmax", along(), scanned(softmax))
summed("log_softmax special.log_softmax F.log_softmax", along(), scanned(log_softmax))
summed("F.softmin", along(), scanned(lambda x, axis: softmax(-x, axis)))
summed("var", over(2, 1), var)
summed("std", over(2, 1), std)
summed("var_mean", over(2, 1), both(var, mean))
summed("std_mean", over(2, 1), both(std, mean))
summed("norm linalg.vector_norm", normed, norm)
summed("linalg.norm", lambda d: [d.x(1)], lambda x: norm(x, 2))
summed(
    "linalg.matrix_norm", lambda d: [d.x(2, 4, 1), d.pick("fro", 1, -1, np.inf)], partial(np.linalg.norm, axis=(-2, -1))
)
summed("dist", lambda d: [x := d.x(least=1), d.beside(x), d.pick(2, 1)], lambda x, y, p: norm(x - y, p))
finite("cov", lambda d: [d.tensor(d.size(2), d.long(2))], np.cov)
finite("corrcoef", lambda d: [d.tensor(d.size(2), d.pick(31, 33, 64))], np.corrcoef)
finite("renorm", lambda d: [x := d.x(2, 4, 1), d.pick(2, 1), d.dim(x), 2.25], renorm)

equal("count_nonzero", along(), lambda x, dim: np.int64(reduced(np.count_nonzero)(x, dim)), dtypes=ANY)
equal("any", over(), reduced(np.any), dtypes=(*FLOATS, *ANY[4:8], ANY[-1]))
equal("all", over(), reduced(np.all), dtypes=(*FLOATS, *ANY[4:8], ANY[-1]))
equal("amax", over(1), reduced(np.max), dtypes=ANY)
equal("amin", over(1), reduced(np.min), dtypes=ANY)
equal("aminmax", lambda d: [x := d.x(least=1), {"dim": d.dim(x)}], both(reduced(np.min), reduced(np.max)))
equal("argmax", along(1, keep=True), reduced(np.argmax))
equal("argmin", along(1, keep=True), reduced(np.argmin))
equal("max", along(1, keep=True), both(reduced(np.max), reduced(np.argmax)))
equal("min", along(1, keep=True), both(reduced(np.min), reduced(np.argmin)))

summed("cumsum", along(), scanned(np.cumsum), dtypes=ANY)
summed("cumprod", along(low=0.8, high=1.2), scanned(np.cumprod), dtypes=ANY)
summed("logcumsumexp", along(), scanned(lambda x, axis: np.log(np.exp(x).cumsum(axis))))
summed("diff", lambda d: [x := d.x(1), d.pick(1, 2), d.dim(x)], np.diff, dtypes=NUMBERS)
summed(
    "trapezoid trapz",
    lambda d: [x := d.x(1), {"dx": 0.5, "dim": d.dim(x)}],
    lambda y, dx, dim: np.trapezoid(y, dx=dx, axis=dim),
)
equal("cummax", along(0, 1), running(np.maximum))
equal("cummin", along(0, 1), running(np.minimum))

equal("sort", along(0, 1, keep=True), ordered, dtypes=ANY)
equal("argsort", along(0, 1, keep=True), order, dtypes=ANY)
equal("msort", lambda d: [d.x(1)], lambda x: np.sort(x, 0))
equal("topk", ranked, lambda x, k, dim, largest: ordered(x, dim, largest, range(k)))
equal("kthvalue", ranked, lambda x, k, dim, keepdim: ordered(x, dim, False, [k - 1], keepdim))
equal("median", along(1, 1, keep=True), both(*[lower_median(np.quantile)] * 2), call=values_at_indices)
equal(
    "nanmedian",
    along(1, 1, keep=True),
    both(*[lower_median(np.nanquantile)] * 2),
    call=values_at_indices,
    dtypes=FLOATS,
)
equal("mode", along(1, 1, keep=True), both(mode, mode), call=values_at_indices, special=False)
finite(
    "quantile",
    quantiles,
    lambda x, q, dim, interpolation: np.quantile(x, q, dim, method=interpolation),
    dtypes=FLOATS[:2],
)
finite(
    "nanquantile",
    quantiles,
    lambda x, q, dim, interpolation: np.nanquantile(x, q, dim, method=interpolation),
    dtypes=FLOATS[:2],
)
equal("searchsorted", lambda d: [edges(d), d.x(), {"side": d.pick("left", "right")}], np.searchsorted)
equal(
    "bucketize",
    lambda d: [d.x(), edges(d), {"right": d.flag()}],
    lambda x, e, right: e.searchsorted(x, "right" if right else "left"),
)
equal("isin", lambda d: [d.x(), d.x(1, 1), {"invert": d.flag()}], np.isin)
finite("cumulative_trapezoid", lambda d: [d.x(1, 3, 1)], lambda y: np.cumsum(y[..., 1:] + y[..., :-1], -1) / 2)
finite(
    "gradient",
    lambda d: [d.x(1, 3, 3), {"spacing": 0.5, "dim": 0, "edge_order": d.pick(1, 2)}],
    lambda y, spacing, dim, edge_order: np.gradient(y, spacing, axis=dim, edge_order=edge_order),
    places=4,
)
