"""Time whole programs that lazy mode can do little for, eagerly and lazily, each from a cold kernel cache.

    python lazy_limits.py --device cpu

The first four have traces that do not recur, or are too short to fuse. The others are the six jobs, stopped after
`--seconds` of eager work, when compiling may just have been paid for.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import race
import workloads

import autodiff as ad
from autodiff import nn
from autodiff.nn import functional as F


def transformer(device):
    layers = [nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(96, 64), *layers, nn.Linear(64, 96)).to(device)


def lengths(device):
    model, rng = transformer(device), np.random.default_rng(0)
    step = race.plain_step(workloads.classifying(ad, model), ad.optim.Adam(model.parameters()))
    for length in rng.integers(6, 41, 200):
        tokens = ad.tensor(rng.integers(0, 96, (4, length)), device=device)
        step(tokens, tokens).item()


@ad.no_grad()
def generation(device):
    model = transformer(device)
    for _sample in range(6):
        tokens = ad.zeros(1, 1, dtype=ad.int64, device=device)
        for _ in range(150):
            tokens = ad.cat([tokens, model(tokens)[:, -1].softmax(-1).multinomial(1)], 1)


def episodes(device):
    policy, rng = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2)).to(device), np.random.default_rng(0)
    optimizer = ad.optim.Adam(policy.parameters())
    for length in rng.integers(10, 100, 80):
        logs = []
        for _ in range(length):
            choice = ad.distributions.Categorical(
                policy(ad.tensor(rng.random(4, np.float32), device=device)).softmax(0)
            )
            logs.append(choice.log_prob(action := choice.sample()))
            action.item()
        optimizer.zero_grad()
        sum(-log * reward for log, reward in zip(logs, rng.random(length).tolist())).backward()
        optimizer.step()


def scalars(device):
    x = ad.ones(16, device=device)
    for n in range(50_000):
        F.relu(x * n).sum().item()


PROGRAMS = {program.__name__: program for program in (lengths, generation, episodes, scalars)}


def measure(name, device, steps, seconds):
    """A job runs for `steps`, or if that is 0 for `seconds`."""
    ad.manual_seed(0)
    if name in workloads.NAMES:
        step, pool = race.plain_step(*workloads.build(ad, name, device)), race.pool_on(ad, name, device)
    start, done = time.perf_counter(), 0
    if name in PROGRAMS:
        PROGRAMS[name](device)
    while name not in PROGRAMS and (done < steps if steps else time.perf_counter() - start < seconds):
        step(*pool[done % len(pool)])
        done += 1
    ad.synchronize()
    print(json.dumps([time.perf_counter() - start, done, ad.lazy_report().fused_share]))


def timed(name, args, lazy, steps=0):
    options = ["--measure", str(steps), "--programs", name, "--device", args.device, "--seconds", str(args.seconds)]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"AUTODIFF_CACHE": folder, "AUTODIFF_LAZY": str(int(lazy))}
        return json.loads(subprocess.check_output([sys.executable, __file__, *options], env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--programs", default=",".join([*PROGRAMS, *workloads.NAMES]))
    parser.add_argument("--seconds", type=float, default=4.0)
    parser.add_argument("--rounds", type=int, default=1, help="the least time of each mode counts")
    parser.add_argument("--measure", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure is not None:
        return measure(args.programs, args.device, args.measure, args.seconds)
    for name in args.programs.split(","):
        eager, lazy, steps = [], [], 0
        for _ in range(args.rounds):
            eager.append(timed(name, args, False, steps))
            lazy.append(timed(name, args, True, steps := eager[0][1]))
        (eagerly, _, _), (lazily, _, share) = min(eager), min(lazy)
        print(f"{name:11} eager {eagerly:6.2f} s  lazy {lazily:6.2f} s  {lazily / eagerly:5.2f}x  fused {share:4.0%}")


if __name__ == "__main__":
    main()
