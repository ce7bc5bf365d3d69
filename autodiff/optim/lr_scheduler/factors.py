"""Schedules that multiply the learning rate."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from autodiff.optim.lr_scheduler.base import LRScheduler, plain
from autodiff.optim.optimizer import Optimizer

Factor = Callable[[int], float]


class _Chainable(LRScheduler):
    """Scales whatever rate it finds, so that it combines with other schedules and with a rate set by hand."""

    def _total(self, epoch: Any) -> float:
        """The rate at `epoch` over the initial rate."""
        raise NotImplementedError

    def _change(self, epoch: int) -> float:
        """The rate at `epoch` over the rate one epoch before."""
        before = self._total(epoch - 1)
        return self._total(epoch) / before if before else 1.0

    def get_lr(self) -> list[float]:
        factor = self._change(self.last_epoch) if self.last_epoch else self._total(0)
        return [rate * factor for rate in self._rates()]

    def _scheduled(self) -> list[float]:
        return [rate * self._total(self.last_epoch) for rate in self.base_lrs]


class _Gradual(_Chainable):
    """Changes the rate at every epoch. Built with `last_epoch`, it resumes from the rate that it finds."""

    def get_lr(self) -> list[float]:
        return self._rates() if self._is_initial and self.last_epoch else super().get_lr()


class StepLR(_Chainable):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._require(step_size > 0, f"step_size must be positive, got {step_size}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: Any) -> float:
        return self.gamma ** (epoch // self.step_size)

    def _change(self, epoch: int) -> float:
        return 1.0 if epoch % self.step_size else self.gamma


class MultiStepLR(_Chainable):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: Any) -> float:
        return self.gamma ** sum(times for milestone, times in self.milestones.items() if milestone <= epoch)

    def _change(self, epoch: int) -> float:
        return self.gamma ** self.milestones[epoch]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "milestones": dict(Counter(plain(sorted(self.milestones.elements()))))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Older states hold a list, and JSON turns a dict's keys into text.
        epochs = [float(x) if isinstance(x, str) else x for x in Counter(state_dict["milestones"]).elements()]
        super().load_state_dict({**state_dict, "milestones": Counter(epochs)})


class ConstantLR(_Chainable):
    """Multiplies the rate by `factor` for the first `total_iters` epochs."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self._require(0 <= factor <= 1, f"factor must be in [0, 1], got {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: Any) -> float:
        return self.factor if epoch < self.total_iters else 1.0

    def _change(self, epoch: int) -> float:
        if epoch != self.total_iters:
            return 1.0
        self._require(self.factor, "a factor of 0 cannot be undone; put this schedule in a SequentialLR")
        return 1 / self.factor


class ExponentialLR(_Gradual):
    """Multiplies the rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: Any) -> float:
        return self.gamma**epoch

    def _change(self, epoch: int) -> float:
        return self.gamma


class LinearLR(_Gradual):
    """Multiplies the rate by a factor that moves evenly from `start_factor` to `end_factor`."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(0 < start_factor <= 1, f"start_factor must be in (0, 1], got {start_factor}")
        self._require(0 <= end_factor <= 1, f"end_factor must be in [0, 1], got {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: Any) -> float:
        done = _fraction(epoch, self.total_iters)
        return self.start_factor * (1 - done) + self.end_factor * done


class PolynomialLR(_Gradual):
    """Takes the rate to zero over `total_iters` epochs, along a curve of the given `power`."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _total(self, epoch: Any) -> float:
        return (1 - _fraction(epoch, self.total_iters)) ** self.power


def _fraction(epoch: float, total: float) -> float:
    return min(epoch / total, 1.0) if total else 0.0


class _ByFunction(LRScheduler):
    def __init__(self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._per_group("lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: list[float]) -> list[float]:
        return [rate * factor(self.last_epoch) for rate, factor in zip(rates, self.lr_lambdas)]

    def state_dict(self) -> dict[str, Any]:
        """Functions are not saved, but the attributes of callable objects are."""
        kept = [None if inspect.isroutine(f) else plain(getattr(f, "__dict__", None)) for f in self.lr_lambdas]
        return {**super().state_dict(), "lr_lambdas": kept}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({name: value for name, value in state_dict.items() if name != "lr_lambdas"})
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"]):
            if attributes:
                vars(function).update(plain(attributes))


class LambdaLR(_ByFunction):
    """Sets the rate to the initial rate times `lr_lambda(epoch)`."""

    def get_lr(self) -> list[float]:
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_ByFunction):
    """Multiplies the rate by `lr_lambda(epoch)` every epoch."""

    def get_lr(self) -> list[float]:
        return self._rates() if self._is_initial else self._scaled(self._rates())
