"""Runs a layer or a function with both libraries, and compares outputs, gradients and state in float64."""

import itertools

import numpy as np
import pytest
import torch

import autodiff as ad

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape)


def chance(*shape):
    return RNG.uniform(0.05, 0.95, shape)


def labels(count, *shape):
    return np.asarray(RNG.integers(0, count, shape))


def signs(*shape):
    return Fixed(RNG.choice([-1.0, 1.0], shape))


def forbidden(*shape):
    """A mask that leaves each query its first key."""
    return (RNG.random(shape) < 0.4) & (np.arange(shape[-1]) > 0)


class Fixed:
    """An array that takes no gradient."""

    def __init__(self, array):
        self.array = array


def convert(T, value, leaves=None):
    if isinstance(value, Fixed):
        return T.tensor(value.array)
    if isinstance(value, np.ndarray):
        if leaves is None or value.dtype.kind != "f":
            return T.tensor(value)
        return leaves.setdefault(id(value), T.tensor(value, requires_grad=True))
    if isinstance(value, dict):
        return {name: convert(T, item, leaves) for name, item in value.items()}
    return tuple(convert(T, item, leaves) for item in value) if isinstance(value, tuple) else value


def flat(value):
    return [x for item in value for x in flat(item)] if isinstance(value, tuple | list) else [value]


def observe(T, function, inputs, keywords, parameters=()):
    """The outputs, and the gradients of a fixed mixture of them."""
    leaves = {}
    outputs = flat(function(*convert(T, inputs, leaves), **convert(T, keywords, leaves)))
    tracked = [x for x in outputs if x is not None and x.requires_grad]
    total = sum((x * T.tensor(np.cos(np.arange(x.numel())).reshape(x.shape))).sum() for x in tracked)
    wanted = [*leaves.values(), *parameters]
    return outputs + list(T.autograd.grad(total, wanted, materialize_grads=True) if tracked else [])


def assert_same(ours, theirs):
    for got, want in zip(ours, theirs, strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            np.testing.assert_allclose(got.detach().numpy(), want.detach().numpy(), 1e-8, 1e-9, strict=True)


def compare_modules(build, inputs, keywords=None, modes=(True,)):
    ours, theirs = build(ad).double(), build(torch).double()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [name for name, _ in ours.named_modules()] == [name for name, _ in theirs.named_modules()]
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(torch.tensor(normal(*parameter.shape)) * 0.3)
    ours.load_state_dict({name: ad.tensor(x.numpy()) for name, x in theirs.state_dict().items()})
    for mode in modes:
        pairs = ((ad, ours), (torch, theirs))
        assert_same(*(observe(T, m.train(mode), inputs, keywords or {}, m.parameters()) for T, m in pairs))
        assert_same(ours.state_dict().values(), theirs.state_dict().values())


def compare_functions(function, *inputs):
    assert_same(*(observe(T, lambda *x, T=T: function(T.nn, *x), inputs, {}) for T in (ad, torch)))


def grid(**options):
    return [dict(zip(options, values)) for values in itertools.product(*options.values())]


class Cases(list):
    """Layers by name, with their arguments and inputs."""

    def add(self, name, args, inputs, options=({},), **call):
        inputs = inputs if isinstance(inputs, tuple) else (inputs,)
        for chosen in options:
            self.append(pytest.param(name, args, chosen, inputs, call, id=f"{name}-{len(self)}"))

    def add_loss(self, name, inputs, **options):
        self.add(name, (), inputs, grid(reduction=["mean", "sum", "none"], **options))

    def as_test(self):
        @pytest.mark.parametrize("name, args, options, inputs, call", self)
        def test(name, args, options, inputs, call):
            modes = (True, True, False) if "Norm" in name else (True,)
            compare_modules(lambda T: getattr(T.nn, name)(*args, **convert(T, options)), inputs, call, modes)

        return test
