"""The Kullback-Leibler divergence, in closed form."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import autodiff as ad
from autodiff.distributions.bernoulli import Bernoulli, Trials
from autodiff.distributions.categorical import Categorical, Choices, OneHotCategorical
from autodiff.distributions.combined import Independent, TransformedDistribution
from autodiff.distributions.continuous.gamma import Beta, Dirichlet, Gamma, InverseGamma, expected_logs, log_beta
from autodiff.distributions.continuous.location_scale import Cauchy, Gumbel, Laplace
from autodiff.distributions.continuous.positive import Exponential, HalfCauchy, HalfNormal, Pareto
from autodiff.distributions.counts import Binomial, Geometric, Poisson
from autodiff.distributions.distribution import Distribution
from autodiff.distributions.multivariate_normal import Gaussian, whitened
from autodiff.distributions.normal import LOG_ROOT_TAU, Normal
from autodiff.distributions.uniform import Uniform
from autodiff.distributions.utils import sum_last, weighted_log
from autodiff.functions.arguments import require
from autodiff.nn.functional import logsigmoid
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.errors import DTypeError, ShapeError, UnsupportedError

Divergence = Callable[[Any, Any], Tensor]

_rules: dict[tuple[type, type], Divergence] = {}


def register_kl(type_p: type[Distribution], type_q: type[Distribution]) -> Callable[[Divergence], Divergence]:
    """Decorate a function of two distributions, for `kl_divergence` to use with these classes and their subclasses."""
    for kind in (type_p, type_q):
        if not (isinstance(kind, type) and issubclass(kind, Distribution)):
            raise DTypeError(f"register_kl takes two subclasses of Distribution, not {kind!r}")

    def register(rule: Divergence) -> Divergence:
        _rules[type_p, type_q] = rule
        return rule

    return register


def _rule_for(type_p: type, type_q: type) -> Divergence | None:
    return next(filter(None, map(_rules.get, itertools.product(type_p.__mro__, type_q.__mro__))), None)


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """KL(p || q), by the rule that is registered for the nearest class of `p`, and then of `q`."""
    if (rule := execute.assume(functools.partial(_rule_for, type(p), type(q)))) is None:
        raise _no_closed_form(p, q)
    if p.event_shape != q.event_shape and rule.__module__ == __name__:
        raise ShapeError(f"kl_divergence: {p} and {q} have values of different shapes")
    return rule(p, q)


def _no_closed_form(p: Distribution, q: Distribution, reason: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"kl_divergence: no closed form from {type(p).__name__} to {type(q).__name__}{reason}; "
        "add one with register_kl, or average p.log_prob(x) - q.log_prob(x) over draws from p"
    )


def _within(*kinds: type[Distribution]) -> Callable[[Divergence], Divergence]:
    """Register a rule between two distributions of the same kind."""

    def register(rule: Divergence) -> Divergence:
        _rules.update({(kind, kind): rule for kind in kinds})
        return rule

    return register


def _outcome(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """One outcome's term: nothing if `p` never gives it, and infinite if only `q` never does."""
    return ad.where((q == 0) & (p != 0), math.inf, p * ad.where((p == 0) | (q == 0), 0, log_ratio))


@_within(Categorical, OneHotCategorical)
def _categorical(p: Choices, q: Choices) -> Tensor:
    if p.param_shape[-1] != q.param_shape[-1]:
        raise ShapeError(f"kl_divergence: there are {p.param_shape[-1]} classes in p, and {q.param_shape[-1]} in q")
    return _outcome(p.probs, q.probs, p.logits - q.logits).sum(-1)


@_within(Bernoulli)
def _one_trial(p: Trials, q: Trials) -> Tensor:
    ones = _outcome(p.probs, q.probs, logsigmoid(p.logits) - logsigmoid(q.logits))
    return ones + _outcome(1 - p.probs, 1 - q.probs, logsigmoid(-p.logits) - logsigmoid(-q.logits))


@_within(Binomial)
def _binomial(p: Binomial, q: Binomial) -> Tensor:
    require(p.total_count >= q.total_count, "kl_divergence: there is no closed form to a Binomial of more trials")
    return ad.where(p.total_count > q.total_count, math.inf, p.total_count * _one_trial(p, q))


@_within(Geometric)
def _geometric(p: Geometric, q: Geometric) -> Tensor:
    return _one_trial(p, q) / p.probs


@_within(Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    return weighted_log(p.rate, p.rate) - weighted_log(p.rate, q.rate) + q.rate - p.rate


@_within(Uniform)
def _uniform(p: Uniform, q: Uniform) -> Tensor:
    return ad.where((p.low < q.low) | (p.high > q.high), math.inf, q.entropy() - p.entropy())


@_within(Normal)
def _normal(p: Normal, q: Normal) -> Tensor:
    ratio = p.scale / q.scale
    return (ratio**2 + ((p.loc - q.loc) / q.scale) ** 2 - 1) / 2 - ratio.log()


def _to_normal(p: Distribution, q: Normal) -> Tensor:
    return (p.variance + (p.mean - q.loc) ** 2) / (2 * q.variance) + q.scale.log() + LOG_ROOT_TAU - p.entropy()


for _kind in (Beta, Exponential, Gamma, Gumbel, Laplace, Uniform):
    register_kl(_kind, Normal)(_to_normal)


@register_kl(Normal, Laplace)
def _normal_to_laplace(p: Normal, q: Laplace) -> Tensor:
    z = (p.loc - q.loc) / p.scale
    distance = p.scale * (math.sqrt(2 / math.pi) * (-z * z / 2).exp() + z * (z / math.sqrt(2)).erf())
    return distance / q.scale + (2 * q.scale).log() - p.entropy()


@_within(Laplace)
def _laplace(p: Laplace, q: Laplace) -> Tensor:
    ratio, distance = p.scale / q.scale, (p.loc - q.loc).abs()
    return ratio * (-distance / p.scale).exp() + distance / q.scale - ratio.log() - 1


@_within(Cauchy)
def _cauchy(p: Cauchy, q: Cauchy) -> Tensor:
    return (((p.scale - q.scale) ** 2 + (p.loc - q.loc) ** 2) / (4 * p.scale * q.scale)).log1p()


@_within(Gumbel)
def _gumbel(p: Gumbel, q: Gumbel) -> Tensor:
    ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return shift + float(np.euler_gamma) * (ratio - 1) + ((1 + ratio).lgamma() - shift).exp() - ratio.log() - 1


@_within(HalfNormal, HalfCauchy)
def _folded(p: Any, q: Any) -> Tensor:
    return kl_divergence(p.base_dist, q.base_dist)


@_within(Exponential)
def _exponential(p: Exponential, q: Exponential) -> Tensor:
    ratio = q.rate / p.rate
    return ratio - ratio.log() - 1


@_within(Pareto)
def _pareto(p: Pareto, q: Pareto) -> Tensor:
    ratio = q.alpha / p.alpha
    return ad.where(p.scale < q.scale, math.inf, q.alpha * (p.scale / q.scale).log() + ratio - ratio.log() - 1)


@_within(Gamma, InverseGamma)
def _gamma(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * a.digamma() - a.lgamma() + b.lgamma() - b * ratio.log() + a * (ratio - 1)


@register_kl(Gamma, Exponential)
def _gamma_to_exponential(p: Gamma, q: Exponential) -> Tensor:
    return _gamma(p, Gamma(1, q.rate, validate_args=False))


@register_kl(Exponential, Gamma)
def _exponential_to_gamma(p: Exponential, q: Gamma) -> Tensor:
    return _gamma(Gamma(1, p.rate, validate_args=False), q)


@_within(Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    a, b = p.concentration, q.concentration
    return log_beta(b) - log_beta(a) + ((a - b) * expected_logs(a)).sum(-1)


@_within(Beta)
def _beta(p: Beta, q: Beta) -> Tensor:
    return _dirichlet(p._dirichlet, q._dirichlet)


@_within(Gaussian)
def _gaussian(p: Gaussian, q: Gaussian) -> Tensor:
    spread = whitened(q._factor, p._factor) + q._squared_distance(p.loc - q.loc) - p.event_shape[0]
    return spread / 2 + q._log_volume() - p._log_volume()


@_within(Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    return sum_last(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@_within(TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or not all(transform.bijective for transform in p.transforms):
        raise _no_closed_form(p, q, " unless they have the same invertible transforms")
    return kl_divergence(p.base_dist, q.base_dist)
