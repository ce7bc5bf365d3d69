"""Times a program that is written for PyTorch, under PyTorch and under `autodiff run` with an empty kernel cache.

python benchmarks/any_program.py DEVICE SCRIPT [ARGS ...]

A step lasts from one `optimizer.step()` to the next, so it counts data loading and all else in the loop. The second
half of the run's steps is cut into stretches, and the steady step is the mean in the median one.
"""

import atexit
import itertools
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STRETCHES = 5


def observed(report, script, *arguments):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    times = []
    register_optimizer_step_post_hook(lambda *_: times.append(time.perf_counter()))
    atexit.register(lambda: Path(report).write_text(" ".join(map(str, times))))
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")


def timed(launcher, program):
    """The seconds of a steady step, and of the whole run."""
    with tempfile.TemporaryDirectory() as folder:
        report, start = Path(folder, "times"), time.perf_counter()
        command = [sys.executable, *launcher, __file__, "--observe", report, *program]
        subprocess.run(command, env=os.environ | {"AUTODIFF_CACHE": folder}, stdout=subprocess.DEVNULL, check=True)
        whole, times = time.perf_counter() - start, [float(word) for word in report.read_text().split()]
    length = max(len(times) // (2 * STRETCHES), 1)
    ends = times[: len(times) // 2 - 1 : -length]
    return statistics.median((later - earlier) / length for later, earlier in itertools.pairwise(ends)), whole


if sys.argv[1] == "--observe":
    observed(*sys.argv[2:])
else:
    ours = timed(["-m", "autodiff", "run", "--device", sys.argv[1]], sys.argv[2:])
    theirs = timed([], sys.argv[2:])
    for name, (step, whole) in {"autodiff": ours, "PyTorch": theirs}.items():
        print(f"{name:8} {step * 1e3:8.2f} ms a step, {whole:6.1f} s in all")
    print(f"A step is {theirs[0] / ours[0]:.2f} times as fast")
