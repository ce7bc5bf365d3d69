"""Draw races as a chart: `python chart.py speed.png "H100=cuda.json" "2 CPU cores=cpu.json"`."""

import json
import sys

import matplotlib.pyplot as plt
import numpy as np
import workloads

SERIES = {
    "PyTorch, eager": (("torch",), "#b9bec7"),
    "PyTorch, compiled": (("torch-compile", "torch-graph", "torch-compile-graph"), "#e08a3c"),
    "JAX": (("jax",), "#59a14f"),
    "autodiff, compiled": (("ours",), "#2f63b5"),
}


def draw(axes, title, table):
    jobs = [job for job in workloads.NAMES if job in table]
    times = {
        label: np.array([min(table[job][name]["step_us"] for name in names if name in table[job]) for job in jobs])
        for label, (names, _) in SERIES.items()
    }
    best_peer = np.min(list(times.values())[:-1], axis=0)
    for n, (label, (_, colour)) in enumerate(SERIES.items()):
        bars = axes.bar(
            np.arange(len(jobs)) + (n - 1.5) * 0.2, best_peer / times[label], 0.2, color=colour, label=label
        )
    axes.bar_label(bars, fmt="%.1f")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set(title=title, xticks=range(len(jobs)), xticklabels=jobs)
    axes.spines[["top", "right"]].set_visible(False)


def main():
    path, *races = sys.argv[1:]
    figure, panels = plt.subplots(
        1, len(races), figsize=(5 * len(races), 3.4), sharey=True, squeeze=False, layout="constrained"
    )
    for axes, race in zip(panels[0], races):
        title, _, file = race.partition("=")
        with open(file) as text:
            draw(axes, title, json.load(text))
    panels[0, 0].set_ylabel("speed ÷ the best peer's")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
