"""What cannot be replayed is refused, with the user's line and a remedy."""

import collections
import functools
import inspect
import itertools
import os
import random
import time
import types

import numpy as np
import pytest

import autodiff as ad
from tests.autodiff.compiler.twins import Job, batch

X = ad.arange(3.0)
LOSSES, RECENT, RNG = [], collections.deque(), np.random.default_rng(0)
TICKS, TENSORS = itertools.count(), itertools.cycle([X + 1, X + 2])

REFUSED = {
    "item": (lambda x: x.sum().item(), "read it outside"),
    "if": (lambda x: x if x.sum() > 0 else -x, "autodiff.where"),
    "numpy": (lambda x: x.numpy(), "read it outside"),
    "mask": (lambda x: x[x > 0], "where"),
    "nonzero": (lambda x: x.nonzero(), "where"),
    "append": (lambda x: LOSSES.append(x * 2), "append it outside"),
    "deque": (lambda x: RECENT.append(x * 2), "Return it"),
    "object": (lambda x: types.SimpleNamespace(value=x * 2), "Return it"),
    "random": (lambda x: x if random.random() < 2 else -x, "autodiff.rand"),
    "numpy.random": (lambda x: x if np.random.rand() < 2 else -x, "autodiff.rand"),
    "generator": (lambda x: x if RNG.random() < 2 else -x, "autodiff.rand"),
    "new generator": (lambda x: x + np.random.default_rng().random(), "as an argument"),
    "time": (lambda x: x if time.time() > 0 else -x, "as an argument"),
    "itertools": (lambda x: x + next(TICKS), "as an argument"),
    "returned": (lambda x: (x + 1, next(TICKS)), "as an argument"),
    "iterator": (lambda x: x + next(TENSORS), "as an argument"),
    "seed": (lambda x: ad.manual_seed(0), "before calling"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_by_the_second_call(name):
    function, remedy = REFUSED[name]
    step = ad.compile(function)
    with pytest.raises(ad.CaptureError, match=remedy) as refusal:
        step(X), step(X)
    assert str(refusal.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
    assert LOSSES == []


def test_a_counter_is_refused_even_while_it_changes_nothing():
    count = 0

    @ad.compile
    def step(x):
        nonlocal count
        count += 1
        return x * (count > 100)

    line = inspect.currentframe().f_lineno - 3
    with pytest.raises(ad.CaptureError, match=f"{line}: .* counts in count.* keep it in a tensor"):
        step(X), step(X)


def test_a_refused_call_changes_nothing():
    job = Job(ad.compile)
    mask = functools.lru_cache(lambda: ad.ones(2, 2).tril())

    @ad.compile
    def step(x, y):
        job.model.last = job.eager_step(x, y) * mask()
        job.model[0].bias.data = ad.zeros(4)
        return job.model.last.sum().item()

    before = [p.tolist() for p in job.model.parameters()]
    with pytest.raises(ad.CaptureError):
        step(*batch())
    assert [p.tolist() for p in job.model.parameters()] == before
    assert not hasattr(job.model, "last") and job.model[0].weight.grad is None
    assert mask().tolist() == [[1, 0], [1, 1]]


def test_counts_go_on_but_other_side_effects_happen_only_during_capture(capsys):
    calls, stats, log = 0, {"calls": 0}, []

    @ad.compile
    def step(x):
        nonlocal calls
        calls += 1
        stats["calls"] += 1
        log.append("called")
        print("called")
        return x + 1

    with pytest.warns(UserWarning, match=r"test_refusals.py:\d+: .* adds to log only while it is captured"):
        for _ in range(10):
            step(X)
    assert (calls, stats["calls"], len(log), capsys.readouterr().out.count("called")) == (10, 10, 2, 2)


def shrinks(x, queue=[3, 2, 1, 0]):  # noqa: B006
    return x * queue.pop()


def test_some_calls_are_right_only_eagerly():
    with pytest.warns(UserWarning, match="takes items out of"):
        step = ad.compile(shrinks)
        assert [step(X)[1].item() for _ in range(4)] == [0, 1, 2, 3]
    with pytest.warns(UserWarning, match="changes a list"):
        ad.compile(lambda x, out: out.append(x * 2))(X, out := [])
    assert out[0].tolist() == [0, 2, 4]
    with ad.enable_grad(), pytest.warns(UserWarning, match="switched on or off"):
        ad.compile(lambda: ad.set_grad_enabled(False) and None)()
        assert not ad.is_grad_enabled()


def test_check_mode_finds_what_no_guard_sees(monkeypatch, captures):
    monkeypatch.setenv("SOME_WEIGHT", "1")
    monkeypatch.setenv("AUTODIFF_COMPILE", "check")
    step = ad.compile(lambda x: x * int(os.environ["SOME_WEIGHT"]))
    assert [step(X)[1].item() for _ in range(5)] == [1] * len(captures)
    monkeypatch.setenv("SOME_WEIGHT", "2")
    with pytest.raises(ad.CaptureError, match="did something else"):
        step(X)


def test_off_mode_runs_eagerly(monkeypatch):
    monkeypatch.setenv("AUTODIFF_COMPILE", "off")
    step = ad.compile(lambda x: x.sum().item())
    assert step(X) == 3
    monkeypatch.setenv("AUTODIFF_COMPILE", "of")
    with pytest.raises(ad.ArgumentError, match="'off'"):
        step(X)


def test_compile_checks_its_own_arguments():
    assert ad.compile(mode="max-autotune")(lambda x: x + 1)(X).tolist() == [1, 2, 3]
    assert ad.compile(abs, disable=True) is abs
    for call in (lambda: ad.compile(3), lambda: ad.compile(abs, fast=True)):
        with pytest.raises(ad.ArgumentError):
            call()


def test_an_optimizer_that_is_made_inside():
    @ad.compile
    def descend(x):
        z = x.clone().requires_grad_()
        z.sum().backward()
        ad.optim.SGD([z], lr=0.1).step()
        return z.detach()

    with pytest.raises(ad.CaptureError, match="If an optimizer holds it"):
        descend(X), descend(X)
