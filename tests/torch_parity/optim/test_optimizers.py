"""Each optimizer, across its options, takes PyTorch's steps and keeps PyTorch's state."""

import importlib

import numpy as np
import pytest
import torch

import autodiff as ad

OPTIONS = {
    "SGD": [{"momentum": 0.9}, {"momentum": 0.8, "dampening": 0.3}, {"momentum": 0.9, "nesterov": True}],
    "Adam": [
        {"amsgrad": True},
        {"betas": (0.0, 0.5), "eps": 0.1},
        {"weight_decay": 0.2, "decoupled_weight_decay": True},
    ],
    "AdamW": [{"amsgrad": True, "betas": (0.5, 0.6)}, {"weight_decay": 0}, {"foreach": True}],
    "RMSprop": [{"momentum": 0.9}, {"centered": True, "alpha": 0.8}, {"centered": True, "momentum": 0.5, "eps": 0.1}],
    "Adagrad": [{"lr_decay": 0.3}, {"initial_accumulator_value": 0.5, "eps": 0.1}],
    "Adadelta": [{"rho": 0.5, "eps": 0.01}],
    "Adamax": [{"betas": (0.5, 0.6), "eps": 0.1}],
    "NAdam": [{"momentum_decay": 0.5, "eps": 0.1}, {"weight_decay": 0.2, "decoupled_weight_decay": True}],
    "RAdam": [
        {"betas": (0.5, 0.9), "eps": 0.1},
        {"betas": (0.0, 0.0)},
        {"betas": (0.9, 0.98), "weight_decay": 0.2, "decoupled_weight_decay": True},
    ],
    "ASGD": [{"lambd": 0.5, "alpha": 0.5, "t0": 2}],
    "Adafactor": [{"lr": 0.9, "beta2_decay": -0.5, "d": 1.1}, {"eps": (0.9, 2.0)}],
}
COMMON = [{}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "maximize": True}]
CASES = [pytest.param(name, o, id=f"{name}-{o}") for name, options in OPTIONS.items() for o in COMMON + options]
CASES += [
    pytest.param("Rprop", o, id=f"Rprop-{o}")
    for o in ({}, {"maximize": True}, {"etas": (0.1, 3), "step_sizes": (0.005, 0.06)})
]
SHAPES = [(3, 2), (4,), ()]


def build(library, name, options, dtype="float64"):
    rng = np.random.default_rng(0)
    params = [library.tensor(rng.normal(size=shape).astype(dtype), requires_grad=True) for shape in SHAPES]
    groups = [{"params": params[:2]}, {"params": params[2], "lr": 0.05}]
    return params, getattr(library.optim, name)(groups, **options)


def train(library, params, optimizer, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        for position, p in enumerate(params):
            grad = rng.normal(size=tuple(p.shape)).astype(p.detach().numpy().dtype)
            p.grad = None if position == 1 and step in (0, 3) else library.tensor(grad)
        optimizer.step()


def converted(value, library):
    if isinstance(value, dict):
        return {key: converted(item, library) for key, item in value.items()}
    return library.tensor(value.numpy()) if hasattr(value, "numpy") else value


def assert_same(ours, theirs, tolerance=1e-11):
    for a, b in zip(ours, theirs, strict=True):
        assert a.detach().numpy().dtype == b.detach().numpy().dtype
        np.testing.assert_allclose(a.detach().numpy(), b.detach().numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 2e-6)])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_steps_and_state_match(name, options, dtype, tolerance):
    (ours, our_optimizer), (theirs, their_optimizer) = (build(lib, name, options, dtype) for lib in (ad, torch))
    assert our_optimizer.state_dict()["state"].keys() == their_optimizer.state_dict()["state"].keys()
    train(ad, ours, our_optimizer, range(7))
    train(torch, theirs, their_optimizer, range(7))
    assert_same(ours, theirs, tolerance)
    saved, expected = our_optimizer.state_dict(), their_optimizer.state_dict()
    assert saved["param_groups"] == expected["param_groups"]
    assert saved["state"].keys() == expected["state"].keys()
    for position, kept in expected["state"].items():
        assert saved["state"][position].keys() == kept.keys()
        assert_same([saved["state"][position][key] for key in kept], kept.values(), tolerance)


@pytest.mark.parametrize(("source", "target"), [(ad, torch), (torch, ad)], ids=["to-torch", "from-torch"])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_state_dict_resumes_in_the_other_library(name, options, source, target):
    params, optimizer = build(source, name, options)
    train(source, params, optimizer, range(2))
    if name in ("NAdam", "ASGD") and target is torch:
        # Loading widens PyTorch's float32 scalars to the parameters' float64, so it must be compared with itself.
        params, expected = build(torch, name, options)
        train(torch, params, expected, range(2))
        expected.load_state_dict(expected.state_dict())
    else:
        expected = optimizer
    resumed_params, resumed = build(target, name, {})
    for p, saved in zip(resumed_params, params):
        p.data = target.tensor(saved.detach().numpy())
    resumed.load_state_dict(converted(optimizer.state_dict(), target))
    train(source if expected is optimizer else torch, params, expected, range(2, 6))
    train(target, resumed_params, resumed, range(2, 6))
    assert_same(resumed_params, params)


@pytest.mark.parametrize("line_search_fn", [None, "strong_wolfe"])
@pytest.mark.parametrize(
    "options",
    [{}, {"lr": 0.1}, {"lr": 1e-3, "max_iter": 4}, {"history_size": 2}, {"max_iter": 5, "max_eval": 3}],
    ids=str,
)
def test_lbfgs_takes_the_same_path(options, line_search_fn):
    def run(library):
        x, y = (library.tensor(np.array(v), requires_grad=True) for v in ([-1.2, 0.3], [1.0, -0.5]))
        optimizer = library.optim.LBFGS([x, y], **{"max_iter": 8, **options}, line_search_fn=line_search_fn)
        losses = []

        def closure():
            optimizer.zero_grad()
            loss = ((1 - x) ** 2 + 10 * (y - x * x) ** 2).sum()
            loss.backward()
            losses.append(loss.item())
            return loss

        returned = [optimizer.step(closure).item() for _ in range(2)]
        return [*losses, *returned, *x.tolist(), *y.tolist()], optimizer.state_dict()

    (ours, saved), (theirs, expected) = run(ad), run(torch)
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-9)
    assert saved["param_groups"] == expected["param_groups"]
    assert saved["state"][0].keys() == expected["state"][0].keys() - {"al"}  # scratch space there


@pytest.mark.parametrize("name", ["SGD", "AdamW", "LBFGS"])
def test_hooks_run_in_the_same_order_with_the_same_arguments(name):
    def run(library):
        module = importlib.import_module(f"{library.__name__}.optim.optimizer")
        optimizer, seen = getattr(library.optim, name)([library.ones(1, requires_grad=True)]), []

        def noting(label, result=lambda *_: None):
            def hook(owner, *given):
                seen.append((label, owner is optimizer, [sorted(x) if isinstance(x, dict) else len(x) for x in given]))
                return result(*given)

            return hook

        optimizer.register_step_post_hook(noting("post"))
        optimizer.register_step_pre_hook(noting("pre", lambda args, kwargs: (args[:1], {"closure": lambda: 7.0})))
        with (
            module.register_optimizer_step_pre_hook(noting("global pre")),
            module.register_optimizer_step_post_hook(noting("global post")),
        ):
            seen.append(optimizer.step(None))
        optimizer.step()
        for prepend in (False, True):
            optimizer.register_state_dict_pre_hook(noting(f"save {prepend}"), prepend=prepend)
            optimizer.register_state_dict_post_hook(noting(f"saved {prepend}", lambda s: s | {"k": 1}), prepend=prepend)
            optimizer.register_load_state_dict_pre_hook(noting(f"load {prepend}", lambda s: s.update(j=1)), prepend)
            optimizer.register_load_state_dict_post_hook(noting(f"loaded {prepend}"), prepend)
        optimizer.load_state_dict(saved := optimizer.state_dict())
        return seen, sorted(saved)

    assert run(ad) == run(torch)
