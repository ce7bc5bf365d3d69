"""The categorical distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import autodiff as ad
from autodiff.distributions.distribution import Distribution, inside_unit, one_of, recorded
from autodiff.tensor_class import Tensor
from dispatch.errors import ShapeError


class Categorical(Distribution):
    """An index along the last dimension of `probs` or `logits`, neither of which need be normalized."""

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        given = one_of("Categorical", probs, logits)
        if not given.ndim:
            raise ShapeError(f"Categorical: expected a last dimension of classes, got a {given.layout}")
        super().__init__(given.shape[:-1], validate_args=validate_args)
        self.param_shape = given.shape
        if probs is None:
            self.logits = given.log_softmax(-1)
            self._require(lambda: self.logits == self.logits, "logits must not be NaN, +inf or all -inf")
        else:
            self.probs = given / given.sum(-1, keepdim=True)
            self._require(lambda: self.probs >= 0, "probs must be finite, not negative and not all 0")

    @cached_property
    @recorded
    def probs(self) -> Tensor:
        return self.logits.exp()

    @cached_property
    @recorded
    def logits(self) -> Tensor:
        return inside_unit(self.probs).log()

    @property
    def mode(self) -> Tensor:
        """The likeliest value."""
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rows = self.probs.detach().reshape(math.prod(self.batch_shape), self.param_shape[-1])
        draws = ad.multinomial(rows, math.prod(sample_shape), replacement=True)
        return draws.transpose(0, 1).reshape((*sample_shape, *self.batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        classes = self.param_shape[-1]
        index = value.long()
        self._require(lambda: (index == value) & (index >= 0) & (index < classes), f"there are only {classes} classes")
        index, logits = ad.broadcast_tensors(index.unsqueeze(-1), self.logits)
        return logits.gather(-1, index[..., :1]).squeeze(-1)

    def entropy(self) -> Tensor:
        finite = ad.where(self.probs == 0, 0, self.logits)  # so that a masked class adds 0, not NaN
        return -(self.probs * finite).sum(-1)
