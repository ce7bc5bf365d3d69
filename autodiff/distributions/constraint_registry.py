"""For each constraint, a transform that takes unconstrained numbers into its set."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from autodiff.distributions import constraints
from autodiff.distributions import transforms as T
from autodiff.distributions.constraints import Constraint
from dispatch import execute
from dispatch.errors import DTypeError, UnsupportedError

Factory = Callable[[Any], T.Transform]


class ConstraintRegistry:
    """Called with a constraint, it gives the transform that is registered for its kind."""

    def __init__(self) -> None:
        self._factories: dict[Any, Factory] = {}

    def register(self, constraint: Constraint | type[Constraint], factory: Factory | None = None) -> Any:
        """Add a function from a constraint to a transform. Without one, it is a decorator."""
        kind = constraint if isinstance(constraint, type) else type(constraint)
        if not issubclass(kind, Constraint):
            raise DTypeError(f"register takes a Constraint or a class of them, not {constraint!r}")
        if factory is None:
            return functools.partial(self.register, constraint)
        self._factories[constraints.key_of(constraint)] = factory
        return factory

    def __call__(self, constraint: Constraint) -> T.Transform:
        if (factory := execute.assume(functools.partial(self._factories.get, constraints.key_of(constraint)))) is None:
            raise UnsupportedError(f"no transform is registered for values that are {constraint}")
        return factory(constraint)


biject_to, transform_to = ConstraintRegistry(), ConstraintRegistry()


def _shifted(first: T.Transform, loc: Any, scale: Any) -> T.Transform:
    is_plain = all(isinstance(x, int | float) for x in (loc, scale)) and (loc, scale) == (0, 1)
    return first if is_plain else T.ComposeTransform([first, T.AffineTransform(loc, scale)])


def _register_common(registry: ConstraintRegistry) -> None:
    registry.register(constraints.real, lambda _: T.identity_transform)
    registry.register(
        constraints.independent,
        lambda c: T.IndependentTransform(registry(c.base_constraint), c.reinterpreted_batch_ndims),
    )
    registry.register(constraints.less_than, lambda c: _shifted(T.ExpTransform(), c.upper_bound, -1))
    for above in (constraints.greater_than, constraints.greater_than_eq):
        registry.register(above, lambda c: _shifted(T.ExpTransform(), c.lower_bound, 1))
    for between in (constraints.interval, constraints.half_open_interval):
        registry.register(
            between, lambda c: _shifted(T.SigmoidTransform(), c.lower_bound, c.upper_bound - c.lower_bound)
        )


_register_common(biject_to)
_register_common(transform_to)
biject_to.register(constraints.simplex, lambda _: T.StickBreakingTransform())
transform_to.register(constraints.simplex, lambda _: T.SoftmaxTransform())
transform_to.register(constraints.lower_cholesky, lambda _: T.LowerCholeskyTransform())
transform_to.register(constraints.positive_definite, lambda _: T.PositiveDefiniteTransform())
transform_to.register(constraints.positive_semidefinite, lambda _: T.PositiveDefiniteTransform())
