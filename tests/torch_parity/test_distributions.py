"""Distributions give PyTorch's values, shapes and gradients."""

import numpy as np
import pytest
import torch

import autodiff as ad

rng = np.random.default_rng(0)
REAL, POSITIVE, UNIT = rng.normal(size=(2, 3)), rng.uniform(0.5, 2, 3), rng.uniform(0.1, 0.9, (2, 3))
MOMENTS = ["mean", "variance", "stddev"]
CASES = [
    ("Normal", {"loc": REAL, "scale": POSITIVE}, UNIT[:, None], [*MOMENTS, "mode", "cdf", "icdf"]),
    ("Uniform", {"low": -UNIT, "high": POSITIVE + 1}, UNIT[:, None], [*MOMENTS, "cdf", "icdf"]),
    ("Bernoulli", {"probs": UNIT}, UNIT[:, None].round(), [*MOMENTS, "probs", "logits"]),
    ("Bernoulli", {"logits": REAL}, UNIT[:, None].round(), [*MOMENTS, "probs", "logits"]),
    ("Categorical", {"probs": UNIT}, np.array([[0], [2], [1]]), ["probs", "logits", "mode"]),
    ("Categorical", {"logits": REAL}, np.array([2.0, 0.0]), ["probs", "logits", "mode"]),
    ("Categorical", {"logits": POSITIVE}, np.array(1), ["probs", "logits", "mode"]),
]


def measure(library, name, arguments, value, quantity):
    tensors = {key: library.tensor(array, requires_grad=True) for key, array in arguments.items()}
    kind = getattr(library.distributions, name)
    p = kind(**tensors)
    if quantity == "kl":
        result = library.distributions.kl_divergence(p, kind(**{key: t + t * t * t / 9 for key, t in tensors.items()}))
    elif quantity in ("log_prob", "cdf", "icdf"):
        result = getattr(p, quantity)(library.tensor(value))
    else:
        result = getattr(p, quantity)() if quantity in ("entropy", "perplexity") else getattr(p, quantity)
    if result.requires_grad:
        (result * result).sum().backward()
    return [result.detach().numpy(), *(t.grad.numpy() for t in tensors.values() if t.grad is not None)]


@pytest.mark.parametrize(
    ("name", "arguments", "value", "quantity"),
    [
        pytest.param(name, arguments, value, quantity, id=f"{name}-{'-'.join(arguments)}-{quantity}")
        for name, arguments, value, more in CASES
        for quantity in ["log_prob", "entropy", "perplexity", "kl", *more]
    ],
)
def test_values_and_gradients_match(name, arguments, value, quantity):
    ours, theirs = (measure(library, name, arguments, value, quantity) for library in (ad, torch))
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize(("name", "arguments"), [case[:2] for case in CASES])
@pytest.mark.parametrize("shape", [(), (4, 1)])
def test_draws_have_the_same_shape_and_dtype(name, arguments, shape):
    ours, theirs = (
        getattr(library.distributions, name)(**{key: library.tensor(v) for key, v in arguments.items()}).sample(shape)
        for library in (ad, torch)
    )
    assert (ours.numpy().shape, ours.numpy().dtype) == (theirs.numpy().shape, theirs.numpy().dtype)
