"""Strides, memory formats, subclasses and neighbouring floats are PyTorch's."""

import numpy as np
import pytest
import torch

import autodiff as ad
from tests.torch_parity.test_tensors import assert_same, run

SAME = [
    "z.as_strided((3, 4), (1, 1)), z.as_strided((2, 3, 2), (0, 5, 2), 3), z.as_strided((), (), 5)",
    "z.as_strided((0, 2), (1, 1)), z.mT.as_strided((5,), (4,)), z[1].as_strided((2, 1, 2), (1, 9, 3))",
    "z[1].as_strided((4,), (3,), 7), z[:, 1].as_strided((3, 3), (6, 1)), v.expand(2, 4).as_strided((2,), (2,))",
    "n[1:, ::2].as_strided((2, 2), (1, 2), 1)",
    "c = x.clone(); c.as_strided((3,), (5,)).mul_(y[:, 0]); c",
    "n.as_strided_((2, 2), (1, 2), 1), n.stride(), T.empty_strided((2, 3), (1, 4)).stride()",
    "c = n[1]; c.resize_(2, 3); c[0, 0] = 50; c, n",
    "n.T.resize_(5), n.resize_(4, 4)[:3], n.shape",
    "n.resize_(1, 2, 3, 2, memory_format=T.channels_last), n.stride(), i.resize_as_(j).shape",
    "i.set_(n[1:]); i[0] = 0; i, n",
    "i.set_(n, 1, (2, 2), (1, 3)), j.set_()",
    "c = z[None].contiguous(memory_format=T.channels_last); c, c.stride()[1:], c.is_contiguous()",
    "c = z.expand(2, 2, 3, 4).to(memory_format=T.channels_last); c, c.stride()",
    "c = z[None].clone(memory_format=T.channels_last); c[:, 0] *= 2; c, c.is_contiguous(memory_format=T.channels_last)",
    "T.zeros_like(z.expand(2, 2, 2, 3, 4), memory_format=T.channels_last_3d).stride()",
    "c = T.empty(2, 3, 4, 5, memory_format=T.channels_last, requires_grad=True); c.stride(), c.is_leaf",
    "x.layout == T.strided, x.layout != T.strided, T.ones(2, layout=x.layout)",
    "x.is_xpu, x.is_meta, x.is_signed(), m.is_signed(), s.is_nonzero(), x.is_same_size(y), T._assert(True, '')",
    "C = type('C', (T.Tensor,), {}); c = (x * 2).as_subclass(C); type(c) is C, c.as_subclass(T.Tensor)",
    "C = type('C', (T.Tensor,), {}); n.as_subclass(C).add_(1); n, T.Tensor._make_subclass(C, x, True).is_leaf",
    "b = bytearray(range(12)); T.frombuffer(b, dtype=T.int16, offset=2, count=3).add_(1), list(b)[2] == 3",
    "T.frombuffer(bytes(range(8)), dtype=T.uint8)",
    "repr(T.ones(2, 3, device='meta')), str(T.device('meta'))",
]
REFUSED = [
    "x.as_strided((4, 4), (4, 1))", "x.as_strided((2,), (-1,))", "x.as_strided((2,), (1, 1))", "x.resize_(2)",
    "x.as_strided((2,), (1,), -1)", "n.resize_(-1)", "x.set_(y)", "n.set_(m)", "x.as_subclass(int)", "n.nextafter(n)",
    "z.contiguous(memory_format=T.channels_last)", "x.clone(memory_format='x')", "T.ones(1, layout='strided')",
    "T.frombuffer(b'abc', dtype=T.int16)", "T.frombuffer(b'ab', dtype=T.int16, count=2)",
]  # fmt: skip


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("expression", SAME)
def test_same(expression):
    for got, want in zip(run(ad, expression, "float64"), run(torch, expression, "float64"), strict=True):
        assert_same(got, want)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("expression", REFUSED)
def test_refused(expression):
    with pytest.raises(ad.AutodiffError):
        run(ad, expression, "float32")
    with pytest.raises((RuntimeError, TypeError, ValueError)):
        run(torch, expression, "float32")


def test_assert():
    with pytest.raises(AssertionError, match="too small"):
        ad._assert(ad.tensor(1) > 2, "too small")


def every_exponent(dtype):
    """The bits of floats with every sign and exponent, and mantissas at both ends: all of them for 16 bits."""
    bits = 8 * getattr(ad, dtype).itemsize
    high = np.arange(1 << 16, dtype=f"u{bits // 8}") << (bits - 16)
    return np.concatenate([high - 2, high - 1, high, high + 1, high + 2]).view(f"i{bits // 8}")


@pytest.mark.eager  # plans on the CPU flush denormals
@pytest.mark.parametrize("towards", [np.inf, -np.inf, 0.0, np.nan])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_nextafter_is_exact(dtype, towards, device):
    mine = ad.tensor(every_exponent(dtype)).view(getattr(ad, dtype)).to(device)
    theirs = torch.tensor(every_exponent(dtype)).view(getattr(torch, dtype))
    got, want = (x.nextafter(x.new_tensor(towards)).cpu().double().numpy() for x in (mine, theirs))
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))


@pytest.mark.eager
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_frexp_and_ldexp_are_exact(dtype, device):
    mine = ad.tensor(every_exponent(dtype)).view(getattr(ad, dtype)).to(device)
    (mantissa, exponent), values = mine.frexp(), mine.cpu().double().numpy()
    for got, want in zip((mantissa, exponent, mantissa.ldexp(exponent)), (*np.frexp(values), values)):
        np.testing.assert_array_equal(got.cpu().double().numpy(), want)
