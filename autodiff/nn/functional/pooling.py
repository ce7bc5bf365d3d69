"""Pooling: a reduction over a view of windows, (..., *positions, *kernel)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.functions.arguments import as_ints
from autodiff.functions.creation import arange, full, tensor
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import pad_dims
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.arguments import Sizes, narrowed, per_dim, require_images, require_shape, widened
from autodiff.nn.functional.conv import transposed_sizes
from autodiff.nn.functional.windows import windows
from autodiff.tape.composites import composite
from autodiff.tape.modes import mode
from autodiff.tape.record import apply
from autodiff.tensor_class import Tensor
from dispatch import primitives as P
from dispatch.dtypes import Scalar, int64
from dispatch.errors import ArgumentError, ShapeError
from dispatch.layout import Layout, Shape

OutputSize = int | Sequence[int | None]

_SMALL_WINDOW = 64  # elements


class _Sliding(NamedTuple):
    """Windows of one size at even steps. `overhang` is the further padding that `ceil_mode` needs at the end."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: Shape
    overhang: Shape

    @property
    def is_padded(self) -> bool:
        return any(self.padding + self.overhang)

    def view(self, image: Tensor, fill: Scalar = 0) -> Tensor:
        edges = [(pad, pad + more, 0) for pad, more in zip(self.padding, self.overhang)]
        padded = pad_dims(image, ((0, 0, 0),) * (image.ndim - len(edges)) + tuple(edges), fill)
        return windows(padded, self.kernel, self.stride, self.dilation)


def _sliding(
    name: str, rank: int, input: Tensor, kernel: Sizes, stride: Sizes | None, padding: Sizes, gaps: Sizes, ceil: bool
) -> _Sliding:
    require_images(name, input, rank)
    kernel, gaps = per_dim(kernel, rank, "kernel_size"), per_dim(gaps, rank, "dilation")
    stride = kernel if stride in (None, (), []) else per_dim(stride, rank, "stride")
    padding, overhang = per_dim(padding, rank, "padding", least=0), []
    for n, size, step, pad, gap in zip(input.shape[-rank:], kernel, stride, padding, gaps):
        if pad > size // 2:
            raise ArgumentError(f"{name}: padding {list(padding)} is more than half of the kernel {list(kernel)}")
        slack = n + 2 * pad - gap * (size - 1) - 1
        last = (slack + step - 1 if ceil else slack) // step * step  # where the last window starts
        if ceil and last >= n + pad:
            last -= step
        if last < 0 or n == 0:
            raise ShapeError(f"{name}: a window of {list(kernel)} does not fit in a {input.layout}; pool it less")
        overhang.append(max(last - slack, 0))
    return _Sliding(kernel, stride, gaps, padding, tuple(overhang))


def _last(view: Tensor, rank: int) -> Shape:
    return tuple(range(view.ndim - rank, view.ndim))


def _kernel_first(view: Tensor, rank: int) -> Tensor:
    return view.permute(*_last(view, rank), *range(view.ndim - rank))


def _only_at(first: Tensor, values: Tensor, kernel: Shape) -> Tensor:
    """Windows (*kernel, ...) that keep `values` at position `first`, and are zero elsewhere."""
    positions = arange(math.prod(kernel), dtype=first.dtype, device=first.device)
    return where(first == positions.reshape(*kernel, *[1] * (first.ndim - len(kernel))), values, 0)


def _to_first(g: Tensor, view_layout: Layout, first: Tensor) -> Tensor:
    return _kernel_first(_only_at(first, g.reshape(first.shape), view_layout.shape[g.ndim :]), g.ndim)


@composite(view=_to_first)
def _window_max(view: Tensor, peak: Tensor, first: Tensor, rank: int) -> Tensor:
    """`peak`, as a function of `view`. Only `first` is kept, so an in-place activation may follow."""
    return peak.reshape(peak.shape[rank:])


def _max(input: Tensor, rank: int, view_of: Callable[[Tensor, Scalar], Tensor], padded: bool, indices: bool) -> Any:
    view, image = view_of(input, input.dtype.limits[0]), input.shape[-rank:]
    if not (indices or (mode.enabled and view.requires_grad)):
        return view.detach().amax(_last(view, rank))

    def spread(pattern: Tensor, fill: Scalar) -> Tensor:
        return _kernel_first(view_of(pattern.reshape(*[1] * (input.ndim - rank), *image), fill), rank)

    values, dims = _kernel_first(view.detach(), rank), tuple(range(rank))
    if math.prod(view.shape[-rank:]) <= _SMALL_WINDOW:  # with its short dimensions first, eager passes run along rows
        values = values.contiguous()
    peak = values.amax(dims, True)
    hits = (values == peak) | (values != values)
    if padded:  # padding must not win a tie with a real -inf
        hits = hits & spread(full(image, True, device=input.device), False)
    first = apply(P.first_true, (hits,), (dims,)).int()  # as wide as a float, so SIMD lane counts match
    result = _window_max(view, peak, first, rank)
    if not indices:
        return result
    places = spread(arange(math.prod(image), device=input.device), 0)
    return result, _only_at(first, places, view.shape[-rank:]).sum(dims)


def _named(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = f"{function.__name__}{rank}d"
    return composite()(checks_settings(function))


def _max_pool(rank: int) -> Callable[..., Any]:
    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The greatest element of each window, and its place in the flattened image if asked. The first tie wins."""
        sliding = _sliding(max_pool.__name__, rank, input, kernel_size, stride, padding, dilation, ceil_mode)
        return _max(input, rank, sliding.view, sliding.is_padded, return_indices)

    return _named(max_pool, rank)


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window. What `ceil_mode` adds past the padding is never counted."""
        if divisor_override == 0:
            raise ArgumentError(f"{avg_pool.__name__}: divisor_override cannot be 0")
        sliding = _sliding(avg_pool.__name__, rank, input, kernel_size, stride, padding, 1, ceil_mode)
        x = widened(input, avg_pool.__name__)
        view = sliding.view(x)
        count = divisor_override or _counted(x, sliding, count_include_pad)
        return narrowed(view.sum(_last(view, rank)) / count, input)

    return _named(avg_pool, rank)


def _counted(x: Tensor, sliding: _Sliding, with_padding: bool) -> Tensor | int:
    """How many elements each window averages."""
    rank = len(sliding.kernel)
    image: Shape = x.shape[-rank:]
    if with_padding:
        image = tuple(n + 2 * pad for n, pad in zip(image, sliding.padding))
        sliding = sliding._replace(padding=(0,) * rank)
    if not sliding.is_padded:
        return math.prod(sliding.kernel)
    ones = sliding.view(full(image, 1, dtype=x.dtype, device=x.device))
    return ones.sum(_last(ones, rank))


def _lp_pool(rank: int) -> Callable[..., Tensor]:
    def lp_pool(
        input: Tensor, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
    ) -> Tensor:
        """`sum(x ** p) ** (1 / p)` of each window. One that overhangs is scaled up to the full size."""
        if norm_type == 0:
            raise ArgumentError(f"{lp_pool.__name__}: norm_type cannot be 0")
        sliding = _sliding(lp_pool.__name__, rank, input, kernel_size, stride, 0, 1, ceil_mode)
        x = widened(input, lp_pool.__name__)
        if math.isinf(norm_type):
            sign = math.copysign(1, norm_type)
            return narrowed(sign * _max(sign * x.abs(), rank, sliding.view, sliding.is_padded, False), input)
        view = sliding.view(x**norm_type)
        total = view.sum(_last(view, rank)) * (math.prod(sliding.kernel) / _counted(x, sliding, True))
        is_zero = total == 0  # where the root has no finite slope
        root = where(is_zero, 1, total) ** (1 / norm_type)
        return narrowed(where(is_zero, 0 if norm_type > 0 else math.inf, root), input)

    return _named(lp_pool, rank)


@composite(values=lambda g, places: g.gather(-1, places))
def _put_back(values: Tensor, places: Tensor, size: int) -> Tensor:
    """Scatter `values` into zeros. As in PyTorch, all values that share a place get that place's gradient."""
    return values.new_zeros(*values.shape[:-1], size).scatter(-1, places, values)


def _max_unpool(rank: int) -> Callable[..., Tensor]:
    def max_unpool(
        input: Tensor,
        indices: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        """Zeros, with each element at the place that a max pool's `indices` give."""
        name = max_unpool.__name__
        require_images(name, input, rank)
        require_shape(name, "indices", indices, input.shape)
        kernel = per_dim(kernel_size, rank, "kernel_size")
        steps = kernel if stride in (None, (), []) else per_dim(stride, rank, "stride")
        least = transposed_sizes(input.shape[-rank:], kernel, steps, per_dim(padding, rank, "padding", 0), (1,) * rank)
        image = least if output_size is None else as_ints((output_size,))
        image = image[-rank:] if len(image) in (rank + 2, input.ndim) else image
        if len(image) != rank or any(n < 1 or abs(n - usual) >= step for n, usual, step in zip(image, least, steps)):
            raise ShapeError(
                f"{name}: a {input.layout} unpools to {list(least)}, or less than a stride from it, not {list(image)}"
            )
        return _put_back(input.flatten(-rank), indices.flatten(-rank), math.prod(image)).unflatten(-1, image)

    return _named(max_unpool, rank)


def _fractional_max_pool(rank: int) -> Callable[..., Any]:
    def fractional_max_pool(
        input: Tensor,
        kernel_size: Sizes,
        output_size: Sizes | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> Any:
        """Max pooling at random, nearly even steps (Graham, 2014), to `output_size` or by `output_ratio`."""
        name = fractional_max_pool.__name__
        require_images(name, input, rank)
        lead, image, kernel = input.shape[:-rank], input.shape[-rank:], per_dim(kernel_size, rank, "kernel_size")
        sizes = _fractional_sizes(name, image, kernel, output_size, output_ratio)
        phases = widened(input, name).new_zeros(*lead, rank).uniform_() if _random_samples is None else _random_samples
        phases = phases[: math.prod(lead[:-1])] if phases.ndim == 3 else phases  # there may be some to spare
        if phases.numel() != math.prod(lead) * rank:
            raise ShapeError(f"{name}: _random_samples must be (batch, channels, {rank}), not a {phases.layout}")
        phases = phases.detach().to(phases.dtype.computed).reshape(*lead, rank, 1)
        places = phases.new_zeros(*lead, 1, 1, dtype=int64)  # (..., window, element), in the flattened image
        for d, (n, size, count) in enumerate(zip(image, kernel, sizes)):
            starts = _fractional_starts(phases.select(-2, 1 - d if rank == 2 else d), n - size, count)
            along = starts.unsqueeze(-1) + arange(size, device=input.device)
            places = (places[..., None, :, None] * n + along[..., None, :, None, :]).flatten(-2).flatten(-3, -2)
        peaks, first = input.flatten(-rank).gather(-1, places.flatten(-2)).reshape(places.shape).max(-1)
        peaks = peaks.unflatten(-1, sizes)
        return (peaks, places.gather(-1, first.unsqueeze(-1)).reshape(peaks.shape)) if return_indices else peaks

    return _named(fractional_max_pool, rank)


def _fractional_sizes(name: str, image: Shape, kernel: Shape, size: Sizes | None, ratio: Any) -> Shape:
    if (size is None) == (ratio is None):
        raise ArgumentError(f"{name} takes either output_size or output_ratio")
    if size is None:
        ratios = ratio if isinstance(ratio, Sequence) else [ratio] * len(image)
        if len(ratios) != len(image):
            raise ArgumentError(f"{name}: output_ratio must be one number or {len(image)}, not {ratio}")
        size = [int(n * share) for n, share in zip(image, ratios)]
    sizes = per_dim(size, len(image), f"{name}: the output's size")
    if any(count + k - 1 > n for count, k, n in zip(sizes, kernel, image)):
        raise ShapeError(f"{name}: {list(sizes)} windows of {list(kernel)} do not fit in an image {list(image)}")
    return sizes


def _fractional_starts(phase: Tensor, last: int, count: int) -> Tensor:
    step, window = last / max(count - 1, 1), arange(count, device=phase.device)
    return where(window == count - 1, last, ((window + phase) * step).long() - (phase * step).long())


def _output_sizes(name: str, rank: int, input: Tensor, output_size: OutputSize) -> Shape:
    require_images(name, input, rank)
    if 0 in input.shape[-rank:]:
        raise ShapeError(f"{name}: a {input.layout} has nothing to pool")
    if isinstance(output_size, Sequence) and len(output_size) == rank:
        output_size = [n if wanted is None else wanted for n, wanted in zip(input.shape[-rank:], output_size)]
    return per_dim(output_size, rank, "output_size")


def _spans(n: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices of `count` windows that cover `n`, and their lengths. A short one repeats its last index."""
    edges = np.arange(count + 1) * n
    starts, ends = edges[:-1, None] // count, -(-edges[1:, None] // count)
    return np.minimum(starts + np.arange((ends - starts).max()), ends - 1), ends - starts


def _adaptive_windows(image: Tensor, dim: int, count: int) -> Tensor:
    """Like `unfold`, for `count` windows that cover `dim`."""
    n = image.shape[dim]
    if n % count == 0:
        return image.unfold(dim, n // count, n // count)
    index, _ = _spans(n, count)
    picked = image.index_select(dim, tensor(index.ravel(), device=image.device))
    return picked.unfold(dim, index.shape[1], index.shape[1])


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    def adaptive_max_pool(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
        """Max pooling with windows chosen to give `output_size`. None keeps a size."""
        sizes = _output_sizes(adaptive_max_pool.__name__, rank, input, output_size)

        def view_of(image: Tensor, fill: Scalar) -> Tensor:
            for dim, count in enumerate(sizes, image.ndim - rank):
                image = _adaptive_windows(image, dim, count)
            return image

        return _max(input, rank, view_of, False, return_indices)

    return _named(adaptive_max_pool, rank)


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    def adaptive_avg_pool(input: Tensor, output_size: OutputSize) -> Tensor:
        """Average pooling with windows chosen to give `output_size`. None keeps a size."""
        sizes = _output_sizes(adaptive_avg_pool.__name__, rank, input, output_size)
        x = widened(input, adaptive_avg_pool.__name__)
        if max(sizes) == 1:
            return input.mean(_last(input, rank), True)
        for dim, count in enumerate(sizes, x.ndim - rank):
            x = _adaptive_mean(x, dim, count)
        return narrowed(x, input)

    return _named(adaptive_avg_pool, rank)


def _adaptive_mean(x: Tensor, dim: int, count: int) -> Tensor:
    view, (_, lengths) = _adaptive_windows(x, dim, count), _spans(x.shape[dim], count)
    if lengths.min() == lengths.max():
        return view.mean(-1)
    length = tensor(lengths.reshape(count, *[1] * (x.ndim - dim)), device=x.device)
    return where(arange(view.shape[-1], device=x.device) < length, view, 0).sum(-1) / length.select(-1, 0)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))
lp_pool1d, lp_pool2d, lp_pool3d = map(_lp_pool, (1, 2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = map(_max_unpool, (1, 2, 3))
fractional_max_pool2d, fractional_max_pool3d = map(_fractional_max_pool, (2, 3))
