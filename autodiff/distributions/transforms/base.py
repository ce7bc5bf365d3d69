"""What a transform is, and how transforms combine."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import autodiff as ad
from autodiff.distributions import constraints
from autodiff.distributions.utils import sum_last
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError, UnsupportedError
from dispatch.layout import Size


def _same(a: Any, b: Any) -> bool:
    if a is b or not (isinstance(a, Tensor) or isinstance(b, Tensor)):
        return a is b or a == b
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.device is b.device and a.equal(b)


class Transform:
    """A function from `domain` to `codomain`. A subclass defines `_call`, `_inverse` and `log_abs_det_jacobian`.

    With `cache_size=1` it remembers its last pair, so that inverting that very result is exact.
    """

    bijective = False
    domain: Any
    codomain: Any
    _cache_size = 0
    _cached_x_y: tuple[Any, Any] = (None, None)

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ArgumentError(f"{type(self).__name__}: cache_size must be 0 or 1, not {cache_size!r}")
        self._cache_size = cache_size
        super().__init__()

    @property
    def event_dim(self) -> int:
        """How many of the last dimensions it works on together."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise ArgumentError(f"{self} changes the event_dim; ask its domain or its codomain")
        return self.domain.event_dim

    @property
    def inv(self) -> Transform:
        """The inverse transform."""
        return _InverseTransform(self)

    @property
    def sign(self) -> Any:
        """1 where it increases, and -1 where it decreases."""
        raise self._lacks("sign")

    def with_cache(self, cache_size: int = 1) -> Self:
        """The same transform, with this size of cache."""
        if cache_size == self._cache_size:
            return self
        if cache_size not in (0, 1):
            raise ArgumentError(f"{type(self).__name__}: cache_size must be 0 or 1, not {cache_size!r}")
        new = copy.copy(self)
        new._cache_size, new._cached_x_y = cache_size, (None, None)
        return new

    def __call__(self, x: Tensor) -> Tensor:
        if not self._cache_size:
            return self._call(x)
        if x is not (pair := self._cached_x_y)[0]:
            self._cached_x_y = pair = x, self._call(x)
        return pair[1]

    def _inv_call(self, y: Tensor) -> Tensor:
        if not self._cache_size:
            return self._inverse(y)
        if y is not (pair := self._cached_x_y)[1]:
            self._cached_x_y = pair = self._inverse(y), y
        return pair[0]

    def _call(self, x: Tensor) -> Tensor:
        raise self._lacks("_call()")

    def _inverse(self, y: Tensor) -> Tensor:
        raise self._lacks("_inverse()")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """The logarithm of how much it stretches volume at `x`, whose result is `y`."""
        raise self._lacks("log_abs_det_jacobian()")

    def forward_shape(self, shape: Sequence[int]) -> Size:
        """The shape of the result for an argument of `shape`."""
        return Size(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        """The shape of the argument for a result of `shape`."""
        return Size(shape)

    def _lacks(self, member: str) -> UnsupportedError:
        return UnsupportedError(f"{type(self).__name__} does not define {member}")

    def _settings(self) -> Sequence[Any]:
        """The values that tell this transform from another of its class."""
        return ()

    def __eq__(self, other: Any) -> bool:
        """Nothing is known of what a user's subclass depends on, so it equals only itself."""
        if self is other or type(self) is not type(other) or not type(self).__module__.startswith(__package__):
            return self is other
        ours, theirs = self._settings(), other._settings()
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _InverseTransform(Transform):
    def __init__(self, forward: Transform) -> None:
        self._forward, self.bijective = forward, forward.bijective
        self.domain, self.codomain = forward.codomain, forward.domain

    @property
    def inv(self) -> Transform:
        return self._forward

    @property
    def sign(self) -> Any:
        return self._forward.sign

    def with_cache(self, cache_size: int = 1) -> Any:
        return self._forward.with_cache(cache_size).inv

    def _call(self, x: Tensor) -> Tensor:
        return self._forward._inv_call(x)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._forward.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return self._forward.inverse_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return self._forward.forward_shape(shape)

    def _settings(self) -> Sequence[Any]:
        return (self._forward,)

    def __repr__(self) -> str:
        return f"{self._forward}.inv"


class ComposeTransform(Transform):
    """Transforms that are applied in turn."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        if strays := [type(part).__name__ for part in parts if not isinstance(part, Transform)]:
            raise DTypeError(f"expected a Transform, got {strays[0]}")
        super().__init__()
        self.parts = [part.with_cache(cache_size) if cache_size else part for part in parts]
        self.bijective = all(part.bijective for part in parts)
        needed = added = 0  # the event dimensions that an argument needs, and how many the parts so far have added
        for part in parts:
            needed = max(needed, part.domain.event_dim - added)
            added += part.codomain.event_dim - part.domain.event_dim
        self.domain = constraints.with_event_dim(parts[0].domain if parts else constraints.real, needed)
        self.codomain = constraints.with_event_dim(parts[-1].codomain if parts else constraints.real, needed + added)

    @property
    def inv(self) -> Transform:
        return ComposeTransform([part.inv for part in reversed(self.parts)])

    @property
    def sign(self) -> Any:
        return math.prod(part.sign for part in self.parts)

    def with_cache(self, cache_size: int = 1) -> Any:
        return ComposeTransform([part.with_cache(cache_size) for part in self.parts])

    def _call(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms, event_dim = [], self.domain.event_dim
        for n, part in enumerate(self.parts, 1):
            result = y if n == len(self.parts) else part(x)
            terms.append(sum_last(part.log_abs_det_jacobian(x, result), event_dim - part.domain.event_dim))
            x, event_dim = result, event_dim + part.codomain.event_dim - part.domain.event_dim
        return sum(terms[1:], terms[0]) if terms else ad.zeros_like(x)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return Size(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return self.inv.forward_shape(shape)

    def _settings(self) -> Sequence[Any]:
        return self.parts

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parts})"


identity_transform = ComposeTransform([])


class IndependentTransform(Transform):
    """Another transform, with more of the last dimensions counted as one value, so that its Jacobian sums over them."""

    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.base_transform, self.reinterpreted_batch_ndims = base_transform, reinterpreted_batch_ndims
        self.bijective = base_transform.bijective
        self.domain = constraints.independent(base_transform.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(base_transform.codomain, reinterpreted_batch_ndims)

    @property
    def sign(self) -> Any:
        return self.base_transform.sign

    def _call(self, x: Tensor) -> Tensor:
        return self.base_transform(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.base_transform.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return sum_last(self.base_transform.log_abs_det_jacobian(x, y), self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return self.base_transform.inverse_shape(shape)

    def _settings(self) -> Sequence[Any]:
        return self.base_transform, self.reinterpreted_batch_ndims
