"""Runs one program twice, eagerly and compiled, and compares all that it yields."""

import copy
import functools
import inspect
import re

import numpy as np

import autodiff as ad
from autodiff import nn
from autodiff.compiler import structure
from autodiff.nn import functional as F
from dispatch.registry import backend_for

SETTLED = 4
"""Calls after which a function is replayed, if it can be. Its first may only set something up."""


def snapshot(value):
    return [
        np.array(x.detach().cpu().numpy()) if isinstance(x, ad.Tensor) else copy.copy(x)
        for x in structure.leaves(value)
    ]


def assert_close(found, expected, where="", rtol=2e-4, atol=2e-6):
    assert len(found) == len(expected), where
    for got, wanted in zip(found, expected):
        if isinstance(wanted, np.ndarray):
            np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol, strict=True, err_msg=where)
        else:
            assert got == wanted, where


def outcomes(program, compile, **arguments):
    ad.manual_seed(0)
    return [snapshot(value) for value in program(compile, **arguments)]


def compare(program, **arguments):
    """The eager twin stays on the CPU, since elsewhere each of its kernels would have to be built."""
    on_cpu = arguments | {"device": ad.device("cpu")} if "device" in arguments else arguments
    expected, found = outcomes(program, lambda f: f, **on_cpu), outcomes(program, ad.compile, **arguments)
    assert len(found) == len(expected) > 0
    same_primitives = backend_for(ad.device("cpu")).target() is None  # see `no_kernels`
    for n, pair in enumerate(zip(found, expected)):
        assert_close(*pair, where=f"at yield {n}", **{"rtol": 0, "atol": 0} if same_primitives else {})


def as_eager(program):
    """Make a test of a generator whose first argument is `compile`. Any others are pytest's."""

    @functools.wraps(program)
    def test(**arguments):
        compare(program, **arguments)

    test.__signature__ = inspect.Signature(list(inspect.signature(program).parameters.values())[1:])
    del test.__wrapped__
    return test


def repeat(function, *args, times=SETTLED, **kwargs):
    for _ in range(times):
        yield function(*args, **kwargs)


def assert_replayed(function):
    """A lazy call checks no guard, so it would hide a missing one. An eager twin has nothing to explain."""
    if hasattr(function, "explain"):
        assert " is replayed: " in function.explain(), function.explain()


def assert_lazy(function, reason=""):
    if hasattr(function, "explain"):
        assert re.search(f" is lazy: .*{reason}", function.explain()), function.explain()


def settle(function, *args, **kwargs):
    """`repeat`, after which the function must be replayed."""
    yield from repeat(function, *args, **kwargs)
    assert_replayed(function)


def batch(rows=4, seed=0, device="cpu"):
    rng = np.random.default_rng(seed)
    return ad.tensor(rng.standard_normal((rows, 3), np.float32), device=device), ad.tensor(
        rng.integers(0, 2, rows), device=device
    )


class Job:
    """A small classifier, with its optimizer and its step."""

    def __init__(self, compile, *middle, optimizer=None, device="cpu"):
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), *middle, nn.Linear(4, 2)).to(device)
        self.optimizer = (optimizer or functools.partial(ad.optim.SGD, momentum=0.5))(self.model.parameters(), lr=0.1)
        self.device = device
        self.step = compile(self.eager_step)

    def eager_step(self, x, y):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss

    def state(self):
        return self.model.state_dict(), [p.grad for p in self.model.parameters()]

    def run(self, steps=SETTLED, rows=4):
        for seed in range(steps):
            yield self.step(*batch(rows, seed, self.device)), self.state()

    def settle(self, steps=SETTLED, rows=4):
        yield from self.run(steps, rows)
        assert_replayed(self.step)
