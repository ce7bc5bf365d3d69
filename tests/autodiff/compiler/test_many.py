"""`many` gives the bits that a loop of calls gives, and replays groups of calls where it can."""

import re

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.optim import lr_scheduler
from autodiff.testing import assert_close


def groups_replayed(step):
    found = re.search(r"in many: (\d+) replayed", step.explain())
    return int(found[1]) if found else 0


def job(device="cpu", schedule=None, report=None, members=0):
    ad.manual_seed(0)
    made = [nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)) for _ in range(2)]
    model = (nn.Ensemble(made) if members else made[0]).to(device)
    optimizer = ad.optim.Adam(model.parameters(), [0.01, 0.02] if members else 0.01)

    @ad.compile
    def step(batch, scale):
        optimizer.zero_grad()
        loss = (model(batch["x"]) - batch["y"]).square().mean() * scale
        loss.backward()
        optimizer.step()
        return {"loss": loss, "extra": report and report(optimizer, loss)}

    batches = {"x": ad.randn(70, 5, 6, device=device), "y": ad.randn(70, 5, 3, device=device)}
    return model, step, batches, schedule and schedule(optimizer)


def check_against_a_loop(**options):
    model, step, batches, scheduler = job(**options)
    results = []
    for x, y in zip(*batches.values()):
        results.append(step({"x": x, "y": y}, 2.0))
        if scheduler:
            scheduler.step()
    stacked = {key: None if x is None else ad.stack([each[key] for each in results]) for key, x in results[0].items()}
    expected = stacked, model.state_dict(), ad.get_rng_state()
    model, step, batches, other = job(**options)
    assert_close(
        (step.many(batches, 2.0, scheduler=other), model.state_dict(), ad.get_rng_state()), expected, rtol=0, atol=0
    )
    assert not scheduler or other.get_last_lr() == scheduler.get_last_lr()
    return step


def test_a_training_step(device):
    assert groups_replayed(check_against_a_loop(device=device)) >= 2


@pytest.mark.parametrize("members", [0, 2])
def test_each_step_of_a_group_has_its_own_rate(members):
    step = check_against_a_loop(schedule=lambda x: lr_scheduler.CosineAnnealingLR(x, 80), members=members)
    assert groups_replayed(step) >= 2


def test_a_change_of_rate_inside_one_group_does_not_stay_for_the_next():
    weight = nn.Parameter(ad.zeros(()))
    optimizer = ad.optim.SGD([weight], 1.0)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [24], 0.5)

    @ad.compile
    def step(x):
        optimizer.zero_grad()
        (-weight * x).backward()
        optimizer.step()

    assert step.many(ad.ones(100), scheduler=scheduler) is None
    assert weight.item() == 24 + 76 / 2 and groups_replayed(step) >= 4


@pytest.mark.parametrize(
    "options",
    [
        {"report": lambda optimizer, loss: ad.tensor(loss.item())},
        {"schedule": lambda x: lr_scheduler.LambdaLR(x, lambda n: 1 / (1 + n))},
        {
            "schedule": lambda x: lr_scheduler.StepLR(x, 30),
            "report": lambda optimizer, loss: loss.detach() * optimizer.param_groups[0]["lr"],
        },
    ],
    ids=["reads a value", "the user's schedule", "reads the rate"],
)
def test_other_steps_go_one_at_a_time(options):
    assert groups_replayed(check_against_a_loop(**options)) == 0


def test_a_schedule_runs_out_at_the_step_where_it_would_have():
    _, step, batches, scheduler = job(schedule=lambda x: lr_scheduler.OneCycleLR(x, 0.01, 24))
    with pytest.raises(ValueError, match="more often than total_steps"):
        step.many(batches, 1.0, scheduler=scheduler)
    assert {kept["step"].item() for kept in scheduler.optimizer.state.values()} == {25}


@pytest.mark.parametrize("bad", [9, 40], ids=["captured", "replayed"])
def test_after_a_bad_index_the_schedule_is_where_the_weights_are(bad):
    weight, rows = nn.Parameter(ad.zeros(3)), ad.zeros(60, 1, dtype=ad.int64)
    optimizer = ad.optim.SGD([weight], 1.0)
    scheduler, rows[bad] = lr_scheduler.StepLR(optimizer, 1000), 7

    @ad.compile
    def step(row):
        optimizer.zero_grad()
        (-weight.index_select(0, row)).sum().backward()
        optimizer.step()

    with pytest.raises(IndexError):
        step.many(rows, scheduler=scheduler)
    assert bad - 16 < weight[0].item() == scheduler.last_epoch <= bad


def test_state_that_is_returned_and_arguments_that_are_written():
    total, scale = ad.zeros(()), [1.0]
    step = ad.compile(lambda x: total.add_(x.mul_(scale[0])))
    assert step.many(ad.ones(40)).tolist() == list(range(1, 41))
    scale[0], xs = 2.0, ad.ones(40)
    assert step.many(xs).tolist() == list(range(42, 122, 2)) and xs.tolist() == [2] * 40 and groups_replayed(step)


def test_modules_and_methods_have_it_and_gradients_pass():
    layer, xs = nn.Linear(3, 2), ad.randn(20, 3)
    assert_close(ad.autograd.grad(ad.compile(layer).many(xs).sum(), layer.bias)[0], ad.full((2,), 20.0))

    class Doubler:
        @ad.compile
        def twice(self, x):
            return x * 2

    assert_close(Doubler().twice.many(xs), xs * 2)


@pytest.mark.parametrize("args", [(), (ad.ones(()),), (ad.ones(0),), (ad.ones(2), ad.ones(3)), (np.ones(2),)])
def test_arguments_that_are_not_stacked_are_refused(args):
    with pytest.raises(ad.AutodiffError, match="many: "):
        ad.compile(lambda *args: None).many(*args)


def test_a_container_without_tensors_is_shared_by_the_calls():
    @ad.compile
    def step(batch, log):
        batch["counts"]["calls"] += 1
        log.append(batch["x"].sum())

    counts, log = {"calls": 0}, []
    step.many({"x": ad.ones(20, 3), "counts": counts}, log)
    assert counts == {"calls": 20} and [x.item() for x in log] == [3] * 20


def test_a_schedule_whose_groups_another_optimizer_steps():
    p = ad.nn.Parameter(ad.zeros(1))
    scheduled, stepped = ad.optim.SGD([p], lr=1.0), ad.optim.SGD([p], lr=1.0)
    stepped.param_groups = scheduled.param_groups
    schedule = ad.optim.lr_scheduler.ExponentialLR(scheduled, 0.99)

    @ad.compile
    def step(x):
        stepped.zero_grad()
        (p * x).sum().backward()
        stepped.step()

    step.many(ad.ones(100, 1), scheduler=schedule)
    assert p.item() == pytest.approx(-(1 - 0.99**100) / 0.01, rel=1e-5)
