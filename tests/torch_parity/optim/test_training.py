"""Whole steps with the newer optimizers and with averaged weights follow PyTorch's, in every mode."""

import numpy as np
import pytest
import torch

import autodiff as ad
from dispatch import settings
from tests.autodiff.compiler.twins import assert_replayed


@pytest.fixture(params=["eager", "lazy", "compiled"])
def wrap(request, monkeypatch):
    monkeypatch.setattr(settings, "compiles_always", True)
    return {"eager": plain, "lazy": lazily, "compiled": ad.compile}[request.param]


def plain(function):
    return function


def lazily(function):
    def call(*args):
        with ad.lazy():
            return function(*args)

    return call


def path(library, name, options, shapes, wrap=plain, device="cpu"):
    """The parameters after nine steps under a schedule, and the step."""
    rng = np.random.default_rng(0)
    params = [library.tensor(rng.normal(size=s).astype("f4"), device=device, requires_grad=True) for s in shapes]
    optimizer = getattr(library.optim, name)(params, **options)

    @wrap
    def step(x):
        optimizer.zero_grad()
        sum((p * x).sin().sum() for p in params).backward()
        optimizer.step()

    for n in range(9):
        step(library.tensor(1 + n / 4, device=device))
        optimizer.param_groups[0]["lr"] *= 0.9
    return np.concatenate([p.detach().cpu().numpy().ravel() for p in params]), step


OPTIONS = {
    "Adamax": {"lr": 0.05, "weight_decay": 0.1},
    "NAdam": {"lr": 0.05, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "RAdam": {"lr": 0.05},
    "ASGD": {"lr": 0.05, "lambd": 0.1, "t0": 3},
    "Rprop": {},
    "Adafactor": {"lr": 0.05, "weight_decay": 0.1},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_same_path(name, wrap, device):
    shapes = [(2, 3, 4), (5,)]
    found, step = path(ad, name, OPTIONS[name], shapes, wrap, device)
    np.testing.assert_allclose(found, path(torch, name, OPTIONS[name], shapes)[0], rtol=1e-5, atol=1e-5)
    if wrap is ad.compile:
        assert_replayed(step)


def test_radam_keeps_its_digits_in_float32():
    options = {"lr": 0.1, "betas": (0.9, 0.99999)}
    np.testing.assert_allclose(*(path(lib, "RAdam", options, [(5,)])[0] for lib in (ad, torch)), rtol=1e-5)


MUON = [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 2, "ns_coefficients": (2, -1.5, 0.5)}]


@pytest.mark.parametrize("options", MUON, ids=["default", "other"])
def test_muon_takes_the_same_path(options, wrap, device):
    """Its direction is computed in bfloat16, so the paths agree to a few roundings of the distance covered."""
    options, shapes = {"lr": 0.02, **options}, [(6, 3), (4, 5)]
    start, expected = (path(torch, "Muon", options | change, shapes)[0] for change in ({"lr": 0}, {}))
    found, step = path(ad, "Muon", options, shapes, wrap, device)
    assert np.linalg.norm(found - expected) < 2**-6 * np.linalg.norm(expected - start)
    if wrap is ad.compile:
        assert_replayed(step)


def test_muon_keeps_the_same_state():
    states = []
    for library in (ad, torch):
        optimizer = library.optim.Muon([p := library.ones(2, 3, requires_grad=True)])
        for grad in (1.0, -3.0):
            p.grad = library.full((2, 3), grad)
            optimizer.step()
        states.append(optimizer.state_dict())
    assert states[0]["param_groups"] == states[1]["param_groups"]
    np.testing.assert_allclose(*(state["state"][0]["momentum_buffer"].numpy() for state in states), rtol=1e-6)


AVERAGES = {
    "default": lambda S: {},
    "swa": lambda S: {"multi_avg_fn": S.get_swa_multi_avg_fn()},
    "ema": lambda S: {"multi_avg_fn": S.get_ema_multi_avg_fn(0.75)},
    "ema of buffers": lambda S: {"avg_fn": S.get_ema_avg_fn(0.75), "use_buffers": True},
    "swa of buffers": lambda S: {"avg_fn": S.get_swa_avg_fn(), "use_buffers": True},
    "own": lambda S: {"avg_fn": lambda old, new, count: old + new / count},
    "own lists": lambda S: {"multi_avg_fn": lambda olds, news, count: [x.add_(y) for x, y in zip(olds, news)]},
}


@pytest.mark.parametrize("kind", AVERAGES)
def test_averaged_models_match(kind, wrap, device):
    def run(library, wrap, device):
        S, rng = library.optim.swa_utils, np.random.default_rng(0)
        model = library.nn.Sequential(library.nn.Linear(3, 2), library.nn.BatchNorm1d(2)).to(device)
        batches = [library.tensor(rng.normal(size=(4, 3)).astype("f4"), device=device) for _ in range(5)]
        averaged = S.AveragedModel(model, device, **AVERAGES[kind](S))
        update = wrap(lambda: averaged.update_parameters(model))
        for x in batches:
            with library.no_grad():
                for p in model.parameters():
                    p.copy_(library.tensor(rng.normal(size=tuple(p.shape))))
            model(x)
            update()
        if wrap is ad.compile and "own" not in kind:
            assert_replayed(update)
        seen = {key: value.tolist() for key, value in averaged.state_dict().items()}
        S.update_bn([(x, None) for x in batches], averaged.eval())
        assert not averaged.training and averaged.module[1].momentum == 0.1
        return seen | {"output": averaged(batches[0]).tolist()}

    found, expected = run(ad, wrap, device), run(torch, plain, "cpu")
    assert list(found) == list(expected)
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, on stepping without the optimizer
@pytest.mark.parametrize(
    "options", [{}, {"anneal_epochs": 4, "anneal_strategy": "linear"}, {"anneal_epochs": 0}], ids=str
)
def test_swalr_sets_the_same_rates(options):
    def run(library):
        optimizer = library.optim.SGD([{"params": [library.zeros(1)], "lr": lr} for lr in (0.1, 0.5)])
        schedule, rates = library.optim.swa_utils.SWALR(optimizer, [0.3, 0.05], **options), []
        for epoch in range(13):
            rates.append(schedule.get_last_lr())
            optimizer.param_groups[0]["lr"] *= 2 if epoch in (1, 11) else 1
            schedule.step()
        return rates

    np.testing.assert_allclose(run(ad), run(torch), rtol=1e-10)
