"""Convolution, pooling, padding and resizing. The references visit one offset of the window at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from autodiff.testing.table.drawing import Draw
from autodiff.testing.table.layers import by_channel, row
from autodiff.testing.table.rows import Accuracy


def images(d: Draw, rank: int, channels: int | None = None, least: int = 5) -> Any:
    sizes = [d.extent(least, least + 1, 8, 9) for _ in range(rank - 1)]
    width = d.extent(least, 7, 8, 17 if rank > 1 else 65)
    return d.tensor(d.pick(2, 1), channels or d.channels(2, 1, 3), *sizes, width)


def taps(shape: Any, kernel: Any, stride: int, dilation: int) -> Iterator[tuple[Any, Any]]:
    """Each offset within the window, and the subscript of the elements that it meets."""
    counts = [(n - dilation * (k - 1) - 1) // stride + 1 for n, k in zip(shape[2:], kernel)]
    for at in np.ndindex(*kernel):
        yield at, (..., *(slice(k * dilation, k * dilation + (n - 1) * stride + 1, stride) for k, n in zip(at, counts)))


def padded(x: Any, padding: int, value: float = 0) -> Any:
    return np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * (x.ndim - 2), constant_values=value)


def windows(x: Any, size: int, stride: int, padding: int, dilation: int = 1, value: float = 0) -> Any:
    x = padded(x, padding, value)
    return np.array([x[key] for _, key in taps(x.shape, [size] * (x.ndim - 2), stride, dilation)])


def ungrouped(weight: Any, groups: int) -> Any:
    """The weight of the same layer with one group, which is zero between groups."""
    blocks = np.einsum("gh,goi...->gohi...", np.eye(groups), weight.reshape(groups, -1, *weight.shape[1:]))
    return blocks.reshape(len(weight), -1, *weight.shape[2:])


def convolved(rank: int, transposed: bool, d: Draw) -> list[Any]:
    groups = d.pick(1, 1, 2)
    inputs, outputs, kernel = d.channels(2, 1, 3), d.channels(3, 1, 8), [d.pick(3, 2, 1) for _ in range(rank)]
    weight = d.tensor(*((groups * inputs, outputs) if transposed else (groups * outputs, inputs)), *kernel)
    options = {"stride": d.pick(1, 2), "padding": d.pick(1, 0), "dilation": d.pick(1, 1, 2), "groups": groups}
    return [images(d, rank, groups * inputs), weight, d.tensor(groups * outputs), options]


def conv(x: Any, weight: Any, bias: Any, stride: int, padding: int, dilation: int, groups: int) -> Any:
    x, weight = padded(x, padding), ungrouped(weight, groups)
    places = taps(x.shape, weight.shape[2:], stride, dilation)
    return sum(np.einsum("bi...,oi->bo...", x[key], weight[..., *at]) for at, key in places) + by_channel(bias, x)


def conv_transpose(x: Any, weight: Any, bias: Any, stride: int, padding: int, dilation: int, groups: int) -> Any:
    weight, kernel = ungrouped(weight, groups), weight.shape[2:]
    sizes = [(n - 1) * stride + dilation * (k - 1) + 1 for n, k in zip(x.shape[2:], kernel)]
    result: Any = np.zeros((len(x), len(bias), *sizes))
    for at, key in taps(result.shape, kernel, stride, dilation):
        result[key] += np.einsum("bi...,io->bo...", x, weight[..., *at])
    return result[..., *(slice(padding, n - padding) for n in sizes)] + by_channel(bias, x)


def pooled(rank: int, d: Draw) -> list[Any]:
    return [images(d, rank), d.pick(2, 3), d.pick(2, 1, 3), d.pick(0, 1)]


def adaptive(reduce: Callable[..., Any], x: Any, size: int) -> Any:
    for axis, n in list(enumerate(x.shape))[2:]:
        spans = [range(k * n // size, -(-(k + 1) * n // size)) for k in range(size)]
        x = np.stack([reduce(x.take(span, axis), axis) for span in spans], axis)
    return x


def interpolate(x: Any, size: int, mode: str) -> Any:
    for axis, n in list(enumerate(x.shape))[2:]:
        if mode == "nearest":
            x = x.take(np.arange(size) * n // size, axis)
        else:
            x = np.apply_along_axis(partial(np.interp, (np.arange(size) + 0.5) * n / size - 0.5, range(n)), axis, x)
    return x


def resized(d: Draw) -> list[Any]:
    rank = d.pick(2, 1, 3)
    mode = d.pick("nearest", ("linear", "bilinear", "trilinear")[rank - 1])
    return [images(d, rank), {"size": d.extent(4, 8, 16), "mode": mode}]


def aligned(x: Any, size: int) -> Any:
    for axis, n in list(enumerate(x.shape))[2:]:
        x = np.apply_along_axis(partial(np.interp, np.linspace(0, n - 1, size), range(n)), axis, x)
    return x


def grid_sample(x: Any, grid: Any, padding_mode: str, align_corners: bool) -> Any:
    """Every pixel counts, with a weight that falls to zero one pixel away."""
    tents = []
    for n, coordinate in zip(x.shape[2:], (grid[..., 1:], grid[..., :1])):
        place = (coordinate + 1) * (n - align_corners) / 2 - (0 if align_corners else 0.5)
        place = place.clip(0, n - 1) if padding_mode == "border" else place
        tents.append(np.maximum(1 - abs(place - np.arange(n)), 0))
    return np.einsum("bchw,bijh,bijw->bcij", x, *tents)


def sampled(d: Draw) -> list[Any]:
    x, options = images(d, 2, least=2), {"padding_mode": d.pick("zeros", "border"), "align_corners": d.flag()}
    return [x[..., :9], d.tensor(len(x), d.size(1), d.size(1), 2, low=-1.3, high=1.3), options]


def affine_grid(theta: Any, size: Any, align_corners: bool) -> Any:
    y, x = (np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / n) for n in size[2:])
    along_x, along_y, shift = np.moveaxis(theta[:, None, None], -1, 0)
    return along_x * x[:, None] + along_y * y[:, None, None] + shift


def pad(x: Any, widths: Any, mode: str) -> Any:
    ends = [(0, 0)] * (x.ndim - len(widths) // 2) + np.reshape(widths, (-1, 2))[::-1].tolist()
    return np.pad(x, ends, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))  # type: ignore[call-overload]


def bordered(d: Draw) -> list[Any]:
    widths = [d.pick(1, 0, 2, 4) for _ in range(d.pick(4, 2))]
    return [images(d, len(widths) // 2), widths, d.pick("constant", "reflect", "replicate", "circular")]


def columns(x: Any, size: int, dilation: int, padding: int, stride: int) -> Any:
    return np.moveaxis(windows(x, size, stride, padding, dilation), 0, 2).reshape(len(x), x.shape[1] * size**2, -1)


def patches(d: Draw) -> list[Any]:
    size, options = d.pick(5, 8), [d.pick(2, 3), d.pick(1, 2), d.pick(0, 1), d.pick(1, 2)]
    return [d.tensor(*columns(np.zeros((2, d.size(1), size, size)), *options).shape), size, *options]


def fold(x: Any, size: int, *options: int) -> Any:
    """Each element goes to the pixel that `columns` would take it from. Number 0 is the padding."""
    shape = (len(x), x.shape[1] // options[0] ** 2, size, size)
    numbers = np.arange(1, np.prod(shape) + 1).reshape(shape)
    return np.bincount(columns(numbers, *options).ravel(), x.ravel(), numbers.size + 1)[1:].reshape(shape)


def unpooled(rank: int, d: Draw) -> list[Any]:
    x = d.tensor(2, d.size(1), *[d.pick(2, 1, 3) for _ in range(rank)])
    count = x[0, 0].numel()
    return [x, d.laid_out(np.resize(d.order(count * 2**rank)[:count], x.shape)), 2]


def max_unpool(x: Any, places: Any, size: int) -> Any:
    result, flat = np.zeros((*x.shape[:2], *(n * size for n in x.shape[2:]))), (*x.shape[:2], -1)
    np.put_along_axis(result.reshape(flat), places.reshape(flat), x.reshape(flat), 2)
    return result


def fractional(rank: int, d: Draw) -> list[Any]:
    x = images(d, rank)
    return [x, 2, 3, {"_random_samples": d.laid_out(np.full((*x.shape[:2], rank), d.pick(0.25, 0.75), np.float32))}]


def fractional_max_pool(x: Any, size: int, count: int, _random_samples: Any) -> Any:
    phase = _random_samples.flat[0]
    for axis, n in list(enumerate(x.shape))[2:]:
        step = (n - size) / (count - 1)
        starts = [int((k + phase) * step) - int(phase * step) for k in range(count - 1)] + [n - size]
        x = np.stack([x.take(range(start, start + size), axis).max(axis) for start in starts], axis)
    return x


def pixel_shuffle(x: Any, r: int) -> Any:
    result = np.empty((len(x), x.shape[1] // r**2, x.shape[2] * r, x.shape[3] * r))
    for i, j in np.ndindex(r, r):
        result[..., i::r, j::r] = x[:, i * r + j :: r**2]
    return result


for _rank in (1, 2, 3):
    _adaptive = partial(lambda rank, d: [images(d, rank), d.pick(2, 1, 3, 7)], _rank)
    row(f"conv{_rank}d", partial(convolved, _rank, False), conv, biased=True)
    row(f"conv_transpose{_rank}d", partial(convolved, _rank, True), conv_transpose, biased=True)
    row(f"avg_pool{_rank}d", partial(pooled, _rank), lambda *args: windows(*args).mean(0), special=True)
    row(
        f"max_pool{_rank}d",
        partial(pooled, _rank),
        lambda x, k, s, p: windows(x, k, s, p, 1, -np.inf).max(0),
        special=True,
        accuracy=Accuracy.EQUAL,
    )
    row(f"adaptive_avg_pool{_rank}d", _adaptive, partial(adaptive, np.mean))
    row(f"adaptive_max_pool{_rank}d", _adaptive, partial(adaptive, np.max), special=True, accuracy=Accuracy.EQUAL)
    row(
        f"lp_pool{_rank}d",
        partial(lambda rank, d: [images(d, rank), 2, d.pick(2, 3), d.pick(2, 1)], _rank),
        lambda x, p, size, stride: (windows(x, size, stride, 0) ** p).sum(0) ** (1 / p),
    )
    row(f"max_unpool{_rank}d", partial(unpooled, _rank), max_unpool, special=True, accuracy=Accuracy.BITS)
for _rank in (2, 3):
    row(f"fractional_max_pool{_rank}d", partial(fractional, _rank), fractional_max_pool, accuracy=Accuracy.EQUAL)
row("fold", patches, fold, special=True)
row("interpolate upsample", resized, interpolate, places=4)
row("upsample_nearest", lambda d: [images(d, 2), d.extent(4, 16)], partial(interpolate, mode="nearest"))
row("upsample_bilinear", lambda d: [images(d, 2), d.extent(6, 5, 17)], aligned, places=4)
row("grid_sample", sampled, grid_sample, places=16)
row("affine_grid", lambda d: [d.tensor(2, 2, 3), (2, 1, d.size(2), d.long(2)), d.flag()], affine_grid)
moved = partial(row, special=True, accuracy=Accuracy.BITS)
moved("pad", bordered, pad)
moved("unfold", lambda d: [images(d, 2), d.pick(2, 3), d.pick(1, 2), d.pick(0, 1), d.pick(1, 2)], columns)
moved("channel_shuffle", lambda d: [images(d, 1, 6), 2], lambda x, groups: x[:, [0, 3, 1, 4, 2, 5]])
moved("pixel_shuffle", lambda d: [images(d, 2, 8, 1), 2], pixel_shuffle)
moved(
    "pixel_unshuffle",
    lambda d: [d.tensor(2, d.size(1), 4, 6), 2],
    lambda x, r: columns(x, r, 1, 0, r).reshape(2, -1, 2, 3),
)
