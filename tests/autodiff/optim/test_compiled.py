"""A compiled step follows every change to its optimizer, as an eager one does."""

import copy
import re

import numpy as np
import pytest

import autodiff as ad
from autodiff.optim import lr_scheduler
from tests.autodiff.compiler.twins import as_eager, assert_lazy, assert_replayed, settle
from tests.autodiff.optim.test_optimizers import RECIPES, descend, start, values

SETTLED = re.compile("[34] replayed, 0 lazy, [12] captured")  # a first call may only make the optimizer's state


def run(name, compiled, between, device="cpu", steps=5):
    """The parameters after each step, and the step."""
    params, optimizer = start(name, device)
    change = between(optimizer)
    step = ad.compile(lambda: descend(params, optimizer), disable=not compiled)
    path = []
    for count in range(steps):
        step()
        if count == 2 and (name, between) != ("own", one_cycle):  # an own optimizer's Python reads the changing rate
            assert_replayed(step)
        change(count)
        path.append(values(params))
    return path, step


def assert_as_eager(name, between, device="cpu"):
    path, step = run(name, True, between, device)
    np.testing.assert_allclose(path, run(name, False, between)[0], rtol=1e-5, atol=1e-6)
    return step.explain()


def one_cycle(optimizer):
    schedule = lr_scheduler.OneCycleLR(
        optimizer, 0.1, 8, cycle_momentum=bool({"betas", "momentum"} & {*optimizer.defaults})
    )
    return lambda count: schedule.step()


@pytest.mark.parametrize("name", RECIPES)
def test_one_capture_serves_a_whole_schedule(name):
    assert SETTLED.search(assert_as_eager(name, one_cycle))


def test_a_schedule_on_each_device(device):
    assert SETTLED.search(assert_as_eager("AdamW", one_cycle, device))


def test_an_own_optimizer_follows_its_settings():
    assert_as_eager("own", one_cycle)


def reload_an_earlier_state(optimizer):
    saved = []

    def change(count):
        saved.append(copy.deepcopy(optimizer.state_dict()))
        if count == 2:
            optimizer.load_state_dict(saved[0])

    return change


def at_the_third_step(action):
    return lambda optimizer: lambda count: count == 2 and action(optimizer)


CHANGES = {
    "load": reload_an_earlier_state,
    "decay": at_the_third_step(lambda optimizer: optimizer.param_groups[0].update(weight_decay=0.5)),
    "clear": at_the_third_step(lambda optimizer: optimizer.state.clear()),
    "eager": at_the_third_step(lambda optimizer: descend(optimizer.param_groups[0]["params"][:1], optimizer)),
}


@pytest.mark.parametrize("name", ["SGD", "Adam", "own"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_the_next_call(name, change):
    assert_as_eager(name, CHANGES[change])


def stepping_a_schedule(params, optimizer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5).step


def setting_the_rate(params, optimizer):
    def halve():
        optimizer.param_groups[0]["lr"] /= 2

    return halve


def searching_a_line(params, optimizer):
    def closure():
        search.zero_grad()
        (loss := sum((p**4).sum() for p in params)).backward()
        return loss

    search = ad.optim.LBFGS(params, lr=0.1, max_iter=2)
    return lambda: search.step(closure)


@pytest.mark.parametrize("work", [stepping_a_schedule, setting_the_rate, searching_a_line])
@as_eager
def test_work_on_the_host_happens_at_every_call(compile, work):
    params, optimizer = start("SGD")
    action = work(params, optimizer)
    step = compile(lambda: (descend(params, optimizer), action())[0])
    for _ in range(12):
        yield step(), params, optimizer.param_groups[0]["lr"]
    assert_lazy(step)


@pytest.mark.parametrize(("work", "message"), [(stepping_a_schedule, "StepLR.step"), (searching_a_line, "LBFGS.step")])
def test_work_on_the_host_has_no_plan(work, message):
    with pytest.raises(ad.CaptureError, match=message):
        ad.compile(work(*start("SGD"))).plan()


def test_a_plan_that_sets_the_rate_cannot_be_saved(tmp_path):
    params, optimizer = start("SGD")
    before = optimizer.param_groups[0]["lr"]
    with pytest.raises(ad.UnsupportedError, match=r"it sets optimizer\.param_groups"):
        ad.compile(setting_the_rate(params, optimizer)).plan().save(tmp_path / "plan")
    assert optimizer.param_groups[0]["lr"] == before


EDITS = {
    "update": lambda group, key: group.update({key: group[key] / 2}),
    "|=": lambda group, key: group.__ior__({key: group[key] / 2}),
    "setdefault": lambda group, key: group.setdefault("param_names", ["p"]),
    "pop": lambda group, key: group.pop(key),
    "del": lambda group, key: group.__delitem__(key),
    "popitem": lambda group, key: group.popitem(),
    "clear": lambda group, key: group.clear(),
}


@pytest.mark.parametrize("edit", EDITS)
@as_eager
def test_every_edit_of_a_group_happens_at_every_call(compile, edit):
    optimizer = ad.optim.SGD([ad.ones(1, requires_grad=True)], lr=0.5)
    (group,) = optimizer.param_groups
    before, apply = dict(group), EDITS[edit]
    step = compile(lambda x: (apply(optimizer.param_groups[0], "lr"), x + 1)[1])
    for _ in range(4):
        yield step(ad.ones(1)), dict(group), list(group)
        group.clear()
        group.update(before)


@pytest.mark.parametrize("edit", EDITS)
@as_eager
def test_every_edit_of_a_group_is_noticed_outside(compile, edit):
    optimizer = ad.optim.SGD([ad.ones(1, requires_grad=True)], lr=0.5)
    step = compile(lambda x: x * len(optimizer.param_groups[0]) * optimizer.param_groups[0].get("lr", 7))
    yield from settle(step, ad.ones(1))
    EDITS[edit](optimizer.param_groups[0], "lr")
    yield step(ad.ones(1))


def test_a_setting_read_by_setdefault_is_followed():
    optimizer = ad.optim.SGD([ad.ones(1, requires_grad=True)], lr=0.5)
    scaled = ad.compile(lambda x: x * optimizer.param_groups[0].setdefault("lr", 9.0))
    for rate in (0.5, 0.25, 2.0, 4.0):
        optimizer.param_groups[0].update(lr=rate)
        assert scaled(ad.ones(1)).item() == rate
        if rate == 0.5:
            assert_replayed(scaled)
