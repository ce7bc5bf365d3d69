"""Continuous stand-ins for discrete choices, known as Concrete or Gumbel-softmax distributions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autodiff.distributions import constraints
from autodiff.distributions.bernoulli import Chance, Trials
from autodiff.distributions.categorical import Choices
from autodiff.distributions.combined import TransformedDistribution
from autodiff.distributions.transforms import ExpTransform, SigmoidTransform
from autodiff.distributions.utils import broadcast_all, one_of, open_uniform
from autodiff.functions.conversion import finfo
from autodiff.nn.functional import logsigmoid
from autodiff.tensor_class import Tensor
from dispatch.errors import ShapeError
from dispatch.layout import broadcast_shapes


class LogitRelaxedBernoulli(Trials):
    """The log-odds of a draw from `RelaxedBernoulli`, whose `log_prob` loses nothing to rounding."""

    has_rsample = True
    arg_constraints = {"temperature": constraints.positive, **Trials.arg_constraints}
    support = constraints.real

    def __init__(
        self,
        temperature: Tensor | float,
        probs: Chance = None,
        logits: Chance = None,
        validate_args: bool | None = None,
    ) -> None:
        given, self.temperature = broadcast_all(one_of(type(self).__name__, probs, logits), temperature)
        super().__init__(None if probs is None else given, given if probs is None else None, validate_args)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = open_uniform(self._extended_shape(sample_shape), self._param).logit()
        return ((self.logits + noise) / self.temperature).to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        noise = value * self.temperature - self.logits
        return self.temperature.log() + logsigmoid(noise) + logsigmoid(-noise)


class ExpRelaxedCategorical(Choices):
    """The logarithm of a draw from `RelaxedOneHotCategorical`, whose `log_prob` loses nothing to underflow."""

    has_rsample = True
    support = constraints.real_vector
    _unbatched = ("temperature",)

    def __init__(
        self,
        temperature: Tensor | float,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.temperature = temperature if isinstance(temperature, Tensor) else self._param.new_full((), temperature)
        shape = self.temperature.shape
        if shape[-1:] not in ((), (1,)) or broadcast_shapes(shape, self.param_shape) != self.param_shape:
            raise ShapeError(f"a temperature of shape {list(shape)} must broadcast to {[*self.batch_shape, 1]}")
        self._require_in(constraints.positive, "temperature", self.temperature)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        gumbels = -(-open_uniform(self._extended_shape(sample_shape), self._param).log()).log()
        return ((self.logits + gumbels) / self.temperature).log_softmax(-1).to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        classes, log_temperature = self.param_shape[-1], self.temperature.log().reshape(self.temperature.shape[:-1])
        scores = (self.logits - value * self.temperature).log_softmax(-1).sum(-1)
        return scores + (classes - 1) * log_temperature + math.lgamma(classes)


class _Relaxed(TransformedDistribution):
    base_dist: LogitRelaxedBernoulli | ExpRelaxedCategorical

    @property
    def temperature(self) -> Tensor:
        """The lower it is, the nearer draws come to discrete ones."""
        return self.base_dist.temperature

    @property
    def probs(self) -> Tensor:
        """The probabilities of the discrete distribution that this one relaxes."""
        return self.base_dist.probs

    @property
    def logits(self) -> Tensor:
        """The logits of the discrete distribution that this one relaxes."""
        return self.base_dist.logits


class RelaxedBernoulli(_Relaxed):
    """A number between 0 and 1 that rounds to a draw from `Bernoulli`, and has a gradient."""

    support = constraints.unit_interval

    def __init__(
        self,
        temperature: Tensor | float,
        probs: Chance = None,
        logits: Chance = None,
        validate_args: bool | None = None,
    ) -> None:
        base = LogitRelaxedBernoulli(temperature, probs, logits, validate_args)
        super().__init__(base, SigmoidTransform(), validate_args)


class RelaxedOneHotCategorical(_Relaxed):
    """Probabilities whose largest is at a draw from `Categorical`, and that have a gradient."""

    support = constraints.simplex

    def __init__(
        self,
        temperature: Tensor | float,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = ExpRelaxedCategorical(temperature, probs, logits, validate_args)
        super().__init__(base, ExpTransform(), validate_args)

    def _forward(self, x: Tensor) -> Tensor:
        return x.exp().clamp_min(finfo(x.dtype).tiny)  # at 0, `log_prob` would be NaN
