"""Gradient clipping, parameters as one vector, parametrizations, pruning, and sequences of different lengths."""

from autodiff.base.missing import explain_missing as _explain_missing
from autodiff.nn.utils import parametrizations, parametrize, prune, rnn
from autodiff.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from autodiff.nn.utils.convert_parameters import parameters_to_vector, vector_to_parameters
from autodiff.nn.utils.fusion import (
    fuse_conv_bn_eval,
    fuse_conv_bn_weights,
    fuse_linear_bn_eval,
    fuse_linear_bn_weights,
)
from autodiff.nn.utils.init import skip_init
from autodiff.nn.utils.spectral_norm import remove_spectral_norm, spectral_norm
from autodiff.nn.utils.weight_norm import remove_weight_norm, weight_norm

__all__ = [
    "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "fuse_conv_bn_eval", "fuse_conv_bn_weights",
    "fuse_linear_bn_eval", "fuse_linear_bn_weights", "get_total_norm", "parameters_to_vector", "parametrizations",
    "parametrize", "prune", "remove_spectral_norm", "remove_weight_norm", "rnn", "skip_init", "spectral_norm",
    "vector_to_parameters", "weight_norm",
]  # fmt: skip

__getattr__ = _explain_missing(__name__)
