"""Counts what lazy mode did, and says why the rest was not fused."""

from __future__ import annotations

import copy
import warnings
from collections import Counter
from typing import Any

_ROWS = 5
_MOST_LINES = 1024


class LazyReport:
    """It prints as text. Operations are counted in primitives, so a composite counts as all of its parts."""

    def __init__(self) -> None:
        self.fused_operations = self.unfused_operations = self.plans_compiled = 0
        self.eager_plan_calls = 0  # of layers, backward passes and updates that ran on a plan of their own
        self.flushes: Counter[str] = Counter()  # by the user's file and line
        self._waiting: Counter[tuple[str, str]] = Counter()
        self._novel: dict[str, tuple[int, Any, Any]] = {}

    @property
    def fused_share(self) -> float:
        """The share of the operations that ran in a plan, from 0 to 1."""
        return self.fused_operations / max(self.fused_operations + self.unfused_operations, 1)

    def snapshot(self) -> LazyReport:
        """A copy that later work leaves alone."""
        twin = LazyReport()
        vars(twin).update((name, copy.copy(value)) for name, value in vars(self).items())
        return twin

    def note_unfused(self, line: str, reason: str, flushes: int) -> None:
        self._waiting[line, reason] += flushes

    def note_novel(self, line: str, what: Any) -> None:
        """Count a new branch of the trie, made at the user's `line`. `what` is turned into text only if it is shown."""
        if line in self._novel or len(self._novel) < _MOST_LINES:
            count, _, latest = self._novel.get(line, (0, None, None))
            self._novel[line] = count + 1, latest, what

    @property
    def obstacles(self) -> list[str]:
        """What keeps traces from recurring, or from being compiled. The most frequent come first."""
        novel = sorted(self._novel.items(), key=lambda item: -item[1][0])
        found = [f"{line}: {n} new traces began, as {_change(old, new)}" for line, (n, old, new) in novel if n > 2]
        waiting = self._waiting.most_common(_ROWS)
        return found[:_ROWS] + [f"{line}: about {n} flushes were unfused: {reason}" for (line, reason), n in waiting]

    def __str__(self) -> str:
        total = self.fused_operations + self.unfused_operations
        lines = [f"Lazy mode: {self.fused_share:.1%} of {total:,} operations ran fused; plans: {self.plans_compiled}"]
        if self.flushes:
            lines += ["Flushes:", *(f"{n:9,}  {line}" for line, n in self.flushes.most_common(_ROWS))]
        if obstacles := self.obstacles:
            lines += ["Not fused:", *(f"  {obstacle}" for obstacle in obstacles)]
        return "\n".join(lines)

    __repr__ = __str__


def warn_of_failure(error: Exception, what: str) -> None:
    warnings.warn(f"{what} will run unfused, and more slowly, since {error}", stacklevel=1)


def _change(old: Any, new: Any) -> str:
    return f"{old} became {new}" if str(old) != str(new) else f"{new} took its operands from other places"


reports = [LazyReport()]
"""The process's report, followed by the report of each profile under way."""
