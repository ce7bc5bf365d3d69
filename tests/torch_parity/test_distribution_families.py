"""Every family, transform and divergence gives PyTorch's values, shapes and gradients."""

import importlib

import numpy as np
import pytest
import torch

import autodiff as ad
from tests.autodiff.distributions.families import FAMILIES, built, parameters

ATTRIBUTES = "mean variance stddev mode probs logits scale_tril covariance_matrix precision_matrix"


def measured(library, compute, gradients):
    """A result, and its gradient by every parameter."""
    tensors = parameters(library, requires_grad=True)
    result = compute(library, tensors)
    if gradients and result.requires_grad and result.isfinite().all():
        (result**2).sum().backward()
    return [x.detach().numpy() for x in (result, *(x * 0 if x.grad is None else x.grad for x in tensors.values()))]


def assert_same(compute, name="", gradients=True):
    """PyTorch's slope of `digamma` is off by 1e-9, so its gradients are less exact than its values."""
    ours, theirs = measured(ad, compute, gradients), measured(torch, compute, gradients)
    for n, (found, expected) in enumerate(zip(ours, theirs, strict=True)):
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-8 if n else 1e-10, strict=True, err_msg=name)


def quantities(draws, probs):
    """By name, functions of a library and a distribution."""
    found = {name: lambda T, p, name=name: getattr(p, name) for name in ATTRIBUTES.split()}
    return found | {
        "log_prob": lambda T, p: p.log_prob(T.tensor(draws)),
        "expanded": lambda T, p: p.expand((5, 2, 3)).log_prob(T.tensor(draws[0])),
        "support": lambda T, p: p.support.check(T.tensor(np.stack([draws, -draws - 0.5]))),
        "entropy": lambda T, p: p.entropy(),
        "cdf": lambda T, p: p.cdf(T.tensor(draws)),
        "icdf": lambda T, p: p.icdf(T.tensor(probs)),
        "enumerate_support": lambda T, p: p.enumerate_support(),
        "unexpanded": lambda T, p: p.enumerate_support(False),
    }


@pytest.mark.parametrize("text", FAMILIES)
def test_a_family_has_all_that_pytorchs_has(text):
    ours, theirs = (built(library, text, parameters(library)) for library in (ad, torch))
    for fact in ("batch_shape", "event_shape", "has_rsample", "has_enumerate_support"):
        assert getattr(ours, fact) == getattr(theirs, fact)
    draws, expected = ours.sample((5,)).numpy(), theirs.sample((5,)).numpy()
    assert (draws.shape, draws.dtype) == (expected.shape, expected.dtype)
    for name, quantity in quantities(draws, np.linspace(0.05, 0.95, 6).reshape(2, 3)).items():
        try:
            quantity(torch, theirs)
        except (NotImplementedError, AttributeError):
            continue
        # PyTorch cannot differentiate the incomplete gamma function, and rounds a multinomial's entropy to float32.
        if (name, text.partition("(")[0]) != ("entropy", "Multinomial"):
            differentiable = name != "cdf" or not text.startswith(("Gamma", "Chi2", "InverseGamma"))
            assert_same(lambda T, x, quantity=quantity: quantity(T, built(T, text, x)), name, differentiable)


def divergence(first, second):
    return lambda T, x: T.distributions.kl_divergence(
        built(T, first, x), built(T, second, {name: value * 0.9 for name, value in x.items()})
    )


def has_divergence(library, first, second):
    try:
        divergence(first, second)(library, parameters(library))
    except (NotImplementedError, ad.ShapeError):
        return False
    return True


@pytest.mark.parametrize("first", FAMILIES)
def test_divergences(first):
    assert has_divergence(ad, first, first) >= has_divergence(torch, first, first)
    for second in FAMILIES:
        if has_divergence(ad, first, second) and has_divergence(torch, first, second):
            assert_same(divergence(first, second), second)


TRANSFORMS = [
    *(f"{name}Transform()" for name in ("Exp", "Sigmoid", "Tanh", "Softplus", "Abs", "Softmax", "StickBreaking")),
    *(f"{name}Transform()" for name in ("LowerCholesky", "PositiveDefinite")),
    "PowerTransform(pos[0])",
    "AffineTransform(weights[0, 0], -pos[0])",
    "AffineTransform(1.0, weights[0, 0], event_dim=1)",
    "ReshapeTransform((4, 4), (16,))",
    "IndependentTransform(ExpTransform(), 2)",
    "CumulativeDistributionTransform(Normal(real[0, 0], pos[0]))",
    "ComposeTransform([ExpTransform().inv, StickBreakingTransform(), AffineTransform(1.0, pos[0])])",
    "biject_to(constraints.interval(-1.0, pos[0]))",
    "biject_to(constraints.less_than(2.0))",
    "biject_to(constraints.independent(constraints.greater_than(pos[0]), 1))",
    "transform_to(constraints.simplex)",
    "transform_to(constraints.lower_cholesky)",
]


@pytest.mark.parametrize("text", TRANSFORMS)
def test_a_transform(text):
    def applied(T, tensors):
        transform, x = built(T, text, tensors), tensors["root"].sigmoid()
        return transform, x, transform(x)

    def inverted(T, tensors):
        transform, _, y = applied(T, tensors)
        return transform.inv(y)

    def volume(T, tensors):
        transform, x, y = applied(T, tensors)
        return transform.log_abs_det_jacobian(x, y) - 2 * transform.inv.log_abs_det_jacobian(y, x)

    (ours, x, y), (theirs, _, _) = (applied(T, parameters(T)) for T in (ad, torch))
    assert (ours.forward_shape(x.shape), ours.inverse_shape(y.shape)) == (y.shape, x.shape)
    assert (ours.bijective, ours.domain.event_dim) == (theirs.bijective, theirs.domain.event_dim)
    assert ours.codomain.event_dim == theirs.codomain.event_dim and ours.codomain.check(y).all()
    for compute in (lambda T, tensors: applied(T, tensors)[2], inverted, *[volume] * ours.bijective):
        assert_same(compute)


@pytest.mark.parametrize("name", ad.distributions.__all__)
def test_a_name_is_in_the_module_that_pytorch_has_it_in(name):
    theirs = getattr(torch.distributions, name)
    module = getattr(theirs, "__module__", "torch.distributions").replace("torch", "autodiff")
    assert getattr(importlib.import_module(module), name) is getattr(ad.distributions, name)
