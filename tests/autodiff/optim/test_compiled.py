"""A compiled step follows every change to its optimizer, as an eager one does."""

import copy

import numpy as np
import pytest

import autodiff as ad
from autodiff import changes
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


EDITS = {
    "update": lambda group, key: group.update({key: group[key]}),
    "|=": lambda group, key: group.__ior__({key: group[key]}),
    "setdefault": lambda group, key: group.setdefault("param_names", ["p"]),
    "pop": lambda group, key: group.pop(key),
    "del": lambda group, key: group.__delitem__(key),
    "popitem": lambda group, key: group.popitem(),
    "clear": lambda group, key: group.clear(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_every_edit_of_a_group_is_refused_in_a_capture_and_noticed_outside(edit):
    optimizer = ad.optim.SGD([ad.ones(1, requires_grad=True)], lr=0.5)
    (group,) = optimizer.param_groups
    group["params"] = group.pop("params")  # last, for popitem
    before = dict(group)
    with pytest.raises(ad.CaptureError, match="between calls"):
        ad.compile(lambda x: (EDITS[edit](optimizer.param_groups[0], "lr"), x + 1)[1])(ad.ones(1))
    assert group == before
    epoch = changes.epoch
    EDITS[edit](group, "params")
    assert changes.epoch != epoch


def test_a_setting_read_by_setdefault_is_followed():
    optimizer = ad.optim.SGD([ad.ones(1, requires_grad=True)], lr=0.5)
    scaled = ad.compile(lambda x: x * optimizer.param_groups[0].setdefault("lr", 9.0))
    for rate in (0.5, 0.25, 2.0, 4.0):
        optimizer.param_groups[0].update(lr=rate)
        assert scaled(ad.ones(1)).item() == rate
