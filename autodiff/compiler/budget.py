"""Decides whether a new kind of call is worth compiling, so that compiling never stalls a program."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

FREE_BUILDS, FREE_TRACES = 4, 16
_REMEMBERED = 256


class Budget:
    """The first few are free. After those, a call must recur, and eager calls must have cost twice what compiling has.

    So a program that never settles takes at most about one and a half times its eager time.
    """

    def __init__(self) -> None:
        self.builds = self.traces = 0
        self._balance = 0.0  # seconds
        self._last_cost = 0.0
        self._seen: OrderedDict[Any, None] = OrderedDict()

    @property
    def free(self) -> bool:
        return self.builds < FREE_BUILDS and self.traces < FREE_TRACES

    def allows(self, signature: Any) -> bool:
        recurs = signature in self._seen
        self._seen[signature] = None
        if len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        return self.free or (recurs and self._balance >= self._last_cost)

    def spend(self, seconds: float, built: bool) -> None:
        if not self.free:
            self._balance -= seconds
        self._last_cost = seconds
        self.builds += built
        self.traces += not built

    def earn(self, eager_seconds: float) -> None:
        self._balance += eager_seconds / 2

    def reward(self) -> None:
        """A variant that has been replayed many times has paid for another."""
        self.builds, self.traces = max(self.builds - 1, 0), max(self.traces - FREE_TRACES // FREE_BUILDS, 0)
