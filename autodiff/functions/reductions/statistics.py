"""Spread and size: variances and norms."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from autodiff.functions.arguments import (
    Dims,
    as_dim,
    as_float,
    require,
    require_floating,
    require_ndim,
    require_tensors,
    widest_float,
)
from autodiff.functions.decorators import keywords, rounded_once
from autodiff.functions.pointwise import where
from autodiff.functions.reductions.totals import count_along
from autodiff.tape.composites import composite
from dispatch import execute
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


@composite(input=lambda g, out: where(out == 0, 0, g / (2 * where(out == 0, 1, out))))
def flat_sqrt(input: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0, as a norm's is."""
    return input.sqrt()


@composite()
def _moments(
    input: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, in the computed dtype."""
    require_floating("var or std", input)
    if isinstance(dim, bool):  # var(False) is the biased variance of everything
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    elif unbiased is not None:
        raise ArgumentError("var and std take unbiased or correction, not both")
    x = input.to(input.dtype.computed)
    mean = x.mean(dim, True)
    variance = (x - mean).square().sum(dim, keepdim) / max(count_along(x, dim) - correction, 0)
    return variance, mean.reshape(variance.shape)


@keywords
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`."""
    variance, mean = _moments(input, dim, unbiased, keepdim, correction)
    return variance.to(input.dtype), mean.to(input.dtype)


@keywords
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`."""
    variance, mean = _moments(input, dim, unbiased, keepdim, correction)
    return flat_sqrt(variance).to(input.dtype), mean.to(input.dtype)


@keywords
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance, divided by the count less `correction`, which is 1 by default."""
    return var_mean(input, dim, unbiased, keepdim, correction=correction)[0]


@keywords
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return std_mean(input, dim, unbiased, keepdim, correction=correction)[0]


def _flat_power(x: Tensor, exponent: float) -> Tensor:
    """A power of `x >= 0` whose gradient at 0 is 0."""
    zero = x == 0
    return where(zero, 0 if exponent > 0 else math.inf, where(zero, 1, x) ** exponent)


def _vector_norm(x: Tensor, order: float, dim: Dims, keepdim: bool) -> Tensor:
    if order == 2:
        return flat_sqrt(x.square().sum(dim, keepdim))
    if order == 1:
        return x.abs().sum(dim, keepdim)
    if order == 0:
        return x.abs().sign().masked_fill(x.isnan(), 1).sum(dim, keepdim)
    if math.isinf(order):
        return x.abs().amax(dim, keepdim) if order > 0 else x.abs().amin(dim, keepdim)
    return _flat_power(_flat_power(x.abs(), order).sum(dim, keepdim), 1 / order)


@keywords
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The norm of order `ord`, taking the elements along `dim` as one vector."""
    require_floating("norm", x)
    dtype = dtype or x.dtype
    return _vector_norm(x.to(dtype.computed), execute.as_number(ord, "norm"), dim, keepdim).to(dtype)


@keywords
def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    """The vector norm of order `p`. `"fro"` is 2, and `"nuc"` a matrix's nuclear norm."""
    if p == "nuc":
        from autodiff import linalg  # which imports this module

        return linalg.norm(input, p, dim, keepdim, dtype=dtype)
    if isinstance(p, str) and p != "fro":
        raise UnsupportedError(f"norm: the order {p!r} is not supported; use a number, 'fro' or 'nuc'")
    return vector_norm(input, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The norm of `input - other`."""
    require_tensors("dist", input)
    return vector_norm(input.sub(other), p)


@rounded_once
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose norm is over `maxnorm`."""
    require_ndim("renorm", input, 2)
    if p <= 0 or maxnorm < 0:
        raise ArgumentError(f"renorm needs p > 0 and maxnorm >= 0, got {p} and {maxnorm}")
    norms = vector_norm(input, p, [d for d in range(input.ndim) if d != as_dim(dim, input.ndim)], True)
    return input * where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


def _weights(name: str, weights: Tensor | None, rows: Tensor, floating: bool) -> Tensor:
    if weights is None:
        return rows.new_ones(rows.shape[1])
    require_ndim(f"cov's {name}", weights, 0, 1)
    if weights.numel() != rows.shape[1] or weights.dtype.is_floating_point != floating:
        kind = "floats" if floating else "integers"
        raise ArgumentError(f"cov: {name} must be {rows.shape[1]} {kind}, one for each column, not a {weights.layout}")
    require(weights >= 0, f"cov: {name} cannot be negative")
    return weights.to(rows.dtype).flatten()


@rounded_once
def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariances of the rows, each of which is a variable. Columns may have frequencies and importances."""
    require_ndim("cov", input, 0, 2)
    rows = as_float(input if input.ndim == 2 else input.reshape(1, -1))
    if fweights is None and aweights is None:
        centred = rows - rows.mean(1, True)
        return (centred @ centred.mT / max(rows.shape[1] - correction, 0)).squeeze()
    wide = rows.to(widest_float(rows.device))  # the degrees of freedom cancel when one weight dominates
    importances = _weights("aweights", aweights, wide, True)
    weights = _weights("fweights", fweights, wide, False) * importances
    total = weights.sum()
    require(total > 0, "cov: the weights add up to zero")
    centred = wide - (wide * weights).sum(1, True) / total
    freedom = (total - correction * (weights * importances).sum() / total).clamp_min(0)
    return (centred * weights @ centred.mT / freedom).squeeze().to(rows.dtype)


@rounded_once
def corrcoef(input: Tensor) -> Tensor:
    """The correlations of the rows, each of which is a variable."""
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return (covariance / spread[:, None] / spread).clamp(-1, 1)
