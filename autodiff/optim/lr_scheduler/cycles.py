"""Schedules that rise and fall."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from autodiff.optim.lr_scheduler.base import LRScheduler, plain
from autodiff.optim.optimizer import Optimizer
from autodiff.optim.per_member import is_several


def _cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


def _linear(start: float, end: float, done: float) -> float:
    return start + (end - start) * done


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate to `eta_min` along half a cosine of `T_max` epochs. After that it rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self._require(T_max > 0, f"T_max must be positive, got {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self._is_initial:
            return self._rates()
        now, before = (_cosine(1, 0, epoch / self.T_max) for epoch in (self.last_epoch, self.last_epoch - 1))
        if before == 0:  # at the bottom there is nothing left to scale
            return [rate + (base - self.eta_min) * now for rate, base in zip(self._rates(), self.base_lrs)]
        return [self.eta_min + (rate - self.eta_min) * now / before for rate in self._rates()]

    def _scheduled(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.last_epoch / self.T_max) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Repeats half a cosine: first for `T_0` epochs, then each time for `T_mult` times as many."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        for name, value in (("T_0", T_0), ("T_mult", T_mult)):
            self._require(value >= 1 and value == int(value), f"{name} must be a positive integer, got {value}")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def _start(self) -> None:
        self.T_i, self.T_cur = self.T_0, self.last_epoch
        super()._start()

    def get_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: Any = None) -> None:
        """Move to the next epoch, or to `epoch`, which may be a fraction."""
        self._refuse_capture()
        if epoch is None:
            self.last_epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
        else:
            self._require(epoch >= 0, f"epoch must be 0 or more, got {epoch}")
            self.last_epoch, self.T_i = math.floor(epoch), self.T_0
            self.T_cur = epoch % self.T_0 if self.T_mult == 1 else epoch
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._set_rates(self.get_lr())

    def _jump(self, epoch: Any) -> None:
        self.step(epoch)


class _WithMomentum(LRScheduler):
    """A schedule that may also set each group's `momentum`, or the first of its `betas`."""

    def _find_momentum(self, cycle_momentum: bool) -> None:
        defaults = self.optimizer.defaults
        self.cycle_momentum, self.use_beta1 = cycle_momentum, "betas" in defaults
        has_momentum = self.use_beta1 or "momentum" in defaults
        self._require(has_momentum or not cycle_momentum, "this optimizer has no momentum; pass cycle_momentum=False")

    def _check_replaced(self, rates: list[Any], momenta: list[Any]) -> None:
        """These schedules replace a group's settings, which must not quietly undo a sweep over an Ensemble."""
        for group, rate, momentum in zip(self.optimizer.param_groups, rates, momenta):
            for name, new in {"lr": rate, **({"momentum": momentum} if self.cycle_momentum else {})}.items():
                problem = f"it would replace each member's {name} by one; give it a vector of them for each group"
                self._require(is_several(new) or not is_several(group.get(name)), problem)

    def _set_momenta(self, momenta: list[float]) -> None:
        for group, momentum in zip(self.optimizer.param_groups, momenta):
            group.update({"betas": (momentum, *group["betas"][1:])} if self.use_beta1 else {"momentum": momentum})


class CyclicLR(_WithMomentum):
    """Moves the rate from `base_lr` to `max_lr` and back along straight lines, while momentum does the reverse.

    The peaks stay level, halve with each cycle, or fall by `gamma` with each step, as `mode` says. `scale_fn` replaces
    that with a function of the cycle or of the step. Step it after every batch.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self._find_momentum(cycle_momentum)
        down, modes = step_size_up if step_size_down is None else step_size_down, "triangular triangular2 exp_range"
        self._require(step_size_up > 0 and down >= 0, "step_size_up must be positive, and step_size_down 0 or more")
        self._require(scale_fn or mode in modes.split(), f"mode is one of {modes.split()}, not {mode!r}")
        self._require(
            scale_mode in ("cycle", "iterations"), f"scale_mode is 'cycle' or 'iterations', not {scale_mode!r}"
        )
        self.total_size, self.step_ratio = float(step_size_up + down), step_size_up / (step_size_up + down)
        self.mode, self.gamma, self._scale_fn_custom = mode, gamma, scale_fn
        self.scale_mode = scale_mode if scale_fn else "iterations" if mode == "exp_range" else "cycle"
        bases, self.max_lrs = self._per_group("base_lr", base_lr), self._per_group("max_lr", max_lr)
        self.base_momentums = self._per_group("base_momentum", base_momentum)
        self.max_momentums = self._per_group("max_momentum", max_momentum)
        self._check_replaced(bases, self.max_momentums)
        if last_epoch == -1:
            for group, base, high, low in zip(optimizer.param_groups, bases, self.max_momentums, self.base_momentums):
                group.update({"max_momentum": high, "base_momentum": low} if cycle_momentum else {}, lr=base)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = bases

    def scale_fn(self, x: float) -> float:
        """The height of the peak in a cycle, or at a step, as a share of the first."""
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        return self.gamma**x if self.mode == "exp_range" else 0.5 ** (x - 1) if self.mode == "triangular2" else 1.0

    def get_lr(self) -> list[float]:
        finished, part = divmod(self.last_epoch / self.total_size, 1)
        height = part / self.step_ratio if part <= self.step_ratio else (1 - part) / (1 - self.step_ratio)
        height *= self.scale_fn(int(finished) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.cycle_momentum:
            self._set_momenta([_linear(*ends, height) for ends in zip(self.max_momentums, self.base_momentums)])
        return [_linear(*ends, height) for ends in zip(self.base_lrs, self.max_lrs)]

    def state_dict(self) -> dict[str, Any]:
        """The schedule's state. `scale_fn` is not saved, but if it is a callable object its attributes are."""
        function = self._scale_fn_custom
        kept = None if inspect.isroutine(function) else plain(getattr(function, "__dict__", None))
        return {**super().state_dict(), "_scale_fn_custom": kept}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        kept = state_dict.get("_scale_fn_custom")
        self._require(not kept or self._scale_fn_custom, "the saved schedule had a scale_fn; give this one the same")
        super().load_state_dict({name: value for name, value in state_dict.items() if name != "_scale_fn_custom"})
        if kept:
            vars(self._scale_fn_custom).update(kept)


class OneCycleLR(_WithMomentum):
    """Raises the rate to `max_lr` and lowers it far below its start, while momentum does the reverse.

    Step it after every batch.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        if total_steps is None:
            total_steps = max(epochs or 0, 0) * (steps_per_epoch or 0)
        self._require(total_steps > 0, "give a positive total_steps, or both epochs and steps_per_epoch")
        self._require(0 <= pct_start <= 1, f"pct_start must be in [0, 1], got {pct_start}")
        self._require(
            anneal_strategy in ("cos", "linear"), f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}"
        )
        self.total_steps, self._anneal_func_type = total_steps, anneal_strategy
        self._schedule_phases = _phases(total_steps, pct_start * total_steps, three_phase)
        self._find_momentum(cycle_momentum)
        peaks = self._per_group("max_lr", max_lr)
        momenta = zip(self._per_group("max_momentum", max_momentum), self._per_group("base_momentum", base_momentum))
        self._check_replaced(peaks, self._per_group("max_momentum", max_momentum))
        if last_epoch == -1:
            for group, peak, (high, low) in zip(optimizer.param_groups, peaks, momenta):
                group.update(initial_lr=peak / div_factor, max_lr=peak, min_lr=peak / div_factor / final_div_factor)
                if cycle_momentum:
                    group.update(max_momentum=high, base_momentum=low)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        self._require(self.last_epoch <= self.total_steps, f"stepped more often than total_steps, {self.total_steps}")
        if self.cycle_momentum:
            self._set_momenta(self._now("momentum"))
        return self._now("lr")

    def _now(self, setting: str) -> list[float]:
        start = 0.0
        for phase in self._schedule_phases:
            if self.last_epoch <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            start = phase["end_step"]
        length = phase["end_step"] - start
        done = (self.last_epoch - start) / length if length else 1.0
        anneal = _cosine if self._anneal_func_type == "cos" else _linear
        first, last = phase[f"start_{setting}"], phase[f"end_{setting}"]
        return [anneal(group[first], group[last], done) for group in self.optimizer.param_groups]


def _phases(total: int, rise: float, three_phase: bool) -> list[dict[str, Any]]:
    """Each phase's last step, and the keys of a group that hold its first and last rate and momentum."""
    corners = [(0.0, "initial_lr", "max_momentum"), (rise - 1, "max_lr", "base_momentum")]
    if three_phase:
        corners.append((2 * rise - 2, "initial_lr", "max_momentum"))
    corners.append((total - 1, "min_lr", "max_momentum"))
    return [
        {"end_step": end[0], "start_lr": start[1], "end_lr": end[1], "start_momentum": start[2], "end_momentum": end[2]}
        for start, end in itertools.pairwise(corners)
    ]
