"""Takes a schedule whose settings have changed to where a checkpoint's schedule had got."""

from __future__ import annotations

from typing import Any

from autodiff.optim import lr_scheduler
from autodiff.optim.lr_scheduler import LRScheduler

# The parts of a built-in schedule's state that move as it is stepped. The rest are its settings.
_MOVING = {"last_epoch", "_step_count", "_is_initial", "_last_lr", "T_cur", "T_i", "lr_lambdas", "_schedulers"}
_MOVING |= {"best", "num_bad_epochs", "cooldown_counter", "_scale_fn_custom"}


def is_built_in(scheduler: Any) -> bool:
    """Whether a schedule's class is built in. Only then is it known which values of its state are settings."""
    return type(scheduler) is vars(lr_scheduler).get(type(scheduler).__name__)


def settings_in(state: dict[str, Any]) -> dict[str, Any]:
    """The settings in a built-in schedule's state dict, without the settings of the schedules inside it."""
    return {name: state[name] for name in sorted(state.keys() - _MOVING)}


def parts_in(scheduler: Any) -> list[Any]:
    return getattr(scheduler, "_schedulers", [])


def steps_in(state: dict[str, Any]) -> int | None:
    """How often a schedule had been stepped, if its state dict says. A chain leaves the count to its parts."""
    if "last_epoch" in state:
        return state["last_epoch"]
    return steps_in(state["_schedulers"][0]) if state.get("_schedulers") else None


def replay(scheduler: LRScheduler, steps: int) -> None:
    """Step a schedule `steps` times from its start, since most schedules make each rate from the one before."""
    _rewind(scheduler)
    for group in scheduler.optimizer.param_groups:
        group["lr"] = group["initial_lr"]
    scheduler._start()
    for _ in range(steps):
        scheduler.step()


def _rewind(scheduler: LRScheduler) -> None:
    """Set a schedule back to before its first step. A sequence of schedules does not count that step."""
    if hasattr(scheduler, "last_epoch"):
        scheduler.last_epoch = 0 if parts_in(scheduler) else -1
    for part in parts_in(scheduler):
        _rewind(part)
