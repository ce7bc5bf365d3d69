"""Programs that use parametrizations, lazy layers and the hooks of state dicts, run with both libraries."""

import copy
import importlib

import numpy as np
import pytest
import torch

import autodiff as ad
from tests.torch_parity.nn.comparison import compare_modules, normal

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.filterwarnings("ignore::FutureWarning")]

LAYERS = {
    "linear": (lambda nn: nn.Linear(3, 4), "weight", normal(2, 3)),
    "bias": (lambda nn: nn.Linear(3, 4), "bias", normal(2, 3)),
    "conv": (lambda nn: nn.Conv2d(2, 3, 2), "weight", normal(1, 2, 3, 3)),
    "transposed": (lambda nn: nn.ConvTranspose1d(2, 3, 2), "weight", normal(1, 2, 3)),
    "recurrent": (lambda nn: nn.GRUCell(2, 3), "weight_hh", (normal(1, 2), normal(1, 3))),
}


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("norm", "options"),
    [
        *(("weight_norm", {"dim": dim}) for dim in (0, None, -1)),
        ("spectral_norm", {}),
        ("spectral_norm", {"n_power_iterations": 3, "dim": 0}),
    ],
)
def test_normalised_weights(norm, options, layer, older):
    make, name, inputs = LAYERS[layer]

    def build(T):
        return getattr(T.nn.utils if older else T.nn.utils.parametrizations, norm)(make(T.nn), name, **options)

    compare_modules(build, inputs if isinstance(inputs, tuple) else (inputs,), modes=(True, True, False))


def counted(T, *shape):
    return T.arange(1.0, np.prod(shape) + 1).reshape(shape)


def linear(T):
    layer = T.nn.Linear(2, 2)
    layer.load_state_dict({"weight": counted(T, 2, 2), "bias": counted(T, 2)})
    return layer


def shown(module):
    return type(module).__name__, [(key, x.tolist()) for key, x in module.state_dict().items()]


def chains(T):
    class Doubled(T.nn.Module):
        def forward(self, x):
            return 2 * x

        def right_inverse(self, x):
            return x / 2

    class Symmetric(T.nn.Module):
        def forward(self, x):
            return x.triu() + x.triu(1).T

    P, seen = T.nn.utils.parametrize, []
    for leave in (True, False):
        layer = linear(T)
        weight = layer.weight
        P.register_parametrization(layer, "weight", Doubled())
        P.register_parametrization(layer, "bias", Doubled())
        layer.weight = counted(T, 2, 2) * 3
        P.register_parametrization(layer, "weight", Symmetric())
        twin = copy.deepcopy(layer)
        seen += [shown(layer), repr(layer), layer.weight.tolist(), layer.parametrizations.weight.original is weight]
        seen += [P.is_parametrized(layer, name) for name in (None, "bias", "other")]
        seen.append(P.type_before_parametrizations(layer).__name__)
        for name in ("weight", "bias"):
            seen.append(shown(P.remove_parametrizations(layer, name, leave)))
        seen += [layer.weight is weight, shown(twin)]
    return seen


def several_originals(T):
    class RankOne(T.nn.Module):
        def forward(self, column, row):
            return column.outer(row)

        def right_inverse(self, x):
            return x[:, 0].clone(), x[0].clone()

    P = T.nn.utils.parametrize
    layer = P.register_parametrization(linear(T), "weight", RankOne())
    layer(counted(T, 2)).sum().backward()
    seen = [shown(layer), [p.grad.tolist() for p in layer.parameters()]]
    return seen, shown(P.remove_parametrizations(layer, "weight")), layer.weight.requires_grad


def caching(T):
    class Counting(T.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x + self.calls

    P, norm = T.nn.utils.parametrize, T.nn.BatchNorm1d(1)
    P.register_parametrization(norm, "running_mean", Counting())
    with P.cached():
        with P.cached():
            seen = [norm.running_mean.item()]
        seen.append(norm.running_mean.item())
    return seen, norm.running_mean.item(), [name for name, _ in norm.named_buffers()]


def older_forms(T):
    utils, layer = T.nn.utils, T.nn.utils.weight_norm(linear(T))
    newer = utils.parametrizations.weight_norm(T.nn.Linear(2, 2))
    newer.load_state_dict(layer.state_dict())
    with T.no_grad():
        layer.weight_g.fill_(2)
    spectral = utils.spectral_norm(linear(T), n_power_iterations=20)
    T.nn.init.constant_(spectral.weight, 3)
    spectral(counted(T, 2))
    seen = [spectral.state_dict()._metadata[""], spectral.weight_orig.tolist()]
    for module in (newer, utils.remove_weight_norm(layer), utils.remove_spectral_norm(spectral)):
        seen.append((list(module.state_dict()), module.weight.detach().double().numpy().round(4).tolist()))
    return seen


def lazy_layers(T):
    nn, seen = T.nn, []
    layers = [(nn.LazyLinear(3), (2, 4)), (nn.LazyLinear(3, bias=False), (5,))]
    for rank in (1, 2, 3):
        shape = (2, 4, *[3] * rank)
        layers += [(getattr(nn, f"Lazy{kind}{rank}d")(6, 2, groups=2), shape) for kind in ("Conv", "ConvTranspose")]
        layers += [(getattr(nn, f"Lazy{kind}Norm{rank}d")(), shape) for kind in ("Batch", "Instance")]
    for layer, shape in layers:
        seen.append([(key, nn.parameter.is_lazy(x)) for key, x in layer.state_dict().items()])
        output = layer.double()(counted(T, *shape).double())
        sizes = [getattr(layer, name, None) for name in ("in_features", "in_channels", "num_features")]
        seen += [
            type(layer).__name__,
            sizes,
            tuple(output.shape),
            [tuple(x.shape) for x in layer.state_dict().values()],
        ]
        if hasattr(layer, "running_var"):
            seen.append(layer.running_var.numpy().round(6).tolist())
    return seen


def lazy_loading(T):
    layer = T.nn.LazyLinear(2)
    optimizer = T.optim.SGD(layer.parameters(), lr=0.5)
    layer.load_state_dict(T.nn.LazyLinear(2).state_dict())
    seen = [layer.has_uninitialized_params()]
    layer.load_state_dict(linear(T).state_dict())
    seen += [layer.has_uninitialized_params(), shown(layer)]
    layer(counted(T, 2)).sum().backward()
    optimizer.step()
    return seen, shown(layer), repr(layer)


def own_lazy_module(T):
    class Scale(T.nn.modules.lazy.LazyModuleMixin, T.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = T.nn.UninitializedParameter()
            self.register_buffer("shift", T.nn.UninitializedBuffer())

        def initialize_parameters(self, x, *, times):
            for tensor in (self.scale, self.shift):
                tensor.materialize(x.shape)
                T.nn.init.constant_(tensor, times)

        def forward(self, x, *, times):
            return x * self.scale + self.shift

    layer = Scale()
    return [layer(counted(T, 3), times=n).tolist() for n in (2, 5)], shown(layer), type(layer.scale).__name__


def state_dict_hooks(T):
    def rename(module, state, prefix, metadata):
        state[prefix + "kernel"] = state.pop(prefix + "weight")
        metadata["renamed"] = True

    def rename_back(module, state, prefix, metadata, strict, missing, unexpected, errors):
        seen.append((module is net[0], list(state), prefix, dict(metadata), strict))
        state[prefix + "weight"] = state.pop(prefix + "kernel") * 2

    def forgive(module, keys):
        seen.append((list(keys.missing_keys), list(keys.unexpected_keys), net[0].weight.tolist()))
        keys.unexpected_keys.clear()

    net, seen = T.nn.Sequential(linear(T), T.nn.BatchNorm1d(2)), []
    net[0].register_state_dict_pre_hook(lambda module, prefix, keep_vars: seen.append((prefix, keep_vars)))
    net[0].register_state_dict_post_hook(rename)
    net[0].register_load_state_dict_pre_hook(rename_back)
    net[1]._register_load_state_dict_pre_hook(lambda state, prefix, *rest: seen.append((prefix, len(rest))))
    net.register_load_state_dict_post_hook(forgive)
    state = net.state_dict()
    state["1.stray"] = state["stray"] = T.zeros(1)
    seen += [tuple(net.load_state_dict(state)), list(state), dict(state._metadata)]
    with net._register_state_dict_hook(lambda module, state, prefix, metadata: {"count": len(state)}):
        seen.append(net.state_dict())
    return seen, shown(net)


def overrides(T):
    class Versioned(T.nn.Linear):
        _version = 3

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "checksum"] = self.weight.detach().sum()

        def _load_from_state_dict(self, state, prefix, metadata, strict, missing, unexpected, errors):
            checksum = state.pop(prefix + "checksum")
            super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
            seen.append((metadata.get("version"), bool(checksum == self.weight.sum())))

    old, new, seen = T.nn.Sequential(Versioned(2, 2)), T.nn.Sequential(Versioned(2, 2)), []
    new.load_state_dict(old.state_dict())
    new.load_state_dict(dict(old.state_dict()), assign=True)
    wrapped = T.nn.ModuleDict({"module": old}).state_dict()
    T.nn.modules.utils.consume_prefix_in_state_dict_if_present(wrapped, "module.")
    return seen, list(wrapped), dict(wrapped._metadata)


def private_bases(T):
    def module(name):
        return importlib.import_module(f"{T.__name__}.nn.modules.{name}")

    conv = module("conv")._ConvNd(2, 4, (3, 1), (1, 1), (1, 0), (1, 1), False, (0, 0), 2, True, "zeros")
    kinds = [module("batchnorm")._BatchNorm, module("instancenorm")._InstanceNorm, module("dropout")._DropoutNd]
    kinds += [module("conv")._ConvNd, module("loss")._WeightedLoss, module("sparse").Embedding]
    layers = [T.nn.LazyBatchNorm2d(), T.nn.InstanceNorm1d(1), T.nn.Dropout(), T.nn.ConvTranspose1d(1, 1, 1)]
    fan = T.nn.init._calculate_correct_fan(conv.weight, "fan_out")
    facts = [isinstance(layer, kind) for layer in layers[1:] for kind in kinds]
    return tuple(conv.weight.shape), list(conv._reversed_padding_repeated_twice), fan, facts


@pytest.mark.parametrize(
    "program",
    [
        *(chains, several_originals, caching, older_forms),
        *(lazy_layers, lazy_loading, own_lazy_module),
        *(state_dict_hooks, overrides, private_bases),
    ],
)
def test_same_answer(program):
    assert program(ad) == program(torch)


@pytest.mark.parametrize("sizes", [(3, 3), (2, 4), (4, 2)])
@pytest.mark.parametrize("orthogonal_map", [None, "matrix_exp", "cayley", "householder"])
def test_orthogonal_weights(orthogonal_map, sizes):
    theirs, ours = (
        T.nn.utils.parametrizations.orthogonal(T.nn.Linear(*sizes), "weight", orthogonal_map) for T in (torch, ad)
    )
    ours.weight = start = ad.nn.init.orthogonal_(ad.empty(sizes[::-1]))
    ad.testing.assert_close(ours.weight, start)
    original = theirs.parametrizations.weight.original
    original.data += torch.tensor(normal(*sizes[::-1])).fill_diagonal_(0)
    ours.load_state_dict({key: ad.tensor(value) for key, value in theirs.state_dict().items()})
    for T, layer in ((torch, theirs), (ad, ours)):
        (layer.weight * counted(T, *sizes[::-1])).sum().backward()
    np.testing.assert_allclose(ours.weight.detach(), theirs.weight.detach(), atol=1e-5)
    np.testing.assert_allclose(ours.parametrizations.weight.original.grad, original.grad, atol=1e-4)


PRUNINGS = {
    "twice": lambda prune, a, b: [prune.l1_unstructured(a, "weight", amount) for amount in (0.3, 2)],
    "slices": lambda prune, a, b: [prune.ln_structured(a, "weight", 0.3, n, 0) for n in (2, 1)],
    "mixed": lambda prune, a, b: prune.ln_structured(prune.l1_unstructured(a, "weight", 3), "weight", 1, 2, -1),
    "scores": lambda prune, a, b: prune.l1_unstructured(a, "weight", 4, importance_scores=1 / a.weight),
    "mask": lambda prune, a, b: prune.custom_from_mask(prune.identity(b, "bias"), "weight", b.weight > 0),
    "removed": lambda prune, a, b: prune.remove(prune.l1_unstructured(a, "weight", 0.5), "weight"),
    "global": lambda prune, a, b: [
        prune.global_unstructured([(a, "weight"), (b, "weight")], prune.L1Unstructured, amount=0.3) for _ in range(2)
    ],
}


@pytest.mark.parametrize("name", PRUNINGS)
def test_pruning(name):
    def trained(T):
        prune = importlib.import_module(f"{T.__name__}.nn.utils.prune")
        model = T.nn.Sequential(T.nn.Linear(3, 5), T.nn.Linear(5, 2))
        for n, parameter in enumerate(model.parameters()):
            parameter.data = (counted(T, *parameter.shape) * (n + 1.3)).sin()
        optimizer = T.optim.SGD(model.parameters(), 0.01)
        PRUNINGS[name](prune, *model)
        for _ in range(2):
            model(counted(T, 2, 3)).sum().backward()
            optimizer.step()
        return prune.is_pruned(model), model.state_dict()

    (is_pruned, ours), (expected, theirs) = trained(ad), trained(torch)
    assert is_pruned == expected and list(ours) == list(theirs)
    for key in ours:
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-5)


def test_pruning_at_random_and_by_too_much():
    prune, layer = ad.nn.utils.prune, ad.nn.Linear(4, 6)
    with pytest.raises(ValueError, match="amount"):
        prune.l1_unstructured(layer, "weight", 25)
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert prune.random_structured(layer, "weight", 2, 0).weight_mask.sum(1).sort()[0].tolist() == [0, 0, 4, 4, 4, 4]
    assert prune.random_unstructured(layer, "weight", 0.5).weight.count_nonzero() == 8
