"""Functions that change their method with the argument, over more of it than the parity table draws."""

import math
from statistics import NormalDist

import numpy as np
import pytest

import autodiff as ad
import autodiff.nn.functional as F
from autodiff.testing import assert_close


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_inverse_error_function_down_to_the_least_probability(dtype):
    facts = np.finfo(dtype)
    p = np.append(np.geomspace(float(facts.tiny), 1e-3, 500), np.linspace(1e-3, 0.999, 500)).astype(dtype)
    exact = [NormalDist().inv_cdf(x) for x in p.tolist()]
    np.testing.assert_allclose(ad.special.ndtri(ad.tensor(p)), exact, rtol=8 * facts.eps)
    ends = ad.erfinv(ad.tensor(np.array([1, -1, 0, 1.5, np.nan], dtype)))
    np.testing.assert_array_equal(ends, [np.inf, -np.inf, 0, np.nan, np.nan])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_frexp_at_every_exponent(dtype):
    facts = np.finfo(dtype)
    powers = np.ldexp(dtype(1), np.arange(facts.minexp - facts.nmant, facts.maxexp))
    x = np.concatenate([powers, -np.nextafter(powers, 0), np.array([facts.max, np.inf, np.nan], dtype)])
    for found, exact in zip(ad.frexp(ad.tensor(x)), np.frexp(x), strict=True):
        np.testing.assert_array_equal(found, exact, strict=True)


@pytest.mark.parametrize("n", [1, 2, 3, 6])
def test_polygamma_keeps_its_recurrence_below_zero(n):
    x = ad.tensor([-0.3, -0.5, -0.9, -1.25, -7.6], dtype=ad.float64, requires_grad=True)
    assert_close(ad.polygamma(n, x + 1) - ad.polygamma(n, x), (-1) ** n * math.factorial(n) / x ** (n + 1))
    assert_close(ad.autograd.grad(ad.polygamma(n, x).sum(), x)[0], ad.polygamma(n + 1, x))
    assert ad.polygamma(n, ad.tensor([0.0, -2.0])).tolist() == [(-1) ** (n + 1) * math.inf] * 2


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, math.inf])
def test_distances_have_the_gradient_of_a_norm_at_ties_and_zeros_too(p):
    x = ad.tensor([[1, 2, 3], [1, 2, 3], [0, 3, 3], [4, -1, 0.5]], dtype=ad.float64, requires_grad=True)
    norms, (first, second) = (x.unsqueeze(1) - x).norm(p, 2), ad.triu_indices(4, 4, 1)
    for found, plain in [(F.pdist(x, p), norms[first, second]), (ad.cdist(x, x[1:], p), norms[:, 1:])]:
        weights = ad.arange(1, plain.numel() + 1).reshape(plain.shape).double()
        assert_close(found, plain)
        assert_close(ad.autograd.grad(found, x, weights), ad.autograd.grad(plain, x, weights, retain_graph=True))
