"""What is different when `fit` trains an `Ensemble`: each member has its own best epoch, and may diverge alone."""

from __future__ import annotations

import functools
import operator
from typing import Any

from autodiff.distributed.world import world
from autodiff.functions.creation import tensor
from autodiff.functions.pointwise import where
from autodiff.nn.ensemble import Ensemble
from autodiff.nn.state import EXTRA
from autodiff.optim.built_in import across_members
from autodiff.optim.optimizer import Optimizer
from autodiff.tensor_class import Tensor
from autodiff.train.divergence import diverged
from autodiff.train.history import History
from autodiff.train.run import Run, require
from dispatch.wording import warn_user


def check_ensemble(model: Ensemble, optimizer: Optimizer) -> None:
    own = set(model.parameters())
    require(own.issuperset(optimizer._params()), "a parameter outside the Ensemble would tie its members together")
    require(world().size == 1, "an Ensemble trains in one process; give each rank members of its own, in its own loop")
    require(
        model.in_dims in (None, 1),
        "a batch has its samples first, so an Ensemble needs in_dims=None to share it, or 1 for one of each member's "
        f"own, not {model.in_dims!r}",
    )


def _is_stacked(name: str) -> bool:
    """Whether this entry of the state dict is stacked over the members, as all but extra state is."""
    return not name.endswith(EXTRA)


class EnsembleRun(Run):
    model: Ensemble

    def start(self, saved: dict[str, Any] | None) -> None:
        size = len(self.model)
        self.history, self._lost = History(best_epoch=[None] * size), set[int]()
        if saved is not None:
            require("best" in saved, "the checkpoint is of one model, and not of an Ensemble")
            require(len(old := saved["history"]["best_epoch"]) == size, f"resume with the {len(old)} saved members")
        super().start(saved)
        weights = self.model.state_dict() if saved is None else saved["best"]
        self._best = {name: x.to("cpu", copy=True) for name, x in weights.items() if self.folder and _is_stacked(name)}
        self._was_spoiled = self._spoiled()

    def _spoiled(self) -> dict[str, Tensor]:
        """How many elements of each member's tensors are not finite."""
        stacked = {name: x for name, x in self.model.state_dict().items() if _is_stacked(name) and x.numel()}
        return {name: (~x.isfinite()).reshape(len(x), -1).sum(1) for name, x in stacked.items()}

    def _check_loss(self) -> None:
        self._note_lost(self.steps.finite_steps < self.step, "loss", len(self.history) + 1)

    def _check_weights(self, epoch: int) -> None:
        more = [count > self._was_spoiled[name] for name, count in self._spoiled().items()]
        self._note_lost(functools.reduce(operator.or_, more), "weights", epoch)

    def _note_lost(self, flags: Tensor, what: str, epoch: int) -> None:
        lost = [n for n, flag in enumerate(flags.tolist()) if flag]
        when = f"became NaN or infinite by step {self.step} of epoch {epoch}"
        if len(lost) == len(self.model):
            raise diverged(f"the {what} of every member {when}", self._kept())
        if new := [n for n in lost if n not in self._lost]:
            self._lost.update(new)
            warn_user(f"fit: the {what} of members {new} {when}; the others go on")

    def _state(self) -> dict[str, Any]:
        """The checkpoint holds the best weights too, since `best.safetensors` may be newer than it after a kill."""
        state = super()._state()
        if not self.step:
            improved = tensor([best == len(self.history) for best in self.history.best_epoch], device="cpu")
            for name, old in self._best.items():
                self._best[name] = where(improved.view(across_members(old)), state["model"][name].cpu(), old)
        return state | {"best": {**state["model"], **self._best}}
