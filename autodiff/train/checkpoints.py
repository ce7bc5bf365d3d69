"""A run's folder. Only rank 0 touches it, so the hosts of a job need not share a disk."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from autodiff.distributed.collectives import shared
from autodiff.distributed.world import get_rank
from autodiff.saving import load, save
from autodiff.saving.atomic import remove_leftovers
from autodiff.train.history import History
from dispatch.errors import ArgumentError, FileFormatError

LAST, BEST, METRICS = "last.safetensors", "best.safetensors", "metrics.csv"


class Folder:
    def __init__(self, path: str | os.PathLike[str], config: dict[str, Any]) -> None:
        self.path, self._config, self._writes = Path(path), config, get_rank() == 0
        if self._writes:
            self.path.mkdir(parents=True, exist_ok=True)
            for name in (LAST, BEST, METRICS):
                remove_leftovers(self.path / name)

    def last(self) -> dict[str, Any] | None:
        """The latest checkpoint, or None if the run never reached one."""
        path = self.path / LAST
        saved = shared(load(path, "cpu") if self._writes and path.exists() else None)
        if saved is None:
            return None
        if not (isinstance(saved, dict) and {"config", "history", "model", "random"} <= saved.keys()):
            raise FileFormatError(f"cannot resume from {path}: it is not a checkpoint that fit wrote")
        for name in {**saved["config"], **self._config}:
            if (old := saved["config"].get(name)) != (new := self._config.get(name)):
                raise ArgumentError(
                    f"cannot resume from {path}: its {name} was {old!r} and is now {new!r}; "
                    "use the same settings, or another folder"
                )
        return saved

    def save_last(self, state: dict[str, Any]) -> None:
        if self._writes:
            save({**state, "config": self._config}, self.path / LAST)

    def save_epoch(self, history: History, weights: dict[str, Any]) -> None:
        """Done before the checkpoint, so that a run killed in between does it again."""
        if self._writes:
            if history.best_epoch == len(history):
                save(weights, self.path / BEST)
            history.to_csv(self.path / METRICS)
