"""A compiled step follows every change to its optimizer, as an eager one does."""

import copy

import numpy as np
import pytest

import autodiff as ad
from autodiff.optim import lr_scheduler
from tests.autodiff.optim.test_optimizers import RECIPES, descend, start, values

ONE_CAPTURE = 2  # runs of a step's Python: the first call records it, and the second checks the record


def run(name, compiled, between, device="cpu", steps=5):
    """The parameters after each step, and how often the step's Python ran."""
    params, optimizer = start(name, device)
    runs = iter(range(100))
    change = between(optimizer)

    def step():
        next(runs)
        descend(params, optimizer)

    step = ad.compile(step) if compiled else step
    path = []
    for count in range(steps):
        step()
        change(count)
        path.append(values(params))
    return path, next(runs)


def assert_as_eager(name, between, device="cpu"):
    path, captures = run(name, True, between, device)
    np.testing.assert_allclose(path, run(name, False, between)[0], rtol=1e-5, atol=1e-6)
    return captures


def one_cycle(optimizer):
    schedule = lr_scheduler.OneCycleLR(
        optimizer, 0.1, 8, cycle_momentum=bool({"betas", "momentum"} & {*optimizer.defaults})
    )
    return lambda count: schedule.step()


@pytest.mark.parametrize("name", RECIPES)
def test_one_capture_serves_a_whole_schedule(name):
    assert assert_as_eager(name, one_cycle) == ONE_CAPTURE


def test_a_schedule_on_each_device(device):
    assert assert_as_eager("AdamW", one_cycle, device) == ONE_CAPTURE


@pytest.mark.filterwarnings("ignore:step is running eagerly")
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


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1).step, "StepLR.step"),
        (lambda optimizer: lambda: optimizer.param_groups[0].__setitem__("lr", 1), "setting an optimizer's 'lr'"),
        (lambda optimizer: ad.optim.LBFGS([ad.zeros(1)]).step, "LBFGS.step"),
    ],
)
def test_work_on_the_host_refuses_capture(work, message):
    action = work(start("SGD")[1])
    with pytest.raises(ad.CaptureError, match=message):
        ad.compile(lambda: action())()
