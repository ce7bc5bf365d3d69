"""Probability distributions to sample from and to take log-probabilities of."""

from autodiff.distributions.bernoulli import Bernoulli
from autodiff.distributions.categorical import Categorical
from autodiff.distributions.distribution import Distribution
from autodiff.distributions.kl import kl_divergence
from autodiff.distributions.normal import Normal
from autodiff.distributions.uniform import Uniform
from autodiff.missing import explain_missing

__all__ = ["Bernoulli", "Categorical", "Distribution", "Normal", "Uniform", "kl_divergence"]

__getattr__ = explain_missing(__name__)
