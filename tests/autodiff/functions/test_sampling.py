"""Random draws: their distributions, their ranges and their seeds."""

import copy
import math

import numpy as np
import pytest

import autodiff as ad

N = 40_000
MOMENTS = {
    "rand": (lambda: ad.rand(N), 0.5, 1 / 12),
    "rand64": (lambda: ad.rand(N, dtype=ad.float64), 0.5, 1 / 12),
    "randn": (lambda: ad.randn(N), 0, 1),
    "randn16": (lambda: ad.randn(N, dtype=ad.float16), 0, 1),
    "randint": (lambda: ad.randint(-3, 7, (N,)), 1.5, 99 / 12),
    "huge randint": (lambda: ad.randint(2**63, (N,)) / 2.0**63, 0.5, 1 / 12),
    "normal": (lambda: ad.normal(ad.full((N,), 2.0), 3), 2, 9),
    "bernoulli": (lambda: ad.full((N,), 0.2).bernoulli(), 0.2, 0.16),
    "uniform_": (lambda: ad.empty(N).uniform_(-1, 5), 2, 3),
    "normal_": (lambda: ad.empty(N).normal_(1, 0.5), 1, 0.25),
    "bernoulli_": (lambda: ad.empty(N, dtype=ad.bool).bernoulli_(0.9), 0.9, 0.09),
    "exponential_": (lambda: ad.empty(N).exponential_(2), 0.5, 0.25),
    "geometric_": (lambda: ad.empty(N, dtype=ad.int64).geometric_(0.25), 4, 12),
    "log_normal_": (lambda: ad.empty(N).log_normal_(1, 2).log(), 1, 4),
    "cauchy_": (lambda: ((ad.empty(N).cauchy_(1, 2) - 1) / 2).atan(), 0, math.pi**2 / 12),
    "random_": (lambda: ad.empty(N, dtype=ad.uint8).random_(), 127.5, (256**2 - 1) / 12),
    "random_ below": (lambda: ad.empty(N).random_(4), 1.5, 15 / 12),
}


@pytest.mark.parametrize("name", MOMENTS)
def test_mean_and_variance(name):
    draw, mean, variance = MOMENTS[name]
    values = draw().double()
    assert abs(values.mean() - mean) < 4 * math.sqrt(variance / N)
    assert values.var().item() == pytest.approx(variance, rel=0.06)


@pytest.mark.parametrize("dtype", [ad.bfloat16, ad.float16, ad.float32])
def test_uniform_draws_never_reach_the_upper_end(dtype):
    for values in (ad.rand(N, dtype=dtype), ad.empty(N, dtype=dtype).uniform_()):
        assert values.min() >= 0
        assert values.max() < 1


def test_randperm_is_a_fair_permutation():
    assert sorted(ad.randperm(500).tolist()) == list(range(500))
    counts = ad.stack([ad.randperm(3) for _ in range(600)]).unique(dim=0, return_counts=True)[1]
    np.testing.assert_allclose(counts, [100] * 6, atol=35)


def test_multinomial_follows_its_weights_and_skips_zeros():
    weights = ad.tensor([0, 1, 0, 3, 4.0, 0])
    for draws in (weights.multinomial(N, True), weights.expand(N, 6).multinomial(1).flatten()):
        shares = draws.bincount(minlength=6) / N
        np.testing.assert_allclose(shares, weights / 8, rtol=0.05)


def test_multinomial_without_replacement_draws_in_turn():
    pairs = ad.tensor([1.0, 2, 5]).expand(N, 3).multinomial(2)
    assert (pairs[:, 0] != pairs[:, 1]).all()
    assert (pairs[pairs[:, 0] == 2, 1] == 1).float().mean().item() == pytest.approx(2 / 3, abs=0.02)


def test_state_restores_the_sequence():
    ad.manual_seed(2**63 + 5)
    ad.rand(3)
    state, twin = ad.get_rng_state(), copy.deepcopy(ad.default_generator)
    first = ad.randn(5)
    assert not ad.randn(5).equal(first)
    ad.set_rng_state(state)
    assert ad.randn(5).equal(first)
    assert ad.randn(5, generator=twin).equal(first)
    assert ad.initial_seed() == 2**63 + 5
    with pytest.raises(ad.ArgumentError, match="get_state"):
        ad.set_rng_state(first)


def test_a_generator_leaves_the_default_one_alone():
    before = ad.get_rng_state()
    ad.randperm(5, generator=ad.Generator().manual_seed(1))
    assert ad.get_rng_state().equal(before)


def test_a_seed_gives_the_same_numbers_everywhere(device):
    here, there = (ad.rand(37, generator=ad.Generator().manual_seed(3), device=place) for place in ("cpu", device))
    assert there.cpu().equal(here)
