import weakref

import pytest

import autodiff as ad
from tests.autodiff.autograd.helpers import close, leaf


def test_hooks_see_the_whole_gradient_once_and_in_order():
    x, seen = leaf([1, 2]), []
    y = x * 2
    y.register_hook(lambda g: g + 1)
    y.register_hook(seen.append)
    y.register_hook(lambda g: g * 10)
    (y + y).sum().backward()
    assert len(seen) == 1
    close(seen[0], [3, 3])
    close(x.grad, [60, 60])


def test_a_leafs_hook_applies_until_removed():
    x = leaf(1.0)
    handle = x.register_hook(lambda g: g * 10)
    close(ad.autograd.grad(x * 2, x)[0], 20)
    (x * 2).backward()
    handle.remove()
    handle.remove()
    (x * 2).backward()
    close(x.grad, 22)


def test_a_hook_may_remove_itself():
    x = leaf(1.0)
    handle = x.register_hook(lambda g: handle.remove() or g * 10)
    for _ in range(2):
        (x * 1).backward()
    close(x.grad, 11)


def test_a_leafs_hook_survives_freezing():
    x = leaf(1.0)
    x.register_hook(lambda g: g * 10)
    (x.requires_grad_(False).requires_grad_(True) * 2).backward()
    close(x.grad, 20)
    frozen = weakref.ref(x.requires_grad_(False))
    del x
    assert frozen() is None


def test_a_handle_keeps_no_graph_alive():
    y = leaf(1.0).exp()
    handle, node = y.register_hook(print), weakref.ref(y.grad_fn)
    del y
    assert node() is None
    handle.remove()


@pytest.mark.parametrize("hook", [lambda g: g.sum(), lambda g: g.to(ad.float64), lambda g: 0.0])
def test_a_hook_must_keep_the_shape_and_dtype(hook):
    y = leaf([1, 2]).exp()
    y.register_hook(hook)
    with pytest.raises(ad.GradientError, match=r"hook on the gradient of exp must return None or a float32\[2\]"):
        y.sum().backward()


def test_hooks_need_an_enabled_tensor():
    with pytest.raises(ad.GradientError, match="register_hook"):
        ad.ones(1).register_hook(print)
    with pytest.raises(ad.GradientError, match="retain_grad"):
        ad.ones(1).retain_grad()


def test_retain_grad_comes_after_every_hook_and_counts_once():
    y = leaf(1.0) * 2
    y.retain_grad()
    y.retain_grad()
    y.register_hook(lambda g: g * 10)
    (y * 3).backward()
    (y * 3).backward(inputs=[y])
    close(y.grad, 60)


@pytest.mark.parametrize("alias", [lambda y: y, lambda y: y[:]])
def test_retain_grad_follows_a_write_but_a_hook_stays(alias):
    y, seen = alias(leaf([1]) * 2), []
    y.retain_grad()
    y.register_hook(seen.append)
    y.mul_(5)
    y.sum().backward()
    close(y.grad, [1])
    close(seen[0], [5])


def test_a_graph_from_before_a_leaf_was_frozen_still_leads_to_it():
    w = ad.ones(1, requires_grad=True)
    before = (w * w).sum()
    w.requires_grad_(False).requires_grad_(True)
    assert ad.autograd.grad(before + w.sum(), w)[0].item() == 3
