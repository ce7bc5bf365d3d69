"""Orders, and random splits."""

from itertools import islice

import numpy as np
import pytest

import autodiff as ad
from autodiff.utils import data
from autodiff.utils.data import sampler as sampler_module


@pytest.mark.parametrize("at_once", [True, False])
def test_a_shuffle_is_a_uniform_permutation(at_once, monkeypatch):
    if not at_once:
        monkeypatch.setattr(sampler_module, "_MOST_SHUFFLED_AT_ONCE", 0)
    assert sorted(data.RandomSampler(range(5000))) == list(range(5000))
    orders = np.reshape(list(data.RandomSampler(range(3), num_samples=9000)), (-1, 3))
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 6 and np.abs(counts - 500).max() < 80


@pytest.mark.parametrize(
    "sampler",
    [
        data.SequentialSampler(range(10**15)),
        data.RandomSampler(range(10**15)),
        data.RandomSampler(range(7), num_samples=10**15),
        data.RandomSampler(range(7), replacement=True, num_samples=10**15),
        data.WeightedRandomSampler([1, 2], 10**15),
    ],
)
def test_samplers_are_lazy(sampler):
    batches = data.BatchSampler(sampler, 10, drop_last=False)
    assert len(batches) == 10**14
    assert [len(batch) for batch in islice(batches, 2)] == [10, 10]


def test_a_seed_fixes_the_order_and_each_pass_differs():
    def two_passes(generator=None):
        sampler = data.SubsetRandomSampler(ad.arange(100, 120), generator)
        return list(sampler), list(sampler)

    ad.manual_seed(5)
    first, second = two_passes()
    assert first != second and sorted(first) == list(range(100, 120))
    assert two_passes(ad.Generator().manual_seed(5)) == (first, second)


def test_weights_set_the_odds():
    weights = [1, 0, 3]
    drawn = list(data.WeightedRandomSampler(ad.tensor(weights), 8000))
    np.testing.assert_allclose(np.bincount(drawn) / 8000, [0.25, 0, 0.75], atol=0.02)
    pairs = [list(data.WeightedRandomSampler(weights, 2, replacement=False)) for _ in range(400)]
    assert pairs.count([2, 0]) + pairs.count([0, 2]) == 400 and 260 < pairs.count([2, 0]) < 340


@pytest.mark.parametrize(("lengths", "expected"), [([7, 4], [7, 4]), ([0.3, 0.3, 0.4], [4, 3, 4]), ([1.0], [11])])
def test_a_split_shares_out_every_sample(lengths, expected):
    parts = data.random_split(range(100, 111), lengths)
    assert [len(part) for part in parts] == expected
    assert sorted(sample for part in parts for sample in part) == list(range(100, 111))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: data.RandomSampler([]), "length must be"),
        (lambda: data.BatchSampler([1], 0.5, False), "batch_size must be"),
        (lambda: data.WeightedRandomSampler([1, -1], 1), "not negative"),
        (lambda: data.WeightedRandomSampler([1, 0], 2, replacement=False), "only 1 weights"),
        (lambda: data.random_split(range(5), [2, 2]), "add up to the 5"),
        (lambda: data.random_split(range(5), [6, -1]), "add up to the 5"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ad.ArgumentError, match=message):
        build()
