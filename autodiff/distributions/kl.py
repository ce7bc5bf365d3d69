"""The Kullback-Leibler divergence, in closed form."""

from __future__ import annotations

import math

import autodiff as ad
from autodiff.distributions.bernoulli import Bernoulli
from autodiff.distributions.categorical import Categorical
from autodiff.distributions.distribution import Distribution
from autodiff.distributions.normal import Normal
from autodiff.distributions.uniform import Uniform
from autodiff.nn.functional import logsigmoid
from autodiff.tensor_class import Tensor
from dispatch.errors import UnsupportedError


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """KL(p || q), for two distributions of the same kind."""
    match p, q:
        case Normal() as p, Normal() as q:
            ratio = p.scale / q.scale
            return (ratio**2 + ((p.loc - q.loc) / q.scale) ** 2 - 1) / 2 - ratio.log()
        case Categorical() as p, Categorical() as q:
            return _outcome(p.probs, q.probs, p.logits - q.logits).sum(-1)
        case Bernoulli() as p, Bernoulli() as q:
            ones = _outcome(p.probs, q.probs, logsigmoid(p.logits) - logsigmoid(q.logits))
            return ones + _outcome(1 - p.probs, 1 - q.probs, logsigmoid(-p.logits) - logsigmoid(-q.logits))
        case Uniform() as p, Uniform() as q:
            return ad.where((p.low < q.low) | (p.high > q.high), math.inf, q.entropy() - p.entropy())
    raise UnsupportedError(
        f"kl_divergence: no closed form from {type(p).__name__} to {type(q).__name__}; "
        "average p.log_prob(x) - q.log_prob(x) over draws from p"
    )


def _outcome(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """One outcome's term: nothing if `p` never gives it, and infinite if only `q` never does."""
    return ad.where((q == 0) & (p != 0), math.inf, p * ad.where((p == 0) | (q == 0), 0, log_ratio))
