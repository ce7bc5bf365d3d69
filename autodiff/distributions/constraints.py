"""The sets that parameters and values must lie in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import autodiff as ad
from autodiff.base.missing import explain_missing
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, ShapeError, UnsupportedError

__all__ = [
    "Constraint", "boolean", "corr_cholesky", "dependent", "dependent_property", "greater_than", "greater_than_eq",
    "half_open_interval", "independent", "integer_interval", "interval", "is_dependent", "less_than", "lower_cholesky",
    "lower_triangular", "multinomial", "nonnegative", "nonnegative_integer", "one_hot", "positive", "positive_definite",
    "positive_integer", "positive_semidefinite", "real", "real_vector", "simplex", "symmetric", "unit_interval",
]  # fmt: skip

__getattr__ = explain_missing(__name__)

Bound = Tensor | float


class Constraint:
    """A set of values, each of `event_dim` dimensions. As text, it completes "must be"."""

    is_discrete = False
    event_dim = 0

    def check(self, value: Tensor) -> Tensor:
        """Whether each value lies in the set."""
        raise UnsupportedError(f"{type(self).__name__} must define check()")

    def __repr__(self) -> str:
        return type(self).__name__


def _shown(bound: Bound, name: str) -> str:
    """Printing a tensor would wait for its device."""
    return f"its {name}" if isinstance(bound, Tensor) else f"{bound:g}"


class _Named(Constraint):
    """A constraint without parameters. Copying or pickling it gives the same object."""

    def __init__(
        self, name: str, text: str, check: Callable[[Tensor], Tensor], event_dim: int = 0, is_discrete: bool = False
    ) -> None:
        self._name, self._text, self._check = name, text, check
        self.event_dim, self.is_discrete = event_dim, is_discrete

    def check(self, value: Tensor) -> Tensor:
        if value.ndim < self.event_dim:
            raise ShapeError(f"{self._name} needs {self.event_dim} or more dimensions, not a {value.layout}")
        if self.event_dim == 2 and value.shape[-1] != value.shape[-2] and self is not lower_triangular:
            return value.new_zeros(value.shape[:-2], dtype=ad.bool)
        return self._check(value.detach())

    def __reduce__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return self._text


def key_of(constraint: Constraint | type[Constraint]) -> Any:
    """What a registry knows a constraint by: its class, unless it has no parameters and so needs none of its own."""
    return constraint if isinstance(constraint, type | _Named) else type(constraint)


class _Dependent(Constraint):
    """Stands for a set that depends on a distribution's parameters."""

    def __init__(self, *, is_discrete: bool = False, event_dim: int = 0) -> None:
        self.is_discrete, self.event_dim = is_discrete, event_dim

    def __call__(self, **facts: Any) -> _Dependent:
        return _Dependent(**facts)

    def check(self, value: Tensor) -> Tensor:
        raise ArgumentError("a dependent constraint has no set of its own; ask a distribution for its support")


class dependent_property(property, _Dependent):
    """A property that gives a constraint. On its class it is a `dependent` one."""

    def __init__(self, fn: Callable[..., Any] | None = None, **facts: Any) -> None:
        property.__init__(self, fn)
        _Dependent.__init__(self, **facts)

    def __call__(self, fn: Callable[..., Any]) -> Any:  # type: ignore[override]
        return dependent_property(fn, is_discrete=self.is_discrete, event_dim=self.event_dim)


def is_dependent(constraint: Constraint) -> bool:
    """Whether a constraint is only a placeholder for a set that depends on a distribution's parameters."""
    return isinstance(constraint, _Dependent)


class independent(Constraint):
    """Another constraint, with more of the last dimensions counted as one value."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint, self.reinterpreted_batch_ndims = base_constraint, reinterpreted_batch_ndims
        self.is_discrete = base_constraint.is_discrete
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims

    def check(self, value: Tensor) -> Tensor:
        if value.ndim < self.event_dim:
            raise ShapeError(f"the constraint needs {self.event_dim} or more dimensions, not a {value.layout}")
        holds, count = self.base_constraint.check(value), self.reinterpreted_batch_ndims
        return holds.flatten(-count).all(-1) if count else holds

    def __repr__(self) -> str:
        return repr(self.base_constraint)


def with_event_dim(constraint: Constraint, event_dim: int) -> Constraint:
    extra = event_dim - constraint.event_dim
    return independent(constraint, extra) if extra > 0 else constraint


class greater_than(Constraint):
    """Above a bound."""

    def __init__(self, lower_bound: Bound) -> None:
        self.lower_bound = lower_bound

    def check(self, value: Tensor) -> Tensor:
        return value > self.lower_bound

    def __repr__(self) -> str:
        shown = _shown(self.lower_bound, "lower bound")
        return "positive" if shown == "0" else f"above {shown}"


class greater_than_eq(Constraint):
    """At or above a bound."""

    def __init__(self, lower_bound: Bound) -> None:
        self.lower_bound = lower_bound

    def check(self, value: Tensor) -> Tensor:
        return value >= self.lower_bound

    def __repr__(self) -> str:
        return f"at least {_shown(self.lower_bound, 'lower bound')}"


class less_than(Constraint):
    """Below a bound."""

    def __init__(self, upper_bound: Bound) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return value < self.upper_bound

    def __repr__(self) -> str:
        return f"below {_shown(self.upper_bound, 'upper bound')}"


class _Range(Constraint):
    _form = "in [{}, {}]"

    def __init__(self, lower_bound: Bound, upper_bound: Bound) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value <= self.upper_bound)

    def __repr__(self) -> str:
        return self._form.format(_shown(self.lower_bound, "lower bound"), _shown(self.upper_bound, "upper bound"))


class interval(_Range):
    """Between two bounds, or at either."""


class half_open_interval(_Range):
    """From one bound up to, but without, another."""

    _form = "in [{}, {})"

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value < self.upper_bound)


class integer_interval(_Range):
    """A whole number between two bounds, or at either."""

    is_discrete, _form = True, "a whole number in [{}, {}]"

    def check(self, value: Tensor) -> Tensor:
        return super().check(value) & _is_whole(value)


class multinomial(Constraint):
    """Counts whose sum is at most a bound."""

    is_discrete, event_dim = True, 1

    def __init__(self, upper_bound: Bound) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)

    def __repr__(self) -> str:
        return f"counts that sum to at most {_shown(self.upper_bound, 'upper bound')}"


def _is_whole(x: Tensor) -> Tensor:
    return x - x.floor() == 0 if x.dtype.is_floating_point else x == x


def _slack(x: Tensor) -> float:
    """What rounding may add to a quantity of size 1."""
    return 1e-6 + 8 * ad.finfo(x.dtype).eps if x.dtype.is_floating_point else 0


def _is_simplex(x: Tensor) -> Tensor:
    return (x >= 0).all(-1) & ((x.sum(-1) - 1).abs() <= _slack(x))


def _is_lower(x: Tensor) -> Tensor:
    return (x.tril() == x).flatten(-2).all(-1)


def _is_factor(x: Tensor) -> Tensor:
    return _is_lower(x) & (x.diagonal(0, -2, -1) > 0).all(-1)


def _is_symmetric(x: Tensor) -> Tensor:
    """An element's rounding follows the diagonal, which bounds the terms that it was summed from."""
    roots = x.diagonal(0, -2, -1).abs().sqrt()
    scale = roots.unsqueeze(-1) * roots.unsqueeze(-2) + x.abs()
    return ((x - x.mT).abs() <= 1e-6 + 10 * _slack(x) * scale).flatten(-2).all(-1)


def _is_semidefinite(x: Tensor) -> Tensor:
    values = ad.linalg.eigvalsh(x.nan_to_num(0, 0, 0))
    return _is_symmetric(x) & (values >= -ad.finfo(x.dtype).eps * x.shape[-1] * values[..., -1:]).all(-1)


_discrete = functools.partial(_Named, is_discrete=True)

dependent = _Dependent()
real = _Named("real", "a number, and not NaN", lambda x: x == x)
real_vector = independent(real, 1)
positive, nonnegative, unit_interval = greater_than(0.0), greater_than_eq(0.0), interval(0.0, 1.0)
boolean = _discrete("boolean", "0 or 1", lambda x: (x == 0) | (x == 1))
nonnegative_integer = _discrete("nonnegative_integer", "a whole number from 0 up", lambda x: _is_whole(x) & (x >= 0))
positive_integer = _discrete("positive_integer", "a whole number from 1 up", lambda x: _is_whole(x) & (x >= 1))
one_hot = _discrete("one_hot", "a single 1 among zeros", lambda x: boolean.check(x).all(-1) & (x.sum(-1) == 1), 1)
simplex = _Named("simplex", "probabilities that sum to 1", _is_simplex, 1)
symmetric = _Named("symmetric", "symmetric, and finite", _is_symmetric, 2)
lower_triangular = _Named("lower_triangular", "lower triangular", _is_lower, 2)
lower_cholesky = _Named("lower_cholesky", "lower triangular, with a positive diagonal", _is_factor, 2)
corr_cholesky = _Named(
    "corr_cholesky",
    "lower triangular, with a positive diagonal and rows of length 1",
    lambda x: _is_factor(x) & ((x.norm(dim=-1) - 1).abs() <= _slack(x)).all(-1),
    2,
)
positive_semidefinite = _Named("positive_semidefinite", "symmetric and positive semidefinite", _is_semidefinite, 2)
positive_definite = _Named(
    "positive_definite",
    "symmetric and positive definite",
    lambda x: _is_symmetric(x) & (ad.linalg.cholesky_ex(x).info == 0),
    2,
)
