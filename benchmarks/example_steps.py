"""Times the compiled `step` of an example beside the same text run eagerly by PyTorch, in alternating rounds.

python benchmarks/example_steps.py examples/gaussian_process.py examples/fourier_operator.py
"""

import contextlib
import io
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import autodiff as ad

ROUNDS, STEPS = 7, 100


def step_of(text):
    with mock.patch("sys.argv", ["example", "--steps", "20"]), contextlib.redirect_stdout(io.StringIO()):
        exec(text, names := {"__name__": "__main__"})
    return names["step"]


def for_pytorch(text):
    text = text.replace("@ad.compile\n", "").replace("ad.best_device()", repr(str(ad.best_device())))
    return text.replace("autodiff", "torch")


def seconds(step):
    time.sleep(0.05)  # lets the other library's threads stop spinning
    start = time.perf_counter()
    for _ in range(STEPS):
        loss = step()
    loss.item()
    return (time.perf_counter() - start) / STEPS


for path in map(Path, sys.argv[1:]):
    steps = step_of(path.read_text()), step_of(for_pytorch(path.read_text()))
    ours, theirs = map(statistics.median, zip(*[list(map(seconds, steps)) for _ in range(ROUNDS)]))
    print(
        f"{path.stem:20} {ours * 1e6:7.0f} µs, and PyTorch's {theirs * 1e6:7.0f} µs: {theirs / ours:.2f} times as fast"
    )
