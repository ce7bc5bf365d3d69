"""A run's folder. Only rank 0 touches it, so the hosts of a job need not share a disk."""

from __future__ import annotations

import errno
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from autodiff.distributed.collectives import shared
from autodiff.distributed.world import get_rank
from autodiff.saving import load, save
from autodiff.saving.atomic import remove_leftovers, replacing
from autodiff.train.history import History
from dispatch.errors import ArgumentError, FileFormatError

LAST, BEST, METRICS = FILES = "last.safetensors", "best.safetensors", "metrics.csv"


def located(out: str | os.PathLike[str], resume: bool) -> Path:
    """The folder that `out` names. Release 0.1 took a `~` literally, and a run that it left there goes on there."""
    literal, path = Path(out).absolute(), Path(os.path.expanduser(out)).absolute()
    if resume and os.path.exists(literal / LAST) and not os.path.exists(path / LAST):
        warnings.warn(f"fit: resuming the run in {literal}; move that folder to {path}", stacklevel=3)
        return literal
    return path


class Folder:
    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        self.path, self._config, self._writes = path, config, get_rank() == 0
        self.holds_this_run = False

    def prepare(self) -> None:
        """Make the folder and try a write, so that a fault shows before any training and not after an epoch of it."""
        if not self._writes:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        for path in (self.path / name for name in FILES):
            if path.is_dir():
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
            remove_leftovers(path)
        try:
            with tempfile.TemporaryFile(dir=self.path) as file:
                save({"config": self._config}, file)
        except OSError as error:
            raise OSError(error.errno, f"cannot write the run's files ({error.strerror})", str(self.path)) from None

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
        self.holds_this_run = True
        return saved

    def save(self, state: dict[str, Any], history: History) -> None:
        """Write the run's files. The checkpoint is replaced last, so a run killed earlier writes the others again."""
        if self._writes:
            with replacing(self.path / LAST) as file:
                save({**state, "config": self._config}, file)
                if not self.holds_this_run:
                    self._remove_earlier_run()
                if not state["step"]:
                    self._save_epoch(history, state)
        self.holds_this_run = True

    def _remove_earlier_run(self) -> None:
        """Delete an earlier run's files, its checkpoint first, so that it is never resumed beside this run's files."""
        for path in (self.path / name for name in FILES):
            if path.is_file():
                path.resolve().unlink()  # a symlink stays, and the new file is written to its target

    def _save_epoch(self, history: History, state: dict[str, Any]) -> None:
        if "best" in state:  # an Ensemble's state holds each member's best weights
            save(state["best"], self.path / BEST)
        elif history.best_epoch == len(history):
            save(state["model"], self.path / BEST)
        history.to_csv(self.path / METRICS)
