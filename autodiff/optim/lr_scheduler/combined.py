"""Schedules made of other schedules."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from autodiff.optim.lr_scheduler.base import LRScheduler
from autodiff.optim.lr_scheduler.plateau import ReduceLROnPlateau
from autodiff.optim.optimizer import Optimizer


class _Combined(LRScheduler):
    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        self._schedulers = list(schedulers)
        self._require(self._schedulers, "give it at least one schedule")
        self._attach(optimizer or self._schedulers[0].optimizer)
        for part in self._schedulers:
            self._require(part.optimizer is self.optimizer, "all its schedules must belong to the same optimizer")
            self._require(not isinstance(part, ReduceLROnPlateau), "ReduceLROnPlateau needs a metric; step it apart")
        self._last_lr = self._rates()

    def _parts(self) -> list[LRScheduler]:
        """The innermost schedules."""
        return [leaf for p in self._schedulers for leaf in (p._parts() if isinstance(p, _Combined) else [p])]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_schedulers": [part.state_dict() for part in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["_schedulers"]
        self._require(
            len(saved) == len(self._schedulers), f"{len(saved)} schedules were saved, not {len(self._schedulers)}"
        )
        super().load_state_dict({name: value for name, value in state_dict.items() if name != "_schedulers"})
        for part, state in zip(self._schedulers, saved):
            part.load_state_dict(state)


class SequentialLR(_Combined):
    """Follows one schedule after another, changing at each of the `milestones`."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(schedulers, optimizer)
        between = len(self._schedulers) - 1
        self._require(len(milestones) == between, f"its schedules need {between} milestones, got {len(milestones)}")
        self._milestones, self.last_epoch = list(milestones), last_epoch + 1
        for part in self._parts():  # each took a first step when it was built, and only one should have
            part.last_epoch -= 1
        self._set_rates(group["initial_lr"] for group in optimizer.param_groups)
        self._start()

    def _start(self) -> None:
        self._schedulers[0]._start()
        self._last_lr = self._rates()

    def _jump(self, epoch: Any) -> None:
        self.last_epoch, position = epoch, bisect_right(self._milestones, epoch)
        self._schedulers[position]._jump(epoch - [0, *self._milestones][position])
        self._last_lr = self._rates()

    def step(self) -> None:  # type: ignore[override]
        """Step the schedule whose turn it is."""
        self._refuse_capture()
        self.last_epoch += 1
        if self.last_epoch in self._milestones:
            self._jump(self.last_epoch)
        else:
            self._schedulers[bisect_right(self._milestones, self.last_epoch)].step()
            self._last_lr = self._rates()


class ChainedScheduler(_Combined):
    """Steps several schedules together."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(schedulers, optimizer)

    def _start(self) -> None:
        for part in self._schedulers:
            part._start()
        self._last_lr = self._rates()

    def _jump(self, epoch: Any) -> None:
        self._require(False, "it can only be the first schedule of a SequentialLR")

    def step(self) -> None:  # type: ignore[override]
        """Step each schedule in turn."""
        for part in self._schedulers:
            part.step()
        self._last_lr = self._rates()
