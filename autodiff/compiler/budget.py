"""Decides whether a call that no specialisation fits is worth capturing, so that compiling never stalls a program.

The first few captures are free. Later calls run lazily, and earn a share of their estimated eager time towards another
capture, whose price doubles whenever one comes to nothing. As in lazy mode, all costs are estimated and never timed.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from dispatch.plan.plan import Plan
from dispatch.registry import discover
from dispatch.tiering.costs import compile_seconds, eager_seconds

FREE_BUILDS = 8
FREE_UNPROVEN = 3  # builds that no replay has used yet
FREE_CAPTURES = 256  # captures that no replay has repaid, even if they needed no build
FREE_TRIES = 8  # captures of one signature, since it last reached `_REPLAYS_THAT_PAY` replays
FREE_LAZY_PLANS = 4  # lazy traces compiled on their first run, for a function that cannot be replayed
_REPLAYS_THAT_PAY = 64
_SHARE_EARNED = 0.1
_MOST_SIGNATURES = 1024


class Budget:
    def __init__(self) -> None:
        self._builds = self._captures = 0
        self._unproven: set[Plan] = set()
        self._tries: Counter[int] = Counter()
        self._lazy_calls: Counter[int] = Counter()
        self._balance, self._price, self._wage = 0.0, 1.0, 1e-4  # in seconds
        self.lazy_plans = FREE_LAZY_PLANS

    def allows(self, signature: Any) -> bool:
        """Call it once for each call that is not replayed."""
        key = hash(signature)
        if len(self._tries) + len(self._lazy_calls) > _MOST_SIGNATURES:
            self._lazy_calls.clear()
            self._tries = Counter({key: self._tries[key]})
        can_build = self._builds < FREE_BUILDS and len(self._unproven) < FREE_UNPROVEN
        if can_build and self._tries[key] < FREE_TRIES and self._captures < FREE_CAPTURES:
            self._captures += 1
            self._tries[key] += 1
            return True
        self._lazy_calls[key] += 1
        self._balance += self._wage
        # A signature must account for a good part of the lazy calls, or a plan for it would seldom be used.
        if self._balance < self._price or self._lazy_calls[key] * 4 < self._lazy_calls.total():
            return self._is_confirming(key)
        self._balance, self._price = 0.0, 2 * self._price
        self._lazy_calls.clear()
        return True

    def _is_confirming(self, key: int) -> bool:
        """A first call that only set something up has built a plan, which a second capture can use at no cost."""
        if self._tries[key] != 1 or self._captures >= FREE_CAPTURES:
            return False
        self._tries[key] += 1
        return True

    def give_up_on(self, signature: Any) -> None:
        self._tries[hash(signature)] = FREE_TRIES

    def built(self, plan: Plan) -> None:
        calls = [node.call for node in plan.graph.nodes if node.call]
        gpu = any(discover(device.type)[device.index].gpu for device in plan.devices)
        self._builds += 1
        self._unproven.add(plan)
        self._wage = max(_SHARE_EARNED * sum(eager_seconds(call, gpu) for call in calls), 1e-6)
        self._price = max(self._price, compile_seconds(calls))

    def replayed(self, signature: Any, plan: Plan, times: int) -> None:
        """Call it after a specialisation's first replay, and again after `_REPLAYS_THAT_PAY`."""
        self._unproven.discard(plan)
        self._captures = max(self._captures - 1, 0)
        if times > 1:
            self._builds, self._price = max(self._builds - 1, 0), self._price / 2
            self._tries.pop(hash(signature), None)


MILESTONES = frozenset({1, _REPLAYS_THAT_PAY})
