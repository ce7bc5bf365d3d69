import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.embed.weight
        self.body = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU())
        self.table = nn.ModuleDict({"a": nn.Tanh()})
        self.register_buffer("cache", ad.ones(2), persistent=False)
        self.rate, self.notes = 0.5, []

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))


def values(module):
    return {name: x.tolist() for name, x in module.state_dict().items()}


def test_a_tied_weight_is_trained_once_and_saved_under_both_names():
    net = Tied()
    assert [name for name, _ in net.named_parameters()] == ["embed.weight", "head.bias", "body.0.weight", "body.0.bias"]
    assert {"embed.weight", "head.weight", "body.0.num_batches_tracked"} <= set(net.state_dict())
    assert "cache" not in net.state_dict()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_classes_ties_and_strategy_and_shares_nothing(duplicate):
    net = Tied().requires_grad_(True, checkpointing="balanced")
    net.head.bias.requires_grad = False
    net.head.bias.tag = ["no decay"]
    twin, before = duplicate(net), values(net)
    assert values(twin) == before
    assert type(twin.head.weight) is nn.Parameter and twin.head.weight is twin.embed.weight
    assert twin.head.weight.autodiff.checkpointing == "balanced"
    assert not twin.head.bias.requires_grad and twin.head.bias.tag == ["no decay"]
    twin(ad.arange(4)).sum().backward()
    nn.init.zeros_(twin.head.weight)
    twin.head.bias = None
    assert values(net) == before and net.head.weight.grad is None
    assert twin.head.bias is None and "head.bias" not in twin.state_dict()


def test_attributes_follow_edits_to_the_dictionaries():
    layer, other = nn.Linear(1, 1), ad.ones(1, 1)
    layer._parameters.update(weight=other)
    del layer._parameters["bias"]
    assert layer.weight is other and not hasattr(layer, "bias")
    layer._modules = {"child": nn.ReLU()}
    assert list(layer.children()) == [layer.child]


def test_a_name_holds_one_kind_of_member():
    net = Tied()
    net.rate = nn.Parameter(ad.ones(1))
    net.cache = nn.ReLU()
    assert net.get_parameter("rate") is net.rate and net.get_submodule("cache") is net.cache and not net._buffers
    with pytest.raises(TypeError, match=r"nn\.Parameter"):
        net.rate = ad.ones(1)
    for name in ("a.b", "", "forward", "head"):
        with pytest.raises(KeyError):
            net.register_buffer(name, ad.ones(1))
    with pytest.raises(AttributeError, match="missing"):
        net.get_buffer("body.0.missing")


def test_a_dropped_model_is_freed_without_the_collector():
    gc.disable()
    try:
        net = Tied()
        net(ad.arange(3)).sum().backward()
        storage = weakref.ref(net.head.weight.storage)
        del net
        assert storage() is None
    finally:
        gc.enable()


def test_moving_keeps_identity_and_takes_gradients_along(device):
    layer = nn.BatchNorm1d(2)
    layer(ad.randn(3, 2)).sum().backward()
    before = [*layer.parameters(), *layer.buffers()]
    assert layer.to(device, ad.float16) is layer
    assert all(old is new and new.device == device for old, new in zip(before, [*layer.parameters(), *layer.buffers()]))
    assert (layer.bias.grad.device, layer.bias.grad.dtype, layer.bias.grad.tolist()) == (device, ad.float16, [3, 3])
    assert layer.num_batches_tracked.dtype is ad.int64


def test_a_failed_load_lists_every_fault_and_changes_nothing():
    net, state = Tied(), Tied().state_dict()
    state |= {"head.bias": ad.zeros(2), "body.0.bias": np.zeros(3), "stray": ad.zeros(1)}
    del state["body.0.weight"]
    before = values(net)
    with pytest.raises(RuntimeError) as error:
        net.load_state_dict(state)
    assert all(key in str(error.value) for key in ("head.bias", "body.0.bias", "stray", "body.0.weight"))
    with pytest.raises(RuntimeError, match="size mismatch"):
        net.load_state_dict(state, strict=False)
    assert values(net) == before


def test_loading_copies_in_place_even_from_the_module_itself():
    norm = nn.LayerNorm(2)
    storage = norm.weight.storage
    norm.load_state_dict({"weight": norm.bias, "bias": norm.weight})
    assert values(norm) == {"weight": [0, 0], "bias": [1, 1]} and norm.weight.storage is storage


def test_assign_takes_the_given_tensors():
    norm, state = nn.LayerNorm(2), nn.LayerNorm(2).double().state_dict()
    norm.load_state_dict(state, assign=True)
    assert norm.weight.storage is state["weight"].storage and norm.weight.requires_grad


def tied(device="cpu"):
    net = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    net[1].weight = net[0].weight
    return net.to(device)


def test_tied_weights_train_as_one_after_an_assigning_load(device):
    def trained(assign):
        net = tied(device)
        net.load_state_dict({key: x.clone() for key, x in state.items()}, assign=assign)
        assert net[0].weight is net[1].weight
        optimizer, fast = ad.optim.Adam(net.parameters(), lr=0.1), ad.compile(net)
        for _ in range(3):
            optimizer.zero_grad()
            fast(ad.tensor([0, 2], device=device)).square().sum().backward()
            optimizer.step()
        return values(net)

    state = tied(device).state_dict()
    assert trained(assign=True) == trained(assign=False)


@pytest.mark.parametrize("key", ["0.weight", "1.weight"])
def test_assigning_one_name_of_a_tie_replaces_them_all(key):
    net, weight, table = tied(), ad.ones(3, 2), ad.ones(2)
    net[0].register_buffer("table", ad.zeros(2))
    net[1].register_buffer("table", net[0].table, persistent=False)
    net.load_state_dict({key: weight, "0.table": table}, strict=False, assign=True)
    assert net[0].weight is net[1].weight and net[0].weight.storage is weight.storage
    assert net[0].table is net[1].table is table and "1.table" not in net.state_dict()


def test_assigning_two_values_to_a_tie_keeps_both_and_says_so():
    (net := tied()).append(nn.Linear(2, 3, bias=False))
    net[2].weight = net[0].weight
    state = {"0.weight": ad.ones(3, 2), "1.weight": ad.zeros(3, 2), "2.weight": ad.zeros(3, 2)}
    with pytest.warns(UserWarning, match=r"'0\.weight' and '1\.weight' were tied") as caught:
        net.load_state_dict(state, assign=True)
    assert [layer.weight.sum().item() for layer in net] == [6, 0, 0] and net[1].weight is net[2].weight
    assert caught[0].filename == __file__


def test_extra_state_is_saved():
    class Counting(nn.Module):
        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    old, new = nn.Sequential(Counting()), nn.Sequential(Counting())
    old[0].count = 3
    new.load_state_dict(old.state_dict())
    assert new[0].count == 3


def test_hooks_replace_values_and_gradients_until_removed():
    layer, x = nn.ReLU(), ad.ones(1, requires_grad=True)
    with (
        layer.register_forward_pre_hook(lambda module, args: args[0] * 2),
        layer.register_forward_hook(lambda module, args, output: output + 1),
        layer.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 5,)),
    ):
        (y := layer(x)).backward()
    assert (y.item(), x.grad.item(), layer(x).item()) == (3, 10, 1)


def test_functional_call_reaches_the_attributes_and_puts_them_back():
    layer = nn.Linear(1, 1)
    weight, given = layer.weight, {"weight": ad.full((1, 1), 3.0), "bias": ad.ones(1)}
    assert ad.func.functional_call(layer, given, (ad.ones(1),)).item() == 4
    assert layer.weight is weight


def test_a_parameter_is_a_leaf_that_shares_its_data():
    data = ad.ones(2, requires_grad=True) * 2
    parameter = nn.Parameter(data)
    assert parameter.is_leaf and parameter.storage is data.storage and type(parameter + 1) is ad.Tensor
    assert repr(parameter).startswith("Parameter containing:\ntensor(")
    with pytest.raises(TypeError):
        nn.Parameter(ad.arange(2))


def test_containers_refuse_what_they_cannot_hold():
    layers = nn.ModuleList([nn.ReLU()])
    with pytest.raises(TypeError, match="Module"):
        layers.insert(0, ad.relu)
    with pytest.raises(IndexError):
        layers[1]
    with pytest.raises(NotImplementedError, match="forward"):
        layers(1)
    assert len(layers) == 1


class Caching(nn.Linear):
    """Converts a tensor that is not registered."""

    def __init__(self):
        super().__init__(2, 2)
        self.table, self.calls = ad.rand(2), []

    def _apply(self, fn, recurse=True):
        super()._apply(fn, recurse)
        self.table = fn(self.table)
        self.calls.append(fn)
        return self


def test_a_descendant_that_overrides_apply_is_called_once():
    child, plain = Caching(), nn.Linear(2, 2)
    weight = plain.weight = child.weight
    net = nn.Sequential(plain, nn.Sequential(child), child).double()
    assert {x.dtype for x in (child.table, *net.parameters())} == {ad.float64} and len(child.calls) == 1
    assert plain.weight is child.weight is weight


def test_an_override_of_apply_can_keep_its_dtype():
    class Pinned(nn.Linear):
        def _apply(self, fn):
            return self

    net = nn.Sequential(nn.Linear(2, 2), Pinned(2, 2)).half()
    assert [layer.weight.dtype for layer in net] == [ad.float16, ad.float32]


def test_an_override_of_apply_that_refuses_leaves_the_module_whole():
    class Refusing(nn.Module):
        def _apply(self, fn):
            raise ValueError("not this")

    def contents():
        tensors = [net[1].table, *net.parameters(), *(p.grad for p in net.parameters())]
        return [(x.dtype, x.tolist()) for x in tensors]

    net = nn.Sequential(nn.Linear(2, 2), Caching(), Refusing())
    net[:2](ad.rand(2)).sum().backward()
    before = contents()
    with pytest.raises(ValueError, match="not this"):
        net.half()
    assert contents() == before
