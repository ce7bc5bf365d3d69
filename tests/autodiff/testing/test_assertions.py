import math

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.testing import assert_close, assert_parity, make_tensor
from tests.parity.plugins import registered, with_forms

T = ad.tensor
Skewed = with_forms(erf=np.tanh, cos=np.sin)


@pytest.mark.parametrize(
    ("actual", "expected", "options"),
    [
        (T([1.0, math.inf]), T([1.000001, math.inf]), {}),
        ({"a": [T(1), 2.0, None]}, {"a": (T(1), 2.0, None)}, {}),
        (T([math.nan]), T([math.nan]), {"equal_nan": True}),
        (T([1.0]), np.array([1.0]), {"check_dtype": False}),
        (T([-1, 5]), T([1, 5]), {"rtol": 0, "atol": 2}),
        (ad.zeros(0, 2), ad.zeros(0, 2), {}),
    ],
)
def test_close_values_pass(actual, expected, options):
    assert assert_close(actual, expected, **options) is None


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (
            T([[1.0, 2.5, 3.25]]),
            T([[1.0, 2.0, 3.0]]),
            r"2 of 3 elements differ. The worst, at \[0, 1\], is 2.5 and should be 2.0",
        ),
        (T([math.nan]), T([math.nan]), "is nan"),
        (T([math.inf]), T([-math.inf]), "is inf"),
        (T([1.0]), T([math.inf]), "should be inf"),
        (T([2**62]), T([2**62 + 1]), str(2**62 + 1)),
        (T([True]), T([False]), "is True"),
        (T([1.0]), T([1.0]).half(), "dtype is float32, not float16"),
        (T([1.0]), T(1.0), r"shape is \[1\], not \[\]"),
        ([T(1), T(2)], [T(1), T(3)], "item 1"),
        ([T(1)], [T(1), T(3)], "nested"),
    ],
)
def test_a_difference_is_described(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(actual, expected)


def test_assert_close_checks_devices_and_its_own_arguments():
    with registered("skewed", Skewed) as device:
        assert_close(T(1.0, device=device), T(1.0), check_device=False)
        with pytest.raises(AssertionError, match=r"^mine: .*device is skewed:0"):
            assert_close(T(1.0, device=device), T(1.0), msg=lambda text: f"mine: {text}")
    with pytest.raises(ad.ArgumentError, match="both"):
        assert_close(1, 1, rtol=0.1)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_module_is_compared_and_left_alone(compiled):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh())
    before, state = {name: x.clone() for name, x in model.state_dict().items()}, ad.get_rng_state()
    with registered("skewed", Skewed) as device:  # in ways that this model does not meet
        assert_parity(model, make_tensor((5, 4)), devices=["cpu", device], compiled=compiled)
    assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert ad.get_rng_state().equal(state) and model[0].weight.grad is None


def test_the_first_operation_that_differs_is_named_with_its_line():
    def function(x):
        y = (x * 2).erf()
        return y.exp().sum()

    line = function.__code__.co_firstlineno + 1
    with registered("skewed", Skewed), pytest.raises(AssertionError) as failure:
        assert_parity(function, make_tensor((3,)), devices=["skewed"])
    assert f"They first part at erf, called at {__file__}:{line}: " in str(failure.value)
    assert "The worst, at [" in str(failure.value)


def test_a_difference_only_in_a_gradient_is_found():
    message = r"(?s)the gradient of input 0.*cos, in the backward pass"
    with registered("skewed", Skewed), pytest.raises(AssertionError, match=message):
        assert_parity(ad.sin, make_tensor((3,), requires_grad=True), devices=["skewed"])


def test_every_device_is_the_default_and_a_tolerance_can_be_given():
    x = ad.zeros(0)
    with registered("skewed", Skewed):
        with pytest.raises(AssertionError, match="skewed:0 differs"):
            assert_parity(lambda y: y.device.type == "skewed", x)
        assert_parity(ad.erf, make_tensor((3,)), devices=["skewed"], rtol=0, atol=0.2)


def test_a_function_with_nothing_to_compare_is_refused():
    with pytest.raises(ad.ArgumentError, match="nothing to compare"):
        assert_parity(lambda x: None, ad.ones(2))
