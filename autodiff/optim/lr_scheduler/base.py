"""What all schedules share."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from autodiff.optim.optimizer import Optimizer
from autodiff.optim.per_member import PerMember, as_rate, as_setting
from dispatch import execute
from dispatch.errors import ArgumentError, DTypeError, UnsupportedError

_PER_GROUP = {"base_lrs", "max_lrs", "base_momentums", "max_momentums", "_last_lr"}


class LRScheduler:
    """The base of schedules. A subclass writes `get_lr`, which gives each group's rate at `self.last_epoch`."""

    _is_initial = False  # true during the step that the constructor takes
    _last_lr: list[float]

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for group in optimizer.param_groups:
            if last_epoch == -1:
                group.setdefault("initial_lr", as_rate(group["lr"]))
            self._require("initial_lr" in group, "to resume from last_epoch, load the optimizer's state first")
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._start()

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(f"{type(self).__name__}: expected an optimizer, got {type(optimizer).__name__}")
        self.optimizer = optimizer

    def _start(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def get_lr(self) -> list[float]:
        """Compute each group's rate for `last_epoch`. To read the rates in use, call `get_last_lr`."""
        raise UnsupportedError(f"{type(self).__name__} must define get_lr()")

    def get_last_lr(self) -> list[float]:
        """The rates that the latest step set."""
        return self._last_lr

    def step(self, epoch: Any = None) -> None:
        """Move to the next epoch, or to `epoch`, and set the optimizer's rates."""
        self._refuse_capture()
        if epoch is not None:
            self._jump(epoch)
            return
        self._step_count += 1
        self.last_epoch += 1
        self._set_rates(self.get_lr())

    def _jump(self, epoch: Any) -> None:
        self._step_count += 1
        self.last_epoch = epoch
        self._set_rates(self._scheduled())

    def _scheduled(self) -> list[float]:
        """The rates at `last_epoch` had nothing else changed them, where the schedule can tell."""
        return self.get_lr()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the schedule's settings and position."""
        return {name: plain(value) for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a saved position. The rates themselves come back with the optimizer's state."""
        vars(self).update(copy.deepcopy(state_dict))
        for name in _PER_GROUP & state_dict.keys():
            setattr(self, name, list(map(as_setting, state_dict[name])))

    def _refuse_capture(self) -> None:
        execute.refuse_capture(f"{type(self).__name__}.step", "step the schedule between calls, which follow it")

    def _rates(self) -> list[float]:
        return [as_rate(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Iterable[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates):
            group["lr"] = as_rate(rate)
        self._last_lr = self._rates()

    def _per_group(self, name: str, value: Any) -> list[Any]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        self._require(len(values) == count, f"{name} has {len(values)} values for {count} parameter groups")
        return list(map(as_setting, values))

    def _require(self, holds: Any, problem: str) -> None:
        if not holds:
            raise ArgumentError(f"{type(self).__name__}: {problem}")


def plain(value: Any) -> Any:
    """A copy of nested lists and dicts, with NumPy's numbers as Python's."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.generic | PerMember) else value
