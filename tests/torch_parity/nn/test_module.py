"""Programs that use `Module`, its containers and its hooks, run with both libraries."""

from collections import OrderedDict

import pytest
import torch

import autodiff as ad


def model(T):
    nn = T.nn
    net = nn.Module()
    net.first = nn.Sequential(OrderedDict(a=nn.Linear(2, 2), b=nn.BatchNorm1d(2)))
    net.again = net.first.a
    net.tied = nn.Linear(2, 2, bias=False)
    net.tied.weight = net.again.weight
    net.scale = nn.Parameter(T.ones(2))
    net.cache = nn.Buffer(T.ones(1), persistent=False)
    net.register_buffer("count", T.zeros(1))
    net.register_buffer("absent", None)
    net.table = nn.ParameterDict({"z": T.ones(1), "y": nn.Parameter(T.ones(2))})
    net.rows = nn.ParameterList([T.ones(1), T.ones(3)])
    net.heads = nn.ModuleDict({"z": nn.PReLU(), "y": nn.ReLU()})
    return net


def names(T):
    net, visited = model(T), []
    net.apply(lambda module: visited.append(type(module).__name__))
    walks = [net.named_children(), net.named_modules(prefix="p"), net.named_buffers(), net.named_parameters()]
    walks += [net.named_parameters(remove_duplicate=False), net.named_parameters(recurse=False)]
    return visited, list(net.state_dict(prefix="p.")), [[name for name, _ in walk] for walk in walks]


def loose_loading(T):
    state = model(T).state_dict()
    state["extra"] = state["first.a.extra"] = state.pop("scale")
    del state["first.b.running_var"]
    return [sorted(keys) for keys in model(T).load_state_dict(state, strict=False)]


def list_edits(T):
    seen = []
    for layers in (T.nn.Sequential(), T.nn.ModuleList()):
        layers.extend(T.nn.Linear(n, 1) for n in range(1, 5))
        layers.insert(1, T.nn.Linear(7, 1))
        layers[-1] = T.nn.Linear(8, 1)
        del layers[2]
        layers.append(layers.pop(0))
        for part in (layers, layers[1:], layers + layers):
            seen.append([(name, tuple(x.shape)) for name, x in part.state_dict().items()])
    return seen


def printing(T):
    nn = T.nn
    inner = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1, groups=2, bias=False), nn.Flatten(), nn.Dropout(0.1))
    return repr(nn.Sequential(nn.Embedding(3, 2, 0), inner, nn.ConvTranspose1d(1, 1, 2, 2, 0, 1), nn.Linear(2, 3)))


def forward_hooks(T):
    layer, seen = T.nn.Identity(), []
    layer.register_forward_pre_hook(lambda module, args: args[0] + 1)
    layer.register_forward_pre_hook(
        lambda module, args, kwargs: ((args[0] * 2,), kwargs), prepend=True, with_kwargs=True
    )
    layer.register_forward_hook(lambda module, args, kwargs, out: seen.append((args, kwargs, out)), with_kwargs=True)
    with layer.register_forward_hook(lambda module, args, out: out * 10, prepend=True):
        seen.append(layer(5))
    layer.register_forward_hook(lambda module, args, out: seen.append(out), always_call=True)
    with pytest.raises(TypeError):
        layer(None)
    return seen, layer(5)


def backward_hooks(T):
    class Two(T.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = T.nn.Parameter(T.tensor([2.0, 3.0]))

        def forward(self, x, n, y):
            return x * self.w * n, x * y, self.w * 2

    def note(module, *groups):
        seen.append([[None if g is None else g.tolist() for g in group] for group in groups])

    layer, seen = Two(), []
    layer.register_full_backward_pre_hook(lambda module, out: (out[0] * 3, *out[1:]))
    layer.register_full_backward_hook(note)
    layer.register_full_backward_hook(lambda module, given, out: tuple(g if g is None else -g for g in given))
    for enabled in (True, False):
        x = T.tensor([1.0, 2.0], requires_grad=enabled)
        a, _, c = layer(x, 2, T.ones(2))
        (a + c).sum().backward()
        note(layer, [x.grad, layer.w.grad])
    return seen


def conversion(T):
    net = model(T).double()
    return [str(x.dtype).split(".")[1] for x in net.state_dict().values()], net.tied.weight is net.again.weight


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "program", [names, loose_loading, list_edits, printing, forward_hooks, backward_hooks, conversion]
)
def test_same_answer(program):
    assert program(ad) == program(torch)
