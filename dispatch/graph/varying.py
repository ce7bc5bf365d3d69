"""A Python float that differs between calls of a composite, such as a loss's weight."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from dispatch.execute import assume


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Varying, Any], Any]:
    def method(self: Varying, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        first, second = self.read, other.read if type(other) is Varying else lambda: other
        if reflected:
            first, second = second, first
        return Varying(lambda: operation(first(), second()))

    return method


def _comparison(operation: Callable[[Any, Any], Any]) -> Callable[[Varying, Any], Any]:
    def method(self: Varying, other: Any) -> Any:
        outcome = _arithmetic(operation)(self, other)
        return outcome if outcome is NotImplemented else assume(outcome.read)

    return method


class Varying:
    """Stands in for the float during capture.

    Arithmetic on it is repeated on the host at each call, and an elementwise primitive takes it as a run-time
    value. A comparison ties the plan to its outcome, and any other use to the exact value. It is not a subclass
    of float, since `math` would read a subclass's value without calling `__float__`.
    """

    __slots__ = ("read",)
    varies = True

    def __init__(self, read: Callable[[], float]) -> None:
        self.read = read

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float  # for `isinstance`

    def __float__(self) -> float:
        return float(assume(lambda: repr(float(self.read()))))  # as text, so that NaN is NaN and 0.0 is not -0.0

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return float, (float(self),)

    def __getattr__(self, name: str) -> Any:
        getattr(float, name)  # asking for what no float has must not tie the plan to the value
        return getattr(float(self), name)

    def __neg__(self) -> Varying:
        return Varying(lambda: -self.read())

    def __pos__(self) -> Varying:
        return self

    def __abs__(self) -> Varying:
        return Varying(lambda: abs(self.read()))

    def __bool__(self) -> bool:
        return assume(lambda: bool(self.read()))

    def __int__(self) -> int:
        return assume(lambda: int(self.read()))

    def __round__(self, digits: int | None = None) -> float:
        return assume(lambda: round(self.read(), digits))

    def __hash__(self) -> int:
        return hash(float(self))

    def __repr__(self) -> str:
        return repr(float(self))

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
