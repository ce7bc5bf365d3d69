"""Tensors that share memory across the edge of a compiled function."""

import collections
import warnings

import pytest

import autodiff as ad


def halving(weight):
    @ad.compile
    def halve():
        weight.data = weight.data / 2

    return halve


def test_setting_data_stays_compiled_and_spares_whoever_holds_the_old_values():
    weight = ad.nn.Parameter(ad.full((2,), 64.0))
    halve = halving(weight)
    with warnings.catch_warnings(action="error"):
        for _ in range(4):
            halve()
    before = weight.detach()
    with pytest.warns(UserWarning, match="old .data"):
        halve()
    halve()
    assert (before.tolist(), weight.tolist()) == ([4, 4], [1, 1])


def test_setting_data_spares_a_parameter_that_it_was_copied_from():
    online, target = ad.nn.Parameter(ad.ones(2)), ad.nn.Parameter(ad.zeros(2))
    target.data = online.data
    with pytest.warns(UserWarning, match="old .data"):
        halving(target)()
    assert (online.tolist(), target.tolist()) == ([1, 1], [0.5, 0.5])


def test_a_returned_gradient_is_the_parameters_own():
    weight = ad.nn.Parameter(ad.ones(2))

    @ad.compile
    def gradient(x):
        weight.grad = None
        (weight * x).sum().backward()
        return weight.grad

    for _ in range(3):
        gradient(ad.full((2,), 5.0)).clamp_(-1, 1)
        assert weight.grad.tolist() == [1, 1]


def test_a_deque_of_tensors_is_read_afresh():
    frames = collections.deque([ad.ones(())], maxlen=2)
    total = ad.compile(lambda: sum(frames))
    for n in range(2, 6):
        frames.append(ad.tensor(float(n)))
        assert total().item() == 2 * n - 1
