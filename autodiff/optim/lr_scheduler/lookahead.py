"""Steps a schedule before the training steps that follow it, so that several of those can be one plan."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from autodiff.optim.built_in import BuiltInOptimizer
from dispatch import execute


def _parts(scheduler: Any) -> list[Any]:
    return [scheduler, *(leaf for part in getattr(scheduler, "_schedulers", ()) for leaf in _parts(part))]


def _is_plain(part: Any) -> bool:
    """Whether a schedule runs no user code. Such code might read what a training step writes, so cannot run early."""
    has_functions = "lr_lambdas" in vars(part) or any(map(callable, vars(part).values()))
    return type(part).__module__.startswith(f"{__package__}.") and not has_functions


class Lookahead:
    """The settings of an optimizer's groups at each of the next steps. A plan reads them as run-time numbers."""

    _guarded = ("optimizer",)

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.optimizer = scheduler, getattr(scheduler, "optimizer", None)
        self._settings: list[list[dict[str, Any]]] = []
        self._finished = 0  # steps whose Python has run, which in a replay is none

    def moved(self, stepped: list[Any]) -> list[Any] | None:
        """The schedules and groups that stepping early will change, or None if the schedule cannot be stepped early.

        It cannot if its groups also belong to another of the optimizers that are to be `stepped`.
        """
        optimizer, parts = self.optimizer, _parts(self.scheduler)
        if not (isinstance(optimizer, BuiltInOptimizer) and optimizer.is_plain() and all(map(_is_plain, parts))):
            return None
        others = {id(group) for x in stepped if x is not optimizer for group in x.param_groups}
        if others.isdisjoint(map(id, optimizer.param_groups)):
            return [*parts, *optimizer.param_groups]
        return None

    @contextlib.contextmanager
    def ahead(self, steps: int) -> Iterator[bool]:
        """Step the schedule early, and yield whether it had so many steps left. If not, or on an error, rewind it.

        A replay that fails has taken none of its training steps, but a Python run keeps those before the failure.
        """
        groups = self.optimizer.param_groups  # type: ignore[union-attr]
        before: list[Any] = [(x, x.copy()) for x in (*map(vars, _parts(self.scheduler)), *groups)]
        self._settings, self._finished, is_done = [], 0, False
        try:
            is_ready = self._advance(steps, groups)
            yield is_ready
            is_done = is_ready
        finally:
            for entries, old in () if is_done else before:
                entries.update(old)
            for _ in range(0 if is_done else self._finished):
                self.scheduler.step()

    def _advance(self, steps: int, groups: list[dict[str, Any]]) -> bool:
        try:
            for _ in range(steps):
                self._settings.append([group.copy() for group in groups])
                self.scheduler.step()
        except Exception:  # the caller then steps one at a time, so the error is raised at the right step
            return False
        return True

    def call(self, step: int, function: Any, args: Any) -> Any:
        """Call `function` while the optimizer has the settings that were recorded for training step `step`."""
        optimizer: Any = self.optimizer
        # A replay skips reading its run-time numbers while the groups are unchanged, unless it has another assumption,
        # such as this one.
        execute.assume(self._count)
        optimizer._planned = partial(self._group, step)
        try:
            result = function(*args)
        finally:
            del optimizer._planned
        self._finished = step + 1
        return result

    def _count(self) -> int:
        return len(self._settings[0])

    def _group(self, step: int, position: int) -> dict[str, Any]:
        return self._settings[step][position]
