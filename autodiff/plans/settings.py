"""How a plan's run-time numbers follow from optimizers' settings, so that exported code can change those.

A kernel is not fed `lr` but what the host works out from it, such as `1 - lr * weight_decay`.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

Expression = float | str | list[Any]
"""A constant, a setting's name, or a sign from `OPERATORS` and two formulas."""

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


@dataclass
class SavedSettings:
    values: dict[str, float]
    formulas: dict[tuple[int, int], Expression]  # by a feed's position, and a number's position in it


def _arithmetic(sign: str, reflected: bool = False) -> Callable[[_Traced, Any], _Traced]:
    def method(self: _Traced, other: Any) -> _Traced:
        other = other if isinstance(other, _Traced) else _Traced(float(other), float(other), self.fixed)
        a, b = (other, self) if reflected else (self, other)
        return _Traced(OPERATORS[sign](a.value, b.value), [sign, a.formula, b.formula], self.fixed)

    return method


class _Traced:
    """Stands in for a float. Any use other than arithmetic marks the settings that it came from as `fixed`."""

    def __init__(self, value: float, formula: Expression, fixed: set[str]) -> None:
        self.value, self.formula, self.fixed = value, formula, fixed

    def __float__(self) -> float:
        self.fixed.update(_names(self.formula))
        return self.value

    def __bool__(self) -> bool:
        return bool(float(self))

    def __eq__(self, other: object) -> bool:
        return float(self) == other

    def __neg__(self) -> _Traced:
        return self * -1.0

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", reflected=True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", reflected=True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("/"), _arithmetic("/", reflected=True)


def _names(formula: Expression) -> Iterator[str]:
    if isinstance(formula, list):
        yield from (*_names(formula[1]), *_names(formula[2]))
    elif isinstance(formula, str):
        yield formula


def _origin(read: Callable[[], Any]) -> tuple[Any, Any] | None:
    """The function and the parameter group in a closure from the optimizers' `Settings.number`."""
    held = inspect.getclosurevars(read).nonlocals if inspect.isfunction(read) else {}
    group = getattr(held.get("current"), "__self__", None)
    return (held["read"], group) if isinstance(group, dict) else None


def traced(feeds: list[list[Callable[[], Any]]]) -> SavedSettings:
    """The settings that are only used in arithmetic. With several groups, a name starts with its group's number."""
    origins = {(n, m): origin for n, reads in enumerate(feeds) for m, x in enumerate(reads) if (origin := _origin(x))}
    groups = list(dict.fromkeys(id(group) for _, group in origins.values()))
    values: dict[str, float] = {}
    fixed: set[str] = set()

    def stand_in(name: str, value: Any) -> Any:
        if not isinstance(value, Real):  # such as Adam's betas, whose logarithms are fed
            return value
        values[name] = float(value)
        return _Traced(values[name], name, fixed)

    formulas = {}
    for place, (function, group) in origins.items():
        prefix = f"{groups.index(id(group))}." * (len(groups) > 1)
        stand_ins = {key: stand_in(f"{prefix}{key}", value) for key, value in group.items()}
        try:
            number = function(stand_ins)
        except (TypeError, AttributeError):  # a user's optimizer did what a stand-in cannot, so fix the whole group
            fixed.update(f"{prefix}{key}" for key in group)
        else:
            if isinstance(number, _Traced):
                formulas[place] = number.formula

    def folded(formula: Expression) -> Expression:
        if isinstance(formula, list):
            return [formula[0], folded(formula[1]), folded(formula[2])]
        return values[formula] if isinstance(formula, str) and formula in fixed else formula

    formulas = {place: folded(formula) for place, formula in formulas.items() if set(_names(formula)) - fixed}
    return SavedSettings({name: values[name] for formula in formulas.values() for name in _names(formula)}, formulas)
