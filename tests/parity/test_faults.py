"""The checks bite: each fault planted in a backend is caught by the operation's row."""

import numpy as np
import pytest

from autodiff.tape.record import GRADIENTS, Gradient
from autodiff.testing.properties import check_row
from autodiff.testing.table import ROWS
from dispatch import primitives as P
from dispatch.devices import CPU
from tests.parity.plugins import HostBackend, registered, with_forms


def add_without_tail(a, b):
    """Whole vectors of eight are right, and so is anything shorter than one."""
    result = np.array(a + b, order="C")
    if result.size > 8 and result.size % 8:
        result.flat[-1] = 0
    return result


def last_true(a, dims):
    return np.prod([a.shape[dim] for dim in dims]) - 1 - P.first_true.numpy(np.flip(a, dims), dims)


def narrow_sum(a, dims):
    total = a.astype(np.float16)
    for dim in dims:
        total = total.cumsum(dim).take([-1], dim) if total.shape[dim] else total.sum(dim, keepdims=True)
    return total


class SumsHalvesInHalves(HostBackend):
    def form(self, call):
        narrow = call.primitive is P.sum and call.result.dtype.name == "float16"
        return narrow_sum if narrow else super().form(call)


class IgnoresStrides(HostBackend):
    def strided(self, buffer, offset, layout):
        return np.resize(buffer.reshape(-1)[offset:], layout.shape)


class WrapsCasts(HostBackend):
    def prepare(self, call):
        if call.primitive is P.cast:
            return np.errstate(all="ignore")(
                lambda places: self.array(places[0], call.operands[0]).astype(call.result.dtype.numpy, "C")
            )
        return super().prepare(call)


FAULTS = {
    "missed_tail": ("add", with_forms(add=add_without_tail), "elements differ"),
    "truncating_remainder": ("remainder", with_forms(remainder=np.fmod), "elements differ"),
    "dropped_nan": ("maximum", with_forms(maximum=np.fmax), "should be nan"),
    "last_tie_wins": ("argmax", with_forms(first_true=last_true), "elements differ"),
    "ignored_strides": ("neg", IgnoresStrides, "with strides"),
    "scatter_overwrites": ("scatter_add", with_forms(scatter_add=P.scatter.numpy), "elements differ"),
    "half_accumulation": ("sum", SumsHalvesInHalves, "float16"),
    "wrong_gradient": ("sin", with_forms(cos=lambda a: -np.cos(a)), "the gradients of sin.*first part at cos"),
    "unstable_sort": (
        "argsort",
        with_forms(argsort=lambda a: a.shape[-1] - 1 - np.argsort(a[..., ::-1], kind="stable")),
        "differ",
    ),
    "halves_round_up": (
        "round",
        with_forms(round=lambda a: np.copysign(np.floor(a + 0.5), a).astype(a.dtype)),
        "differ",
    ),
    "unsigned_zero": ("neg", with_forms(neg=lambda a: 0 - a), "a zero has the wrong sign"),
    "fast_exponential": ("exp", with_forms(exp=lambda a: np.exp(a) * (1 + 1e-5)), "elements differ"),
    "integers_through_float": ("mul", with_forms(mul=lambda a, b: (a * 1.0 * b).astype(np.result_type(a, b))), "int"),
    "wrapping_cast": ("Tensor.char", WrapsCasts, "elements differ"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    operation, backend, message = FAULTS[fault]
    with registered(fault, backend) as device, pytest.raises(AssertionError, match=message):
        check_row(ROWS[operation], device, 60)


def test_the_same_rows_pass_without_the_faults():
    with registered("sound", HostBackend) as device:
        for operation in {operation for operation, *_ in FAULTS.values()}:
            worst, refusals = check_row(ROWS[operation], device, 60)
            assert worst <= 1 and not refusals


@pytest.mark.parametrize(
    ("rule", "message"),
    [(lambda g, a: g * a.cos() * 1.001, "the gradient of operand 0"), (lambda g, a: g * a.detach().cos(), "second")],
)
def test_a_wrong_rule_is_caught_though_all_devices_share_it(monkeypatch, rule, message):
    monkeypatch.setitem(GRADIENTS, P.sin, Gradient("sin", ["a"], {"a": rule}))
    with pytest.raises(AssertionError, match=message):
        check_row(ROWS["sin"], CPU, 1)
