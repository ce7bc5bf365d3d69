"""Decides whether a new kind of call is worth compiling, so that compiling never stalls a program."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

FREE_BUILDS, FREE_UNPROVEN, FREE_TRACES = 8, 4, 32
_REMEMBERED = 256


class Budget:
    """The first few are free. After those, a call must recur, and eager calls must have cost twice what compiling has.

    So a program that never settles takes at most about one and a half times its eager time.
    """

    def __init__(self) -> None:
        self._builds = self._traces = 0  # a capture that finds its plan already built is a trace
        self._unproven = 0  # builds that have served only one call
        self._balance = self._last_cost = 0.0  # seconds
        self._seen: OrderedDict[int, None] = OrderedDict()

    @property
    def _free(self) -> bool:
        return self._builds < FREE_BUILDS and self._unproven < FREE_UNPROVEN and self._traces < FREE_TRACES

    def allows(self, signature: Any) -> bool:
        recurs = hash(signature) in self._seen
        self._seen[hash(signature)] = None
        if len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        return self._free or (recurs and self._balance >= self._last_cost)

    def spend(self, seconds: float, built: bool) -> None:
        if not self._free:
            self._balance -= seconds
        self._last_cost = seconds
        self._builds += built
        self._unproven += built
        self._traces += not built

    def earn(self, eager_seconds: float) -> None:
        self._balance += eager_seconds / 2

    def prove(self) -> None:
        """A variant has been called for a second time."""
        self._unproven = max(self._unproven - 1, 0)

    def reward(self) -> None:
        """A variant that has been replayed many times has paid for another."""
        self._builds, self._traces = max(self._builds - 1, 0), max(self._traces - 4, 0)
