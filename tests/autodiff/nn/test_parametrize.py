"""Parametrizations, lazy layers and customised loading, in every mode."""

import copy
import pickle

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.nn.utils import parametrizations, parametrize
from autodiff.testing import assert_close

NORMS = [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.weight_norm, nn.utils.spectral_norm]
may_go_lazy = pytest.mark.filterwarnings("ignore::UserWarning")


def trained(build, device, wrap):
    ad.manual_seed(0)
    net = build().to(device)
    optimizer = ad.optim.Adam(net.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        (net(x).square().mean() - net(x * 3).mean()).backward()
        optimizer.step()

    step = wrap(step)
    for n in range(4):
        step(ad.arange(12.0, device=device).reshape(4, 3).add(n).sin())
    return dict(net.state_dict())


def lazily(step):
    def call(x):
        with ad.lazy():
            step(x)

    return call


@may_go_lazy
@pytest.mark.parametrize("wrap", [ad.compile, lazily])
@pytest.mark.parametrize("norm", NORMS)
def test_a_normalised_layer_trains_alike_in_every_mode(norm, wrap, device):
    def build():
        return norm(nn.Linear(3, 2))

    assert_close(trained(build, device, wrap), trained(build, "cpu", lambda step: step), check_device=False)


@may_go_lazy
def test_a_compiled_spectral_norm_may_be_called_twice_before_the_backward_pass(device):
    layer = nn.utils.spectral_norm(nn.Linear(3, 1)).to(device)  # with one row, one iteration is exact
    fast, x = ad.compile(layer), ad.randn(4, 3, device=device)
    for _ in range(3):
        (fast(x).mean() - fast(x * 3).mean()).backward()
    weight = layer.weight_orig.detach().requires_grad_()
    (-6 * (x @ (weight / weight.norm()).T).mean()).backward()
    assert_close(layer.weight_orig.grad, weight.grad)


class Scaled(nn.Module):
    factor = 2.0

    def forward(self, x):
        return x * self.factor


@pytest.mark.parametrize("norm", NORMS[:2])
def test_a_parametrized_layer_is_replayed(norm):
    fast = ad.compile(norm(nn.Linear(3, 2)), fullgraph=True)
    with ad.no_grad():
        assert [fast(ad.ones(3)).shape for _ in range(3)] == [(2,)] * 3


@may_go_lazy
def test_a_compiled_step_follows_changes_to_parametrizations_and_their_cache():
    layer, x = nn.Linear(1, 1, bias=False).requires_grad_(False), ad.ones(1)
    nn.init.ones_(layer.weight)
    fast = ad.compile(lambda x: layer(x))

    def results():
        return {fast(x).item() for _ in range(3)}

    assert results() == {1}
    parametrize.register_parametrization(layer, "weight", scaled := Scaled())
    assert results() == {2}
    with parametrize.cached():
        assert results() == {2}
        layer.parametrizations.weight.original.fill_(2)
        assert results() == {2}
    scaled.factor = 3.0
    assert results() == {6}
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    assert results() == {2}


def test_a_copy_of_a_parametrized_layer_stands_alone():
    layer = parametrize.register_parametrization(nn.Linear(2, 2), "weight", Scaled())
    twin = parametrize.remove_parametrizations(copy.deepcopy(layer), "weight")
    assert type(twin) is nn.Linear and twin.weight.tolist() == layer.weight.tolist()
    with pytest.raises(NotImplementedError, match="state_dict"):
        pickle.dumps(layer)


def test_a_refused_parametrization_changes_nothing():
    layer = nn.Linear(2, 2)
    before = layer.weight.tolist()
    with pytest.raises(ValueError, match="unsafe=True"):
        parametrize.register_parametrization(layer, "weight", nn.Flatten(0))
    assert type(layer) is nn.Linear and layer.weight.tolist() == before
    parametrize.register_parametrization(layer, "weight", Scaled())
    with pytest.raises(RuntimeError, match="no right_inverse"):
        layer.weight = ad.ones(2, 2)
    with pytest.raises(KeyError, match="parametrized"):
        layer.weight = nn.Parameter(ad.ones(2, 2))
    with pytest.raises(ValueError, match="no parameter or buffer named 'wieght'"):
        parametrizations.weight_norm(layer, "wieght")
    with pytest.raises(ValueError, match="no WeightNorm"):
        nn.utils.remove_weight_norm(layer)


@may_go_lazy
@pytest.mark.parametrize("wrap", [ad.compile, lazily])
def test_lazy_layers_train_with_an_optimizer_made_before_their_first_call(wrap, device):
    def build():
        return nn.Sequential(nn.LazyLinear(4, bias=False), nn.LazyBatchNorm1d(), nn.LazyLinear(2))

    state = trained(build, device, wrap)
    assert_close(state, trained(build, device, lambda step: step), rtol=1e-4, atol=1e-4)
    assert state["0.weight"].device == device and not np.allclose(state["1.weight"].tolist(), 1)


@pytest.mark.parametrize(
    "use", [lambda p: p.shape, lambda p: p.numel(), lambda p: p.sum(), nn.init.zeros_, lambda p: p.data.normal_()]
)
def test_a_parameter_without_a_shape_cannot_be_used(use):
    layer = nn.LazyLinear(2).double()
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        with pytest.raises(ValueError, match="no shape yet"):
            use(twin.weight)
    assert twin(ad.ones(3, dtype=ad.float64)).shape == (2,) and layer.has_uninitialized_params()


def test_a_lazy_layer_keeps_what_was_loaded_and_checks_the_input_against_it():
    layer = nn.LazyLinear(2)
    layer.load_state_dict({"weight": ad.ones(2, 3)}, strict=False)
    with pytest.raises(ValueError, match=r"loaded has \[2, 3\]"):
        layer(ad.ones(4))
    layer(ad.ones(3))
    assert layer.weight.tolist() == [[1] * 3] * 2 and layer.bias.abs().min() > 0


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_a_failed_load_changes_nothing_even_where_hooks_saw_it_begin(hooked, assign):
    net, seen = nn.Sequential(nn.LayerNorm(1), nn.LazyLinear(1, bias=False)), []
    before = list(net.parameters())
    if hooked:
        net.register_load_state_dict_post_hook(lambda module, keys: seen.append(module[0].weight.item()))
    with pytest.raises(RuntimeError, match=r"Missing keys: '0\.bias'"):
        net.load_state_dict({"0.weight": ad.full((1,), 5.0), "1.weight": ad.ones(1, 4)}, assign=assign)
    assert seen == [5] * hooked and net[0].weight.item() == 1 and net[1].has_uninitialized_params()
    assert all(old is new for old, new in zip(before, net.parameters(), strict=True))
    assert net[1](ad.ones(7)).shape == (1,)


def test_a_public_hook_cannot_replace_a_state_dict():
    layer = nn.Linear(1, 1)
    layer.register_state_dict_post_hook(lambda *args: {})
    with pytest.raises(RuntimeError, match="must return None"):
        layer.state_dict()


def test_to_empty_keeps_the_parameters_and_their_shapes(device):
    layer = nn.BatchNorm1d(3)
    weight = layer.weight
    layer.to_empty(device=device).reset_parameters()
    assert layer.weight is weight and weight.device == device and layer.running_var.tolist() == [1, 1, 1]
