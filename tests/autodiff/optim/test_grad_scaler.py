"""Loss scaling. The path of the scale is compared with PyTorch's in `tests/torch_parity`."""

import copy
import math
import pickle

import numpy as np
import pytest

import autodiff as ad
from autodiff.base import trees
from dispatch import execute, settings
from tests.autodiff.compiler.twins import assert_lazy, assert_replayed
from tests.autodiff.lazy.helpers import forget_everything
from tests.autodiff.optim.test_optimizers import RECIPES, descend, start, values

FACTORS = [math.inf, 1, 1, math.nan, 1, 1, 1]  # of the loss, at each step


def scaled_step(params, optimizer, scaler):
    def step(factor):
        optimizer.zero_grad()
        scaler.scale((params[0] * params[0]).sum() + (params[1] * params[1]).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def run(name, wrap=lambda step: step, device="cpu"):
    """Takes the steps of `FACTORS`, which must end where the finite ones alone do."""
    params, optimizer = start(name, device)
    scaler = ad.GradScaler(init_scale=64.0, growth_interval=3)
    step = wrap(scaled_step(params, optimizer, scaler))
    for factor in FACTORS:
        step(ad.tensor(float(factor), device=device))
    expected, plain = start(name)
    descend(expected, plain, 5)
    np.testing.assert_allclose(values(params), values(expected), rtol=1e-5, atol=1e-6)
    assert scaler.get_scale() == 32
    return step


def bits(params, optimizer):
    return [x.detach().numpy().tobytes() for x in trees.tensors([params, optimizer.state_dict()["state"]])]


@pytest.mark.parametrize("name", [*RECIPES, "own"])
@pytest.mark.parametrize("dtype", [ad.float32, ad.bfloat16], ids=str)
def test_a_skipped_step_changes_no_bit(name, dtype):
    params, optimizer = start(name, dtype=dtype)
    step = scaled_step(params, optimizer, ad.GradScaler())
    step(1.0)
    before = bits(params, optimizer)
    step(math.inf)
    assert bits(params, optimizer) == before
    step(1.0)
    assert bits(params, optimizer) != before


@pytest.mark.parametrize("name", RECIPES)
def test_a_built_in_optimizer_is_replayed(name):
    assert "5 replayed, 0 lazy" in run(name, ad.compile).explain()


def test_it_is_replayed_on_each_device(device):
    assert_replayed(run("AdamW", ad.compile, device))


def test_an_own_optimizer_is_lazy():
    assert_lazy(run("own", ad.compile), "scaler's decision")


def test_lazy_mode_fuses_all_and_reads_nothing(monkeypatch):
    monkeypatch.setattr(settings, "compiles_always", True)
    forget_everything()
    params, optimizer = start("Adam")
    step = scaled_step(params, optimizer, ad.GradScaler())
    factors = [ad.tensor(float(factor)) for factor in FACTORS]
    with monkeypatch.context() as patch, ad.lazy():
        patch.setattr(execute, "_read", None)
        for factor in factors[:3]:
            step(factor)
        ad.lazy_report(reset=True)
        for factor in factors[3:]:
            step(factor)
        report = ad.lazy_report()
    assert (report.fused_share, report.plans_compiled, report.flushes.total()) == (1, 0, 4)
    expected, plain = start("Adam")
    descend(expected, plain, 5)
    np.testing.assert_allclose(values(params), values(expected), rtol=1e-5)


@pytest.mark.parametrize("where", ["subclass", "instance", "closure"])
def test_the_users_code_does_not_run_in_a_skipped_step(where):
    calls = []

    class Counted(ad.optim.SGD):
        def step(self):
            calls.append(super().step())

    p, scaler = ad.ones(1, requires_grad=True), ad.GradScaler()
    optimizer = (Counted if where == "subclass" else ad.optim.SGD)([p])
    if where == "instance":
        optimizer.step = lambda: calls.append(None)
    for factor in (1, math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(p * factor).backward()
        scaler.step(optimizer, *[lambda: calls.append(None)] * (where == "closure"))
        scaler.update()
    assert len(calls) == 2


def test_one_overflow_skips_the_parameters_on_every_device(device):
    params = [ad.ones(2, requires_grad=True), ad.ones(2, device=device, requires_grad=True)]
    optimizer, scaler = ad.optim.SGD(params, lr=0.25), ad.GradScaler()
    for factor in (math.inf, 1):
        optimizer.zero_grad()
        ad.autograd.backward(scaler.scale([params[0].sum(), params[1].sum() * factor]))
        scaler.step(optimizer)
        scaler.update()
    assert values(params).tolist() == [[0.75, 0.75]] * 2


def test_it_saves_a_gradient_that_float16_would_lose():
    p = ad.zeros(1, requires_grad=True)
    optimizer, scaler = ad.optim.SGD([p], lr=1), ad.GradScaler()
    scaler.scale(p.half().float().sum() * 2**-30).backward()
    scaler.step(optimizer)
    assert p.item() == -(2**-30)


def test_a_replay_follows_settings_schedules_and_loaded_state():
    params, optimizer = start("SGD")
    scaler, one = ad.GradScaler(init_scale=2.0, growth_interval=1), ad.tensor(1.0)
    step, schedule = ad.compile(scaled_step(params, optimizer, scaler)), ad.optim.lr_scheduler.StepLR(optimizer, 1)
    saved = scaler.state_dict()
    for _ in range(5):
        step(one)
        schedule.step()
    assert scaler.get_scale() == 64
    scaler.load_state_dict(saved)
    step(one)
    assert scaler.get_scale() == 4 and "4 replayed, 0 lazy" in step.explain()
    scaler.set_growth_factor(3.0)
    step(one)
    assert scaler.get_scale() == 12


def test_update_may_be_left_outside_a_compiled_step():
    p, scaler = ad.ones(1, requires_grad=True), ad.GradScaler(init_scale=64.0)
    optimizer = ad.optim.SGD([p], lr=1)
    step = ad.compile(lambda x: (optimizer.zero_grad(), scaler.scale(p * x).backward(), scaler.step(optimizer)))
    for factor in FACTORS:
        step(ad.tensor(float(factor)))
        scaler.update()
    assert (p.item(), scaler.get_scale()) == (-4, 16)


def test_nested_outputs():
    scaler, x = ad.GradScaler(init_scale=4.0), ad.tensor(1.0)
    assert trees.mapped(float, scaler.scale([x, (x, {"a": x})])) == [4, (4, {"a": 4})]
    assert [y.item() for y in scaler.scale(iter([x, x]))] == [4, 4]


def test_a_disabled_scaler_only_steps():
    params, optimizer = start("SGD")
    scaler = ad.GradScaler(enabled=False)
    scaler.load_state_dict(ad.GradScaler().state_dict())
    scaled_step(params, optimizer, scaler)(math.inf)
    assert (scaler.get_scale(), scaler.state_dict(), scaler.is_enabled()) == (1, {}, False)
    assert params[1].isinf().all() and params[0].grad.tolist() == [2, -4]


def test_the_empty_state_of_the_first_release_loads():
    scaler = ad.GradScaler(init_scale=8.0)
    scaler.load_state_dict({})
    assert scaler.get_scale() == 8


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_apart(duplicate):
    scaler = ad.GradScaler(init_scale=8.0)
    scaled_step(*start("SGD"), scaler)(math.inf)
    twin = duplicate(scaler)
    scaled_step(*start("SGD"), twin)(math.inf)
    assert (scaler.get_scale(), twin.get_scale()) == (4, 2)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda scaler: ad.GradScaler(init_scale=0), "init_scale"),
        (lambda scaler: scaler.set_growth_interval(0), "growth_interval"),
        (lambda scaler: scaler.scale("loss"), "got str"),
        (lambda scaler: scaler.scale(np.ones(2)), "got numpy.ndarray"),
        (lambda scaler: scaler.update(ad.ones(2)), "one number"),
        (lambda scaler: scaler.update(-1.0), "positive"),
        (lambda scaler: scaler.load_state_dict({"scale": 2.0}), "growth_factor"),
        (lambda scaler: scaler.load_state_dict(scaler.state_dict() | {"scale": 2, "backoff_factor": 3}), "backoff"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(misuse, message):
    scaler = ad.GradScaler()
    scaler.scale(ad.ones(1))
    with pytest.raises(ad.ArgumentError, match=message):
        misuse(scaler)
    assert scaler.state_dict() == ad.GradScaler().state_dict()
