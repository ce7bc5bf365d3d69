"""Normalisation layers that can keep running statistics: batch norm and instance norm."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autodiff.functions.creation import full
from autodiff.nn import functional as F
from autodiff.nn import init
from autodiff.nn.functional.normalization import batch_norm_across_ranks, has_other_ranks
from autodiff.nn.modules.module import Module
from autodiff.nn.modules.normalization import _Affine
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ShapeError


class _NormBase(_Affine):
    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    _version = 2
    _dimensions: tuple[int, ...]  # the numbers of dimensions that an input may have

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self._add_affine((num_features,), affine, bias, device, dtype)
        for name in ("running_mean", "running_var"):
            self.register_buffer(
                name, full(num_features, 0.0, dtype=dtype, device=device) if track_running_stats else None
            )
        self.register_buffer("num_batches_tracked", full((), 0, device=device) if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget the running mean and variance."""
        if self.track_running_stats:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        """Give the parameters new starting values."""
        self.reset_running_stats()
        super().reset_parameters()

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._dimensions:
            allowed = " or ".join(map(str, self._dimensions))
            raise ShapeError(f"{type(self).__name__} takes {allowed} dimensions, channels second, not a {input.layout}")


class _BatchNorm(_NormBase):
    def _norm_function(self) -> Callable[..., Tensor]:
        return F.batch_norm

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        tracks = self.training and self.track_running_stats and self.num_batches_tracked is not None
        momentum: float | Tensor = self.momentum or 0.0
        if tracks and self.momentum is None:  # the plain average of all batches
            momentum = 1 / (self.num_batches_tracked + 1).to(input.dtype.computed)
        mean, variance = (self.running_mean, self.running_var) if tracks or not self.training else (None, None)
        measure = self.training or self.running_mean is None
        result = self._norm_function()(input, mean, variance, self.weight, self.bias, measure, momentum, self.eps)
        if tracks:
            self.num_batches_tracked.add_(1)
        return result


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        batch = input if input.ndim == self._dimensions[-1] else input.unsqueeze(0)
        measure, momentum = self.training or not self.track_running_stats, self.momentum or 0.0
        result = F.instance_norm(
            batch, self.running_mean, self.running_var, self.weight, self.bias, measure, momentum, self.eps
        )
        return result if batch is input else result.select(0, 0)


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of (batch, channels, length) over the batch."""

    _dimensions = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of (batch, channels, height, width) over the batch."""

    _dimensions = (4,)


class BatchNorm3d(_BatchNorm):
    """Normalises each channel of (batch, channels, depth, height, width) over the batch."""

    _dimensions = (5,)


class SyncBatchNorm(_BatchNorm):
    """A batch norm that in training measures the batches of all ranks together. Every rank must call it."""

    _dimensions = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _norm_function(self) -> Callable[..., Tensor]:
        if not (self.training and execute.assume(has_other_ranks)):
            return F.batch_norm
        from autodiff.distributed.world import job_of  # which imports the layers

        job_of(self.process_group)
        return batch_norm_across_ranks

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Any = None) -> Module:
        """Replace each batch norm in `module` by a `SyncBatchNorm` with the same tensors. Use the result."""
        converted = module
        if isinstance(module, _BatchNorm):
            options = (module.eps, module.momentum, module.affine, module.track_running_stats)
            converted = SyncBatchNorm(module.num_features, *options, process_group).train(module.training)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(converted, name, getattr(module, name))
        for name, child in list(module._modules.items()):
            converted.add_module(name, None if child is None else cls.convert_sync_batchnorm(child, process_group))
        return converted


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample of (batch, channels, length)."""

    _dimensions = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each sample of (batch, channels, height, width)."""

    _dimensions = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of each sample of (batch, channels, depth, height, width)."""

    _dimensions = (4, 5)
