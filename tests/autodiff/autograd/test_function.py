import weakref

import numpy as np
import pytest

import autodiff as ad
from autodiff.autograd import Function, grad, gradcheck, gradgradcheck
from autodiff.autograd.function import once_differentiable
from tests.autodiff.autograd.helpers import close, doubles, leaf


def function(forward, backward=None):
    methods = {"forward": forward} | ({"backward": backward} if backward else {})
    return type("Mine", (Function,), {name: staticmethod(method) for name, method in methods.items()}).apply


class ExpAndProduct(Function):
    @staticmethod
    def forward(ctx, a, scale, b):
        grown, ctx.scale = a.exp(), scale
        ctx.save_for_backward(a, None, b, grown)
        return a * b * scale, "label", grown

    @staticmethod
    def backward(ctx, by_product, by_label, by_grown):
        a, nothing, b, grown = ctx.saved_tensors
        assert nothing is None and by_label is None
        return by_product * b * ctx.scale + by_grown * grown, None, by_product * a * ctx.scale


class Cube(Function):
    @staticmethod
    def forward(x, scale=2):
        return x * x * x * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, ctx.scale = inputs
        ctx.save_for_backward(x)

    @staticmethod
    def backward(ctx, g):
        return g * 3 * ctx.scale * ctx.saved_tensors[0] ** 2, None


class ExpInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.copy_(x.exp()))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class HostSine(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.values = x.detach().numpy()
        return ad.tensor(np.sin(ctx.values))

    @staticmethod
    def backward(ctx, g):
        return ad.tensor(g.detach().numpy() * np.cos(ctx.values))


def dirty_view(x):
    y = x * 1
    ExpInPlace.apply(y[1:])
    return y


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ExpAndProduct.apply(x, 3, x * x),
        lambda x: ExpAndProduct.apply(x, 3, x[0])[0],
        lambda x: ExpAndProduct.apply(x, 3, x)[2],
        Cube.apply,
        lambda x: Cube.apply(x, scale=5),
        lambda x: ExpInPlace.apply(x * x),
        dirty_view,
    ],
)
def test_first_and_second_derivatives(call):
    assert gradcheck(call, doubles(3))
    assert gradgradcheck(call, doubles(3))


def test_on_each_device(device):
    x = leaf([1, 2], device)
    y = Cube.apply(x)
    y.sum().backward()
    assert "Cube" in repr(y.grad_fn)
    close(x.grad, [6, 24])


def test_forward_is_not_recorded_and_knows_which_inputs_need_gradients():
    seen = []
    note = function(lambda ctx, a, b, c: seen.append((ctx.needs_input_grad, ad.is_grad_enabled())) or a * 2)
    assert note(leaf(1.0), ad.ones(1), 3).requires_grad
    assert seen == [((True, False, False), False)]
    assert not note(ad.ones(1), ad.ones(1), 3).requires_grad
    with ad.no_grad():
        assert not function(lambda ctx, x: x)(leaf(1.0)).requires_grad


@pytest.mark.parametrize("forward", [lambda ctx, x: x, lambda ctx, x: x.view(2)])
def test_returning_an_input_leaves_it_alone(forward):
    x = leaf([1, 2])
    y = function(forward, lambda ctx, g: -g)(x)
    y.mul_(2)
    (y + x * 10).sum().backward()
    assert x.is_leaf
    close(x, [1, 2])
    close(x.grad, [8, 8])


@pytest.mark.parametrize("materialize", [True, False])
def test_outputs_without_gradients(materialize):
    def forward(ctx, x):
        outputs = x * 2, x * 3, x.argmax(), x * 4
        ctx.mark_non_differentiable(outputs[1])
        ctx.set_materialize_grads(materialize)
        return outputs

    seen = []
    outputs = function(forward, lambda ctx, *gradients: seen.extend(gradients))(x := leaf([1, 2]))
    assert [y.requires_grad for y in outputs] == [True, False, False, True]
    outputs[0].sum().backward()
    assert x.grad is None
    assert [g if g is None else g.sum().item() for g in seen[1:]] == [0 if materialize else None] * 3


def test_saved_tensors_are_checked_and_freed():
    x = leaf([1, 2]) * 1
    y = Cube.apply(x).sum()
    y.backward()
    with pytest.raises(ad.GradientError, match="through Cube a second time"):
        y.backward()
    y = Cube.apply(x).sum()
    x.add_(1)
    with pytest.raises(ad.GradientError, match=r"through Cube needs .* changed in place"):
        y.backward()


def test_a_saved_output_makes_no_cycle():
    def forward(ctx, x):
        ctx.result = x.exp()
        ctx.save_for_backward(ctx.result)
        return ctx.result

    y = function(forward)(leaf(1.0))
    storage = weakref.ref(y.storage)
    del y
    assert storage() is None


def test_backward_may_run_a_backward_of_its_own():
    def backward(ctx, g):
        with ad.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return grad(x * x, x, g)

    x = leaf([1, 2])
    function(lambda ctx, x: ctx.save_for_backward(x) or x * x, backward)(x).sum().backward()
    close(x.grad, [2, 4])


def test_once_differentiable():
    x = leaf(3.0)
    double = function(lambda ctx, x: x * 2, once_differentiable(lambda ctx, g: g * 2))
    (slope,) = grad(double(x) ** 2, x, create_graph=True)
    close(slope, 24)
    with pytest.raises(ad.GradientError, match="once_differentiable"):
        slope.backward()


def test_a_backward_on_the_host_serves_reverse_mode_and_refuses_jvp():
    assert gradcheck(HostSine.apply, doubles(3))
    with pytest.raises(ad.GradientError, match=r"jvp and jacfwd differentiate HostSine\.backward"):
        ad.func.jvp(lambda x: HostSine.apply(x) + x, (ad.ones(2),), (ad.ones(2),))


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda ctx, x, n: x * n, None, "Mine has no backward"),
        (lambda ctx, x, n: x * n, lambda ctx, g: g, "Mine.backward returned 1 gradients for 2 inputs"),
        (lambda ctx, x, n: x * n, lambda ctx, g: (g, None, g), "3 gradients for 2 inputs"),
        (lambda ctx, x, n: x * n, lambda ctx, g: (g, g), "input 1, which is not a tensor"),
        (lambda ctx, x, n: x * n, lambda ctx, g: (g.sum(), None), r"float32\[\] as the gradient of input 0"),
        (lambda ctx, x, n: x * n, lambda ctx, g: (1.0, None), "a float for input 0"),
        (lambda ctx, x, n: ctx.save_for_backward(x, n), None, "argument 1 is a int"),
        (lambda ctx, x, n: ctx.saved_tensors, None, "only in backward"),
        (lambda ctx, x, n: ctx.mark_dirty(x) or x * n, None, "Mine: mark_dirty"),
        (lambda ctx, x, n: ctx.mark_dirty(x) or x, None, "Mine: a leaf"),
    ],
)
def test_mistakes_are_named(forward, backward, message):
    with pytest.raises(ad.AutodiffError, match=message):
        function(forward, backward)(leaf([1, 2]), 2).sum().backward()


def test_an_instance_cannot_be_called():
    with pytest.raises(ad.UnsupportedError, match=r"Cube\.apply"):
        Cube()(leaf(1.0))
