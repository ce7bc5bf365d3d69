"""Draw races as a chart: `python chart.py speed.png "H100=compiled.json,lazy.json" "2 CPU cores=cpu.json"`.

A panel may take several races. Each entrant is measured against eager PyTorch in its own race.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import workloads

SERIES = {
    "PyTorch, compiled": (("torch-compile", "torch-graph", "torch-compile-graph"), "#e08a3c"),
    "JAX": (("jax",), "#59a14f"),
    "autodiff, lazy: the loop unchanged": (("ours-lazy",), "#8fb4e8"),
    "autodiff, compiled": (("ours",), "#2f63b5"),
}


def speed(races, job, names):
    results = [race[job] for race in races]
    return max(x["torch"]["step_us"] / x[name]["step_us"] for x in results for name in names if name in x)


def draw(axes, title, races):
    jobs = workloads.NAMES
    for n, (label, (names, colour)) in enumerate(SERIES.items()):
        speeds = [speed(races, job, names) for job in jobs]
        bars = axes.bar(np.arange(len(jobs)) + (n - 1.5) * 0.22, speeds, 0.22, color=colour, label=label)
        if label.startswith("autodiff"):
            axes.bar_label(bars, [f"{x:.0f}" if x >= 10 else f"{x:.1f}" for x in speeds], fontsize=7)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set(title=title, xticks=range(len(jobs)), xticklabels=jobs, yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)


def main():
    path, *given = sys.argv[1:]
    figure, panels = plt.subplots(
        1, len(given), figsize=(5 * len(given), 3.4), sharey=True, squeeze=False, layout="constrained"
    )
    for axes, panel in zip(panels[0], given):
        title, _, files = panel.partition("=")
        draw(axes, title, [json.loads(Path(file).read_text()) for file in files.split(",")])
    panels[0, 0].set_ylabel("speed ÷ eager PyTorch's")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
