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
    """A row for each epoch. `history["val_loss"]` is a column, and a notebook shows the whole as curves."""

    rows: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int | None = None
    stopped_early: bool = False

    def __getitem__(self, name: str) -> list[float]:
        known = any(name in row for row in self.rows)  # a run may be resumed with other metrics
        return [row.get(name, math.nan) if known else row[name] for row in self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def keys(self) -> list[str]:
        """The names of the columns, so that `dict(history)` has them all."""
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the rows under a line of their names."""
        text = io.StringIO()
        writer = csv.DictWriter(text, self.keys())
        writer.writeheader()
        writer.writerows(self.rows)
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
                    axes.plot(self["epoch"], self[name], ".-", label=label, color=color)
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
