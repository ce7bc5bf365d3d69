"""Pooling layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from autodiff.nn import functional as F
from autodiff.nn.functional.arguments import Sizes
from autodiff.nn.functional.pooling import OutputSize
from autodiff.nn.modules.module import Module, settings
from autodiff.tensor_class import Tensor


class _Pool(Module):
    """Passes its settings, by name, to the function."""

    _function: ClassVar[Callable[..., Any]]
    _arguments: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        if getattr(self, "stride", 0) is None:
            self.stride = self.kernel_size

    def forward(self, input: Tensor) -> Any:
        return type(self)._function(input, **{name: getattr(self, name) for name in self._arguments})


@settings
class _MaxPoolNd(_Pool):
    _arguments = ("kernel_size", "stride", "padding", "dilation", "return_indices", "ceil_mode")

    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False


@settings
class _AvgPoolNd(_Pool):
    _arguments = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")

    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None


@settings
class _AdaptiveMaxPoolNd(_Pool):
    _arguments = ("output_size", "return_indices")

    output_size: OutputSize
    return_indices: bool = False


@settings
class _AdaptiveAvgPoolNd(_Pool):
    _arguments = ("output_size",)

    output_size: OutputSize


@settings
class _LPPoolNd(_Pool):
    _arguments = ("norm_type", "kernel_size", "stride", "ceil_mode")

    norm_type: float
    kernel_size: Sizes
    stride: Sizes | None = None
    ceil_mode: bool = False


@settings
class _MaxUnpoolNd(_Pool):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:  # type: ignore[override]
        return type(self)._function(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class _FractionalMaxPoolNd(_Pool):
    _shown = ("kernel_size", "output_size", "output_ratio", "return_indices")
    _arguments = (*_shown, "_random_samples")

    def __init__(
        self,
        kernel_size: Sizes,
        output_size: Sizes | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> None:
        self.kernel_size, self.output_size, self.output_ratio = kernel_size, output_size, output_ratio
        self.return_indices = return_indices
        self.register_buffer("_random_samples", _random_samples)


class MaxPool1d(_MaxPoolNd):
    """The maximum of each window of (batch, channels, length)."""

    _function = F.max_pool1d


class MaxPool2d(_MaxPoolNd):
    """The maximum of each window of (batch, channels, height, width)."""

    _function = F.max_pool2d


class MaxPool3d(_MaxPoolNd):
    """The maximum of each window of (batch, channels, depth, height, width)."""

    _function = F.max_pool3d


class AvgPool1d(_AvgPoolNd):
    """The mean of each window of (batch, channels, length)."""

    _function = F.avg_pool1d


class AvgPool2d(_AvgPoolNd):
    """The mean of each window of (batch, channels, height, width)."""

    _function = F.avg_pool2d


class AvgPool3d(_AvgPoolNd):
    """The mean of each window of (batch, channels, depth, height, width)."""

    _function = F.avg_pool3d


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd):
    """Max pooling of (batch, channels, length) to a given size."""

    _function = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd):
    """Max pooling of (batch, channels, height, width) to a given size."""

    _function = F.adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd):
    """Max pooling of (batch, channels, depth, height, width) to a given size."""

    _function = F.adaptive_max_pool3d


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd):
    """Average pooling of (batch, channels, length) to a given size."""

    _function = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd):
    """Average pooling of (batch, channels, height, width) to a given size."""

    _function = F.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd):
    """Average pooling of (batch, channels, depth, height, width) to a given size."""

    _function = F.adaptive_avg_pool3d


class LPPool1d(_LPPoolNd):
    """The `p`-norm of each window of (batch, channels, length)."""

    _function = F.lp_pool1d


class LPPool2d(_LPPoolNd):
    """The `p`-norm of each window of (batch, channels, height, width)."""

    _function = F.lp_pool2d


class LPPool3d(_LPPoolNd):
    """The `p`-norm of each window of (batch, channels, depth, height, width)."""

    _function = F.lp_pool3d


class MaxUnpool1d(_MaxUnpoolNd):
    """Puts a max pool's results back in their places in (batch, channels, length)."""

    _function = F.max_unpool1d


class MaxUnpool2d(_MaxUnpoolNd):
    """Puts a max pool's results back in their places in (batch, channels, height, width)."""

    _function = F.max_unpool2d


class MaxUnpool3d(_MaxUnpoolNd):
    """Puts a max pool's results back in their places in (batch, channels, depth, height, width)."""

    _function = F.max_unpool3d


class FractionalMaxPool2d(_FractionalMaxPoolNd):
    """Max pooling of (batch, channels, height, width) at random steps."""

    _function = F.fractional_max_pool2d


class FractionalMaxPool3d(_FractionalMaxPoolNd):
    """Max pooling of (batch, channels, depth, height, width) at random steps."""

    _function = F.fractional_max_pool3d
