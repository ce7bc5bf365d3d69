"""What a cached decomposition would get wrong, so that a call runs its parts, in lazy mode and on eager plans."""

import sys
import threading

import pytest

import autodiff as ad
from autodiff import nn
from autodiff.autograd import pass_signature, passes
from autodiff.nn import functional as F
from tests.autodiff.lazy.helpers import started, wave


@pytest.fixture(autouse=True, params=["lazy", "eager plans"])
def either_mode(request, nothing_seen_yet):
    request.getfixturevalue("always" if request.param == "lazy" else "plans_at_once")
    with ad.lazy(request.param == "lazy"):
        yield


def test_threads_draw_different_masks(request):
    is_lazy, masks = ad.is_lazy(), []

    def draw():
        with ad.lazy(is_lazy):
            masks.extend(F.dropout(ad.ones(128)).numpy().tobytes() for _ in range(1500))

    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-5)
    threads = [threading.Thread(target=draw) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(masks)) == 4500


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_a_gradient_has_a_graph_only_outside_inference_mode(order):
    x = wave("cpu", 4).requires_grad_()
    y = x.tanh().sum()
    for inference in order:
        with ad.inference_mode(inference):
            assert ad.autograd.grad(y, x, create_graph=True)[0].requires_grad is not inference


@pytest.mark.parametrize(("length", "is_decomposed"), [(5, True), (30, False)])
def test_a_huge_backward_pass_is_not_decomposed(monkeypatch, length, is_decomposed):
    twins = []
    monkeypatch.setattr(pass_signature, "_MOST_NODES", 20)
    monkeypatch.setattr(passes, "Twin", lambda *given: twins.append(given) or pass_signature.Twin(*given))
    y = x = ad.ones(3, requires_grad=True)
    for _ in range(length):
        y = y + x
    y.sum().backward()
    assert x.grad.tolist() == [length + 1] * 3
    assert bool(twins) is is_decomposed


def test_an_update_through_data_leaves_saved_values_usable():
    weight = ad.ones(3, requires_grad=True)
    optimizer = ad.optim.SGD([data := weight.data], lr=0.5)
    loss, data.grad = weight.square().sum(), ad.ones(3)
    optimizer.step()
    loss.backward()
    assert weight.grad.tolist() == [1, 1, 1]


def test_accumulating_through_data_leaves_saved_values_usable():
    first, second, saved = ad.ones(3, requires_grad=True), ad.ones(3, requires_grad=True), ad.ones(3)
    first.grad, loss = saved.data, (second * saved).sum()
    first.square().sum().backward()
    loss.backward()
    assert second.grad.tolist() == [3, 3, 3]


def test_a_subclass_that_overrides_the_update():
    class Gated(ad.optim.SGD):
        def update(self, params, settings):
            if self.is_on:
                super().update(params, settings)

    weight = nn.Parameter(ad.zeros(1))
    optimizer, weight.grad = Gated([weight], lr=1), ad.ones(1)
    for optimizer.is_on in (True, True, False, True):
        optimizer.step()
    assert weight.item() == -3


def test_a_subclass_that_overrides_grad():
    class Clipped(nn.Parameter):
        grad = property(nn.Parameter.grad.fget, lambda self, x: nn.Parameter.grad.fset(self, x.clamp(-1, 1)))

    weight = Clipped(ad.full((2,), 5.0))
    weight.square().sum().backward()
    assert weight.grad.tolist() == [1, 1]


@pytest.mark.parametrize("patched_first", [False, True])
def test_a_patched_method_counts_for_as_long_as_it_is_there(patched_first):
    cell, x = started(nn.LSTMCell(3, 3), "cpu"), wave("cpu", 2, 3)
    for is_patched in [patched_first, not patched_first] * 2:
        with pytest.MonkeyPatch.context() as patch:
            if is_patched:
                patch.setattr(ad.Tensor, "tanh", lambda y: y * 0)
            assert bool(cell(x)[0].any()) is not is_patched


def test_a_new_gradient_is_row_major():
    leaf = ad.ones(4, 1).t().requires_grad_()
    leaf.square().sum().backward()
    assert leaf.grad.stride() == (4, 1)
