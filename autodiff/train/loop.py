"""`fit`: epochs of compiled steps, with validation, early stopping and checkpoints."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

from autodiff.distributed.launchers import warn_if_unconnected
from autodiff.distributed.sampler import DistributedSampler
from autodiff.distributed.world import world
from autodiff.nn.ensemble import Ensemble
from autodiff.nn.modules.module import Module
from autodiff.optim.lr_scheduler import ReduceLROnPlateau
from autodiff.optim.optimizer import Optimizer
from autodiff.train.checkpoints import Folder, located
from autodiff.train.history import History
from autodiff.train.members import EnsembleRun, check_ensemble
from autodiff.train.randomness import parts_of
from autodiff.train.recipe import Recipe
from autodiff.train.run import Run, require, shown
from autodiff.train.steps import Measure, Steps
from autodiff.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, WeightedRandomSampler, positive
from dispatch.dtypes import DType, bfloat16, float16, float32
from dispatch.execute import active

_LONG_RUN = 4096  # the number of steps from which it repays compiling several steps as one call


def fit(
    model: Module,
    loss: Measure,
    optimizer: Optimizer,
    train_loader: Iterable[Any],
    val_loader: Iterable[Any] | None = None,
    *,
    epochs: int = 1,
    metrics: Mapping[str, Measure] | None = None,
    scheduler: Any = None,
    schedule_every: Literal["step", "epoch"] = "epoch",
    max_grad_norm: float | None = None,
    prepare: Callable[[Any], Any] | None = None,
    monitor: str | None = None,
    mode: Literal["min", "max"] = "min",
    patience: int | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    checkpoint_every: int | None = None,
    config: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    compile: bool = True,
    precision: DType | None = None,
) -> History:
    """Train `model` to lower `loss(model(*inputs), target)` on batches of `(*inputs, target)`.

    `docs/training.md` describes the options. Under `mpiexec` the ranks train together.
    """
    if isinstance(model, Ensemble):
        check_ensemble(model, optimizer)
    is_known = precision in (None, float32, bfloat16, float16)
    require(is_known, f"precision must be autodiff.float32, autodiff.bfloat16 or autodiff.float16, not {precision!r}")
    steps = Steps(model, loss, optimizer, metrics or {}, prepare, max_grad_norm, compile, precision)
    names = ["loss", *(steps.names if val_loader is not None else ())]
    monitor = monitor or ("loss" if val_loader is None else "val_loss")
    require(monitor in names, f"monitor must be one of {names}, not {monitor!r}")
    require(mode in ("min", "max"), f"mode must be 'min' or 'max', not {mode!r}")
    require(schedule_every in ("step", "epoch"), f"schedule_every must be 'step' or 'epoch', not {schedule_every!r}")
    require(val_loader is not None or not metrics, "metrics are measured on a val_loader, so pass one")
    require(out is not None or not (resume or checkpoint_every), "resume and checkpoint_every need a folder as out")
    plateau = isinstance(scheduler, ReduceLROnPlateau)
    require(not plateau or schedule_every == "epoch", "ReduceLROnPlateau needs schedule_every='epoch'")
    if plateau:
        require(
            scheduler.mode == mode, f"ReduceLROnPlateau has mode={scheduler.mode!r}, but {monitor} has mode={mode!r}"
        )
    for name, count in {"epochs": epochs, "patience": patience, "checkpoint_every": checkpoint_every}.items():
        if count is not None or name == "epochs":
            positive(count, f"fit: {name}")

    warn_if_unconnected()
    folder = None if out is None else Folder(located(out, resume), dict(config or {}))
    goal = f"monitor={monitor!r} and mode={mode!r}"
    recipe = Recipe(model, optimizer, scheduler, schedule_every, train_loader)
    kind = EnsembleRun if isinstance(model, Ensemble) else Run
    run = kind(model, optimizer, scheduler, steps, train_loader, val_loader, folder, goal, recipe)
    run.start(folder.last() if folder and resume else None)
    history = run.history
    run.is_long = _length(train_loader) * (epochs - len(history)) >= _LONG_RUN
    # The patience may differ from the saved run's. An epoch that was begun is finished in any case.
    history.stopped_early = not run.step and _out_of_patience(history, patience)
    if folder and len(history) < epochs and not history.stopped_early:
        folder.prepare()
    _warn_of_shared_data(run.loaders)
    with (
        active.eager_plans.paused(),  # a resumed run would switch to plans at another step, and round differently
        _mode_switch(model) as set_mode,
        _unpadded(run.loaders),
        _bar(train_loader, epochs, run, progress) as bar,
    ):
        while len(history) < epochs and not history.stopped_early:
            bar.set_description(f"epoch {len(history) + 1}/{epochs}", refresh=False)
            set_mode(True)
            row = run.train_epoch(bar, scheduler if schedule_every == "step" else None, checkpoint_every)
            set_mode(False)
            row |= {} if val_loader is None else steps.validate(val_loader)
            run.shown = {name: shown(row[name]) for name in names}
            bar.set_postfix(run.shown, refresh=False)
            history.rows.append({**row, "seconds": round(time.perf_counter() - run.started, 3)})
            _judge(history, monitor, mode, patience)
            if plateau:
                scheduler.step(row[monitor])
            elif scheduler is not None and schedule_every == "epoch":
                scheduler.step()
            run.end_epoch(last=len(history) == epochs or history.stopped_early)
    return history


def _judge(history: History, monitor: str, mode: str, patience: int | None) -> None:
    """A tie is no improvement, and neither is NaN."""
    sign, scores = 1 if mode == "min" else -1, [_listed(value) for value in history[monitor]]
    bests = [
        len(history) if sign * scores[-1][n] < (math.inf if best is None else sign * scores[best - 1][n]) else best
        for n, best in enumerate(_listed(history.best_epoch))
    ]
    history.best_epoch = bests if isinstance(history.best_epoch, list) else bests[0]
    history.stopped_early = _out_of_patience(history, patience)


def _out_of_patience(history: History, patience: int | None) -> bool:
    return patience is not None and all(len(history) - (best or 0) >= patience for best in _listed(history.best_epoch))


def _listed(value: Any) -> list[Any]:
    """A list with a value for each member. A model that is not an Ensemble counts as one member."""
    return value if isinstance(value, list) else [value]


def _reads_everything(loader: Any) -> bool:
    """A sampler of another kind may be giving each rank its own share."""
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    while isinstance(sampler, BatchSampler):
        sampler = sampler.sampler
    return isinstance(sampler, RandomSampler | SequentialSampler | WeightedRandomSampler)


def _warn_of_shared_data(loaders: list[Any]) -> None:
    if world().size > 1 and world().rank == 0 and any(map(_reads_everything, loaders)):
        warnings.warn("fit: every rank reads all of a loader's data; give it a DistributedSampler", stacklevel=3)


@contextlib.contextmanager
def _unpadded(loaders: list[Any]) -> Iterator[None]:
    """A repeated sample would count twice, and uneven batches are no trouble here."""
    parts = [part for loader in loaders for part in parts_of(loader)]
    padded = [part for part in parts if isinstance(part, DistributedSampler) and part.pad]
    try:
        for sampler in padded:
            sampler.pad = False
        yield
    finally:
        for sampler in padded:
            sampler.pad = True


@contextlib.contextmanager
def _mode_switch(model: Module) -> Iterator[Callable[[bool], Any]]:
    """Gives a switch between training and evaluating, and puts the modes back afterwards.

    In a model that is training, a part in evaluation mode, such as a frozen batch norm, stays so.
    """
    modes = [(module, module.training) for module in model.modules()]

    def restore_modes() -> None:
        for module, training in modes:
            module.training = training

    def set_mode(training: bool) -> None:
        restore_modes() if training and modes[0][1] else model.train(training)

    try:
        yield set_mode
    finally:
        restore_modes()


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return 0


def _bar(loader: Any, epochs: int, run: Run, progress: bool | None) -> Any:
    """Unless asked for, it shows only in a terminal or a notebook."""
    with warnings.catch_warnings(action="ignore"):  # without ipywidgets a notebook gets a bar of text
        from tqdm.auto import tqdm
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    per_epoch = _length(loader)
    done = per_epoch * len(run.history) + run.step
    return tqdm(total=per_epoch * epochs or None, initial=done, unit="step", disable=not progress or world().rank > 0)
