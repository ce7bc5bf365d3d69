"""A formula is one operation, with the bits of its steps."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.nn import functional as F
from autodiff.tape.formulas import formula
from dispatch import execute


@formula
def everything(a, b, c):
    return (2 - a * b).sigmoid() / (0.1 + (-a).exp()).sqrt() - 3 * (c + a).tanh() + 1 / (b * a + 1e-5).erf() - 7


class Stepwise(execute.Watcher):
    stepwise = True


def operations(function, *arguments):
    with ad.no_grad(), ad.profile() as profile:
        result = function(*arguments)
    return result, len(profile.events)


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(found.numpy(force=True), expected.numpy(force=True), strict=True)


@pytest.mark.eager
@pytest.mark.parametrize("dtype", [ad.float32, ad.float64], ids=str)
@pytest.mark.parametrize(
    "shapes", [((), ()), ((0, 3), (3,)), ((5, 1), (7,)), ((70_001,), ()), ((301, 299), (1, 299)), ((299,), (301, 299))]
)
def test_it_is_one_operation_with_the_same_bits(device, dtype, shapes):
    a, b = (ad.randn(shape, dtype=dtype).to(device) for shape in shapes)
    for c in (b, 0.3, 2):
        found, count = operations(everything, a, b, c)
        assert count == 1
        assert_same_bits(found, everything.__wrapped__(a, b, c))


@pytest.mark.eager
@pytest.mark.parametrize("dtypes", [(ad.float16,) * 2, (ad.float32, ad.float64), (ad.int64,) * 2], ids=str)
def test_other_dtypes_take_the_steps(dtypes):
    a, b = ((3 * ad.randn(9)).to(dtype) for dtype in dtypes)
    found, count = operations(everything, a, b, 0.5)
    assert count > 10
    assert_same_bits(found, everything.__wrapped__(a, b, 0.5))


def test_a_constant_is_no_operand(device):
    with ad.no_grad():
        assert (
            formula(lambda a, b, c, d, e, f: a * b + c * d + 0.5 * e + f)(ad.ones(1, device=device), 2, 3, 4, 5, 6)
            == 22.5
        )


def test_it_can_be_differentiated():
    a = ad.randn(5, dtype=ad.float64, requires_grad=True)
    assert ad.autograd.gradgradcheck(formula(lambda x: x * x.tanh()), (a,))


@pytest.mark.eager
@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adadelta"])
def test_training_gives_the_bits_of_the_steps(device, name):
    def train():
        ad.manual_seed(0)
        x, weight = ad.randn(6, 8, device=device), ad.randn(8, device=device, requires_grad=True)
        options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
        optimizer = getattr(ad.optim, name)([weight], lr=0.1, weight_decay=0.01, **options)
        for _ in range(3):
            optimizer.zero_grad()
            y = F.silu(F.gelu(F.gelu(F.layer_norm(x * weight, 8)), approximate="tanh")).tanh().erf().softmax(1)
            (x / y.sigmoid().sqrt()).logsumexp(0).sum().backward()
            optimizer.step()
        return weight

    with execute.watched(Stepwise()):
        expected = train()
    assert_same_bits(train(), expected)
