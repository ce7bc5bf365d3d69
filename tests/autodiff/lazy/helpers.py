import math

import numpy as np

import autodiff as ad
from autodiff import nn
from autodiff.base import trees
from autodiff.tape.modes import mode
from dispatch import execute


def forget_everything():
    ad.set_default_dtype(ad.get_default_dtype())  # which forgets the decompositions
    execute.active.traces.clear()
    mode.has_compiled_graph = False  # which would make the next backward pass lazy
    ad.lazy_report(reset=True)


def wave(device, *shape, phase=0.0):
    values = np.sin(np.arange(math.prod(shape)) * 1.3 + phase + 0.4).astype(np.float32)
    return ad.tensor(values.reshape(shape), device=device)


def started(module, device):
    with ad.lazy(False):
        for n, p in enumerate(module.parameters()):
            p.data = wave("cpu", *p.shape, phase=n) * 0.7
        return module.to(device)


def perceptron(device):
    return started(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), device)


def batches(device, count=4):
    return [wave(device, 5, 3, phase=0.9 * n) for n in range(count)]


def train(net, optimizer, x):
    optimizer.zero_grad()
    loss = net(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def on_host(values):
    return [x.detach().cpu().numpy() if isinstance(x, ad.Tensor) else x for x in trees.leaves(values)]


def assert_same(lazy, eager):
    assert len(lazy) == len(eager) > 0
    for got, wanted in zip(lazy, eager):
        assert type(got) is type(wanted)
        if isinstance(wanted, np.ndarray | float):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
        else:
            assert got == wanted


def both_ways(program, *args):
    """Run a program eagerly and lazily, require the same results, and give the lazy run's report."""
    ad.manual_seed(0)
    eager = on_host(program(*args))
    ad.manual_seed(0)
    ad.lazy_report(reset=True)
    with ad.lazy():
        lazy = program(*args)
    report = ad.lazy_report()
    assert_same(on_host(lazy), eager)
    return report
