"""Functions of `torch` itself that are a method, a function of `nn.functional` or an older form under another name."""

from __future__ import annotations

import math
from typing import Any

import autodiff
from autodiff.compat.members import OLDER_ORDERS
from autodiff.nn import functional as F
from autodiff.nn.utils.parametrizations import slice_norms, with_norms
from autodiff.tensor_class import Tensor

_METHODS = """
    abs_ acos_ acosh_ addmv_ arccos_ arccosh_ arcsin_ arcsinh_ arctan_ arctanh_ as_strided_ asin_ asinh_ atan_ atanh_
    ceil_ clamp_ clamp_max_ clamp_min_ clip_ cos_ cosh_ deg2rad_ detach_ erf_ erfc_ exp2_ exp_ expm1_ fill_ fix_ floor_
    frac_ gcd_ get_device i0_ index_put_ lcm_ ldexp_ log10_ log1p_ log2_ log_ logit_ nan_to_num_ neg_ negative_ rad2deg_
    reciprocal_ relu_ resize_as_ round_ rsqrt_ sigmoid_ sin_ sinc_ sinh_ sqrt_ square_ tan_ tanh_ trunc_ xlogy_ zero_
"""
# Only functions with the same arguments in `torch` and `nn.functional`. In `torch`, a loss's reduction is a number.
_FUNCTIONAL = """
    adaptive_avg_pool1d avg_pool1d bilinear celu celu_ channel_shuffle conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d cosine_similarity hardshrink max_pool1d max_pool2d max_pool3d pairwise_distance
    pdist pixel_shuffle pixel_unshuffle prelu rms_norm rrelu rrelu_ selu selu_ threshold threshold_
"""


def constant_pad_nd(input: Tensor, pad: Any, value: float = 0) -> Tensor:
    return F.pad(input, pad, value=value)


def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return F.dropout(input, p, train)


def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return F.embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)


def layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enable: Any = 1
) -> Tensor:
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


def group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: Any = 1
) -> Tensor:
    return F.group_norm(input, num_groups, weight, bias, eps)


def batch_norm(
    input: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float,
    eps: float, cudnn_enabled: bool,
) -> Tensor:  # fmt: skip
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def poisson(input: Tensor) -> Tensor:
    return autodiff.distributions.Poisson(input).sample()


def inclusive_range(start: float, end: float, step: float = 1, **options: Any) -> Tensor:
    options["dtype"] = options.get("dtype") or getattr(options.get("out"), "dtype", autodiff.get_default_dtype())
    return autodiff.arange(start, start + (math.floor((end - start) / step) + 0.5) * step, step, **options)


NAMES = {
    **{name: getattr(Tensor, name) for name in _METHODS.split()},
    **{name: getattr(F, name) for name in _FUNCTIONAL.split()},
    **{name: widened(getattr(autodiff, name)) for name, widened in OLDER_ORDERS.items()},
    **{x.__name__: x for x in (batch_norm, constant_pad_nd, dropout, embedding, group_norm, layer_norm, poisson)},
    "legacy_contiguous_format": autodiff.contiguous_format,
    "_shape_as_tensor": lambda x: autodiff.tensor(x.shape, dtype=autodiff.int64, device="cpu"),
    "range": inclusive_range,
    "norm_except_dim": lambda v, pow=2, dim=0: slice_norms(v, dim, pow),
    "_weight_norm": lambda v, g, dim=0: with_norms(v, g, dim),
    "is_anomaly_enabled": autodiff.autograd.is_anomaly_enabled,
    **{"sym_int": int, "sym_float": float, "sym_max": max, "sym_min": min},  # a size is always a plain number
}
