"""A scaler skips the steps that PyTorch's skips, follows its scale, and refuses what it refuses."""

import math

import numpy as np
import pytest
import torch

import autodiff as ad


def path(library, compile, device="cpu"):
    """Two optimizers, of which one clips, and overflows that reach either."""
    a, b = (library.tensor(v, device=device, requires_grad=True) for v in ([1.0, -2.0], [3.0, 0.5]))
    first, second = library.optim.AdamW([a], lr=0.1), library.optim.SGD([b], lr=0.05, momentum=0.5, dampening=0.5)
    scaler = library.amp.GradScaler("cpu", init_scale=100.0, growth_factor=3.0, backoff_factor=0.3, growth_interval=2)

    @compile
    def step(x):
        first.zero_grad(), second.zero_grad()
        scaler.scale((a * a * x[0]).sum() + (b * b * x[1]).sum()).backward()
        scaler.unscale_(first)
        library.nn.utils.clip_grad_norm_([a], 1.0)
        scaler.step(first), scaler.step(second)
        scaler.update()

    seen = []
    for n in range(20):
        step(library.tensor([math.inf if n in (1, 7) else 1.0, math.nan if n in (0, 7, 12) else 1.0], device=device))
        if n == 15:
            scaler.update(8.0)
        seen.append([*a.tolist(), *b.tolist(), *scaler.state_dict().values(), first.state[a]["step"].item()])
    return seen


@pytest.mark.parametrize("compile", [lambda f: f, ad.compile], ids=["eager", "compiled"])
def test_the_same_path(compile, device):
    np.testing.assert_allclose(path(ad, compile, device), path(torch, lambda f: f), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("compile", [lambda f: f, ad.compile], ids=["eager", "compiled"])
def test_scaler_skips_overflowed_step(compile, device):
    def run(library, compile, device):
        net = library.nn.Linear(2, 2).to(device)
        net.load_state_dict({"weight": library.eye(2), "bias": library.ones(2)})
        optimizer, scaler = library.optim.SGD(net.parameters(), lr=0.1), library.amp.GradScaler("cpu")
        fast, skipped = compile(net), []
        for n in range(4):
            optimizer.zero_grad()
            loss = fast(library.tensor([n, 1.0], device=device)).square().mean()
            scaler.scale(loss * (math.inf if n == 1 else 1)).backward()
            scaler.unscale_(optimizer)
            library.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            before = scaler.get_scale()
            scaler.step(optimizer), scaler.update()
            skipped.append(scaler.get_scale() < before)
        assert skipped == [False, True, False, False]
        return net.weight.tolist()

    np.testing.assert_allclose(run(ad, compile, device), run(torch, lambda f: f, "cpu"), rtol=1e-5)


def after_backward(library, dtype="float32", **options):
    p = library.ones(2, dtype=getattr(library, dtype), requires_grad=True)
    scaler = library.amp.GradScaler("cpu", **options)
    scaler.scale(p.sum()).backward()
    return scaler, library.optim.SGD([p])


def test_the_scale_does_not_grow_to_infinity_and_state_dicts_go_both_ways():
    states = []
    for library, other in ((ad, torch), (torch, ad)):
        scaler, optimizer = after_backward(library, init_scale=2.0**127, growth_interval=1)
        scaler.step(optimizer), scaler.update()
        (loaded := other.amp.GradScaler("cpu")).load_state_dict(scaler.state_dict())
        states.append(loaded.state_dict())
    assert states[0] == states[1] and states[0]["scale"] == 2.0**127


MISUSES = {
    "update first": lambda L, scaler, optimizer: scaler.update(),
    "closure": lambda L, scaler, optimizer: scaler.step(optimizer, closure=int),
    "unscale twice": lambda L, scaler, optimizer: (scaler.unscale_(optimizer), scaler.unscale_(optimizer)),
    "step twice": lambda L, scaler, optimizer: (scaler.step(optimizer), scaler.step(optimizer)),
    "unscale late": lambda L, scaler, optimizer: (scaler.step(optimizer), scaler.unscale_(optimizer)),
    "no gradients": lambda L, scaler, optimizer: (optimizer.zero_grad(), scaler.step(optimizer)),
    "nothing scaled": lambda L, scaler, optimizer: L.amp.GradScaler("cpu").step(optimizer),
    "float16": lambda L, scaler, optimizer: scaler.step(after_backward(L, "float16")[1]),
    "number": lambda L, scaler, optimizer: scaler.scale(1.0),
    "growth": lambda L, scaler, optimizer: L.amp.GradScaler("cpu", growth_factor=1.0),
    "backoff": lambda L, scaler, optimizer: L.amp.GradScaler("cpu", backoff_factor=1.0),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_raises_the_same_error(misuse):
    with pytest.raises((AssertionError, RuntimeError, ValueError)) as theirs:
        MISUSES[misuse](torch, *after_backward(torch))
    with pytest.raises(theirs.type, match="GradScaler: "):
        MISUSES[misuse](ad, *after_backward(ad))
