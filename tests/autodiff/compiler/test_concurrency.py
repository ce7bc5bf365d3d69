"""Threads and forked children."""

import os
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import autodiff as ad
from tests.autodiff.compiler.twins import Job, assert_replayed, batch
from tests.processes import finish, start
from tests.profiles import thorough

X = ad.arange(3.0)


@pytest.fixture
def in_threads():
    """`map` on eight threads that take short turns."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(8) as pool:
        yield lambda work, items: list(pool.map(work, items))
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("how", ["eager", "a step each", "one step"])
def test_eight_threads_get_the_results_of_a_serial_run(device, how, in_threads):
    if how == "eager" and device.type == "opencl" and not thorough(device):
        pytest.skip("builds every eager kernel of a step; set AUTODIFF_TEST_PROFILE=long")

    def results(run):
        ad.manual_seed(0)
        jobs = [Job(ad.compile if how == "a step each" else lambda f: f, device=device) for _ in range(8)]
        step = ad.compile(Job.eager_step) if how == "one step" else lambda job, x, y: job.step(x, y)

        def train(job):
            losses = [step(job, *batch(seed=n, device=device)) for n in range(12)]
            return [x.tolist() for x in (*losses, *job.model.parameters())]

        return list(run(train, jobs))

    assert results(in_threads) == results(map)


def test_each_threads_generator_gives_its_own_stream(in_threads):
    noise = ad.compile(lambda generator: ad.rand(3, generator=generator))

    def draws(seed, draw=noise):
        generator = ad.Generator().manual_seed(seed)
        return [draw(generator).tolist() for _ in range(5)]

    assert in_threads(draws, range(8)) == [draws(seed, noise.__wrapped__) for seed in range(8)]
    assert_replayed(noise)


def test_threads_share_one_specialisation(device, in_threads, captures):
    step = ad.compile(lambda x, by: (x * by).softmax(0) + by)
    inputs = [((X + n).to(device), ad.tensor(n / 7).to(device)) for n in range(200)]
    assert in_threads(lambda pair: step(*pair).tolist(), inputs) == [step(*pair).tolist() for pair in inputs]
    assert_replayed(step)
    assert len(captures) == 1


def test_threads_share_a_lazy_function(device, in_threads):
    step = ad.compile(lambda x, by: x * by + by)
    inputs = [((X + n).to(device), n / 8) for n in range(200)]  # exact, however they are fused
    assert in_threads(lambda pair: step(*pair).tolist(), inputs) == [(x * by + by).tolist() for x, by in inputs]


def test_one_threads_fault_is_not_anothers(device):
    pick, table = ad.compile(lambda table, index: table[index]), X.to(device)
    with ThreadPoolExecutor(1) as other:
        bad = other.submit(pick, table, ad.tensor([7], device=device))
        bad.exception()
        assert pick(table, ad.tensor([2], device=device)).tolist() == [2]
        assert isinstance(other.submit(lambda: bad.result().tolist()).exception(), IndexError)


def test_a_thread_that_it_starts_runs_at_every_call():
    shared = types.SimpleNamespace(loaded=0, weight=2)

    def load():
        shared.loaded = shared.loaded + 1

    @ad.compile
    def step(x):
        (thread := threading.Thread(target=load)).start()
        thread.join()
        return x * shared.weight

    step(X), step(X)
    shared.loaded += 10
    step(X)
    assert shared.loaded == 13


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child(device):
    code = f"""
import os, signal, threading, autodiff as ad
ad.set_num_threads(2)
big, there = ad.ones(256, 256), ad.ones(3).to("{device}")
step, other = ad.compile(lambda x: (x @ x).sum()), ad.compile(lambda x: x + x)
step(big), step(big), other(there)
held, done = threading.Event(), threading.Event()

def stay_in_a_call():
    with step._mutex.lock:
        held.set(), done.wait()

threading.Thread(target=stay_in_a_call).start()
held.wait()
if (child := os.fork()) == 0:
    signal.alarm(60)
    print(step(big).item(), ad.compile(lambda x: x.sum() * 2)(big).item())
    for work in (there.tolist, lambda: there + 1, lambda: other(there), lambda: ad.ones(1).to("{device}")):
        try:
            print(work() is not None, flush=True)
        except ad.DeviceError as error:
            print("fork" in str(error) and "spawn" in str(error) and "refused", flush=True)
    os._exit(0)
done.set()
print(os.waitpid(child, 0)[1], step(big).item(), other(there).sum().item())
"""
    answers = ["True" if device.type == "cpu" else "refused"] * 4
    assert finish(start(code))[0].splitlines() == ["16777216.0 131072.0", *answers, "0 16777216.0 6.0"]


def test_a_backend_that_runs_code_which_the_step_can_reach(device):
    """An enum leads the guards to `enum.py`. Building the kernel for Adam's first count runs that too, under a lock."""
    code = """
import re, autodiff as ad
from backends.building import KernelLibrary
from tests.autodiff.compiler.twins import Job, batch

def add(self, *arguments, original=KernelLibrary._add):
    re.RegexFlag(2)
    original(self, *arguments)

KernelLibrary._add = add
job, data = Job(lambda f: f, optimizer=ad.optim.Adam, device="{device}"), batch(device="{device}")
kind = data[0].device.type
step = ad.compile(lambda x, y: job.step(x, y) if kind == "{device}" else None)
for _ in range(4):
    step(*data)
print("is replayed" in step.explain())
"""
    assert finish(start(code.format(device=device.type)))[0] == "True\n"
