"""A composite's own gradient and extra results, in every mode."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.tape.composites import composite
from tests.autodiff.lazy.helpers import assert_same, on_host, wave

pytestmark = pytest.mark.usefixtures("always")


@composite(x=lambda g, out, lengths: (g - out * (g * out).sum(1, True)) / lengths, extras="lengths")
def unit_rows(x):
    lengths = (x * x).sum(1, True).sqrt()
    return x / lengths, lengths


def plainly(x):
    return x / x.norm(dim=1, keepdim=True), x.norm(dim=1, keepdim=True).detach()


def differentiated(function, x):
    x = x.detach().requires_grad_()
    rows, lengths = function(x.sin())
    assert not lengths.requires_grad
    return lengths, *ad.autograd.grad(rows.exp().sum(), x)


@pytest.mark.parametrize("mode", [lambda f: f, ad.lazy, ad.compile], ids=["eager", "lazy", "compiled"])
def test_it_agrees_with_its_parts(mode, device):
    run = mode(lambda x: differentiated(unit_rows, x))
    for phase in range(3):
        x = wave(device, 5, 4, phase=phase)
        assert_same(on_host(run(x)), on_host(differentiated(plainly, x)))


def test_a_large_sort_on_the_cpu_is_a_step_of_its_plan():
    x, compiled = wave("cpu", 3, 1000), ad.compile(lambda x: ((x * 2).argsort(), (x * 2).sort()[0] + 1))
    for _ in range(3):
        order, values = compiled(x := x.sin())
        np.testing.assert_array_equal(order.numpy(), x.numpy().argsort(kind="stable"))
        np.testing.assert_array_equal(values.numpy(), np.sort(x.numpy()) * 2 + 1)
    assert "call of argsort" in str(compiled.plan(x))


def test_a_composite_with_rules_refuses_a_default_that_they_could_not_see():
    with pytest.raises(ad.ArgumentError, match="scale can have no default"):
        composite(x=lambda g, scale: g * scale)(lambda x, scale=2: x * scale)
