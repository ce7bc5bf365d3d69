"""Special functions, under the names of `torch.special`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from autodiff.base.missing import explain_missing
from autodiff.functions.autocasting import follow_autocast as _follow_autocast
from autodiff.functions.decorators import floating
from autodiff.functions.pointwise import (
    digamma,
    erf,
    erfc,
    erfcx,
    erfinv,
    exp2,
    expm1,
    i0,
    i0e,
    i1,
    i1e,
    inverse_erf,
    lgamma,
    log1p,
    logit,
    mvlgamma,
    polygamma,
    round,
    sigmoid,
    sinc,
    where,
    xlogy,
    zeta,
)
from autodiff.functions.pointwise.forms import floating_pair
from autodiff.functions.reductions import log_softmax, logsumexp, softmax
from autodiff.tape.composites import composite

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

__all__ = [
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "exp2",
    "expit",
    "expm1",
    "gammaln",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "log1p",
    "log_ndtr",
    "log_softmax",
    "logit",
    "logsumexp",
    "modified_bessel_i0",
    "modified_bessel_i1",
    "multigammaln",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
    "round",
    "sinc",
    "softmax",
    "xlog1py",
    "xlogy",
    "zeta",
]  # fmt: skip

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)

expit, gammaln, psi = sigmoid, lgamma, digamma
modified_bessel_i0, modified_bessel_i1, multigammaln = i0, i1, mvlgamma

_ROOT_2, _ROOT_2PI = math.sqrt(2), math.sqrt(2 * math.pi)


@floating
@composite(input=lambda g, input: g * (-1 - input.log()))
def entr(input: Tensor) -> Tensor:
    """`-input * log(input)`: 0 at 0, and -inf below it."""
    return where(input < 0, -math.inf, -xlogy(input, input))


@floating_pair
def xlog1py(input: Tensor, other: Tensor) -> Tensor:
    """`input * log1p(other)`, and 0 where `input` is 0."""
    return input * log1p(where((input == 0) & ((other <= -1) | other.isinf()), 0, other))


@floating
def ndtr(input: Tensor) -> Tensor:
    """The standard normal distribution function."""
    return erfc(input / -_ROOT_2) / 2


@floating
@composite(input=lambda g, input: g * (2 / _ROOT_2PI / erfcx(input / -_ROOT_2)))
def log_ndtr(input: Tensor) -> Tensor:
    """The logarithm of `ndtr`, accurate in both tails."""
    return where(input < 0, (erfcx(input / -_ROOT_2) / 2).log() - input * input / 2, log1p(-ndtr(-input)))


@floating
@composite(input=lambda g, out: g * (_ROOT_2PI * (out * out / 2).exp()))
def ndtri(input: Tensor) -> Tensor:
    """The inverse of `ndtr`."""
    centred = 2 * input - 1
    return _ROOT_2 * inverse_erf(centred.abs(), 2 * input.minimum(1 - input)).copysign(centred)


_follow_autocast(__name__)
