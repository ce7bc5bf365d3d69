"""Views of a tensor's memory in another dtype or with any strides, and memory formats."""

import itertools

import numpy as np
import pytest

import autodiff as ad
from dispatch import dtypes

NUMBERS = [dtype for dtype in dtypes.ALL if dtype is not ad.bool]


def test_a_view_in_another_dtype_has_numpys_bytes():
    raw = np.arange(96, dtype=np.uint8).reshape(3, 32)
    for first, second in itertools.product(NUMBERS, repeat=2):
        seen = ad.tensor(raw).view(first)[1:, 8 // first.itemsize :].view(second)
        np.testing.assert_array_equal(seen.numpy(), raw[1:, 8:].view(second.numpy), strict=True)


def test_stochastic_rounding_to_bfloat16(device, in_mode):
    @in_mode
    def narrow(x, noise):
        return ((x.view(ad.int32) + noise) & -65536).view(dtype=ad.float32).bfloat16().float()

    noise = ad.tensor([0, 20000, 40000, 65535], dtype=ad.int32, device=device)
    for _ in range(3):
        assert narrow(ad.full((4,), 1.004, device=device), noise).tolist() == [1, 1, 1.0078125, 1.0078125]


def test_writes_cross_between_dtypes_both_ways(device, in_mode):
    x = ad.ones(2, 2, device=device) * 1
    bits, halves = x.view(ad.int32), x.view(ad.int16)

    @in_mode
    def step():
        before = x * 1
        bits[0].bitwise_xor_(-(2**31))
        x.mul_(2)
        return before, halves[:, 1] + 0

    for n in range(3):
        before, exponents = step()
        assert before.tolist() == [[(-2) ** n] * 2, [2**n] * 2]
        assert exponents.tolist() == [0x4000 + 128 * n - 2**15 * (n % 2 == 0), 0x4000 + 128 * n]


def test_a_write_in_another_dtype_is_noticed_by_backward():
    w = ad.ones(2, requires_grad=True)
    y = (w * w).sum()
    w.view(ad.int32).zero_()
    with pytest.raises(ad.GradientError, match="changed in place"):
        y.backward()


def test_a_tensor_is_free_again_once_its_other_dtypes_are_gone():
    x = ad.arange(6, dtype=ad.int8)
    assert x[:4].view(ad.int32).view(ad.int16).tolist() == [256, 770]
    assert x.storage.loans == 0


@pytest.mark.parametrize("x", [ad.ones(()), ad.ones(2, 2).T, ad.ones(3), ad.ones(5)[1:], ad.ones(2, 3)[:, :2]])
def test_bytes_that_do_not_make_whole_elements_are_refused(x):
    with pytest.raises(ad.ShapeError, match="cannot be seen as float64"):
        x.view(ad.float64)
