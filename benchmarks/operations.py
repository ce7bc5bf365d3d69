"""Times every row of the parity table beside PyTorch, and lists the worst.

    python operations.py [--devices D,...] [--sizes small,large] [--modes eager,steady,compiled] [--jobs N] [NAME ...]

A row's arguments take the first of each choice, and grow until an operand or result has the size's number of elements,
or PyTorch needs `LONGEST` seconds. Each is timed forward, and then forward and backward. The peer is eager PyTorch on
the same kind of device, or for OpenCL on a GPU this project's CUDA. Any other OpenCL device races PyTorch on the CPU.

`eager` times a row's first calls. `steady` is eager mode in a long loop, once it has compiled what recurs; to save
time, compiling is made to seem free, and only a row that is then worth a plan gets one.
"""

import argparse
import functools
import itertools
import math
import multiprocessing
import random
import statistics
import sys
import time
import warnings
from collections import defaultdict
from contextlib import nullcontext
from unittest import mock

import torch
from tqdm import tqdm

import autodiff as ad
from autodiff.base import trees
from autodiff.testing.table import ROWS, Example
from autodiff.testing.table.drawing import Draw
from dispatch.execute import active
from dispatch.tiering import costs
from dispatch.tiering.eager_plans import EagerPlans

SIZES = {"small": 1 << 6, "large": 1 << 20}
LONGEST, SECONDS_A_ROUND, ROUNDS = 0.02, 0.002, 3
ROWS_A_BATCH = 6  # whose tensors a process holds at once
WARM_UP_CALLS = {"eager": 1, "steady": 100, "compiled": 3}


class Typical(Draw):
    """Row-major operands with every free dimension of one `side`."""

    def __init__(self, dtype, side):
        super().__init__(random.Random(0), dtype, "smooth")
        self.side = side

    def pick(self, *options):
        return options[0]

    def between(self, least, most):
        return min(max(least, 1), most)

    def size(self, least=0):
        return max(self.side, least)

    long = size

    def extent(self, *options):
        return options[0] * max(self.side, 4) // 4

    def channels(self, *options):
        return options[0] * min(self.side, 16)

    def shape(self, fewest=0, most=4, least=0):
        return (self.size(least),) * min(max(fewest, 2), most)


def example_of(row, side):
    draw = Typical(row.dtypes[0], side)
    args = list(row.arguments(draw))
    keywords = args.pop() if args and isinstance(args[-1], dict) else {}
    return Example(row, (args, keywords), draw.dtype, draw.result, draw.seed)


@functools.lru_cache(maxsize=1)
def grown(row, elements):
    """None if the row's sizes are fixed, and too small."""
    peer = Entrant(torch, "cpu")
    for side in sorted({round(2 ** (n / 2)) for n in range(4, 41)}):
        forward = peer.call(example := example_of(row, side), backward=False)
        sizes = [x.numel() for x in (*example.tensors, *trees.leaves(forward())) if hasattr(x, "numel")]
        if max(sizes, default=0) >= elements or peer.seconds(forward, 1) > LONGEST:
            return example
    return None


class Entrant:
    def __init__(self, library, device, mode="eager"):
        self.library, self.device, self.mode = library, device, mode

    def call(self, example, backward):
        """A function without arguments, or None if there is no gradient to take."""
        T, row = self.library, example.row
        function = functools.reduce(getattr, row.name.replace("F.", "nn.functional.").split("."), T)
        function = function if callable(function) else function.__get__
        tensors = [
            T.tensor(x.detach().numpy(), device=self.device, requires_grad=backward and x.requires_grad)
            for x in example.tensors
        ]
        args, keywords = trees.mapped(
            lambda x: getattr(T, x.name) if isinstance(x, ad.dtype) else x, example.given(tensors, self.device)
        )

        def forward():
            return row.call(function, *args, **keywords) if row.call else function(*args, **keywords)

        call = with_backward(T, forward, [x for x in tensors if x.requires_grad]) if backward else forward
        return ad.compile(call) if call and self.mode == "compiled" else call

    def seconds(self, call, count):
        start = time.perf_counter()
        for _ in range(count):
            call()
        if self.device != "cpu":
            ad.synchronize() if self.library is ad else torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    def warmed_up(self, example, backward):
        """A function that gives the seconds of one call, or None as for `call`."""
        if (call := self.call(example, backward)) is None:
            return None
        active.eager_plans = plans = EagerPlans()  # with no counts from other rows
        with mock.patch.object(costs, "compile_seconds", lambda calls: 0) if self.mode == "steady" else nullcontext():
            self.seconds(call, WARM_UP_CALLS[self.mode])
        return functools.partial(self._timed, call, plans)

    def _timed(self, call, plans):
        active.eager_plans = plans
        first = self.seconds(call, 1)
        count = math.ceil(SECONDS_A_ROUND / first)
        return first if first > LONGEST else min(self.seconds(call, count) for _ in range(ROUNDS))


def with_backward(T, forward, inputs):
    def outputs():
        return [y for y in trees.leaves(forward()) if getattr(y, "requires_grad", False)]

    cotangents = [T.ones_like(y) for y in outputs()]
    return (lambda: T.autograd.grad(outputs(), inputs, cotangents, allow_unused=True)) if cotangents else None


def peer_of(device):
    if device.type == "opencl" and ad.cuda.is_available():
        return Entrant(ad, "cuda")
    return Entrant(torch, "cuda" if device.type == "cuda" else "cpu")


def matches(name, size, options):
    """For each device, mode and direction: the heading, a timer of ours, one of the peer's, and the example."""
    for device, backward in itertools.product(options.devices.split(","), (False, True)):
        try:
            example = grown(ROWS[name], SIZES[size])
            theirs = example and peer_of(ad.device(device)).warmed_up(example, backward)
        except (AttributeError, RuntimeError, TypeError):  # PyTorch has no gradient, or the row calls our functions
            continue
        theirs = theirs and functools.cache(theirs)
        for mode in options.modes.split(",") if theirs else ():
            if ours := Entrant(ad, device, mode).warmed_up(example, backward):
                heading = f"{device}, {size}, {mode}, {'with backward' if backward else 'forward'}"
                yield heading, ours, theirs, repr(example)


def work(batches, options, barrier, turn, results):
    """Processes build kernels together. Then they take turns to time, so that nothing else runs meanwhile."""
    warnings.simplefilter("ignore", UserWarning)  # PyTorch's, about older spellings
    try:
        for batch in batches:
            ready = [(case, *match) for case in batch for match in matches(*case, options)]
            barrier.wait()
            with turn:
                results.put([(case, heading, ours(), theirs(), shown) for case, heading, ours, theirs, shown in ready])
            del ready
            barrier.wait()
    except BaseException:
        barrier.abort()
        results.put(None)
        raise


def timings(options):
    cases, jobs = list(itertools.product(options.names, options.sizes.split(","))), options.jobs
    rounds = math.ceil(len(cases) / jobs / ROWS_A_BATCH)
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(jobs), context.Lock(), (results := context.SimpleQueue())
    for job in range(jobs):
        batches = [cases[job::jobs][n::rounds] for n in range(rounds)]
        context.Process(target=work, args=(batches, options, *shared), daemon=True).start()
    for _ in tqdm(range(jobs * rounds), disable=None):
        if (batch := results.get()) is None:
            sys.exit("a process has failed")
        yield from batch


def report(heading, times, worst):
    ratios = [ours / theirs for ours, theirs, _ in times]
    mean, over = statistics.geometric_mean(ratios), sum(ratio > 3 for ratio in ratios)
    print(f"\n{heading}: {mean:.2f} times the peer's time in the geometric mean, and {over} of {len(times)} over 3")
    for ours, theirs, shown in sorted(times, key=lambda x: x[1] / x[0])[:worst]:
        print(f"{ours / theirs:8.1f} {ours * 1e6:10.0f} µs {theirs * 1e6:9.0f} µs  {shown[:130]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(ROWS))
    parser.add_argument("--devices", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes that build kernels at once")
    parser.add_argument("--sizes", default="small,large")
    parser.add_argument("--modes", default="eager,compiled")
    parser.add_argument("--worst", type=int, default=20)
    options = parser.parse_args()
    results, compared = defaultdict(list), set()
    for case, heading, *figures in timings(options):
        results[heading].append(figures)
        compared.add(case)
    for heading, times in results.items():
        report(heading, times, options.worst)
    for size in options.sizes.split(","):
        print(f"\nNot compared at the {size} size:", *(name for name in options.names if (name, size) not in compared))


if __name__ == "__main__":
    main()
