"""Random mixes of views and writes give PyTorch's values and derivatives."""

import os
import random

import numpy as np
import pytest
import torch

import autodiff as ad

PROGRAMS = int(os.environ.get("AUTODIFF_PROGRAMS", 200))

VIEWS = [
    "{a}.transpose(0, -1)",
    "{a}[1:]",
    "{a}[..., ::2]",
    "{a}[{i}]",
    "{a}[..., {i}]",
    "{a}[:0]",
    "{a}.unsqueeze(0)",
    "{a}[:2, :2]",
    "{a}.unfold(0, 2, 2)",
    "{a}.unsqueeze(0).expand(2, *{a}.shape)[1]",
    "{a}.diagonal()",
    "{a}.detach()",
    "{a}.data",
]
VALUES = ["{a} * {b}", "{a} + {b}", "({a} * 0.5).tanh()", "{a}.clone()", "{a} * 0.7", "{a}.sum(0)", "{a}.flip(0)"]
WRITES = [
    "{a}.mul_({b})",
    "{a}.add_({b}, alpha=0.5)",
    "{a}.sub_(1)",
    "{a}.mul_(0.5)",
    "{a}.copy_({b})",
    "{a}.zero_()",
    "{a}.tanh_()",
    "{a}[{i}] = {b}.sum()",
    "{a}[{i}] += {b}.sum()",
    "{a}[..., 1:] *= {b}.sum()",
]


def start(T):
    draw = np.random.default_rng(0).uniform
    x, y, constant, strided = (T.tensor(draw(-1, 1, (3, 3))) for _ in range(4))
    x.requires_grad_(), y.requires_grad_()
    if T is ad:
        y.requires_grad_(checkpointing="balanced")
    names = {"t0": x * 1, "t1": y * x, "t2": constant, "t3": strided.transpose(0, 1).detach()}
    return {"T": T, "x": x, "y": y, "flat": names["t0"].view(9), **names}


def tensors_in(scope):
    return sorted(name for name in scope if name[0] == "t" or name == "flat")


def draw_line(rng, scope):
    names = tensors_in(scope)
    a, b = rng.choice(names), rng.choice([*names, "x", "y"])
    kind = rng.choice([VIEWS, VIEWS, VALUES, WRITES, WRITES])
    if kind is WRITES and scope[a].untyped_storage().data_ptr() == scope[b].untyped_storage().data_ptr():
        b = f"{b}.clone()"  # PyTorch leaves overlapping writes undefined
    line = rng.choice(kind).format(a=a, b=b, i=rng.randrange(-1, 2))
    if kind is not WRITES:
        line = f"t{len(names)} = {line}"
    return f"with T.no_grad(): {line}" if kind is not VIEWS and rng.random() < 0.1 else line


def spelled(T, code):
    """PyTorch misses a write through `.data` and may then give a wrong gradient, so it gets `.detach()`."""
    return code.replace(".data", ".detach()") if T is torch else code


def program(seed):
    """Lines that PyTorch accepts, and its variables after them."""
    rng, lines, scope = random.Random(seed), [], start(torch)
    while len(lines) < 10:
        line = draw_line(rng, scope)
        try:
            exec(spelled(torch, line), scope)
            lines.append(line)
        except (RuntimeError, IndexError):
            scope = run(torch, lines)
    return lines, scope


def run(T, lines):
    scope = start(T)
    exec(spelled(T, "\n".join(lines)), scope)
    return scope


def derivatives(T, scope):
    inputs = scope["x"], scope["y"]
    total = sum((scope[name] * (1 + 0.1 * n)).tanh().sum() for n, name in enumerate(tensors_in(scope)))
    found = []
    for _ in range(3):
        total = total + sum((x * x * x * x).sum() for x in inputs)
        gradients = T.autograd.grad(total, inputs, create_graph=True)
        found += [g.detach().numpy() for g in gradients]
        total = sum((g * g).sum() for g in gradients)
    return found


def explained(script, function, *arguments):
    try:
        return function(*arguments)
    except ad.AutodiffError as error:
        error.add_note(script)
        raise


@pytest.mark.parametrize("batch", range(4))
def test_views_and_writes_to_third_order(batch):
    compared = 0
    for seed in range(batch, PROGRAMS, 4):
        lines, theirs = program(seed)
        script = "\n".join(lines)
        ours = explained(script, run, ad, lines)
        for name in tensors_in(theirs):
            np.testing.assert_allclose(
                ours[name].detach().numpy(), theirs[name].detach().numpy(), 1e-9, 1e-12, err_msg=script
            )
            assert ours[name].requires_grad == theirs[name].requires_grad, f"{script}\n{name}"
        try:
            expected = derivatives(torch, theirs)
        except RuntimeError:
            continue
        for got, wanted in zip(explained(script, derivatives, ad, ours), expected):
            np.testing.assert_allclose(got, wanted, 1e-7, 1e-9, err_msg=script)
        compared += 1
    assert compared > PROGRAMS / 4 / 3
