"""Writes through `.data`, which a backward pass overlooks."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.nn import functional as F

WRITES = [
    "w.data.clamp_(min=5)",
    "w.data[...] = 5",
    "w.data[0, :] = 5",
    "w.data[w.data < 9] = 5",
    "w.data.view(-1).detach().fill_(5)",
    "w.data *= 0; w.data += 5",
    "ad._foreach_copy_([w.data], [w.data * 0 + 5])",
    "ad.add(w.data * 0, 5, out=w.data)",
    "ad.nn.init.constant_(w.data, 5)",
    "w.data.view(ad.int32).fill_(0x40A00000)",
]


@pytest.mark.parametrize("write", WRITES)
def test_backward_uses_the_new_values(write, in_mode):
    x, w = ad.nn.Parameter(ad.ones(1, 2)), ad.nn.Parameter(ad.ones(1, 2))
    names = {"ad": ad}
    exec(f"def change(w): {write}", names)
    change = names["change"]

    @in_mode
    def step():
        w.data.fill_(2)
        x.grad = None
        loss = F.linear(x, w).sum() + (x * w).sum()
        change(w)
        loss.backward()
        return loss.detach()

    for _ in range(3):
        assert (step().item(), x.grad.tolist()) == (8, [[10, 10]])


def test_a_step_that_clamps_before_backward_is_replayed(device):
    w = ad.nn.Parameter(ad.tensor([3.0, -0.5], device=device))

    @ad.compile
    def step():
        loss = (w * w).sum()
        w.data.clamp_(-1, 1)
        w.data.add_(ad.autograd.grad(loss, w)[0])

    for _ in range(3):
        step()
    assert w.tolist() == [3, -3] and "2 replayed" in step.explain()


@pytest.mark.parametrize("write", ["w.detach().zero_()", "w.data.zero_(); w.detach().zero_()"])
def test_any_other_write_is_still_noticed(write, in_mode):
    w = ad.ones(2, 2, requires_grad=True)
    loss = F.linear(w, w).sum()
    exec(write)
    with pytest.raises(ad.GradientError, match="changed in place"):
        loss.backward()


def test_a_saved_data_tensor_notices_its_own_writes(in_mode):
    w, data = ad.ones(2, 2, requires_grad=True), ad.ones(2, 2).data
    loss = F.linear(data, w).sum()
    data[0].zero_()
    with pytest.raises(ad.GradientError, match="changed in place"):
        loss.backward()


@pytest.mark.eager
def test_a_recipe_refuses_an_ingredient_that_has_changed():
    w = ad.ones(64).requires_grad_(checkpointing="balanced")
    loss = (w + 1).sin().sum()
    w.data.zero_()
    with pytest.raises(ad.GradientError, match="changed in place"):
        loss.backward()


def test_the_version_does_not_move():
    w = ad.ones(2)
    w.data.add_(1)
    assert (w._version, w.tolist()) == (0, [2, 2])


def test_a_numpy_argument_gets_the_write():
    array = np.ones(2, np.float32)
    double = ad.compile(lambda x: x.data.mul_(2).sum(), numpy_arguments="tensors")
    for _ in range(3):
        double(array)
    assert array.tolist() == [8, 8]
