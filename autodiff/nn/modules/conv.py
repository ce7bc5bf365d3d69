"""Convolutional layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from autodiff.nn import functional as F
from autodiff.nn.functional.arguments import Sizes, per_dim, require_choice
from autodiff.nn.functional.conv import padding_pairs, transposed_sizes
from autodiff.nn.modules.linear import fill_by_fan_in
from autodiff.nn.modules.module import Module
from autodiff.nn.modules.utils import _single, new_parameter
from autodiff.tensor_class import Tensor
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError
from dispatch.layout import Shape


class _ConvNd(Module):
    """The settings and parameters of any convolution. Libraries subclass it, so it has PyTorch's signature."""

    _rank: int
    _function: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes | str,
        dilation: Sizes,
        transposed: bool,
        output_padding: Sizes,
        groups: int,
        bias: bool,
        padding_mode: str,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ArgumentError(f"groups={groups} must divide both {in_channels} and {out_channels} channels")
        require_choice("padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        rank = getattr(self, "_rank", None) or len(_single(kernel_size))
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.transposed = per_dim(kernel_size, rank, "kernel_size"), transposed
        self.stride, self.dilation = per_dim(stride, rank, "stride"), per_dim(dilation, rank, "dilation")
        self.padding = padding if isinstance(padding, str) else per_dim(padding, rank, "padding", least=0)
        self.padding_mode, self.output_padding = padding_mode, per_dim(output_padding, rank, "output_padding", least=0)
        self._edges()  # a bad padding fails here, not at the first call
        self.weight = new_parameter(self._weight_shape(in_channels), device, dtype)
        self.register_parameter("bias", new_parameter((out_channels,), device, dtype, bias))
        self.reset_parameters()

    def _weight_shape(self, in_channels: int) -> Shape:
        first, second = (in_channels, self.out_channels) if self.transposed else (self.out_channels, in_channels)
        return first, second // self.groups, *self.kernel_size

    def reset_parameters(self) -> None:
        """Give the parameters new starting values."""
        fill_by_fan_in((self.weight, self.bias), math.prod(self.weight.shape[1:]))

    def _edges(self) -> list[int]:
        """The padding as `pad` takes it: last dimension first."""
        pairs = padding_pairs(self.padding, self.kernel_size, self.stride, self.dilation)
        return [n for pair in reversed(pairs) for n in pair]

    _reversed_padding_repeated_twice = property(_edges)  # PyTorch's name

    def extra_repr(self) -> str:
        zeros, ones = (0,) * len(self.stride), (1,) * len(self.stride)
        usual = {"kernel_size": None, "stride": None, "padding": zeros, "dilation": ones, "output_padding": zeros}
        changed = [
            name
            for name, value in {**usual, "groups": 1, "padding_mode": "zeros"}.items()
            if getattr(self, name) != value
        ]
        shown = [f"{name}={getattr(self, name)}" for name in changed] + ["bias=False"] * (self.bias is None)
        return ", ".join([str(self.in_channels), str(self.out_channels), *shown])


class _Conv(_ConvNd):
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        geometry = (kernel_size, stride, padding, dilation, False, 0)
        super().__init__(in_channels, out_channels, *geometry, groups, bias, padding_mode, device, dtype)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode == "zeros":
            return self._function(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        padded = F.pad(input, self._edges(), self.padding_mode)
        return self._function(padded, weight, bias, self.stride, 0, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class _ConvTransposeNd(_ConvNd):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        if padding_mode != "zeros" or isinstance(padding, str):
            raise ArgumentError(f"{type(self).__name__} takes only numbers as padding, with padding_mode='zeros'")
        geometry = (kernel_size, stride, padding, dilation, True, output_padding)
        super().__init__(in_channels, out_channels, *geometry, groups, bias, padding_mode, device, dtype)

    def _output_padding_for(self, input: Tensor, output_size: Sequence[int]) -> Shape:
        wanted = per_dim(tuple(output_size)[-self._rank :], self._rank, "output_size")
        padding = per_dim(self.padding, self._rank, "padding", least=0)
        smallest = transposed_sizes(input.shape[-self._rank :], self.kernel_size, self.stride, padding, self.dilation)
        extra = tuple(n - least for n, least in zip(wanted, smallest))
        if not all(0 <= n < step for n, step in zip(extra, self.stride)):
            raise ArgumentError(f"output_size {list(wanted)} must be {list(smallest)}, or less than a stride more")
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._output_padding_for(input, output_size)
        return self._function(
            input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )


class Conv1d(_Conv):
    """A convolution of (batch, channels, length)."""

    _rank, _function = 1, staticmethod(F.conv1d)


class Conv2d(_Conv):
    """A convolution of (batch, channels, height, width)."""

    _rank, _function = 2, staticmethod(F.conv2d)


class Conv3d(_Conv):
    """A convolution of (batch, channels, depth, height, width)."""

    _rank, _function = 3, staticmethod(F.conv3d)


class ConvTranspose1d(_ConvTransposeNd):
    """A transposed convolution of (batch, channels, length)."""

    _rank, _function = 1, staticmethod(F.conv_transpose1d)


class ConvTranspose2d(_ConvTransposeNd):
    """A transposed convolution of (batch, channels, height, width)."""

    _rank, _function = 2, staticmethod(F.conv_transpose2d)


class ConvTranspose3d(_ConvTransposeNd):
    """A transposed convolution of (batch, channels, depth, height, width)."""

    _rank, _function = 3, staticmethod(F.conv_transpose3d)
