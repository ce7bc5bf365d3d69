"""Steps, state and its saving. The arithmetic is compared with PyTorch's in `tests/torch_parity`."""

import copy
import pickle

import numpy as np
import pytest

import autodiff as ad
from autodiff import optim

RECIPES = {
    "SGD": {"lr": 0.05, "momentum": 0.5, "dampening": 0.2},
    "Adam": {"lr": 0.1, "amsgrad": True},
    "AdamW": {"lr": 0.1},
    "RMSprop": {"lr": 0.02, "momentum": 0.5, "centered": True},
    "Adagrad": {"lr": 0.5, "lr_decay": 0.01},
    "Adadelta": {"eps": 1e-2},
    "Adamax": {"lr": 0.2},
    "NAdam": {"lr": 0.1},
    "RAdam": {"lr": 0.3, "betas": (0.5, 0.99)},
    "ASGD": {"lr": 0.1, "t0": 2},
    "Rprop": {"lr": 0.1},
    "Adafactor": {"lr": 0.1},
}
each_optimizer = pytest.mark.parametrize("name", RECIPES)


class Momentum(optim.Optimizer):
    """A user's own, written as PyTorch's tutorials write one."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @ad.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                state = self.state[p]
                if not state:
                    state["velocity"] = ad.zeros_like(p)
                p.add_(state["velocity"].mul_(0.5).add_(p.grad), alpha=-group["lr"])


def start(name, device="cpu", dtype=ad.float32, **options):
    params = [ad.tensor(v, dtype=dtype, device=device, requires_grad=True) for v in ([1.0, -2.0], [3.0, 0.5])]
    return params, Momentum(params) if name == "own" else getattr(optim, name)(params, **{**RECIPES[name], **options})


def descend(params, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        sum((p * p).sum() for p in params).backward()
        optimizer.step()


def values(params):
    return np.array([p.tolist() for p in params])


@each_optimizer
def test_it_finds_the_minimum(name):
    params, optimizer = start(name)
    descend(params, optimizer, 150)
    assert np.abs(values(params)).max() < 0.05


def test_sgd_does_not_dampen_the_first_gradient():
    p = ad.zeros(1, requires_grad=True)
    optimizer, p.grad = optim.SGD([p], lr=1, momentum=0.5, dampening=0.75), ad.ones(1)
    optimizer.step()
    assert p.item() == -1
    optimizer.step()
    assert p.item() == -1 - (0.5 + 0.25)


@pytest.mark.parametrize("dtype", [ad.float32, ad.float16, ad.bfloat16], ids=str)
def test_adams_first_step_is_the_learning_rate_even_for_tiny_gradients(dtype):
    p = ad.zeros(3, dtype=dtype, requires_grad=True)
    p.grad = ad.tensor([1e-4, -300.0, 0.0], dtype=dtype)
    optim.Adam([p], lr=0.25).step()
    np.testing.assert_allclose(p.float().tolist(), [-0.25, 0.25, 0], rtol=2e-4)


def test_a_parameter_without_a_gradient_is_neither_moved_nor_counted():
    (a, b), optimizer = start("Adam")
    descend([a, b], optimizer)
    before = b.tolist()
    descend([a], optimizer, 2)
    assert b.tolist() == before
    assert [optimizer.state[p]["step"].item() for p in (a, b)] == [3, 1]


@pytest.mark.parametrize("name", [*RECIPES, "own"])
@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle"])
def test_a_copy_goes_on_alike_and_apart(name, way):
    params, optimizer = start(name)
    descend(params, optimizer, 3)
    if way == "state_dict":
        twins, twin = start(name)
        twin.param_groups[0]["lr"] = 100
        twin.load_state_dict(optimizer.state_dict())
        for p, source in zip(twins, params):
            p.data = source.detach().clone()
    else:
        both = (params, optimizer)
        twins, twin = copy.deepcopy(both) if way == "deepcopy" else pickle.loads(pickle.dumps(both))
    descend(params, optimizer, 3)
    descend(twins, twin, 3)
    np.testing.assert_array_equal(values(twins), values(params))


def test_counts_are_saved_apart_and_shared_again_on_loading():
    (a, b), optimizer = start("Adam")
    descend([a, b], optimizer, 2)
    saved = optimizer.state_dict()
    assert saved["state"][0]["step"].storage is not saved["state"][1]["step"].storage
    saved["state"][1]["step"] = 2  # as old checkpoints have it
    optimizer.load_state_dict(saved)
    assert optimizer.state[a]["step"] is optimizer.state[b]["step"]
    assert optimizer.state[a]["step"].item() == 2


def test_state_that_does_not_fit_is_refused_whole():
    params, optimizer = start("Adam")
    descend(params, optimizer)
    other = optim.Adam([ad.zeros(2), ad.zeros(3)], lr=7)
    with pytest.raises(ad.ShapeError, match=r"exp_avg has shape \(2,\).*\(3,\)"):
        other.load_state_dict(optimizer.state_dict())
    assert other.param_groups[0]["lr"] == 7 and not other.state
    with pytest.raises(ad.ArgumentError, match=r"hold \[2\] parameters.*\[1\]"):
        optim.Adam([ad.zeros(2)]).load_state_dict(optimizer.state_dict())


def moved_midway(name, target):
    ad.manual_seed(0)
    model = ad.nn.ParameterList([ad.nn.Parameter(ad.randn(2)), ad.nn.Parameter(ad.randn(2))])
    params = list(model.parameters())
    optimizer = Momentum(params) if name == "own" else getattr(optim, name)(params, **RECIPES[name])
    descend(params, optimizer, 2)
    model.to(target)
    kept = [(key, value) for p in params for key, value in optimizer.state[p].items()]
    assert {(value.device, value.dtype) for key, value in kept if value.ndim} == {(params[0].device, params[0].dtype)}
    descend(params, optimizer, 2)
    return values(params)


@pytest.mark.parametrize("name", [*RECIPES, "own"])
def test_state_follows_a_module_to_another_dtype(name):
    np.testing.assert_allclose(moved_midway(name, ad.float64), moved_midway(name, "cpu"), atol=1e-6)


def test_state_follows_a_module_to_another_device(device):
    np.testing.assert_allclose(moved_midway("AdamW", device), moved_midway("AdamW", "cpu"), atol=1e-6)


def test_a_wrapper_may_skip_the_base_constructor():
    class Wrapper(optim.Optimizer):
        def __init__(self, inner):
            self.param_groups, self.state, self.step = inner.param_groups, inner.state, inner.step

    params, inner = start("Adam")
    wrapper = Wrapper(inner)
    descend(params, wrapper, 2)
    assert wrapper.state_dict()["state"][1]["step"].item() == 2


def test_groups_names_and_zeroing():
    model = ad.nn.Linear(2, 1)
    optimizer = optim.SGD(model.named_parameters(), lr=0.5)
    optimizer.add_param_group({"params": [("z", ad.zeros(1, requires_grad=True))], "momentum": 0.9, "label": "extra"})
    first, second = optimizer.state_dict()["param_groups"]
    assert first["param_names"] == ["weight", "bias"]
    assert (second["params"], second["lr"], second["momentum"], second["label"]) == ([2], 0.5, 0.9, "extra")
    assert "momentum: 0.9" in repr(optimizer)
    model(ad.ones(2)).backward()
    optimizer.zero_grad(set_to_none=False)
    assert model.weight.grad.tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: optim.SGD(p), "one tensor"),
        (lambda p: optim.SGD([]), "no parameters"),
        (lambda p: optim.SGD({p}), "set's order"),
        (lambda p: optim.SGD([p, p]), "twice"),
        (lambda p: optim.SGD([{"params": [p]}, {"params": [p]}]), "twice"),
        (lambda p: optim.SGD([{"lr": 1}]), "key 'params'"),
        (lambda p: optim.SGD([p * 2]), "not a leaf"),
        (lambda p: optim.SGD([ad.nn.ReLU()]), "got ReLU"),
        (lambda p: optim.SGD([p], lr=float("nan")), "lr must be"),
        (lambda p: optim.SGD([{"params": [p], "weight_decay": -1}]), "weight_decay must be"),
        (lambda p: optim.SGD([p], nesterov=True), "nesterov needs"),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), "betas must be"),
        (lambda p: optim.Adam([p], differentiable=True), "differentiable"),
        (lambda p: optim.Adadelta([p], rho=2), "rho must be"),
        (lambda p: optim.NAdam([p], momentum_decay=-1), "momentum_decay must be"),
        (lambda p: optim.RAdam([p], betas=(0.9,)), "betas must be"),
        (lambda p: optim.Rprop([p], etas=(1.2, 0.5)), "etas must be"),
        (lambda p: optim.Rprop([p], step_sizes=(2, 1)), "step_sizes must be"),
        (lambda p: optim.Adafactor([p], eps=1e-8), "eps must be two"),
        (lambda p: optim.Adafactor([p], d=0.5), "d must be"),
        (lambda p: optim.Adafactor([p], beta2_decay=0.8), "beta2_decay must be"),
        (lambda p: optim.Muon([p]), "not a matrix"),
        (lambda p: optim.Muon([p], adjust_lr_fn="rms"), "match_rms_adamw"),
        (lambda p: optim.Muon([p], ns_steps=2.5), "ns_steps must be"),
        (lambda p: optim.lr_scheduler.CyclicLR(optim.SGD([p]), 0.1, 1, mode="sine"), "triangular2"),
        (lambda p: optim.lr_scheduler.CyclicLR(optim.Rprop([p]), 0.1, 1), "no momentum"),
        (lambda p: optim.swa_utils.SWALR(optim.SGD([p]), 0.1, anneal_epochs=-1), "anneal_epochs"),
        (lambda p: optim.swa_utils.get_ema_multi_avg_fn(2), "decay must be"),
        (lambda p: optim.swa_utils.AveragedModel(ad.nn.ReLU(), avg_fn=max, multi_avg_fn=max), "not both"),
        (lambda p: optim.swa_utils.AveragedModel(ad.nn.Linear(2, 2)).update_parameters(ad.nn.Linear(2, 1)), "shapes"),
        (lambda p: optim.LBFGS([p], line_search_fn="armijo"), "strong_wolfe"),
        (lambda p: optim.LBFGS([{"params": [p]}, {"params": []}]), "one group"),
        (lambda p: optim.LBFGS([p]).step(), "needs a closure"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ad.AutodiffError, match=message):
        build(ad.zeros(2, requires_grad=True))


def minimize(function, x, **options):
    optimizer = optim.LBFGS([x], max_iter=200, **options)

    def closure():
        optimizer.zero_grad()
        loss = function(x)
        loss.backward()
        return loss

    return optimizer.step(closure).item()


@pytest.mark.parametrize("line_search_fn", [None, "strong_wolfe"])
def test_lbfgs_solves_rosenbrock_and_returns_the_first_loss(line_search_fn):
    x = ad.tensor([-1.2, 1.0], dtype=ad.float64, requires_grad=True)
    first = minimize(lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, x, line_search_fn=line_search_fn)
    assert first == pytest.approx(24.2)
    np.testing.assert_allclose(x.tolist(), [1, 1], atol=1e-4)


def test_the_line_search_backs_away_from_nan():
    x = ad.tensor([0.3], dtype=ad.float64, requires_grad=True)
    minimize(lambda x: (10 * x - x.log()).sum(), x, line_search_fn="strong_wolfe")
    assert x.item() == pytest.approx(0.1, abs=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_every_group_names_its_parameters_or_none_does(order):
    first, second = [{"params": [("a", ad.ones(1))]}, {"params": [ad.ones(1)]}][::order]
    optimizer = ad.optim.SGD([first])
    with pytest.raises(ad.ArgumentError, match="every group names"):
        optimizer.add_param_group(second)
    assert len(optimizer.param_groups) == 1


def test_adam_refuses_the_tensor_settings_that_pytorch_does():
    with pytest.raises(ad.ArgumentError, match="two numbers or two tensors"):
        ad.optim.AdamW([ad.ones(1)], betas=(0.9, ad.tensor(0.99)))
    with pytest.raises(ad.ArgumentError, match="capturable"):
        ad.optim.Adam([ad.ones(1)], lr=ad.tensor(0.1), foreach=True)
