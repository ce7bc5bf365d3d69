"""Folds a batch norm in evaluation into the linear layer or convolution before it."""

from __future__ import annotations

import copy
from typing import Any

from autodiff.nn.modules.module import Layer, Module
from autodiff.nn.parameter import Parameter
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, ShapeError

__all__ = ["fuse_conv_bn_eval", "fuse_conv_bn_weights", "fuse_linear_bn_eval", "fuse_linear_bn_weights"]


@no_grad()
def fuse_conv_bn_weights(
    conv_w: Tensor,
    conv_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    transpose: bool = False,
) -> tuple[Parameter, Parameter]:
    """The weight and bias of one convolution that does the work of both. `transpose` is for a transposed one."""
    dim = 1 if transpose else 0
    if bn_rm.shape not in ((1,), conv_w.shape[dim : dim + 1]):
        raise ShapeError(f"a batch norm of {len(bn_rm)} channels does not fit dimension {dim} of a {conv_w.layout}")
    scale = (bn_rv + bn_eps).rsqrt() * (1 if bn_w is None else bn_w)
    weight = conv_w * scale.reshape(-1, *[1] * (conv_w.ndim - dim - 1))
    bias = ((0 if conv_b is None else conv_b) - bn_rm) * scale + (0 if bn_b is None else bn_b)
    old_bias = conv_w if conv_b is None else conv_b
    return (
        Parameter(weight.to(conv_w.dtype), conv_w.requires_grad),
        Parameter(bias.expand(conv_w.shape[dim]).to(old_bias.dtype, copy=True), old_bias.requires_grad),
    )


def fuse_linear_bn_weights(
    linear_w: Tensor, linear_b: Tensor | None, bn_rm: Tensor, bn_rv: Tensor, bn_eps: float, bn_w: Tensor, bn_b: Tensor
) -> tuple[Parameter, Parameter]:
    """The weight and bias of one linear layer that does the work of both."""
    return fuse_conv_bn_weights(linear_w, linear_b, bn_rm, bn_rv, bn_eps, bn_w, bn_b)


def fuse_conv_bn_eval(conv: Layer, bn: Module, transpose: bool = False) -> Layer:
    """A copy of `conv` that gives `bn(conv(x))`. Both must be in evaluation."""
    if conv.training or bn.training or bn.running_mean is None:
        raise ArgumentError("to fuse them, call .eval() on both layers; the batch norm must keep running statistics")
    if bool(transpose) != getattr(conv, "transposed", False):
        raise ArgumentError(f"to fuse a {type(conv).__name__}, pass transpose={not transpose}")
    fused: Any = copy.deepcopy(conv)
    fused.weight, fused.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias, transpose
    )
    return fused


def fuse_linear_bn_eval(linear: Layer, bn: Module) -> Layer:
    """A copy of `linear` that gives `bn(linear(x))`. Both must be in evaluation."""
    return fuse_conv_bn_eval(linear, bn)
