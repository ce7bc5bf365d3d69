"""Averages of a model's weights over training: stochastic weight averaging, and exponential moving averages."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from autodiff.autograd import no_grad
from autodiff.base.variants import unpaired
from autodiff.functions.creation import zeros
from autodiff.functions.pointwise import where
from autodiff.nn.modules.batchnorm import _BatchNorm
from autodiff.nn.modules.module import Module
from autodiff.optim.built_in import wide
from autodiff.optim.lr_scheduler import LRScheduler
from autodiff.optim.optimizer import Optimizer
from autodiff.tensor_class import Tensor
from dispatch.devices import DeviceLike
from dispatch.dtypes import int64
from dispatch.errors import ArgumentError, ShapeError

__all__ = [
    "SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn",
    "update_bn",
]  # fmt: skip

Average = Callable[[Tensor, Tensor, Any], Tensor]
MultiAverage = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]
Pairs = list[tuple[Tensor, Tensor]]


def _equal(average: Tensor, new: Tensor, count: Any) -> Tensor:
    return wide(average) + (wide(new) - wide(average)) / (count + 1)


def _exponential(decay: float, average: Tensor, new: Tensor, count: Any) -> Tensor:
    return decay * wide(average) + (1 - decay) * wide(new)


@no_grad()
def _each(rule: Average, averages: Sequence[Tensor], news: Sequence[Tensor], count: Any) -> None:
    for average, new in zip(averages, news, strict=True):
        average.copy_(rule(average, new, count))


def get_swa_avg_fn() -> Average:
    """An `avg_fn` that weighs all models equally."""
    return _equal


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """An `avg_fn` that keeps a share `decay` of the average at each update."""
    if not 0 <= decay <= 1:
        raise ArgumentError(f"an average's decay must be in [0, 1], got {decay}")
    return partial(_exponential, decay)


def get_swa_multi_avg_fn() -> MultiAverage:
    """`get_swa_avg_fn`, as a `multi_avg_fn`."""
    return partial(_each, _equal)


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    """`get_ema_avg_fn`, as a `multi_avg_fn`."""
    return partial(_each, get_ema_avg_fn(decay))


def _built_in_rule(function: Any) -> Average | None:
    """The rule for one tensor, if `function` is one of those above."""
    if isinstance(function, partial) and function.func is _each:
        return function.args[0]
    return function if function is _equal or (isinstance(function, partial) and function.func is _exponential) else None


class AveragedModel(Module):
    """A copy of a model, as `.module`, that holds an average of its parameters. By default all count equally.

    `avg_fn(average, new, count)` returns one tensor's new average, and `multi_avg_fn` updates lists of them in place.
    Buffers are averaged too with `use_buffers`, and are otherwise copied.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: DeviceLike | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise ArgumentError("AveragedModel takes avg_fn or multi_avg_fn, not both")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", zeros((), dtype=int64, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Add the model's present weights to the average. The first call copies them."""
        averaged = _paired(self.module.parameters(), model.parameters())
        copied = _paired(self.module.buffers(), model.buffers())
        if self.use_buffers:
            averaged, copied = averaged + copied, []
        if (rule := _built_in_rule(self.avg_fn or self.multi_avg_fn or _equal)) is not None:
            for average, new in averaged:  # the device tells the first call from the others, so this can be replayed
                count = self.n_averaged.to(average.device)
                average.copy_(where(count == 0, new.to(average.dtype), rule(average, new, count).to(average.dtype)))
        elif self.n_averaged.item():
            self._apply_users(averaged)
        else:
            copied += averaged
        for target, source in copied:
            target.copy_(source)
        self.n_averaged.add_(1)

    def _apply_users(self, pairs: Pairs) -> None:
        update: Any = self.multi_avg_fn or partial(_each, self.avg_fn)
        batches = defaultdict(list)
        for pair in pairs:
            batches[pair[0].device, pair[0].dtype].append(pair)
        for (device, _), batch in batches.items():
            update(*map(list, zip(*batch)), self.n_averaged.to(device))


def _paired(averages: Iterable[Tensor], news: Iterable[Tensor]) -> Pairs:
    ours, theirs = list(map(unpaired, averages)), list(map(unpaired, news))
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        raise ShapeError("update_parameters: this model's tensors have other shapes than those of the averaged one")
    return [(average.detach(), new.detach().to(average.device)) for average, new in zip(ours, theirs)]


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike | None = None) -> None:
    """Measure the statistics of every batch norm anew, over one pass. Of a batch that is a list, the first is input."""
    momenta = [(layer, layer.momentum) for layer in model.modules() if isinstance(layer, _BatchNorm)]
    if not momenta:
        return
    was_training = model.training
    try:
        for layer, _ in momenta:
            layer.reset_running_stats()
            layer.momentum = None
        model.train()
        for batch in loader:
            input = batch[0] if isinstance(batch, list | tuple) else batch
            model(input if device is None else input.to(device))
    finally:
        for layer, momentum in momenta:
            layer.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Takes the rate from wherever it is to `swa_lr` over `anneal_epochs`, and keeps it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        known = anneal_strategy in ("cos", "linear")
        self._require(known, f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}")
        is_count = isinstance(anneal_epochs, int) and anneal_epochs >= 0
        self._require(is_count, f"anneal_epochs must be an integer, 0 or more, got {anneal_epochs}")
        for group, rate in zip(optimizer.param_groups, self._per_group("swa_lr", swa_lr)):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        left, before = self._left(self._step_count - 1), self._left(self._step_count - 2)
        kept = left / before if before else 0.0
        return [group["swa_lr"] + (group["lr"] - group["swa_lr"]) * kept for group in self.optimizer.param_groups]

    def _left(self, steps: int) -> float:
        """The share of the way that remains after some steps."""
        done = min(max(steps / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return (1 + math.cos(math.pi * done)) / 2 if self._anneal_strategy == "cos" else 1 - done
