import weakref

import pytest

import autodiff as ad
from autodiff import nn
from autodiff.autograd import grad, gradcheck, gradgradcheck
from autodiff.utils.checkpoint import checkpoint, checkpoint_sequential
from tests.autodiff.autograd.helpers import close, doubles, leaf, traced_memory
from tests.autodiff.autograd.test_function import ExpAndProduct

OTHER = leaf(1.0)


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


@pytest.mark.parametrize("checkpointing", ["none", "balanced"])
def test_the_same_dropout_masks_and_the_same_draws_afterwards(device, checkpointing):
    def run(call):
        ad.default_generator.manual_seed(1)
        weight = leaf([0.5] * 32, device, checkpointing)

        def block(x):
            return nn.functional.dropout(x * weight, 0.5).tanh()

        call(block, call(block, ad.ones(32, device=device)) + 1).sum().backward()
        return weight.grad, ad.rand(3)

    for found, expected in zip(run(checkpoint), run(directly)):
        close(found, expected, 0)


def test_without_preserve_rng_state_the_second_run_draws_again():
    x = leaf([1] * 64)
    y = checkpoint(nn.functional.dropout, x, preserve_rng_state=False)
    y.sum().backward()
    assert (x.grad != y).sum().item() > 0


def test_nested_blocks_keywords_containers_and_second_derivatives():
    def inner(x, *, others):
        product, _, grown = ExpAndProduct.apply(x.sin(), 2, others["y"][0])
        return {"value": product * grown, "count": 3}

    def outer(x, y):
        z = checkpoint(inner, x * y, others={"y": [y.exp()]}, use_reentrant=False)["value"] * x
        z[0] *= y[1]
        return z, x

    def whole(x, y):
        return checkpoint(outer, x, y, use_reentrant=True)

    inputs = doubles(2), doubles(2, seed=1)
    assert gradcheck(whole, inputs) and gradgradcheck(whole, inputs)


def test_a_block_keeps_nothing_and_runs_once_for_each_backward():
    storages = []

    def block(x):
        middle = x.exp()
        storages.append(weakref.ref(middle.storage))
        return (middle * middle).sum()

    x = leaf([0, 0])
    y = checkpoint(block, x)
    for runs in (2, 3):
        assert not any(storage() for storage in storages)
        close(grad(y, x, retain_graph=runs == 2)[0], [2, 2])
        assert len(storages) == runs
    with pytest.raises(ad.GradientError, match="a second time"):
        y.backward()


@pytest.mark.eager
def test_sequential_lowers_the_peak_and_leaves_no_cycle():
    def run(call):
        x = ad.ones(100_000, requires_grad=True)
        with traced_memory() as memory:
            call(x).sum().backward()
            return (*memory(), x.grad)

    layers = nn.Sequential(*[nn.Tanh() for _ in range(36)])
    (left, light, found), (_, heavy, expected) = run(lambda x: checkpoint_sequential(layers, 6, x)), run(layers)
    assert light < heavy / 2 and left < 1.5 * 400_000
    close(found, expected, 0)


def test_a_list_that_grows_after_the_call_is_seen_as_it_was():
    x = leaf([1, 2])
    features = [x]
    for _ in range(2):
        features.append(checkpoint(lambda parts: (ad.cat(parts) ** 2).sum(0, True), features))
    features[-1].backward()
    close(x.grad, [22, 44])


@pytest.mark.parametrize("changed", [0, 1])
def test_a_changed_input_or_parameter_is_an_error(changed):
    x, bias = ad.ones(2), leaf([1, 2])
    y = checkpoint(lambda x: (x + bias).exp().sum(), x)
    (x, bias)[changed].detach().add_(1)
    with pytest.raises(ad.GradientError, match="changed in place"):
        y.backward()


@pytest.mark.parametrize("second", [lambda x: x.exp().exp(), lambda x: (x + OTHER).exp()])
def test_a_second_run_that_differs_is_an_error(second):
    runs = [second, lambda x: (x + 1).exp()]
    y = checkpoint(lambda x: runs.pop()(x), leaf(1.0))
    with pytest.raises(ad.GradientError, match="did something else"):
        y.backward()


def test_under_no_grad_it_is_a_plain_call():
    with ad.no_grad():
        assert not checkpoint(ad.exp, leaf(1.0)).requires_grad


def test_bad_options():
    with pytest.raises(ad.UnsupportedError, match="context_fn"):
        checkpoint(ad.exp, leaf(1.0), context_fn=None)
    with pytest.raises(ad.ArgumentError, match="segments"):
        checkpoint_sequential([ad.exp], 2, leaf(1.0))
