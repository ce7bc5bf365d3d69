"""Compiling never stalls a program, and neither guards nor variants grow without bound."""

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
from autodiff.compiler.replaying import replays
from autodiff.nn import functional as F
from tests.autodiff.compiler.twins import Job, batch, compare

X = ad.arange(3.0)
COLLECTIONS = {}


def test_a_growing_context_runs_eagerly_with_one_warning(captures):
    step = ad.compile(lambda x: x.sum())
    with pytest.warns(UserWarning, match=r"float32\[3\] on cpu became a float32\[4\]") as caught:
        assert [step(ad.ones(n)).item() for n in range(50)] == list(range(50))
    assert (len(caught), caught[0].filename, len(captures)) == (1, __file__, budget.FREE_UNPROVEN)


def test_the_warning_names_a_variable_that_keeps_changing():
    step = ad.compile(lambda x: x * position)
    with pytest.warns(UserWarning, match="position changed"):
        for position in range(10):
            assert step(X)[1].item() == position


def test_the_collectors_callbacks_are_not_taken_for_the_function(captures):
    step = ad.compile(lambda x: [[] for _ in range(5000)] and x + 1)
    gc.callbacks.append(callback := lambda phase, info: COLLECTIONS.update(last=object()))
    try:
        for _ in range(4):
            step(X)
            gc.collect(0)
    finally:
        gc.callbacks.remove(callback)
    assert len(captures) == 2 and gc.isenabled()


def test_a_call_that_recurs_is_compiled_in_the_end():
    step = ad.compile(lambda x: (x + 1).kind)
    with pytest.warns(UserWarning, match="running eagerly"):
        assert [step(ad.ones(n)) for n in range(8)][-1] == "cpu"
    assert any(step(ad.ones(20)) == "capture" for _ in range(200_000))


def test_slow_compiles_are_not_repeated_for_varying_lengths(monkeypatch):
    builds, bind = [], replays.bind
    monkeypatch.setattr(replays, "bind", lambda *args: builds.append(time.sleep(0.03)) or bind(*args))
    step = ad.compile(lambda x: x + 1)
    with pytest.warns(UserWarning, match="running eagerly"):
        for n in np.random.default_rng(0).integers(1, 30, 300):
            step(ad.ones(int(n)))
    assert len(builds) <= budget.FREE_BUILDS + 1


ARITHMETIC = {
    "operators": lambda x, v: (v * x + v) / (1 - v) - (-v) ** 2 + v**x,
    "alpha": lambda x, v: ad.add(x, x, alpha=v).mul_(v).addcmul_(x, x, value=v),
    "where": lambda x, v: ad.where(x > v, v, x),
    "limits": lambda x, v: x.clamp(max=v) + x**v,
    "half": lambda x, v: x.half() * v,
    "integers": lambda x, v: x.long() * v,
    "branch": lambda x, v: x * v if v > 0 else x,
    "returned": lambda x, v: (x, v / 2),
}


@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize("passed", [True, False])
def test_a_changing_float_becomes_an_input(name, passed, captures):
    def program(compile):
        step = compile(ARITHMETIC[name] if passed else lambda x, _: ARITHMETIC[name](x, v))
        for n in range(1, 30):
            v = n / 41
            yield step(X, v if passed else None)

    compare(program)
    assert len(captures) == 3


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


@pytest.mark.filterwarnings("ignore:.*running eagerly")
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


def test_variants_are_bounded(monkeypatch):
    monkeypatch.setattr(budget.Budget, "allows", lambda self, signature: True)
    step, alive = ad.compile(lambda layer: layer(X)), weakref.WeakSet()
    for n in range(1, 3 * function.MOST_VARIANTS):
        alive.add((layer := nn.Linear(3, n)).weight.storage)
        step(layer)
    gc.collect()
    assert len(alive) == function.MOST_VARIANTS


def test_the_memory_that_a_model_has_left_is_let_go():
    layer = nn.Linear(3, 1)
    step, old = ad.compile(lambda x: layer(x)), weakref.ref(layer.weight.storage)
    step(X)
    layer.double()
    step(X.double())
    gc.collect()
    assert old() is None


def test_a_long_compile_says_so(monkeypatch, capsys):
    bind = replays.bind
    ad.compile(lambda x: x + 1)(X)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("dispatch.plan.replay.PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(replays, "bind", lambda *args: time.sleep(0.3) or bind(*args))
    ad.compile(lambda x: x + 1)(X)
    assert "compiling 2 operations" in capsys.readouterr().err


def python_calls(layers):
    """How many functions one replay calls, with the plan itself left out."""
    job = Job(ad.compile, *(nn.Linear(4, 4) for _ in range(layers)))
    job.model.register_forward_hook(lambda module, inputs, output: setattr(module, "last", output.detach()))
    x, y = batch()
    for _ in range(5):
        job.step(x, y)
    calls, inside = [], []

    def count(frame, event, argument):
        if frame.f_code.co_qualname == "PrimitiveReplay.__call__" and event in ("call", "return"):
            inside.append(None) if event == "call" else inside.pop()
        elif not inside and event in ("call", "c_call"):
            calls.append(None)

    sys.setprofile(count)
    job.step(x, y)
    sys.setprofile(None)
    return len(calls)


def test_the_work_around_a_replay_does_not_grow_with_the_model():
    assert python_calls(1) == python_calls(30) < 120
