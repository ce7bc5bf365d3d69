"""Choices among classes: as an index, as a one-hot vector, or counted over several draws."""

from __future__ import annotations

import math
from collections.abc import Sequence

import autodiff as ad
from autodiff.distributions import constraints
from autodiff.distributions.counts import Binomial
from autodiff.distributions.distribution import Distribution
from autodiff.distributions.utils import lazy_property, one_of, probs_to_logits
from autodiff.functions.arguments import as_int, require_tensors
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import broadcast_tensors
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, ShapeError


@composite()
def _weighted_sum(logits: Tensor, weights: Tensor) -> Tensor:
    """A masked class with no weight adds 0, not NaN."""
    return (weights * where((weights == 0) & logits.isinf(), 0, logits)).sum(-1)


@composite()
def _are_classes(value: Tensor, classes: int) -> Tensor:
    return ((index := value.long()) == value) & (index >= 0) & (index < classes)


@composite()
def _picked(logits: Tensor, value: Tensor) -> Tensor:
    index, logits = broadcast_tensors(value.long().unsqueeze(-1), logits)
    return logits.gather(-1, index[..., :1]).squeeze(-1)


class Choices(Distribution):
    """A distribution over classes, weighted along the last dimension of `probs` or `logits`, normalised or not."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    _draws_vectors = True

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        name = type(self).__name__
        require_tensors(name, given := one_of(name, probs, logits))
        if not given.ndim:
            raise ShapeError(f"{name}: expected a last dimension of classes, got a {given.layout}")
        if probs is None:
            self.logits = given.log_softmax(-1)
        else:
            self.probs = given / given.sum(-1, keepdim=True)
        super().__init__(given.shape[:-1], given.shape[-1:] if self._draws_vectors else (), validate_args)

    def _validate_parameters(self) -> None:
        if "logits" in vars(self):
            self._require(lambda: self.logits == self.logits, "logits must not be NaN, +inf or all -inf")
        else:
            self._require(lambda: self.probs >= 0, "probs must be finite, not negative and not all 0")

    @lazy_property
    def probs(self) -> Tensor:
        return self.logits.exp()

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs)

    @property
    def _param(self) -> Tensor:
        """Whichever of `probs` and `logits` needs no computing."""
        return self.probs if "probs" in vars(self) else self.logits

    @property
    def param_shape(self) -> ad.Size:
        """The shape of `probs`."""
        return self._param.shape

    def _indices(self, sample_shape: Sequence[int]) -> Tensor:
        if not math.prod(shape := (*sample_shape, *self.batch_shape)):
            return self._param.new_zeros(shape, dtype=ad.int64)
        rows = self.probs.detach().reshape(math.prod(self.batch_shape), self.param_shape[-1])
        return ad.multinomial(rows, math.prod(sample_shape), replacement=True).transpose(0, 1).reshape(shape)

    def _classes(self) -> Tensor:
        return ad.arange(self.param_shape[-1], device=self._param.device)

    def _weighted_logits(self, weights: Tensor) -> Tensor:
        return _weighted_sum(self.logits, weights)

    def _entropy_of_one(self) -> Tensor:
        return -self._weighted_logits(self.probs)


class Categorical(Choices):
    """An index along the last dimension of `probs` or `logits`, neither of which need be normalized."""

    has_enumerate_support = True
    _draws_vectors = False

    @constraints.dependent_property(is_discrete=True)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.param_shape[-1] - 1)

    @property
    def mean(self) -> Tensor:
        """NaN, since classes have no order."""
        return self._param.new_full(self.batch_shape, math.nan)

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._indices(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        require_tensors("Categorical", value)
        classes = self.param_shape[-1]
        self._require(lambda: _are_classes(value, classes), f"there are only {classes} classes")
        return _picked(self.logits, value)

    def entropy(self) -> Tensor:
        return self._entropy_of_one()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(self._classes(), expand)


class OneHotCategorical(Choices):
    """`Categorical`, whose values are vectors with a single 1."""

    has_enumerate_support = True
    support = constraints.one_hot

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._one_hot(self.probs.argmax(-1))

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def _one_hot(self, index: Tensor) -> Tensor:
        return (index.unsqueeze(-1) == self._classes()).to(self._param.dtype)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._one_hot(self._indices(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return self._weighted_logits(self._one_hot(value.argmax(-1)))

    def entropy(self) -> Tensor:
        return self._entropy_of_one()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(self._one_hot(self._classes()), expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """`OneHotCategorical`, whose draws pass their gradient on to `probs` as if they were those."""

    has_rsample = True

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(Choices):
    """How often each class comes up in `total_count` draws. `log_prob` takes the total from its value."""

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.total_count = as_int(total_count)
        if self.total_count < 0:
            raise ArgumentError(f"Multinomial: total_count cannot be negative, got {total_count}")
        super().__init__(probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = self._indices((self.total_count, *sample_shape)).movedim(0, -1)
        counts = draws.new_zeros(self._extended_shape(sample_shape)).scatter_add(-1, draws, ad.ones_like(draws))
        return counts.to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        value = value.to(self._param.dtype)
        return (value.sum(-1) + 1).lgamma() - (value + 1).lgamma().sum(-1) + self._weighted_logits(value)

    def entropy(self) -> Tensor:
        each = Binomial(self.total_count, self.probs, validate_args=False)
        counts = each._counts_to(self.total_count, expand=False)
        orderings = (each.log_prob(counts).exp() * (counts + 1).lgamma()).sum((0, -1))
        return self.total_count * self._entropy_of_one() - math.lgamma(self.total_count + 1) + orderings
