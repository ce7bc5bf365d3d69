"""Each schedule sets PyTorch's rates and momenta, and saves under PyTorch's keys."""

import numpy as np
import pytest
import torch

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, on stepping without the optimizer

SINGLE = [
    ("StepLR", {"step_size": 3, "gamma": 0.5}),
    ("MultiStepLR", {"milestones": [0, 7, 3, 3]}),
    ("ExponentialLR", {"gamma": 0.9}),
    ("ConstantLR", {}),
    ("LinearLR", {}),
    ("LinearLR", {"start_factor": 1.0, "end_factor": 0.0, "total_iters": 9}),
    ("PolynomialLR", {"total_iters": 9, "power": 2.0}),
    ("CosineAnnealingLR", {"T_max": 20}),
    ("CosineAnnealingLR", {"T_max": 3, "eta_min": 0.01}),
    ("CosineAnnealingWarmRestarts", {"T_0": 5}),
    ("CosineAnnealingWarmRestarts", {"T_0": 4, "T_mult": 2, "eta_min": 0.01}),
    ("LambdaLR", {"lr_lambda": [lambda e: 1 / (2 + e), lambda e: 0.9**e]}),
    ("MultiplicativeLR", {"lr_lambda": lambda e: 0.9}),
    ("OneCycleLR", {"max_lr": 1.0, "total_steps": 14}),
    ("OneCycleLR", {"max_lr": [1.0, 2.0], "epochs": 3, "steps_per_epoch": 5, "three_phase": True}),
    ("OneCycleLR", {"max_lr": 1.0, "total_steps": 16, "anneal_strategy": "linear", "cycle_momentum": False}),
    ("CyclicLR", {"base_lr": 0.1, "max_lr": [1.0, 2.0], "step_size_up": 3}),
    ("CyclicLR", {"base_lr": [0.1, 0.2], "max_lr": 1.0, "step_size_up": 2, "step_size_down": 3, "mode": "triangular2"}),
    ("CyclicLR", {"base_lr": 0.1, "max_lr": 1.0, "step_size_up": 2, "mode": "exp_range", "gamma": 0.9}),
    (
        "CyclicLR",
        {"base_lr": 0.1, "max_lr": 1.0, "step_size_up": 2, "scale_fn": lambda x: 1 / x, "cycle_momentum": False},
    ),
]
each_schedule = pytest.mark.parametrize(("name", "options"), SINGLE, ids=[name for name, _ in SINGLE])


def optimizer_of(library, kind="SGD"):
    groups = [{"params": [library.zeros(1)], "lr": lr} for lr in (0.1, 0.5)]
    return getattr(library.optim, kind)(groups)


def settings(optimizer):
    return [[g["lr"], g["betas"][0] if "betas" in g else g["momentum"]] for g in optimizer.param_groups]


def follow(schedule, arguments=((),) * 14):
    trace = [settings(schedule.optimizer)]
    for args in arguments:
        schedule.step(*args)
        trace.append(settings(schedule.optimizer))
        assert schedule.get_last_lr() == [lr for lr, _ in trace[-1]]
    return trace


def assert_agree(run):
    np.testing.assert_allclose(run(ad, ad.optim.lr_scheduler), run(torch, torch.optim.lr_scheduler), 1e-10, 1e-14)


@each_schedule
@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_rates_match(name, options, kind):
    assert_agree(lambda library, S: follow(getattr(S, name)(optimizer_of(library, kind), **options)))


@each_schedule
def test_a_rate_set_by_hand_and_a_given_epoch(name, options):
    def run(library, S):
        schedule = getattr(S, name)(optimizer_of(library), **options)
        schedule.step()
        schedule.optimizer.param_groups[0]["lr"] = 0.7
        return follow(schedule, [(), (), (), (8,), (), (2,), ()])

    assert_agree(run)


@each_schedule
def test_resuming_by_last_epoch(name, options):
    def run(library, S):
        optimizer = optimizer_of(library)
        follow(getattr(S, name)(optimizer, **options), [()] * 3)
        return follow(getattr(S, name)(optimizer, **options, last_epoch=2), [()] * 6)

    assert_agree(run)


@each_schedule
def test_pytorch_state_resumes_here(name, options):
    ours, theirs = (getattr(lib.optim.lr_scheduler, name)(optimizer_of(lib), **options) for lib in (ad, torch))
    assert theirs.state_dict().keys() - ours.state_dict().keys() <= {"_get_lr_called_within_step"}
    follow(theirs, [()] * 4)
    ours.load_state_dict(theirs.state_dict())
    ours.optimizer.load_state_dict(theirs.optimizer.state_dict())
    np.testing.assert_allclose(follow(ours, [()] * 8), follow(theirs, [()] * 8), 1e-10, 1e-14)


@each_schedule
def test_our_state_resumes_in_pytorch(name, options):
    ours, theirs = (getattr(lib.optim.lr_scheduler, name)(optimizer_of(lib), **options) for lib in (ad, torch))
    follow(ours, [()] * 4)
    theirs.load_state_dict(ours.state_dict())
    theirs.optimizer.load_state_dict(ours.optimizer.state_dict())
    np.testing.assert_allclose(follow(ours, [()] * 8), follow(theirs, [()] * 8), 1e-10, 1e-14)


@each_schedule
@pytest.mark.parametrize("first", [True, False])
def test_in_sequence(name, options, first):
    def run(library, S):
        optimizer = optimizer_of(library)
        parts = [S.LinearLR(optimizer, 0.1, total_iters=3), getattr(S, name)(optimizer, **options)]
        return follow(S.SequentialLR(optimizer, parts[::-1] if first else parts, [4]))

    assert_agree(run)


def test_chained():
    def run(library, S):
        optimizer = optimizer_of(library)
        return follow(S.ChainedScheduler([S.ConstantLR(optimizer), S.ExponentialLR(optimizer, 0.9)]))

    assert_agree(run)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(
    "options",
    [{}, {"cooldown": 2}, {"threshold": 0.3}, {"threshold": 0.3, "threshold_mode": "abs"}, {"min_lr": [0.05, 0.01]}],
    ids=str,
)
def test_plateau(mode, options):
    metrics = [(value,) for value in np.random.default_rng(0).normal(size=40).cumsum()]
    assert_agree(
        lambda library, S: follow(S.ReduceLROnPlateau(optimizer_of(library), mode, 0.3, 1, **options), metrics)
    )
