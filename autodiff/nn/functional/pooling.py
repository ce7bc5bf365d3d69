"""Pooling: a reduction over a view of windows, (..., *positions, *kernel)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.autograd.composites import composite
from autodiff.autograd.modes import mode
from autodiff.autograd.record import apply
from autodiff.functions.creation import arange, full, tensor
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import pad_dims
from autodiff.nn.functional.arguments import Sizes, narrowed, per_dim, require_images, widened
from autodiff.nn.functional.windows import windows
from autodiff.tensor_class import Tensor
from dispatch import primitives as P
from dispatch.dtypes import Scalar
from dispatch.errors import ArgumentError, ShapeError
from dispatch.layout import Layout, Shape

OutputSize = int | Sequence[int | None]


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

    # With the kernel's short dimensions first, each eager pass runs along long rows.
    values, dims = _kernel_first(view.detach(), rank).contiguous(), tuple(range(rank))
    peak = values.amax(dims, True)
    hits = (values == peak) | (values != values)
    if padded:  # padding must not win a tie with a real -inf
        hits = hits & spread(full(image, True, device=input.device), False)
    first = apply(P.first_true, (hits,), (dims,)).int()  # as wide as a float, so that both fill the same vectors
    result = _window_max(view, peak, first, rank)
    if not indices:
        return result
    places = spread(arange(math.prod(image), device=input.device), 0)
    return result, _only_at(first, places, view.shape[-rank:]).sum(dims)


def _named(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = f"{function.__name__}{rank}d"
    return composite()(function)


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
