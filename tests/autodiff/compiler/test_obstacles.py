"""What cannot be replayed is lazy, and has the results and the side effects of eager mode."""

import collections
import functools
import itertools
import os
import random
import time
import types

import numpy as np
import pytest

import autodiff as ad
from autodiff.compiler import budget
from tests.autodiff.compiler.twins import Job, as_eager, assert_lazy, batch

X = ad.arange(3.0)
CALLS = budget.FREE_TRIES + 4  # past those that may be captured

NEED_VALUES = {
    "item": (lambda x: x.sum().item(), "read it outside"),
    "if": (lambda x: x if x.sum() > 0 else -x, "autodiff.where"),
    "numpy": (lambda x: (x * 2).numpy(), "read it outside"),
    "mask": (lambda x: x[x > 0], "where"),
    "nonzero": (lambda x: x.nonzero(), "where"),
}


@pytest.mark.parametrize("name", NEED_VALUES)
@as_eager
def test_a_call_that_needs_a_value(compile, name):
    function, remedy = NEED_VALUES[name]
    step = compile(function)
    for n in range(CALLS):
        yield step(X + 3 - n)
    assert_lazy(step, f"test_obstacles.py:{function.__code__.co_firstlineno}: .*{remedy}")


@pytest.mark.parametrize("name", NEED_VALUES)
def test_a_call_that_needs_a_value_has_no_plan(name):
    function, remedy = NEED_VALUES[name]
    for ask in (ad.compile(function).plan, functools.partial(ad.capture, function)):
        with pytest.raises(ad.CaptureError, match=remedy) as refusal:
            ask(X)
        assert str(refusal.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")


STATEFUL = {
    "append": lambda x, s: s.losses.append(x * 2),
    "deque": lambda x, s: s.recent.append(x * 2),
    "object": lambda x, s: types.SimpleNamespace(value=x * 2),
    "random": lambda x, s: x * random.random(),
    "numpy.random": lambda x, s: x * np.random.rand(),
    "generator": lambda x, s: x * s.rng.random(),
    "itertools": lambda x, s: x + next(s.ticks),
    "returned": lambda x, s: (x + 1, next(s.ticks)),
    "iterator": lambda x, s: x + next(s.tensors),
    "seed": lambda x, s: x + ad.rand(3, generator=ad.manual_seed(3)),
}


class State:
    def __init__(self):
        self.losses, self.recent, self.rng = [], collections.deque(maxlen=2), np.random.default_rng(0)
        self.ticks, self.tensors = itertools.count(), itertools.cycle([X + 1, X + 2])


@pytest.mark.parametrize("name", STATEFUL)
@as_eager
def test_a_call_that_changes_something_in_python(compile, name):
    random.seed(0), np.random.seed(0)
    step, state = compile(STATEFUL[name]), State()
    for n in range(CALLS):
        result = step(X + n, state)
        yield vars(result) if name == "object" else result, state.losses, list(state.recent), ad.rand(1)
    assert_lazy(step)


@pytest.mark.parametrize("read", [time.perf_counter_ns, lambda: np.random.default_rng().integers(1 << 62)])
def test_a_clock_and_fresh_entropy_are_read_at_every_call(read):
    step = ad.compile(lambda x: x + int(read()))
    assert len({step(ad.zeros((), dtype=ad.int64)).item() for _ in range(CALLS)}) == CALLS
    assert_lazy(step)


@as_eager
def test_a_counter_that_changes_nothing_for_a_long_time(compile):
    count = 0

    @compile
    def step(x):
        nonlocal count
        count += 1
        return x * (count > 100)

    for _ in range(103):
        yield step(X), count
    assert_lazy(step, "count")


@pytest.mark.parametrize("raises", [False, True])
@as_eager
def test_a_call_that_stops_half_way_has_done_the_first_half_once(compile, raises):
    job = Job(compile)

    @compile
    def step(x, y):
        job.model.last = job.eager_step(x, y).detach()
        if raises:
            raise KeyError("the user's")
        return job.model.last.item() > 0, job.eager_step(x, y)

    for n in range(3):
        try:
            yield step(*batch(seed=n))
        except KeyError as error:
            yield error.args
        yield job.state(), job.model.last


def test_a_refused_plan_changes_nothing():
    job = Job(ad.compile)
    mask = functools.lru_cache(lambda: ad.ones(2, 2).tril())

    @ad.compile
    def step(x, y):
        job.model.last = job.eager_step(x, y) * mask()
        job.model[0].bias.data = ad.zeros(4)
        return job.model.last.sum().item()

    before = [p.tolist() for p in job.model.parameters()]
    with pytest.raises(ad.CaptureError):
        step.plan(*batch())
    assert [p.tolist() for p in job.model.parameters()] == before
    assert not hasattr(job.model, "last") and job.model[0].weight.grad is None
    assert mask().tolist() == [[1, 0], [1, 1]]


def test_side_effects_happen_once_at_every_call():
    calls, stats, log = 0, {"calls": 0}, []

    @ad.compile
    def step(x):
        nonlocal calls
        calls += 1
        stats["calls"] += 1
        log.append("called")
        return x + 1

    for _ in range(CALLS):
        step(X)
    assert calls == stats["calls"] == len(log) == CALLS


def test_print_prints_at_every_call(capsys):
    step = ad.compile(lambda x: print("called", x * 2))
    for n in range(CALLS):
        step(X + n)
    assert capsys.readouterr().out == "".join(f"called {(X + n) * 2}\n" for n in range(CALLS))
    assert_lazy(step, "print")


def test_a_default_an_argument_and_the_grad_mode_may_be_changed():
    def shrinks(x, queue=[3, 2, 1, 0]):  # noqa: B006
        return x * queue.pop()

    step = ad.compile(shrinks)
    assert [step(X)[1].item() for _ in range(4)] == [0, 1, 2, 3]
    append, switch = (
        ad.compile(lambda x, out: out.append(x * 2)),
        ad.compile(lambda: ad.set_grad_enabled(False) and None),
    )
    for _ in range(4):
        append(X, out := [])
        assert out[0].tolist() == [0, 2, 4]
        with ad.enable_grad():
            switch()
            assert not ad.is_grad_enabled()


def test_the_environment_is_read_at_every_call(monkeypatch):
    step = ad.compile(lambda x: x * int(os.environ["SOME_WEIGHT"]))
    for weight in (1, 1, 1, 1, 2):
        monkeypatch.setenv("SOME_WEIGHT", str(weight))
        assert step(X)[1].item() == weight


def test_check_mode_captures_every_call(monkeypatch, captures):
    monkeypatch.setenv("AUTODIFF_COMPILE", "check")
    step = ad.compile(lambda x: x * 2)
    assert [step(X + n)[0].item() for n in range(CALLS)] == [2 * n for n in range(CALLS)]
    assert len(captures) == CALLS


def test_off_mode_runs_eagerly(monkeypatch):
    monkeypatch.setenv("AUTODIFF_COMPILE", "off")
    step = ad.compile(lambda x: (x.sum().item(), ad.compiler.is_compiling()))
    assert step(X) == (3, False)
    monkeypatch.setenv("AUTODIFF_COMPILE", "of")
    with pytest.raises(ad.ArgumentError, match="'off'"):
        step(X)


def test_compile_checks_its_own_arguments():
    assert ad.compile(mode="max-autotune")(lambda x: x + 1)(X).tolist() == [1, 2, 3]
    assert ad.compile(abs, disable=True) is abs
    for call in (lambda: ad.compile(3), lambda: ad.compile(abs, fast=True)):
        with pytest.raises(ad.ArgumentError):
            call()


@pytest.mark.parametrize("optimizer", [ad.optim.SGD, ad.optim.Adam])
@as_eager
def test_an_optimizer_that_is_made_inside(compile, optimizer):
    @compile
    def descend(x):
        z = x.clone().requires_grad_()
        z.square().sum().backward()
        optimizer([z], lr=0.1).step()
        return z.detach()

    for n in range(4):
        yield descend(X - n)
