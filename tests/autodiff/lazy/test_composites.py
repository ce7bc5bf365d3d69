"""A composite's own gradient, extra results, kernel template and vendor's routine, in every mode."""

import numpy as np
import pytest

import autodiff as ad
from autodiff import kernels as kl
from autodiff.tape.composites import composite
from dispatch import execute
from dispatch.primitives.base import Result
from dispatch.primitives.routines import Routine
from dispatch.registry import backend_for
from tests.autodiff.lazy.helpers import assert_same, on_host, wave
from tests.parity.plugins import HostBackend, registered

pytestmark = pytest.mark.usefixtures("always")
LENGTHS = Routine(
    "vendor_lengths", "a", "", lambda a: Result((a.shape[0], 1), a.dtype), lambda xp, a: xp.linalg.norm(a, axis=1)
)


def by_routine(x):
    if backend_for(x.device).array_module() is None:
        return NotImplemented
    lengths = execute.run(LENGTHS, (x,))
    return x / lengths, lengths


@ad.kernel(dtypes=[ad.float32], grid=lambda x: x.shape[0], outputs=lambda x: [kl.Like((x.shape[0], 1))])
def template_lengths(x: kl.In, out: kl.Out):
    values = kl.load(x, kl.program_id() * x.shape[1] + kl.arange(x.shape[1]))
    kl.store(out, kl.program_id(), kl.sqrt(kl.sum(values * values)))


def by_template(x):
    if backend_for(x.device).target() is None:
        return NotImplemented
    lengths = template_lengths(x)
    return x / lengths, lengths


def unit_rows(implementation):
    @composite(
        x=lambda g, out, lengths: (g - out * (g * out).sum(1, True)) / lengths,
        extras="lengths",
        implementation=implementation,
    )
    def unit_rows(x):
        lengths = (x * x).sum(1, True).sqrt()
        return x / lengths, lengths

    return unit_rows


def plainly(x):
    return x / x.norm(dim=1, keepdim=True), x.norm(dim=1, keepdim=True).detach()


def differentiated(function, x):
    x = x.detach().requires_grad_()
    rows, lengths = function(x.sin())
    assert not lengths.requires_grad
    return lengths, *ad.autograd.grad(rows.exp().sum(), x)


@pytest.mark.parametrize("implementation", [None, by_routine, by_template])
@pytest.mark.parametrize("mode", [lambda f: f, ad.lazy, ad.compile], ids=["eager", "lazy", "compiled"])
def test_it_agrees_with_its_parts(implementation, mode, device):
    function = unit_rows(implementation)
    run = mode(lambda x: differentiated(function, x))
    for phase in range(3):
        x = wave(device, 5, 4, phase=phase)
        assert_same(on_host(run(x)), on_host(differentiated(plainly, x)))


@pytest.mark.parametrize(
    ("implementation", "name"), [(by_routine, "vendor_lengths"), (by_template, "template_lengths")]
)
def test_who_gets_the_implementation_and_who_the_decomposition(implementation, name, tmp_path):
    function, x = unit_rows(implementation), wave("cpu", 5, 4)
    compiled, expected = ad.compile(lambda x: function(x + 0)), on_host(plainly(x))
    assert name in str(compiled.plan(x))
    with ad.lazy(), ad.profile() as profile:
        function(x)[0].tolist()
    assert name in str(profile) and profile.lazy.fused_share == 1

    compiled.plan(x).save(tmp_path / "plan")
    assert_same(on_host(ad.load_plan(tmp_path / "plan")(x)), expected)
    with registered("plain", HostBackend) as plain:
        assert_same(on_host(function(x.to(plain))), expected)
    ad.fusion.register(type("Users", (ad.fusion.Provider,), {"name": "users"})())
    try:
        assert name not in str(compiled.plan(x)) and "sqrt" in str(compiled.plan(x))
    finally:
        ad.fusion.remove("users")


def test_a_large_sort_on_the_cpu_is_a_step_of_its_plan():
    x, compiled = wave("cpu", 3, 1000), ad.compile(lambda x: ((x * 2).argsort(), (x * 2).sort()[0] + 1))
    for _ in range(3):
        order, values = compiled(x := x.sin())
        np.testing.assert_array_equal(order.numpy(), x.numpy().argsort(kind="stable"))
        np.testing.assert_array_equal(values.numpy(), np.sort(x.numpy()) * 2 + 1)
    assert "call of argsort" in str(compiled.plan(x))
