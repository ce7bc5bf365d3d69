"""The same calls to `func`, `autograd` and `checkpoint` give PyTorch's results, nested in the same way."""

import numpy as np
import pytest
import torch
import torch.utils.checkpoint

import autodiff as ad
import autodiff.utils.checkpoint


def scalar(a, b):
    return ((a @ b).tanh() * a[:, 0]).sum() ** 2


def pair(a, b):
    return (a @ b).sin(), a * a * b


def with_aux(a, b):
    return scalar(a, b), {"sum": a + b}


def retained_under_grad(T, a, b):
    middle = a.requires_grad_() * b
    middle.retain_grad()
    middle.register_hook(lambda g: g * 2)
    return T.autograd.grad(middle.exp().sum(), a), middle.grad


def needs_input_grad(T, a, b):
    class Needs(T.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            return T.tensor(ctx.needs_input_grad)

    with T.no_grad():
        hidden = Needs.apply(a.requires_grad_(), b, 1)
    return hidden, Needs.apply(a, b, 1)


def checkpointed_batch_norm(T, a, b):
    norm = T.nn.BatchNorm1d(3).double()
    y = T.utils.checkpoint.checkpoint(lambda x: norm(x * b).tanh(), a.requires_grad_(), use_reentrant=False)
    y[0].sum().backward()
    return a.grad, norm.weight.grad, dict(norm.named_buffers())


def meta_learning(T, a, b):
    model = T.nn.Linear(3, 2, bias=False).double()

    def loss(parameters):
        return T.func.functional_call(model, parameters, b).tanh().sum()

    def adapted(parameters):
        return loss({"weight": parameters["weight"] - 0.5 * T.func.grad(loss)(parameters)["weight"]})

    return T.func.grad_and_value(adapted)({"weight": a})


CALLS = [
    "T.func.grad(scalar)(a, b)",
    "T.func.grad(scalar, (1,))(a, b)",
    "T.func.grad(scalar)(a, b.requires_grad_())",
    "T.func.grad(with_aux, (0, 1), has_aux=True)(a, b)",
    "T.func.grad_and_value(with_aux, 1, has_aux=True)(a.requires_grad_(), b)",
    "T.func.vjp(pair, a, b)[1](pair(a, b))",
    "T.func.vjp(with_aux, a, b, has_aux=True)[::2]",
    "T.func.jvp(pair, (a, b), (a * a, b + 1))",
    "T.func.jvp(with_aux, (a, b), (a, b), has_aux=True)",
    "T.func.jacrev(pair, (0, 1))(a, b)",
    "T.func.jacfwd(pair, (0, 1))(a, b)",
    "T.func.jacrev(lambda d: {'y': pair(**d)})({'a': a, 'b': b})",
    "T.func.jacfwd(with_aux, 1, has_aux=True)(a, b)",
    "T.func.hessian(scalar, (0, 1))(a, b)",
    "T.func.hessian(pair, 1)(a, b)",
    "T.func.jacfwd(T.func.jacfwd(pair, 1))(a, b)",
    "T.func.jacrev(T.func.jacfwd(T.func.grad(scalar, 1), 1), 1)(a, b)",
    "T.func.grad(lambda v: T.func.jvp(lambda x: scalar(a, x), (b,), (v * v,))[1])(b)",
    "T.autograd.functional.jacobian(pair, (a, b))",
    "T.autograd.functional.jacobian(scalar, (a.requires_grad_(), b))",
    "T.autograd.functional.jacobian(lambda x: pair(x, b), a, create_graph=True)",
    "T.autograd.functional.jacobian(pair, (a, b), vectorize=True, strategy='forward-mode')",
    "T.autograd.functional.hessian(scalar, (a, b))",
    "T.autograd.functional.hessian(lambda x: scalar(a, x), b, create_graph=True)",
    "T.autograd.functional.hessian(lambda x: x.sum(), b)",
    "T.autograd.functional.vjp(pair, (a, b), pair(a, b))",
    "T.autograd.functional.vjp(scalar, (a, b), create_graph=True)",
    "T.autograd.functional.jvp(pair, (a, b), (a, b))",
    "T.autograd.functional.jvp(lambda x: (x.exp(), b), a, a)",
    "T.autograd.functional.vhp(scalar, (a, b), (a, b))",
    "T.autograd.functional.hvp(lambda x: scalar(a, x), b, b)",
    "retained_under_grad(T, a, b)",
    "needs_input_grad(T, a, b)",
    "checkpointed_batch_norm(T, a, b)",
    "meta_learning(T, a, b)",
]


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (tuple(ours.shape), ours.requires_grad) == (theirs.shape, theirs.requires_grad)
        np.testing.assert_allclose(ours.detach().numpy(), theirs.detach().numpy(), 1e-9, 1e-12)
        return
    assert isinstance(ours, dict if isinstance(theirs, dict) else tuple) and len(ours) == len(theirs)
    for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
        assert_same(ours[key], theirs[key])


@pytest.mark.parametrize("call", CALLS)
def test_call(call):
    def run(T):
        draw = np.random.default_rng(0).uniform
        return eval(call, {**globals(), "T": T, "a": T.tensor(draw(-1, 1, (2, 3))), "b": T.tensor(draw(-1, 1, 3))})

    assert_same(run(ad), run(torch))
