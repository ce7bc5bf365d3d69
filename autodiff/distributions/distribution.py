"""What all distributions share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import autodiff as ad
from autodiff.distributions import constraints
from autodiff.distributions.constraints import Constraint
from autodiff.functions.arguments import require, require_tensors
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.errors import ShapeError, UnsupportedError
from dispatch.layout import Size, broadcast_shapes


class Distribution:
    """A batch of distributions over values of `event_shape`.

    Unless `validate_args` is False, the attributes named in `arg_constraints` are checked, and so are values against
    `support`.
    """

    has_rsample = False
    has_enumerate_support = False
    arg_constraints: dict[str, Constraint] = {}
    support: Any = None
    _batch_shape = _event_shape = Size(())
    _validate_args = True
    _unbatched: tuple[str, ...] = ()  # the tensor attributes whose shapes do not start with `batch_shape`

    def __init__(
        self, batch_shape: Sequence[int] = (), event_shape: Sequence[int] = (), validate_args: bool | None = None
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        self._validate_parameters()

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Turn the checks on or off. Each one waits for the device."""
        Distribution._validate_args = value

    @property
    def batch_shape(self) -> Size:
        """The shape of the batch of distributions."""
        return self._batch_shape

    @batch_shape.setter
    def batch_shape(self, shape: Sequence[int]) -> None:
        self._batch_shape = Size(shape)

    @property
    def event_shape(self) -> Size:
        """The shape of one value."""
        return self._event_shape

    @event_shape.setter
    def event_shape(self, shape: Sequence[int]) -> None:
        self._event_shape = Size(shape)

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The likeliest value."""
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The expected squared distance from the mean."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The standard deviation."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws of shape `sample_shape + batch_shape + event_shape`, with no gradient."""
        with ad.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws that gradients flow through."""
        raise UnsupportedError(f"{type(self).__name__} has no rsample(); use sample() with log_prob()")

    def log_prob(self, value: Tensor) -> Tensor:
        """The log of the density or probability of `value`."""
        raise self._lacks("log_prob()")

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw below `value`."""
        raise self._lacks("cdf()")

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        raise self._lacks("icdf()")

    def entropy(self) -> Tensor:
        """The entropy of each distribution, in nats."""
        raise self._lacks("entropy()")

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every value, along a new first dimension. Without `expand`, the batch dimensions have size 1."""
        raise self._lacks("enumerate_support()")

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """The same distributions, repeated to fill a larger batch. No parameter is copied."""
        shape, rank = Size(batch_shape), len(self.batch_shape)
        if broadcast_shapes(self.batch_shape, shape, operation="expand") != shape:
            raise ShapeError(f"expand: a batch of shape {list(self.batch_shape)} cannot become {list(shape)}")
        new = self._get_checked_instance(None, _instance)
        for name, x in vars(self).items():
            if name in vars(new):  # a subclass's `expand` has seen to it
                continue
            if isinstance(x, Tensor) and name not in self._unbatched and x.shape[:rank] == self.batch_shape:
                x = x.expand((*shape, *x.shape[rank:]))
            elif isinstance(x, Distribution) and x.batch_shape[:rank] == self.batch_shape:
                x = x.expand((*shape, *x.batch_shape[rank:]))
            vars(new)[name] = x
        new._batch_shape = shape
        return new

    def _get_checked_instance(self, cls: type | None, _instance: Any = None) -> Any:
        """An empty object for `expand` to fill, which is right only if no subclass's `__init__` has added to it."""
        init = type(self).__init__
        is_known = init.__module__.startswith(__package__) if cls is None else init is cls.__init__  # type: ignore[misc]
        if _instance is None and not is_known:
            raise UnsupportedError(f"{type(self).__name__} has its own __init__, so it must define expand()")
        return object.__new__(type(self)) if _instance is None else _instance

    def _lacks(self, member: str) -> UnsupportedError:
        return UnsupportedError(f"{type(self).__name__} does not define {member}")

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Size:
        return Size((*sample_shape, *self.batch_shape, *self.event_shape))

    def _noise(self, draw: Callable[..., Tensor], sample_shape: Sequence[int], like: Tensor) -> Tensor:
        return draw(self._extended_shape(sample_shape), dtype=like.dtype, device=like.device)

    def _enumerated(self, values: Tensor, expand: bool) -> Tensor:
        values = values.reshape(len(values), *[1] * len(self.batch_shape), *self.event_shape)
        return values.expand(self._extended_shape((len(values),))) if expand else values

    def _require(self, holds: Callable[[], Tensor], problem: str) -> None:
        if self._validate_args and not execute.is_dry_run():
            require(holds(), f"{type(self).__name__}: {problem}")

    def _require_in(self, constraint: Constraint, name: str, value: Tensor) -> None:
        self._require(lambda: constraint.check(value), f"{name} must be {constraint}")

    def _validate_parameters(self) -> None:
        for name, constraint in self.arg_constraints.items() if self._validate_args else ():
            is_derived = name not in vars(self) and isinstance(getattr(type(self), name, None), cached_property)
            if not (is_derived or constraints.is_dependent(constraint)):
                self._require_in(constraint, name, ad.as_tensor(getattr(self, name)))

    def _validate_sample(self, value: Tensor) -> None:
        if not self._validate_args:
            return
        name = type(self).__name__
        require_tensors(name, value)
        if value.shape[max(value.ndim - len(self.event_shape), 0) :] != self.event_shape:
            raise ShapeError(f"{name}: a value's shape must end in {list(self.event_shape)}, got a {value.layout}")
        broadcast_shapes(value.shape, self._extended_shape(), operation=name)
        if (support := self.support) is not None:
            self._require_in(support, "each value", value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from version 0.1 has the two shapes under their public names."""
        vars(self).update({f"_{k}" if k in ("batch_shape", "event_shape") else k: x for k, x in state.items()})

    def __repr__(self) -> str:
        event = f", event_shape={tuple(self.event_shape)}" if self.event_shape else ""
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)}{event})"
