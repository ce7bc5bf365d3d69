"""Probability distributions to sample from and to take log-probabilities of."""

import sys

from autodiff.base.missing import explain_missing
from autodiff.distributions import constraints, transforms, utils
from autodiff.distributions.bernoulli import Bernoulli
from autodiff.distributions.categorical import (
    Categorical,
    Multinomial,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
)
from autodiff.distributions.combined import Independent, MixtureSameFamily, TransformedDistribution
from autodiff.distributions.constraint_registry import biject_to, transform_to
from autodiff.distributions.continuous.gamma import Beta, Chi2, Dirichlet, Gamma, InverseGamma
from autodiff.distributions.continuous.location_scale import Cauchy, Gumbel, Laplace, StudentT
from autodiff.distributions.continuous.positive import Exponential, HalfCauchy, HalfNormal, LogNormal, Pareto, Weibull
from autodiff.distributions.continuous.relaxed import RelaxedBernoulli, RelaxedOneHotCategorical
from autodiff.distributions.counts import Binomial, Geometric, NegativeBinomial, Poisson
from autodiff.distributions.distribution import Distribution
from autodiff.distributions.kl import kl_divergence, register_kl
from autodiff.distributions.multivariate_normal import LowRankMultivariateNormal, MultivariateNormal
from autodiff.distributions.normal import Normal
from autodiff.distributions.transforms import *  # noqa: F403
from autodiff.distributions.uniform import Uniform

__all__ = [
    "Bernoulli", "Beta", "Binomial", "Categorical", "Cauchy", "Chi2", "Dirichlet", "Distribution", "Exponential",
    "Gamma", "Geometric", "Gumbel", "HalfCauchy", "HalfNormal", "Independent", "InverseGamma", "Laplace", "LogNormal",
    "LowRankMultivariateNormal", "MixtureSameFamily", "Multinomial", "MultivariateNormal", "NegativeBinomial", "Normal",
    "OneHotCategorical", "OneHotCategoricalStraightThrough", "Pareto", "Poisson", "RelaxedBernoulli",
    "RelaxedOneHotCategorical", "StudentT", "TransformedDistribution", "Uniform", "Weibull", "biject_to", "constraints",
    "kl_divergence", "register_kl", "transform_to", "transforms", "utils",
]  # fmt: skip
__all__ += transforms.__all__

# PyTorch has a module for each family, which programs import from.
for _home, _names in {
    "categorical": "multinomial one_hot_categorical",
    "combined": "independent mixture_same_family transformed_distribution",
    "continuous.gamma": "beta chi2 dirichlet gamma inverse_gamma",
    "continuous.location_scale": "cauchy gumbel laplace studentT",
    "continuous.positive": "exponential half_cauchy half_normal log_normal pareto weibull",
    "continuous.relaxed": "relaxed_bernoulli relaxed_categorical",
    "counts": "binomial geometric negative_binomial poisson",
    "multivariate_normal": "lowrank_multivariate_normal",
}.items():
    for _name in _names.split():
        globals()[_name] = sys.modules[f"{__name__}.{_name}"] = sys.modules[f"{__name__}.{_home}"]

__getattr__ = explain_missing(__name__)
