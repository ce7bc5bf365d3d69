import itertools

import pytest

import autodiff as ad
from autodiff.autograd import GradcheckError, gradcheck, gradgradcheck
from tests.autodiff.autograd.helpers import close, doubles, host, leaf
from tests.autodiff.autograd.test_function import function


def square_with(slope):
    return function(lambda ctx, x: ctx.save_for_backward(x) or x * x, lambda ctx, g: g * slope(*ctx.saved_tensors))


def test_other_arguments_and_outputs_are_passed_over():
    def mixed(a, n, b, constant):
        return a @ b * n, a.argmax(), constant * 2, b[:0]

    inputs = (doubles(2, 3), 2, doubles(3, 3).mT, doubles(2).detach())
    assert gradcheck(mixed, inputs)
    assert gradgradcheck(mixed, inputs)


def test_the_worst_element_is_named():
    wrong = square_with(lambda x: 2 * x + ad.tensor([[0.0, 0.1], [0.5, 0.0]]))
    with pytest.raises(GradcheckError, match=r"output 0 at \[1, 0\] by input 1 at \[1, 0\] .* 2 of 16"):
        gradcheck(lambda n, x: wrong(x), (3, doubles(2, 2)))
    assert gradcheck(wrong, doubles(2, 2), raise_exception=False) is False


@pytest.mark.parametrize("broken", [square_with(lambda x: x * float("nan")), lambda x: x.detach() * 2])
def test_nan_and_missing_gradients_fail(broken):
    assert not gradcheck(broken, doubles(2), raise_exception=False)


def test_only_gradgradcheck_sees_a_wrong_second_derivative():
    shallow = square_with(lambda x: 2 * x.detach())
    assert gradcheck(shallow, doubles(2))
    assert not gradgradcheck(shallow, doubles(2), raise_exception=False)
    assert not gradgradcheck(shallow, doubles(2), doubles(2, seed=1), raise_exception=False)


def test_backward_passes_must_agree():
    calls = itertools.count()
    drifting = square_with(lambda x: 2 * x + 1e-9 * next(calls))
    with pytest.raises(GradcheckError, match="two backward passes"):
        gradcheck(drifting, doubles(2))
    assert gradcheck(drifting, doubles(2), nondet_tol=1e-6)


def test_an_input_may_be_reached_through_a_closure_and_is_left_as_it_was():
    weight = doubles(3)
    before, earlier = host(weight).copy(), (weight * weight).sum()
    assert gradcheck(lambda _: weight.exp(), weight)
    assert gradgradcheck(lambda _: weight.exp(), weight)
    assert not gradgradcheck(lambda _: square_with(lambda x: 2 * x.detach())(weight), weight, raise_exception=False)
    assert (host(weight) == before).all() and weight.grad is None
    earlier.backward()
    close(weight.grad, 2 * before)


def test_float32_needs_a_wider_step(device):
    x = leaf([0.3, 0.9], device)
    assert gradcheck(lambda x: x * x, x, eps=1e-2, atol=1e-3)
    with pytest.warns(UserWarning, match="not float64"):
        gradcheck(lambda x: x * x, x, raise_exception=False)


def test_there_must_be_something_to_check():
    with pytest.raises(ad.ArgumentError, match="no input requires grad"):
        gradcheck(ad.exp, ad.ones(2))
