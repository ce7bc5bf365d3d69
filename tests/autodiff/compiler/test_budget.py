"""Compiling never stalls a program, and neither guards nor specialisations grow without bound."""

import gc
import math
import sys
import time
import weakref

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.compiler import budget, function
from autodiff.nn import functional as F
from dispatch.plan import binding
from tests.autodiff.compiler.twins import (
    Job,
    assert_close,
    assert_lazy,
    assert_replayed,
    batch,
    compare,
    snapshot,
)

X = ad.arange(3.0)
COLLECTIONS = {}


@pytest.mark.filterwarnings("error")
def test_a_growing_context_is_lazy(captures):
    step = ad.compile(lambda x: x.sum())
    assert [step(ad.ones(n)).item() for n in range(50)] == list(range(50))
    assert len(captures) == budget.FREE_UNPROVEN
    assert_lazy(step, r"float32\[2\] became float32\[49\]")


def test_a_variable_that_keeps_changing_is_named():
    step = ad.compile(lambda x: x * position)
    for position in range(10):
        assert step(X)[1].item() == position
    assert_lazy(step, "position changes")


def test_the_collectors_callbacks_are_not_taken_for_the_function(captures):
    step = ad.compile(lambda x: [[] for _ in range(5000)] and x + 1)
    gc.callbacks.append(callback := lambda phase, info: COLLECTIONS.update(last=object()))
    try:
        for _ in range(4):
            step(X)
            gc.collect(0)
    finally:
        gc.callbacks.remove(callback)
    assert len(captures) == 1 and gc.isenabled()
    assert_replayed(step)


def test_a_call_that_recurs_is_replayed_in_the_end(monkeypatch):
    monkeypatch.setattr(budget, "_SHARE_EARNED", 10.0)  # a hundredth of the usual wait
    step, x = ad.compile(lambda x: x.exp().sum()), ad.ones(1 << 18)
    for n in range(1, 8):
        step(x[n:])
    step(x)
    assert_lazy(step)
    assert any(step(x) is not None and " is replayed: " in step.explain() for _ in range(2000))


def test_35_lengths_build_a_bounded_number_of_plans(device, plans):
    def losses(compile, device):
        ad.manual_seed(0)
        job = Job(compile, device=device)
        lengths = np.random.default_rng(0).permutation(200) % 35 + 2
        return snapshot([job.step(*batch(int(rows), n, device)) for n, rows in enumerate(lengths)])

    assert_close(losses(ad.compile, device), losses(lambda f: f, "cpu"))
    assert 0 < len(plans) <= budget.FREE_BUILDS + budget.FREE_LAZY_PLANS


def test_64_models_of_one_architecture_are_planned_once(device, plans):
    step, data = ad.compile(Job.eager_step), batch(device=device)

    def trained(step, device, data):
        ad.manual_seed(0)
        jobs = [Job(lambda f: f, optimizer=ad.optim.SGD, device=device) for _ in range(64)]
        return snapshot([[step(job, *data) for job in jobs] for _ in range(4)] + [job.state() for job in jobs])

    assert_close(trained(step, device, data), trained(Job.eager_step, "cpu", batch()))
    assert len(plans) == 1
    assert "192 replayed, 0 lazy, 64 captured" in step.explain()


def test_specialisations_share_their_scratch(device, monkeypatch):
    taken, take = [], binding.Scratch.take
    monkeypatch.setattr(binding.Scratch, "take", lambda *args: taken.append(take(*args)) or taken[-1])
    w = ad.eye(16).to(device)
    step = ad.compile(lambda x: (((x @ w) * 2 @ w) * 2 @ w).sum())
    for rows in (64, 48, 32) * 3:
        assert step(ad.ones(rows, 16).to(device)).item() == rows * 64
        assert_replayed(step)
    largest, *others = [set(slots.values()) for slots in taken if slots]
    assert len(others) == 2 and all(scratch <= largest for scratch in others)


ARITHMETIC = {
    "operators": lambda x, v: (v * x + v) / (1 - v) - (-v) ** 2 + v**x,
    "alpha": lambda x, v: ad.add(x, x, alpha=v).mul_(v).addcmul_(x, x, value=v),
    "where": lambda x, v: ad.where(x > v, v, x),
    "limits": lambda x, v: x.clamp(max=v) + x**v,
    "half": lambda x, v: x.half() * v,
    "integers": lambda x, v: x.long() * v,
    "branch": lambda x, v: x * v if v > 0 else x,
    "returned": lambda x, v: (x * v, v / 2),
}


@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize("passed", [True, False])
def test_a_changing_float_makes_it_lazy(name, passed, captures):
    def program(compile):
        step = compile(ARITHMETIC[name] if passed else lambda x, _: ARITHMETIC[name](x, v))
        for n in range(1, 30):
            v = n / 41
            yield step(X, v if passed else None)
        assert_lazy(step)

    compare(program)
    assert len(captures) <= budget.FREE_TRIES


def test_a_changing_argument_that_leaves_the_graph_alone_is_not_captured_for_ever(captures):
    step = ad.compile(lambda x, n: x * 2 if n >= 0 else x)
    assert [step(X, n)[1].item() for n in range(600)] == [2] * 600
    assert len(captures) <= function.MOST_KEPT, step.explain()


OTHER_USES = {
    "math": lambda x, v: x * math.cos(v) * math.trunc(v * 9),
    "numpy": lambda x, v: x * float(np.sqrt(v)),
    "branch": lambda x, v: x * v if v > 0.3 else -x,
    "size": lambda x, v: ad.ones(int(v * 10)),
    "full": lambda x, v: ad.full((2,), v) + ad.tensor([v, 1.0]),
    "lerp": lambda x, v: x.lerp(x * 2, v),
    "dropout": lambda x, v: F.dropout(x, v),
    "text": lambda x, v: f"{v:.2f}",
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_a_changing_float_is_right_in_any_other_use(name):
    def program(compile):
        step = compile(OTHER_USES[name])
        for v in (0.1, 0.2, 0.2, 0.2, 0.4, 0.4, 0.1, 0.5):
            yield step(X, v)

    compare(program)


def test_a_float_that_starts_to_vary_does_not_unsettle_another_shape():
    step = ad.compile(lambda x, v: (x * v).sum())
    calls = [(2, 0.5), (3, 0.25), (2, 0.5), (2, 0.25)]
    assert [step(ad.ones(n), v).item() for n, v in calls] == [n * v for n, v in calls]


def test_specialisations_are_bounded(monkeypatch):
    monkeypatch.setattr(function, "MOST_KEPT", 20)
    monkeypatch.setattr(budget.Budget, "allows", lambda self, signature: True)
    step, alive = ad.compile(lambda layer: layer(X).detach()), weakref.WeakSet()
    for n in range(1, 3 * function.MOST_KEPT):
        alive.add((layer := nn.Linear(3, n)).weight.storage)
        step(layer)
    gc.collect()
    assert len(alive) == function.MOST_KEPT


def test_the_memory_that_a_model_has_left_is_let_go():
    layer = nn.Linear(3, 1)
    step, old = ad.compile(lambda x: layer(x).detach()), weakref.ref(layer.weight.storage)
    step(X)
    assert_replayed(step)
    layer.double()
    step(X.double())
    gc.collect()
    assert old() is None


def test_a_long_compile_says_so(monkeypatch, capsys):
    bind = binding.bind
    ad.compile(lambda x: x + 1)(X)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("dispatch.plan.replay.PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(binding, "bind", lambda *args: time.sleep(0.3) or bind(*args))
    ad.compile(lambda x: x + 1)(X)
    assert "compiling 2 operations" in capsys.readouterr().err


def python_calls(layers):
    """How many functions in Python, and how many in C, one replay calls, with the plan itself left out."""
    job = Job(ad.compile, *(nn.Linear(4, 4) for _ in range(layers)))
    job.model.register_forward_hook(lambda module, inputs, output: output * 2)
    x, y = batch()
    for _ in range(5):
        job.step(x, y)
    assert_replayed(job.step)
    calls, inside = [], []

    def count(frame, event, argument):
        if frame.f_code.co_qualname == "PrimitiveReplay.__call__" and event in ("call", "return"):
            inside.append(None) if event == "call" else inside.pop()
        elif not inside and event in ("call", "c_call"):
            calls.append(event)

    sys.setprofile(count)
    job.step(x, y)
    sys.setprofile(None)
    return calls.count("call"), calls.count("c_call")


def test_only_the_guards_around_a_replay_grow_with_the_model():
    (python, builtin), (deep_python, deep_builtin) = python_calls(1), python_calls(30)
    assert python == deep_python and python + builtin < 120
    assert deep_builtin - builtin <= 8 * 29  # each layer's guards take the lengths of its containers
