"""Schedules' rates, and resuming them."""

import json

import numpy as np
import pytest

import autodiff as ad
from autodiff.optim import lr_scheduler as S


def warm_up_then_decay(o):
    return S.SequentialLR(o, [S.LinearLR(o, 0.5, total_iters=2), S.ExponentialLR(o, 0.5)], [2])


SCHEDULES = [
    (lambda o: S.StepLR(o, 2, 0.5), [1, 1, 0.5, 0.5, 0.25]),
    (lambda o: S.MultiStepLR(o, np.array([1, 3, 3]), 0.5), [1, 0.5, 0.5, 0.125, 0.125]),
    (lambda o: S.ExponentialLR(o, np.float32(0.5)), [1, 0.5, 0.25, 0.125, 0.0625]),
    (lambda o: S.ConstantLR(o, 0.5, 3), [0.5, 0.5, 0.5, 1, 1]),
    (lambda o: S.LinearLR(o, 0.25, 1, 3), [0.25, 0.5, 0.75, 1, 1]),
    (lambda o: S.PolynomialLR(o, 2, 2), [1, 0.25, 0, 0, 0]),
    (lambda o: S.CosineAnnealingLR(o, 3), [1, 0.75, 0.25, 0, 0.25]),
    (lambda o: S.CosineAnnealingWarmRestarts(o, 1, 3), [1, 1, 0.75, 0.25, 1]),
    (lambda o: S.OneCycleLR(o, 4, 6, None, None, 0.5, "linear", div_factor=2, final_div_factor=2), [2, 3, 4, 3, 2]),
    (lambda o: S.LambdaLR(o, lambda epoch: epoch / 4), [0, 0.25, 0.5, 0.75, 1]),
    (lambda o: S.MultiplicativeLR(o, lambda epoch: epoch), [1, 1, 2, 6, 24]),
    (warm_up_then_decay, [0.5, 0.75, 1, 0.5, 0.25]),
    (lambda o: S.ChainedScheduler([S.ConstantLR(o, 0.5, 2), S.StepLR(o, 3, 0.5)]), [0.5, 0.5, 1, 0.5, 0.5]),
]


def optimizer():
    return ad.optim.SGD([ad.zeros(1)], lr=1)


def rates(schedule, count):
    seen = []
    for _ in range(count):
        seen.append(schedule.optimizer.param_groups[0]["lr"])
        assert schedule.get_last_lr() == seen[-1:]
        schedule.step()
    return seen


@pytest.mark.parametrize(("build", "expected"), SCHEDULES)
@pytest.mark.parametrize("pause", [0, 1, 3])
def test_rates_across_a_save_as_json(build, expected, pause):
    first, second = build(optimizer()), build(optimizer())
    before = rates(first, pause)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert before + rates(second, 5 - pause) == pytest.approx(expected)


def test_plateau_waits_cools_down_and_stops_at_its_floor():
    schedule, seen = S.ReduceLROnPlateau(optimizer(), factor=0.5, patience=1, cooldown=1, min_lr=0.3), []
    for loss in [3, 2, 2, 2, 2, 2, 2, 2, 2, 2]:
        schedule.step(ad.tensor(float(loss)))
        seen += schedule.get_last_lr()
    assert seen == [1, 1, 1, 0.5, 0.5, 0.5, 0.3, 0.3, 0.3, 0.3]


def test_a_users_own_schedule():
    class Harmonic(S._LRScheduler):
        def get_lr(self):
            return [rate / (1 + self.last_epoch) for rate in self.base_lrs]

    assert rates(Harmonic(optimizer()), 3) == [1, 1 / 2, 1 / 3]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda o: S.StepLR(None, 1), "expected an optimizer"),
        (lambda o: S.StepLR(o, 0), "step_size"),
        (lambda o: S.StepLR(o, 1, last_epoch=3), "load the optimizer's state"),
        (lambda o: S.LambdaLR(o, [abs, abs]), "2 values for 1"),
        (lambda o: S.OneCycleLR(o, 1, epochs=2), "steps_per_epoch"),
        (lambda o: rates(S.OneCycleLR(o, 1, 4), 5), "more often than total_steps"),
        (lambda o: S.OneCycleLR(ad.optim.Adadelta([ad.zeros(1)]), 1, 4), "cycle_momentum=False"),
        (lambda o: S.SequentialLR(o, [S.StepLR(o, 1)], [2]), "need 0 milestones"),
        (lambda o: S.SequentialLR(o, [S.StepLR(optimizer(), 1)], []), "same optimizer"),
        (lambda o: S.ChainedScheduler([S.ReduceLROnPlateau(o)]), "needs a metric"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ad.AutodiffError, match=message):
        build(optimizer())


def test_milestones_that_were_saved_as_a_list():
    schedule = S.MultiStepLR(ad.optim.SGD([ad.nn.Parameter(ad.ones(1))], lr=1), [9], gamma=0.5)
    schedule.load_state_dict(schedule.state_dict() | {"milestones": [1, 1]})
    schedule.step()
    assert schedule.get_last_lr() == [0.25]
