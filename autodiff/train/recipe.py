"""What makes a run the one that wrote a checkpoint: its optimizer, its schedule and, in mid-epoch, its batches."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from autodiff.base import trees
from autodiff.distributed.collectives import gathered
from autodiff.distributed.gradients import samples_in
from autodiff.distributed.sampler import DistributedSampler
from autodiff.nn.modules.module import Module
from autodiff.optim import per_member
from autodiff.optim.built_in import BuiltInOptimizer
from autodiff.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from autodiff.optim.optimizer import Optimizer
from autodiff.tensor_class import Tensor
from autodiff.train import schedules
from autodiff.train.randomness import parts_of
from dispatch.errors import ArgumentError
from dispatch.wording import warn_user

Groups = list[dict[str, Any]]
Change = tuple[str, Any, Any]  # a setting's name, its saved value and its new one

_BATCHES_AHEAD = 8  # enough to see whether sizes vary, even at the start of an epoch
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable"}
_SET_BY_SCHEDULES = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}


def _require_same(what: str, old: Any, new: Any) -> None:
    if old != new:
        raise ArgumentError(
            f"fit: cannot resume, since {what} was {_shown(old)} and is now {_shown(new)}; use the same, "
            "or start a run in another folder from the 'model' entry of last.safetensors"
        )


def _shown(value: Any) -> str:
    brief = reprlib.Repr()
    brief.maxstring = 200
    return brief.repr(value)


class Recipe:
    """The run as `fit` was given it, before a checkpoint is loaded over it."""

    def __init__(self, model: Module, optimizer: Optimizer, scheduler: Any, schedule_every: str, loader: Any) -> None:
        self._optimizer, self._scheduler = optimizer, scheduler
        names = {p: name for name, p in model.named_parameters()}
        self._kinds = {
            "the optimizer": type(optimizer).__name__,
            "the list of its parameters": [[names.get(p) for p in group["params"]] for group in optimizer.param_groups],
            "the scheduler": None if scheduler is None else type(scheduler).__name__,
            "schedule_every": None if scheduler is None else schedule_every,
        }
        self._batches = _batching(loader)
        self._first = _settings(optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        return {"kinds": self._kinds, "batches": self._batches, "first_settings": self._first}

    def resume(self, saved: dict[str, Any]) -> Groups:
        """Refuse another run's checkpoint. Gives the settings of each group that the caller has changed since.

        A changed schedule is put into `saved` instead.
        """
        recipe = saved.get("recipe") or self._assumed(saved)
        for what, old in recipe["kinds"].items():
            _require_same(what, old, self._kinds[what])
        for what, old in recipe["batches"].items() if saved["step"] else ():
            _require_same(f"the checkpoint is from mid-epoch, and {what}", old, self._batches[what])
        reached = _settings(saved["optimizer"].get("param_groups", ()))
        changes = [dict(self._changes(*each)) for each in zip(self._first, recipe["first_settings"], reached)]
        self._first = [first | changed for first, changed in zip(recipe["first_settings"], changes)]
        if self._scheduler is None:
            return changes
        differences = list(_differences(self._scheduler, saved["scheduler"]))
        for changed, old in zip(changes, reached):
            differences += [(name, old[name], changed.pop(name)) for name in sorted(_SET_BY_SCHEDULES & changed.keys())]
        if differences:
            self._reschedule(saved, differences)
        return changes

    def _scheduled(self, group: dict[str, Any]) -> set[str]:
        """The names of a group's settings that the schedule computes from the schedule's own settings."""
        if self._scheduler is None or isinstance(self._scheduler, ReduceLROnPlateau) or "initial_lr" not in group:
            return set()
        return {"lr", "momentum", "betas"} if "max_momentum" in group else {"lr"}

    def _changes(
        self, given: dict[str, Any], first: dict[str, Any], reached: dict[str, Any]
    ) -> Iterator[tuple[str, Any]]:
        """The settings that match neither the saved run's first values nor its last, which a live optimizer has."""
        compared = (first.keys() & reached.keys()) - self._scheduled(given)
        for name, value in given.items():
            if name not in compared or value in (first[name], reached[name]):
                continue
            if isinstance(value, bool):  # the saved state would not suit the new value
                _require_same(f"the optimizer's {name}", first[name], value)
            if name == "lr" or first[name] == reached[name]:  # any other that moved is the optimizer's own counter
                yield name, value

    def _reschedule(self, saved: dict[str, Any], differences: list[Change]) -> None:
        """A longer run or a lower rate changes the schedule, which goes on as if it had been so from the start."""
        scheduler, steps = self._scheduler, schedules.steps_in(saved["scheduler"])
        if isinstance(scheduler, ReduceLROnPlateau):  # its rates come from the losses, which are past
            saved["scheduler"] |= {name: new for name, _, new in differences if name in saved["scheduler"]}
        elif isinstance(scheduler, LRScheduler) and steps is not None:
            schedules.replay(scheduler, steps)
            saved["scheduler"] = scheduler.state_dict()
            for old, group in zip(saved["optimizer"]["param_groups"], self._optimizer.param_groups):
                old |= {name: group[name] for name in (_SET_BY_SCHEDULES | self._scheduled(group)) & group.keys()}
        else:
            _require_same(*differences[0])
        told = (f"{name}={_shown(new)} in place of the checkpoint's {_shown(old)}" for name, old, new in differences)
        warn_user(f"fit: the schedule goes on with {', '.join(told)}")

    def _assumed(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Release 0.1 saved no recipe. The names of an optimizer's settings tell its class, and most never move."""
        reached = _settings(saved["optimizer"].get("param_groups", ()))
        for given, old in zip(self._first, reached):
            if absent := sorted(given.keys() - old.keys()):
                _require_same("the optimizer", f"one without {', '.join(absent)}", self._kinds["the optimizer"])
        moved = {"lr"} if "scheduler" in saved or len({row["lr"] for row in saved["history"]["rows"]}) > 1 else set()
        if self._scheduler is not None and not schedules.is_built_in(self._scheduler):  # it may change any number
            moved |= {name for group in self._first for name in group if not isinstance(group[name], bool)}
        first = self._first
        if isinstance(self._optimizer, BuiltInOptimizer):
            moved -= _SET_BY_SCHEDULES
            first = [old | {name: given[name] for name in moved & given.keys()} for given, old in zip(first, reached)]
        return {"kinds": {}, "batches": {}, "first_settings": first}

    def apply(self, changes: Groups) -> None:
        """Put the caller's changes over the loaded settings. A lower rate is how a run gets past a divergence."""
        for number, (group, changed) in enumerate(zip(self._optimizer.param_groups, changes)):
            for name, value in changed.items():
                where = f"parameter group {number} goes on with {name}={value}"
                warn_user(f"fit: {where}, in place of the checkpoint's {group[name]}")
                group[name] = value
            group |= self._optimizer._per_member(group)


def _settings(groups: Any) -> Groups:
    """The plain values of each group. Anything else, such as an optimizer's own tensors, is state."""

    def plain(value: Any) -> Any:
        return value.item() if getattr(value, "ndim", None) == 0 else per_member.plain(value)

    def is_plain(value: Any) -> bool:
        return all(isinstance(leaf, int | float | str | None) for leaf in trees.leaves(value))

    copies = [
        {name: trees.mapped(plain, group[name]) for name in group if name not in _NOT_SETTINGS} for group in groups
    ]
    return [{name: value for name, value in group.items() if is_plain(value)} for group in copies]


def _differences(scheduler: Any, saved: dict[str, Any]) -> Iterator[Change]:
    """The settings in which a schedule differs from its saved state. Other names or parts mean another class."""
    if not schedules.is_built_in(scheduler):
        return
    old, new = schedules.settings_in(saved), schedules.settings_in(scheduler.state_dict())
    if old.keys() != new.keys():
        _require_same("the scheduler", f"one with {', '.join(old)}", type(scheduler).__name__)
    yield from ((name, old[name], new[name]) for name in new if old[name] != new[name])
    parts, states = schedules.parts_in(scheduler), saved.get("_schedulers", ())
    _require_same("the number of schedules", len(states), len(parts))
    for part, state in zip(parts, states):
        yield from _differences(part, state)


def _batching(loader: Any) -> dict[str, Any]:
    """What decides which samples an epoch's first batches hold, as far as a loader shows it."""
    parts = list(parts_of(loader))
    sizes = [getattr(part, "batch_size", None) for part in parts]
    try:
        length = len(getattr(loader, "dataset", loader))
    except (TypeError, NotImplementedError):
        length = None
    return {
        "the batch size": next((size for size in sizes if isinstance(size, int)), None),
        "the length of the data": length,
        "the order of the samples": ", ".join(map(_order, parts[1:])),
    }


def _order(sampler: Any) -> str:
    if isinstance(sampler, DistributedSampler):
        return f"DistributedSampler(shuffle={sampler.shuffle}, seed={sampler.seed})"
    return type(sampler).__name__ + " with its own generator" * (getattr(sampler, "generator", None) is not None)


def pass_over(batches: Iterator[Any], steps: int, samples: Tensor, recount: bool) -> Iterator[Any]:
    """The batches after an epoch's first `steps`, which must hold the `samples` that all ranks trained on.

    With `recount` that number cannot be relied on, and is put right instead.
    """
    sizes = _sizes(itertools.islice(batches, steps))
    trained = samples.numpy(force=True)
    passed = np.cumsum([0, *sizes], dtype=trained.dtype)[-1]  # rounded as the device's count was
    if len(sizes) == steps and (recount or passed == trained):
        samples.fill_(float(passed))
        return batches
    problem = (
        f"fit: the checkpoint is from mid-epoch, after {int(trained)} samples in {steps} batches, "
        f"but the loader now gives {sum(sizes)} in {len(sizes)}"
    )
    ahead = list(itertools.islice(batches, _BATCHES_AHEAD))
    if len(sizes) < steps or len(set([*sizes, *_sizes(ahead)][:-1])) <= 1:
        raise ArgumentError(f"{problem}; resume with the same data and batch size")
    # Batches of varying size may come from a generator that is not restored, and could then never match.
    warn_user(f"{problem}; this epoch may miss or repeat some")
    return itertools.chain(ahead, batches)


def _sizes(batches: Iterable[Any]) -> list[int]:
    """The samples of all ranks at each step."""
    return [sum(step) for step in itertools.zip_longest(*gathered(list(map(samples_in, batches))), fillvalue=0)]
