"""A position in training: moving it on by an epoch, saving it, and going back to it."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

from autodiff.autograd import no_grad
from autodiff.base import trees
from autodiff.distributed.collectives import broadcast, broadcast_state, gathered, in_lockstep
from autodiff.distributed.world import world
from autodiff.nn.ensemble import Ensemble
from autodiff.nn.modules.module import Module
from autodiff.optim.optimizer import Optimizer
from autodiff.optim.per_member import as_rate, plain
from autodiff.tensor_class import Tensor
from autodiff.train.checkpoints import LAST, Folder
from autodiff.train.divergence import diverged, had_diverged, non_finite
from autodiff.train.history import History
from autodiff.train.randomness import Randomness, parts_of, separate
from autodiff.train.recipe import Recipe, pass_over
from autodiff.train.stacks import stacks_of
from autodiff.train.steps import Steps
from dispatch.errors import ArgumentError

_SECONDS_BETWEEN_READS = 0.25
_STEPS_BETWEEN_CHECKS = 256  # a count and not a time, so that all ranks stop at the same step
_STEPS_BETWEEN_TRIES = 16  # between checks of whether many steps can be taken in one call


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise ArgumentError(f"fit: {problem}")


def shown(value: float | list[float]) -> str:
    """For the progress bar. Of an Ensemble, the range over its members that have a number."""
    if not isinstance(value, list):
        return f"{value:.4g}"
    numbers = [x for x in value if not math.isnan(x)] or value
    return f"{min(numbers):.4g} to {max(numbers):.4g}"


class _OutsideParameters:
    """What the optimizer trains beside the model, such as a loss's temperature. No other state dict has its values."""

    def __init__(self, model: Module, optimizer: Optimizer) -> None:
        inside = set(model.parameters())
        self.tensors = [p for group in optimizer.param_groups for p in group["params"] if p not in inside]

    def state_dict(self) -> list[Tensor]:
        return [p.detach() for p in self.tensors]

    @no_grad()
    def load_state_dict(self, saved: list[Tensor]) -> None:
        old, new = ([list(x.shape) for x in tensors] for tensors in (saved, self.tensors))
        require(old == new, f"the optimizer's parameters outside the model had the shapes {old}, and now have {new}")
        for p, values in zip(self.tensors, saved):
            p.copy_(values)


class Run:
    """A position in training, and all that is needed to go on from it."""

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer,
        scheduler: Any,
        steps: Steps,
        train_loader: Any,
        val_loader: Any,
        folder: Folder | None,
        goal: str,
        recipe: Recipe,
    ) -> None:
        self.model, self.optimizer, self.steps, self.folder = model, optimizer, steps, folder
        self.goal = goal  # what makes an epoch the best
        self.recipe = recipe
        self.outside = _OutsideParameters(model, optimizer)
        self.holders: dict[str, Any] = {"outside": self.outside, "model": model, "optimizer": optimizer}
        self.holders |= {} if scheduler is None else {"scheduler": scheduler}
        self.holders |= {} if steps.scaler is None else {"scaler": steps.scaler}
        self.loaders = [train_loader] if val_loader is None else [train_loader, val_loader]
        self.history, self.step, self.started = History(), 0, 0.0
        self.shown: dict[str, str] = {}
        self._randomness = Randomness(self.loaders)
        self._epoch_random: Any = None  # the random state when this epoch began
        self._non_finite: dict[str, int] = {}  # each weight's count of non-finite elements when this call began
        self._recount = False
        self.is_long = False  # whether the run is long enough to repay compiling several steps as one call
        self._takes_many = False

    def start(self, saved: dict[str, Any] | None) -> None:
        if saved is None:
            broadcast_state(*self.holders.values())
            separate(world().rank)
        else:
            self._resume(saved)
        self._non_finite = non_finite(self._weights())

    def _resume(self, saved: dict[str, Any]) -> None:
        job, ranks = world(), len(saved["random"])
        require(("scheduler" in saved) == ("scheduler" in self.holders), "resume with the scheduler that was saved")
        require(ranks == job.size or not saved["step"], f"the checkpoint is from mid-epoch, so it needs {ranks} ranks")
        # The weights of earlier epochs are gone, so another best one cannot be picked.
        require(saved["goal"] == self.goal, f"resume with {saved['goal']}, which chose the checkpoint's best epoch")
        require(not had_diverged(saved), "the checkpoint's loss and weights are NaN; start a run from best.safetensors")
        require("best" not in saved or isinstance(self.model, Ensemble), "the checkpoint is of an Ensemble")
        changes = self.recipe.resume(saved)
        saved.setdefault("scaler", {})  # the precision may have been another
        for name, holder in self.holders.items():
            holder.load_state_dict(saved[name])
        self.recipe.apply(changes)
        self.history, self.step = History(**saved["history"]), saved["step"]
        self.steps.set_totals(saved["totals"], self.step)
        self._recount = saved["totals"][1].itemsize < 4  # release 0.1 counted samples in the default dtype
        self._epoch_random, now = saved["random"][job.rank if job.rank < ranks else 0]
        self._randomness.set(now)
        separate(0 if job.rank < ranks else job.rank)

    def _begin_epoch(self) -> Any:
        """Return the current random state. An epoch that is resumed midway gets back the state that it began with."""
        for part in parts_of(self.loaders[0]):
            if hasattr(part, "set_epoch"):
                part.set_epoch(len(self.history))
        now = self._randomness.get() if self.folder else None
        if self.step:
            self._randomness.set(self._epoch_random)
        else:
            self._epoch_random = now
        return now

    def _batches(self, now: Any) -> Iterator[Any]:
        """What is left of this epoch. A resumed one is drawn again from its start, and wound forward."""
        batches = iter(self.loaders[0])
        if self.step and now:
            batches = pass_over(batches, self.step, self.steps.totals[1], self._recount)
            self._randomness.set(now)
        return batches if world().size == 1 else in_lockstep(batches)

    def _steps(self, scheduler: Any, checkpoint_every: int | None) -> Iterator[int]:
        """Train on the rest of the epoch, and yield each call's step count. No call runs past a check or checkpoint."""
        now, train, whole = self._begin_epoch(), self.steps.train, self.steps.whole
        stacks = stacks_of(self.loaders[0]) if self.is_long and whole is not None and not self.step else None
        if stacks is None:
            for batch in self._batches(now):
                train(batch)
                if scheduler is not None:
                    scheduler.step()
                yield 1
            return
        periods = _STEPS_BETWEEN_CHECKS, checkpoint_every or _STEPS_BETWEEN_CHECKS
        while True:
            batches, count = stacks.take(min(n - self.step % n for n in periods) if self._takes_many else 1)
            if not count:
                return
            if count > 1:
                whole.many(batches, scheduler=scheduler)
            else:
                train(batches)
                if scheduler is not None:
                    scheduler.step()
                if not self._takes_many and self.step % _STEPS_BETWEEN_TRIES == 1:
                    self._takes_many = whole._unrolling().repeatable((batches,), scheduler) is not None
            yield count

    def train_epoch(self, bar: Any, scheduler: Any, checkpoint_every: int | None) -> dict[str, Any]:
        clock = time.perf_counter
        self.started = shown_at = clock()
        shown_step = self.step
        for count in self._steps(scheduler, checkpoint_every):
            self.step += count
            if checkpoint_every and self.step % checkpoint_every == 0:
                self._check_loss()
                self._align()
                self._check_weights(len(self.history) + 1)
                self._checkpoint()
            elif self.step % _STEPS_BETWEEN_CHECKS == 0:
                self._check_loss()
            if not bar.disable and clock() - shown_at > _SECONDS_BETWEEN_READS:
                bar.set_postfix({**self.shown, "loss": shown(self.steps.mean_loss())}, refresh=False)
                bar.update(self.step - shown_step)
                shown_at, shown_step = clock(), self.step
        require(self.step > 0, "the training loader gave no batches; an iterator can be used only once")
        bar.update(self.step - shown_step)
        self._check_loss()
        self._align()
        loss = gathered(self.steps.mean_loss())[0]  # rank 0's, so that all decide alike when to stop
        return {
            "epoch": len(self.history) + 1,
            "loss": loss,
            "lr": plain(as_rate(self.optimizer.param_groups[0]["lr"])),
        }

    def _check_loss(self) -> None:
        if (finite := self.steps.finite_steps.item()) < self.step:
            where = f"step {finite + 1} of epoch {len(self.history) + 1}"
            raise diverged(f"the loss became NaN or infinite at {where}", self._kept())

    def _check_weights(self, epoch: int) -> None:
        """A finite loss can have a NaN gradient, which the loss shows only at the next step."""
        for name, count in non_finite(self._weights()).items():
            if count > self._non_finite.get(name, 0):
                raise diverged(f"{name} became NaN or infinite by step {self.step} of epoch {epoch}", self._kept())

    def _weights(self) -> dict[str, Any]:
        outside = {f"parameter {n} outside the model": p for n, p in enumerate(self.outside.state_dict())}
        return {**self.model.state_dict(), **outside}

    def _kept(self) -> str | None:
        return str(self.folder.path / LAST) if self.folder and self.folder.holds_this_run else None

    def _align(self) -> None:
        """Ranks drift apart in batch norm's statistics, and by rounding if their backends differ."""
        if world().size > 1:
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            state = [self.optimizer.state.get(p, {}) for p in parameters]
            for tensor in trees.tensors([self.model.state_dict(), self.outside.state_dict(), state]):
                broadcast(tensor)

    def end_epoch(self, last: bool) -> None:
        if last or self.folder is not None:
            self._check_weights(len(self.history))
        self.step = 0
        self.steps.set_totals((0.0, 0.0), 0)
        if self.folder is not None:
            self._checkpoint()

    def _checkpoint(self) -> None:
        assert self.folder is not None
        self.folder.save(self._state(), self.history)

    def _state(self) -> dict[str, Any]:
        state = {name: holder.state_dict() for name, holder in self.holders.items()}
        state |= {"history": dataclasses.asdict(self.history), "step": self.step, "totals": self.steps.totals}
        state |= {"goal": self.goal, "recipe": self.recipe.state_dict()}
        state["random"] = gathered((self._epoch_random if self.step else None, self._randomness.get()))
        return state
