"""What happened in each epoch of a run."""

from __future__ import annotations

import csv
import importlib.util
import io
import math
import os
from dataclasses import dataclass, field
from typing import Any

from autodiff.saving.atomic import replacing
from dispatch.errors import UnsupportedError

_NOT_PLOTTED = ("epoch", "lr", "seconds")


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


@dataclass
class History:
    """A row for each epoch. `history["val_loss"]` is a column, and a notebook shows the whole as curves.

    For an `Ensemble`, the best epoch and each loss and metric are lists, with an entry for each member.
    """

    rows: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: Any = None
    stopped_early: bool = False

    def __getitem__(self, name: str) -> list[Any]:
        known = any(name in row for row in self.rows)  # a run may be resumed with other metrics
        absent = [math.nan] * len(self.best_epoch) if isinstance(self.best_epoch, list) else math.nan
        return [row.get(name, absent) if known else row[name] for row in self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def keys(self) -> list[str]:
        """The names of the columns, so that `dict(history)` has them all."""
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def members(self) -> list[History]:
        """The history of each member of an `Ensemble`, or else this one alone."""
        if not isinstance(self.best_epoch, list):
            return [self]

        def rows(n: int) -> list[dict[str, Any]]:
            return [{name: x[n] if isinstance(x, list) else x for name, x in row.items()} for row in self.rows]

        return [History(rows(n), best, self.stopped_early) for n, best in enumerate(self.best_epoch)]

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the rows under a line of their names. An `Ensemble` has a row for each member and epoch."""
        text, names, rows = io.StringIO(), self.keys(), self.rows
        if isinstance(self.best_epoch, list):
            names = ["member", *names]
            rows = [{"member": n, **row} for n, each in enumerate(self.members()) for row in each.rows]
        writer = csv.DictWriter(text, names)
        writer.writeheader()
        writer.writerows(rows)
        with replacing(path) as file:
            file.write(text.getvalue().encode())

    def plot(self, path: Any = None) -> Any:
        """A matplotlib figure with a panel for the loss and one for each metric. It is also saved to `path`."""
        if not can_plot():
            raise UnsupportedError("plotting needs matplotlib; pip install 'autodiff-dispatch[plot]'")
        from matplotlib.figure import Figure

        names = [name for name in self.keys() if name not in _NOT_PLOTTED]
        panels = list(dict.fromkeys(["loss", *(name.removeprefix("val_") for name in names)]))
        figure = Figure(figsize=(4.5 * len(panels), 3.2), layout="constrained")
        for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels):
            for name, label, color in ((panel, "training", "C0"), (f"val_{panel}", "validation", "C1")):
                if name in names:
                    axes.plot(self["epoch"], self[name], ".-", color=color)[0].set_label(label)
                    axes.legend()
            axes.set(xlabel="epoch", ylabel=panel)
            axes.locator_params("x", integer=True)
        if path is not None:
            figure.savefig(path)
        return figure

    def _repr_png_(self) -> bytes | None:
        if not can_plot():
            return None
        self.plot().savefig(image := io.BytesIO(), format="png")
        return image.getvalue()
