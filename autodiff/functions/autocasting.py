"""What `autocast` does to each function: which dtype its operands are converted to, as in PyTorch.

The public namespaces wrap the functions that are listed here. A wrapper converts only where PyTorch's dispatcher would:
for a call from the user or from a layer. The library's functions also call one another, where PyTorch has one kernel,
and those calls are left alone. Otherwise the matmul inside a solver would lose its precision.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from autodiff.base import trees
from autodiff.base.variants import SparseBase
from autodiff.tape.modes import Autocast, autocasting, mode
from dispatch.dtypes import DType, bfloat16, float16, float32
from dispatch.tensor import DispatchTensor

Policy = Callable[[DType, list[Any]], DType]
"""Gives the operands' new dtype, from the block's dtype and the operands."""

_TENSORS, _CONVERTIBLE = (DispatchTensor, SparseBase), (float32, bfloat16, float16)


def _lowered(low: DType, operands: list[Any]) -> DType:
    return low


def _in_float32(low: DType, operands: list[Any]) -> DType:
    return float32


def _widest(low: DType, operands: list[Any]) -> DType:
    return low if all(x.dtype is low for x in operands) else float32


def _each(policy: Policy, names: str) -> dict[str, Policy]:
    return dict.fromkeys(names.split(), policy)


_EVERYWHERE = {
    **_each(_lowered, """
        matmul __matmul__ __rmatmul__ mm spmm bmm addmm addbmm baddbmm vecdot multi_dot einsum linear prelu
        conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
        scaled_dot_product_attention multi_head_attention_forward attend _recurrent_layers _recurrent_cell
    """),
    **_each(_in_float32, """
        prod cdist binary_cross_entropy binary_cross_entropy_with_logits cross_entropy linear_cross_entropy nll_loss
        ctc_loss kl_div mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss soft_margin_loss margin_ranking_loss
        hinge_embedding_loss cosine_embedding_loss triplet_margin_loss multi_margin_loss multilabel_margin_loss
        multilabel_soft_margin_loss lp_pool3d
    """),
    # These have no 16-bit form. PyTorch converts for some of them on the CPU, and otherwise raises.
    **_each(_in_float32, """
        complex polar view_as_complex stft fft fft2 fftn ifft ifft2 ifftn rfft rfft2 rfftn irfft irfft2 irfftn
        hfft hfft2 hfftn ihfft ihfft2 ihfftn cholesky cholesky_ex cholesky_inverse cholesky_solve inv inv_ex inverse
        pinv pinverse solve solve_ex solve_triangular triangular_solve lu lu_factor lu_factor_ex lu_solve lu_unpack
        lstsq qr svd svdvals eig eigh eigvals eigvalsh det logdet slogdet cond matrix_rank matrix_exp
        householder_product tensorinv tensorsolve
    """),
    **_each(_widest, """
        dot vdot inner tensordot cross bilinear index_put index_add index_copy index_reduce put scatter_add
    """),
}  # fmt: skip
_ON_A_GPU = {
    **_EVERYWHERE,
    **_each(_lowered, "mv addmv addr chain_matmul"),
    **_each(_in_float32, """
        exp expm1 log log2 log10 log1p acos asin tan cosh sinh erfinv reciprocal __rtruediv__ rsqrt
        pow __pow__ __rpow__ square softplus softmax softmin log_softmax logsumexp sum sum_to_size cumsum cumprod
        trapezoid trapz cumulative_trapezoid norm vector_norm matrix_norm dist pdist renorm normalize pairwise_distance
        cosine_similarity layer_norm rms_norm group_norm interpolate upsample upsample_nearest upsample_bilinear
        lp_pool1d lp_pool2d local_response_norm triplet_margin_with_distance_loss gumbel_softmax
    """),
    **_each(_widest, "addcmul addcdiv atan2 grid_sample"),
}  # fmt: skip
_ON_THE_CPU = {
    **_EVERYWHERE,
    **_each(_in_float32, """
        trace quantile nanquantile grid_sample avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d
        max_unpool1d max_unpool2d max_unpool3d fractional_max_pool2d fractional_max_pool3d
    """),
}  # fmt: skip
RULED = frozenset({*_ON_A_GPU, *_ON_THE_CPU})

# Calls from these packages are the library's own, and are not converted.
_INTERNAL_CALLERS = tuple(
    f"autodiff.{name}"
    for name in ("functions", "nn.functional", "linalg", "fft", "special", "signal", "sparse", "complex", "optim")
)


def follow_autocast(owner: str | type) -> None:
    """Wrap the functions that `autocast` has a rule for, in a class or in the module of this name."""
    namespace = sys.modules[owner] if isinstance(owner, str) else owner
    for name in vars(namespace).keys() & RULED:
        call = _wrapped(getattr(namespace, name), name)
        # Pickle finds a function by its `__module__` and `__qualname__`.
        call.__module__ = owner if isinstance(owner, str) else owner.__module__
        call.__qualname__ = name if isinstance(owner, str) else f"{owner.__name__}.{name}"
        setattr(namespace, name, call)


def without_autocast(function: Any) -> Any:
    """The function inside a wrapper that `follow_autocast` has made. Any other is returned as it is."""
    return getattr(function, "without_autocast", function)


def _wrapped(function: Callable[..., Any], name: str) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not mode.autocast or sys._getframe(1).f_globals.get("__name__", "").startswith(_INTERNAL_CALLERS):
            return function(*args, **kwargs)
        if kwargs.get("out") is None:
            for block in mode.autocast:
                args, kwargs = _by_rule(block, name, (args, kwargs))
        with autocasting(()):
            return function(*args, **kwargs)

    call.without_autocast = function  # type: ignore[attr-defined]
    return call


def _by_rule(block: Autocast, name: str, arguments: Any) -> Any:
    policy = (_ON_THE_CPU if block.rules == "cpu" else _ON_A_GPU).get(name)
    if policy is None:
        return arguments
    leaves = trees.leaves(arguments)
    if name == "einsum" and block.rules == "cpu" and not (leaves and _contracts(leaves[0])):
        return arguments  # on the CPU, PyTorch converts only for the matmuls inside an einsum
    if any(isinstance(x, SparseBase) for x in leaves):
        policy = _in_float32  # sparse products gain nothing from 16 bits
    operands = _eligible(leaves, block.device_type)
    dtype = policy(block.dtype, operands)
    return arguments if all(x.dtype is dtype for x in operands) else _with_converted(arguments, operands, dtype)


def _contracts(equation: Any) -> bool:
    """Whether an `einsum` sums over a label that two operands share."""
    inputs, _, output = str(equation).partition("->")
    summed = {label for label in inputs if label.isalpha() and label not in output}
    return any(sum(label in term for term in inputs.split(",")) > 1 for label in summed)


def converted(tree: Any, device_type: str, dtype: DType) -> Any:
    """`tree`, with its floating tensors on one type of device converted to `dtype`. float64 tensors are left alone."""
    return _with_converted(tree, _eligible(trees.leaves(tree), device_type), dtype)


def _eligible(leaves: list[Any], device_type: str) -> list[Any]:
    tensors: list[Any] = [x for x in leaves if isinstance(x, _TENSORS)]
    return [x for x in tensors if x.dtype in _CONVERTIBLE and x.device.type == device_type]


def _with_converted(tree: Any, operands: list[Any], dtype: DType) -> Any:
    old = {id(x): x for x in operands if x.dtype is not dtype}
    new = {key: x.to(dtype) for key, x in old.items()}  # once each, since attention tests `query is key`
    return trees.mapped(lambda x: new.get(id(x), x), tree)
