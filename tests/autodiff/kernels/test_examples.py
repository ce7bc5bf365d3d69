"""The example kernels and the example provider, on every device."""

import numpy as np
import pytest

import autodiff as ad
from autodiff import kernels as kl
from autodiff.testing import assert_close, assert_parity
from examples.fusion_provider import Swish
from examples.own_kernels import histogram, prefix_sum, softmax


def test_softmax_and_its_gradient(device):
    x = ad.randn(5, 37, device=device, requires_grad=True)
    weights = ad.randn(5, 37, device=device)
    ours, built_in = softmax(x), x.softmax(-1)
    assert_close(ours, built_in)
    assert_close(ad.autograd.grad(ours, x, weights)[0], ad.autograd.grad(built_in, x, weights)[0])


def test_softmax_passes_gradcheck():
    assert ad.autograd.gradcheck(softmax, (ad.randn(3, 5, dtype=ad.float64, requires_grad=True),))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_three_agree_across_devices(device, compiled):
    def all_three(x):
        return softmax(x * 2), histogram(x.detach(), 7, -2.0, 2.0), prefix_sum(x.detach(), BLOCK=16)

    assert_parity(all_three, ad.randn(5, 37, requires_grad=True), devices=["cpu", device], compiled=compiled)


def test_histogram_counts_every_element_once(device):
    data = np.random.default_rng(0).integers(0, 9, 20_001).astype(np.float32) + 0.5
    counts = histogram(ad.tensor(data, device=device), 8, 0.0, 8.0)
    assert counts.tolist() == np.histogram(data, 8, (0, 8))[0].tolist()


def test_prefix_sum_carries_between_blocks(device):
    x = ad.randint(-(2**40), 2**40, (3, 300)).to(device)
    assert prefix_sum(x).tolist() == np.cumsum(x.cpu().numpy(), 1).tolist()


def test_each_listed_dtype_is_specialised_and_views_are_read_in_order():
    for dtype in (ad.float16, ad.float32, ad.float64):
        x = ad.randn(6, 4, dtype=dtype).T[1:]
        assert_close(softmax(x), x.softmax(-1), rtol=4e-3, atol=1e-3)


def test_checking_mode_gives_the_same_answers():
    x = ad.randn(5, 37)
    expected = softmax(x), histogram(x, 7, -2.0, 2.0), prefix_sum(x, BLOCK=16)
    with kl.checking():
        for got, want in zip((softmax(x), histogram(x, 7, -2.0, 2.0), prefix_sum(x, BLOCK=16)), expected):
            assert_close(got, want)


def test_a_provider_replaces_a_pattern_with_a_kernel(device):
    function = ad.compile(lambda x: (x * x.sigmoid()).sum(1) + (x * (2 * x).sigmoid()).sum())
    x = ad.randn(9, 70, device=device)
    before = function(x)
    ad.fusion.register(Swish())
    try:
        assert str(function.plan(x)).count("swish") == 1
        assert_close(function(x), before)
    finally:
        ad.fusion.remove("swish")
    assert "swish" not in str(function.plan(x))
