"""How much longer a step of the `mlp` job takes inside `ad.train.fit` than in a bare compiled loop.

python benchmarks/fit_overhead.py [DEVICE]
"""

import itertools
import statistics
import sys
import time

import workloads

import autodiff as ad
from autodiff import nn
from autodiff.cli.models import mlp

ROUNDS, SECONDS_A_ROUND = 7, 1.0

device = ad.device(sys.argv[1]) if len(sys.argv) > 1 else ad.best_device()
pool = [tuple(ad.tensor(part, device=device) for part in batch) for batch in workloads.batches("mlp")]


def job():
    ad.manual_seed(0)
    model = mlp(28, 28, 10).to(device)
    return model, nn.functional.cross_entropy, ad.optim.Adam(model.parameters(), lr=workloads.ADAM_LR)


def bare_loop():
    """A function from a number of steps to the seconds that they take."""
    model, loss_of, optimizer = job()

    @ad.compile
    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    def timed(steps):
        start = time.perf_counter()
        for x, y in itertools.islice(itertools.cycle(pool), steps):
            loss = step(x, y)
        loss.item()
        return time.perf_counter() - start

    return timed


class Epochs:
    """A loader that times the bare loop before each epoch, so that the two take turns on the machine."""

    def __init__(self):
        self.timed, self.bare, self.fitted = bare_loop(), [], []
        self.timed(5)
        self.steps = max(10, int(SECONDS_A_ROUND * 50 / self.timed(50)))
        self.started = None

    def set_epoch(self, epoch):
        if self.started is not None:
            self.fitted.append(time.perf_counter() - self.started)
        self.bare.append(self.timed(self.steps))
        self.started = time.perf_counter()

    def __len__(self):
        return self.steps

    def __iter__(self):
        return itertools.islice(itertools.cycle(pool), self.steps)


loader = Epochs()
ad.train.fit(*job(), loader, epochs=ROUNDS + 2, progress=True)
# The first epoch compiles, and the last has no end time.
bare, fitted = (1e6 * statistics.median(times[1 : ROUNDS + 1]) / len(loader) for times in (loader.bare, loader.fitted))
print(f"{device}: bare loop {bare:,.0f} µs a step, fit {fitted:,.0f} µs ({fitted / bare - 1:+.1%})")
