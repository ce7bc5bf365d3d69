"""Tensors that share memory across the edge of a compiled function."""

import collections
import warnings

import numpy as np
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


def test_counting_in_an_array_or_a_list_is_refused():
    count, seen = np.zeros(1), []

    def in_array(x):
        count[0] += 1
        return x * 2 if count[0] > 4 else x

    def in_list(x):
        seen.append(1)
        return x * 2 if len(seen) > 4 else x

    for function, name in ((in_array, "count"), (in_list, "seen")):
        with pytest.raises(ad.CaptureError, match=rf"test_aliases.py:\d+: .*changes and reads {name}"):
            ad.compile(function)(ad.ones(()))


def test_a_write_through_from_numpy_is_refused():
    total = np.zeros(2, np.float32)
    with pytest.raises(ad.ArgumentError, match="cannot write to a NumPy array"):
        ad.compile(lambda x: ad.from_numpy(total).add_(x))(ad.ones(2))
