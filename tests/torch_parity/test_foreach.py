"""Each `_foreach_` function gives PyTorch's values and gradients, for each kind of operand."""

import numpy as np
import pytest
import torch

import autodiff as ad
from tests.torch_parity.test_tensors import assert_same

BINARY = ("b", "2.5", "[0.5, 2.0]")
VECTOR = "b, c, T.tensor([2.0, 3.0])"
OPERANDS = {
    **dict.fromkeys(["maximum", "minimum", "clamp_min", "clamp_max"], (*BINARY, "0.5")),
    "add": (*BINARY, "b, alpha=2", "scalar=2", "other=b", "T.tensor(3.0), alpha=2"),
    "sub": (*BINARY, "b, alpha=2", "scalars=[1, 2]"),
    "mul": (*BINARY, "T.tensor(3.0)"),
    "div": (*BINARY, "T.tensor(3.0)"),
    "pow": (*BINARY, "exponent=2"),
    "lerp": ("b, 0.25", "b, c", "b, [0.25, 0.75]", "b, weight=0.75"),
    **dict.fromkeys(["addcmul", "addcdiv"], ("b, c", "b, c, 2", "b, c, value=2", "b, c, [2, 3]", VECTOR)),
    "norm": ("", "1", "float('inf')", "ord=3, dtype=T.float64"),
    "powsum": ("", "3"),
    "copy": ("b",),
}
NAMES = [name for name in dir(torch) if name.startswith("_foreach_") and name != "_foreach_mm"]
WITHOUT_GRADIENT = ("_foreach_powsum", "_foreach_copy_", "_foreach_maximum_", "_foreach_minimum_")  # in PyTorch


def outcome(T, name, operands):
    values = np.random.default_rng(0).uniform(0.1, 0.9, (3, 2, 6)).astype(np.float32)
    values[:, :, 0] = 0.5  # ties
    tracks = name not in WITHOUT_GRADIENT and operands != VECTOR
    leaves = [[T.tensor(x, requires_grad=tracks) for x in pair] for pair in values]
    a, b, c = ([first.reshape(2, 3).clone(), second.clone()] for first, second in leaves)
    results = eval(f"T.{name}(a, {operands})", {"T": T, "a": a, "b": b, "c": c})
    assert results is a if name.endswith("_") else type(results) is tuple
    if tracks:
        sum((x * 3).sum() for x in results).backward()
    return [*results, *(T.zeros(6) if x.grad is None else x.grad for pair in leaves for x in pair)]


@pytest.mark.parametrize("name", NAMES)
def test_a_function_of_lists(name):
    for operands in OPERANDS.get(name.removeprefix("_foreach_").rstrip("_"), [""]):
        for got, want in zip(outcome(ad, name, operands), outcome(torch, name, operands), strict=True):
            assert_same(got, want)


def test_a_number_to_a_list_of_powers():
    for got, want in zip(*(T._foreach_pow(2, [T.arange(3.0), T.ones(())]) for T in (ad, torch)), strict=True):
        assert_same(got, want)
