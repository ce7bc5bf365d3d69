import numpy as np
import pytest

import autodiff as ad
from autodiff import func, nn
from autodiff.autograd import functional
from tests.autodiff.autograd.helpers import close, leaf


def cubes(x):
    return (x * x * x).sum()


def test_grad_nests_and_tracks_nothing_that_it_need_not():
    x = ad.tensor(2.0)
    third = func.grad(func.grad(func.grad(lambda x: x**4)))(x)
    close(third, 48)
    assert not third.requires_grad and not x.requires_grad


def test_nested_derivatives_do_not_confuse_their_variables():
    close(func.grad(lambda x: x * func.grad(lambda y: x + y)(x))(ad.tensor(3.0)), 1)
    close(func.grad(lambda x: func.grad(lambda y: x * y * y)(x))(ad.tensor(3.0)), 12)


def test_a_gradient_is_differentiable_by_its_argument_and_by_what_it_closes_over():
    x, weight = leaf([1, 2]), leaf(3.0)
    func.grad(cubes)(x).sum().backward()
    func.grad(lambda z: cubes(z * weight))(ad.ones(1)).backward()
    close(x.grad, [6, 12])
    close(weight.grad, 81)


@pytest.mark.parametrize("block", [ad.no_grad, ad.autograd.inference_mode])
def test_transforms_work_where_recording_is_off(block):
    x = leaf([1, 2])
    with block():
        results = func.grad(cubes)(x), func.hessian(cubes)(x), func.jvp(cubes, (x,), (x,))[1]
    for found, expected in zip(results, ([3, 12], [[6, 0], [0, 12]], 27)):
        close(found, expected)
        assert not found.requires_grad


def test_containers_argnums_and_aux():
    def loss(scale, parameters, x, *, shift):
        return (parameters["w"][0] * x).sum() * scale + shift, {"x": x * 2, "name": "aux"}

    parameters = {"w": [ad.tensor([1.0, 2.0])], "unused": ad.ones(3)}
    transformed = func.grad_and_value(loss, (1, -1), has_aux=True)
    (by_parameters, by_x), (value, aux) = transformed(2, parameters, ad.tensor([3.0, 4.0]), shift=1)
    close(by_parameters["w"][0], [6, 8])
    close(by_parameters["unused"], [0, 0, 0])
    close(by_x, [2, 4])
    assert (value.item(), aux["name"], value.requires_grad, aux["x"].requires_grad) == (23, "aux", False, False)


def test_the_two_modes_give_one_jacobian(device):
    matrix = ad.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], device=device)
    x = ad.ones(2, 1, device=device)
    for jacobian in (func.jacrev, func.jacfwd):
        close(jacobian(lambda x: matrix @ x)(x), matrix.reshape(3, 1, 2, 1))


def test_jacobians_of_nothing_and_of_constants():
    for jacobian in (func.jacrev, func.jacfwd):
        empty, constant, flat = jacobian(lambda x: (x[:0], ad.ones(3), x.floor()))(ad.ones(2))
        close(empty, np.zeros((0, 2)))
        close(constant, np.zeros((3, 2)))
        close(flat, np.zeros((2, 2)))


def test_pull_can_be_called_again():
    output, pull = func.vjp(lambda a, b: {"product": a * b}, ad.tensor(2.0), ad.tensor(5.0))
    assert not output["product"].requires_grad
    for scale in (1.0, 3.0):
        assert [g.item() for g in pull({"product": ad.tensor(scale)})] == [5 * scale, 2 * scale]


def test_autograd_functional():
    x, v = ad.tensor([1.0, 2.0]), ad.tensor([1.0, -1.0])
    close(functional.jacobian(lambda x: x * x, x), [[2, 0], [0, 4]])
    close(functional.hessian(cubes, x), [[6, 0], [0, 12]])
    close(functional.vjp(cubes, x)[1], [3, 12])
    close(functional.jvp(cubes, x, v)[1], -9)
    for product in (functional.vhp, functional.hvp):
        close(product(cubes, x, v)[1], [6, -12])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: func.grad(ad.exp)(x), "0-d tensor"),
        (lambda x: func.grad(cubes)(2.0), "only by floating tensors"),
        (lambda x: func.grad(cubes)(ad.arange(2)), "only by floating tensors"),
        (lambda x: func.grad(cubes, 1)(x), "argnums=1"),
        (lambda x: func.grad(cubes, (0, -1))(x), "twice"),
        (lambda x: func.grad(cubes, has_aux=True)(x), "has_aux"),
        (lambda x: func.jacrev(lambda x: 1.0)(x), "must return tensors"),
        (lambda x: func.jvp(cubes, x, x), "must be a tuple"),
        (lambda x: func.jvp(cubes, (x,), (x, x)), "one tensor for each input"),
        (lambda x: func.jvp(lambda _: x, (x,), (x,), strict=True), "does not depend"),
        (lambda x: func.vjp(ad.exp, x)[1](ad.ones(3)), r"float32\[3\] for an output"),
        (lambda x: functional.vjp(ad.exp, x), "v can be left out"),
        (lambda x: functional.hessian(ad.exp, x), "one element"),
        (lambda x: functional.jacobian(lambda a, b: a, (x, x), strict=True), "input 1"),
        (lambda x: functional.jacobian(ad.exp, x, strategy="sideways"), "strategy"),
    ],
)
def test_misuse_is_a_clear_error(call, message):
    with pytest.raises(ad.AutodiffError, match=message):
        call(ad.ones(2))


def tied_pair():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = model[0].weight
    nn.init.constant_(model[0].weight, 2.0)
    return model


def test_functional_call_follows_ties_and_puts_the_parameters_back():
    model, x, three = tied_pair(), ad.ones(1), {"0.weight": ad.full((1, 1), 3.0)}
    original = model[0].weight
    close(func.functional_call(model, three, x, strict=True), [9])
    close(func.functional_call(model, three, (x,), tie_weights=False), [6])
    close(func.grad(lambda p: func.functional_call(model, p, x).sum())(three)["0.weight"], [[6]])
    with pytest.raises(ad.ShapeError):
        func.functional_call(model, three, ad.ones(5))
    assert model[0].weight is model[1].weight is original and original.grad is None


def test_functional_call_updates_the_given_buffers():
    norm = nn.BatchNorm1d(1)
    buffers = {name: buffer.clone() for name, buffer in norm.named_buffers()}
    func.functional_call(norm, (dict(norm.named_parameters()), buffers), ad.tensor([[10.0], [30.0]]))
    close(buffers["running_mean"], [2])
    close(norm.running_mean, [0])


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"0.wieght": ad.ones(1, 1)}, {}, "0.wieght"),
        ({}, {"strict": True}, "1.weight"),
        ({"0.weight": ad.ones(1, 1), "1.weight": ad.ones(1, 1)}, {}, "is tied"),
        ([{"0.weight": ad.ones(1, 1)}] * 2, {}, "more than one"),
        ({"0.weight": 1.0}, {}, "must be a tensor"),
    ],
)
def test_functional_call_refuses(given, options, message):
    with pytest.raises(ad.AutodiffError, match=message):
        func.functional_call(tied_pair(), given, ad.ones(1), **options)
