"""Gradient clipping, parameters as one vector, and sequences of different lengths."""

from autodiff.missing import explain_missing as _explain_missing
from autodiff.nn.utils import rnn
from autodiff.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from autodiff.nn.utils.convert_parameters import parameters_to_vector, vector_to_parameters

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
    "parameters_to_vector",
    "rnn",
    "vector_to_parameters",
]

__getattr__ = _explain_missing(__name__)
