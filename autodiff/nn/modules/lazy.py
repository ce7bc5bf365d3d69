"""Layers that take their input's size from their first call, or from a state dict. They are unrelated to lazy mode."""

from __future__ import annotations

from typing import Any

from autodiff.nn.functional.arguments import Sizes, require_images
from autodiff.nn.modules import batchnorm, conv
from autodiff.nn.modules.linear import Linear
from autodiff.nn.modules.module import Module
from autodiff.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, ShapeError, UnsupportedError
from dispatch.layout import Shape


class LazyModuleMixin:
    """Put it before a module's class. The first call runs `initialize_parameters`, and the module then becomes a
    `cls_to_become`, if that is set.
    """

    cls_to_become: type[Module] | None = None

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._initialize_hook = self.register_forward_pre_hook(_on_first_call, with_kwargs=True)

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Materialize the parameters and buffers, given the arguments of the first call."""
        raise UnsupportedError(f"{type(self).__name__} is lazy, so it must define initialize_parameters")

    def has_uninitialized_params(self: Any) -> bool:
        """Whether any of this module's own parameters and buffers still lacks a shape."""
        return any(map(is_lazy, (*self._parameters.values(), *self._buffers.values())))


def _on_first_call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if execute.is_dry_run():
        execute.refuse_capture("a lazy layer's first call", "call the model once beforehand")
    module.initialize_parameters(*args, **kwargs)
    if module.has_uninitialized_params():
        raise ArgumentError(f"{type(module).__name__}.initialize_parameters left a parameter or buffer without a shape")
    module._initialize_hook.remove()
    del module._initialize_hook
    if module.cls_to_become is not None:
        module.__class__ = module.cls_to_become


class _LazyLayer(LazyModuleMixin, Module):
    """A built-in layer, made with an input size of 0 and then stripped of the tensors that depend on that size."""

    _size_name: str  # the attribute that holds the input's size

    def _shapes(self, size: int) -> dict[str, Shape]:
        """The shape of each lazy tensor, for an input of this size."""
        raise NotImplementedError

    def _size_of(self, input: Tensor) -> int:
        raise NotImplementedError

    def _forget_shapes(self) -> None:
        for name in self._shapes(0):
            if (tensor := getattr(self, name)) is not None:
                kind = UninitializedParameter if name in self._parameters else UninitializedBuffer
                setattr(self, name, kind(device=tensor.device, dtype=tensor.dtype))

    def reset_parameters(self) -> None:
        """Give the parameters new starting values, once they have shapes."""
        if not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]

    @no_grad()
    def initialize_parameters(self, input: Tensor, *args: Any, **kwargs: Any) -> None:
        """Give the parameters the shapes that `input` calls for, and starting values unless they were loaded."""
        size = self._size_of(input)
        shapes = {name: shape for name, shape in self._shapes(size).items() if getattr(self, name) is not None}
        loaded = {name: x.clone() for name in shapes if not is_lazy(x := getattr(self, name))}
        for name, values in loaded.items():
            if values.shape != shapes[name]:
                raise ShapeError(
                    f"{type(self).__name__}: a {input.layout} needs a {name} of shape {list(shapes[name])}, "
                    f"but the one that was loaded has {list(values.shape)}"
                )
        setattr(self, self._size_name, size)
        if self.has_uninitialized_params():
            for name in shapes.keys() - loaded.keys():
                getattr(self, name).materialize(shapes[name])
            self.reset_parameters()
            for name, values in loaded.items():
                getattr(self, name).copy_(values)


class LazyLinear(_LazyLayer, Linear):
    """A `Linear` that infers `in_features`."""

    cls_to_become, _size_name = Linear, "in_features"

    def __init__(
        self, out_features: int, bias: bool = True, device: DeviceLike | None = None, dtype: DType | None = None
    ) -> None:
        super().__init__(0, out_features, bias, device, dtype)
        self._forget_shapes()

    def _shapes(self, size: int) -> dict[str, Shape]:
        return {"weight": (self.out_features, size), "bias": (self.out_features,)}

    def _size_of(self, input: Tensor) -> int:
        return input.size(-1)


class _LazyConvNd(_LazyLayer):
    _size_name = "in_channels"

    def __init__(self, out_channels: int, kernel_size: Sizes, *args: Any, **options: Any) -> None:
        super().__init__(0, out_channels, kernel_size, *args, **options)
        self._forget_shapes()

    def _shapes(self, size: int) -> dict[str, Shape]:
        return {"weight": self._weight_shape(size), "bias": (self.out_channels,)}

    def _size_of(self, input: Tensor) -> int:
        require_images(type(self).__name__, input, self._rank)
        if (channels := input.shape[-self._rank - 1]) % self.groups:
            raise ShapeError(f"{type(self).__name__}: {self.groups} groups do not divide a {input.layout}'s channels")
        return channels


class _LazyNormBase(_LazyLayer):
    _size_name = "num_features"

    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(0, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self._forget_shapes()

    def _shapes(self, size: int) -> dict[str, Shape]:
        return dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (size,))

    def _size_of(self, input: Tensor) -> int:
        self._check_input_dim(input)
        lacks_batch = isinstance(self, batchnorm._InstanceNorm) and input.ndim < self._dimensions[-1]
        return input.shape[0 if lacks_batch else 1]


class LazyConv1d(_LazyConvNd, conv.Conv1d):
    """A `Conv1d` that infers `in_channels`, and takes its other arguments."""

    cls_to_become = conv.Conv1d


class LazyConv2d(_LazyConvNd, conv.Conv2d):
    """A `Conv2d` that infers `in_channels`, and takes its other arguments."""

    cls_to_become = conv.Conv2d


class LazyConv3d(_LazyConvNd, conv.Conv3d):
    """A `Conv3d` that infers `in_channels`, and takes its other arguments."""

    cls_to_become = conv.Conv3d


class LazyConvTranspose1d(_LazyConvNd, conv.ConvTranspose1d):
    """A `ConvTranspose1d` that infers `in_channels`, and takes its other arguments."""

    cls_to_become = conv.ConvTranspose1d


class LazyConvTranspose2d(_LazyConvNd, conv.ConvTranspose2d):
    """A `ConvTranspose2d` that infers `in_channels`, and takes its other arguments."""

    cls_to_become = conv.ConvTranspose2d


class LazyConvTranspose3d(_LazyConvNd, conv.ConvTranspose3d):
    """A `ConvTranspose3d` that infers `in_channels`, and takes its other arguments."""

    cls_to_become = conv.ConvTranspose3d


class LazyBatchNorm1d(_LazyNormBase, batchnorm.BatchNorm1d):
    """A `BatchNorm1d` that infers `num_features`."""

    cls_to_become = batchnorm.BatchNorm1d


class LazyBatchNorm2d(_LazyNormBase, batchnorm.BatchNorm2d):
    """A `BatchNorm2d` that infers `num_features`."""

    cls_to_become = batchnorm.BatchNorm2d


class LazyBatchNorm3d(_LazyNormBase, batchnorm.BatchNorm3d):
    """A `BatchNorm3d` that infers `num_features`."""

    cls_to_become = batchnorm.BatchNorm3d


class LazyInstanceNorm1d(_LazyNormBase, batchnorm.InstanceNorm1d):
    """An `InstanceNorm1d` that infers `num_features`. Unlike that, by default it is affine and keeps statistics."""

    cls_to_become = batchnorm.InstanceNorm1d


class LazyInstanceNorm2d(_LazyNormBase, batchnorm.InstanceNorm2d):
    """An `InstanceNorm2d` that infers `num_features`. Unlike that, by default it is affine and keeps statistics."""

    cls_to_become = batchnorm.InstanceNorm2d


class LazyInstanceNorm3d(_LazyNormBase, batchnorm.InstanceNorm3d):
    """An `InstanceNorm3d` that infers `num_features`. Unlike that, by default it is affine and keeps statistics."""

    cls_to_become = batchnorm.InstanceNorm3d
