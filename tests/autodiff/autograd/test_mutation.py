import pytest

import autodiff as ad
from autodiff.autograd import gradcheck, gradgradcheck
from tests.autodiff.autograd.helpers import close, doubles, leaf


def through_a_row(x):
    y = x * x
    y[0].mul_(x[1])
    return y


def seen_by_an_older_view(x):
    y = x * 1
    column = y[:, 1]
    y.mul_(x)
    return column * column


def into_a_constant(x):
    out = x.new_zeros(3, 3)
    older = out.mT[1:]
    for i in range(3):
        out[i] = x[i] * out[i - 1].clone() + x[i].exp()
    return older * 2


def into_a_strided_constant(x):
    out = x.new_zeros(3, 6)[:, ::2].mT.detach()
    out[1] = x[0] * x[2]
    out.mT[1:, :2].mul_(x[0, 0])
    return out


def through_a_reshape_that_needs_the_strides(x):
    out = x.new_zeros(3, 3).mT.detach()
    out.mT.view(9)[2:5] = x[0] * x[1]
    return out


def onto_itself(x):
    y = x * 1
    y.mul_(y)
    y[1:] = y[:-1]
    return y


@pytest.mark.parametrize(
    "function",
    [
        through_a_row,
        seen_by_an_older_view,
        into_a_constant,
        into_a_strided_constant,
        through_a_reshape_that_needs_the_strides,
        onto_itself,
    ],
)
def test_writes_are_differentiated_twice(function):
    assert gradcheck(function, doubles(3, 3))
    assert gradgradcheck(function, doubles(3, 3))


def test_a_write_through_a_view_on_each_device(device):
    x = leaf([[1, 2], [3, 4]], device)
    through_a_row(x).sum().backward()
    close(x.grad, [[6, 16], [7, 12]])


def test_a_value_overwritten_whole_gets_zeros_and_not_none():
    x, other = leaf([1, 2]), leaf([3, 4])
    (x * 2).copy_(other).sum().backward()
    close(x.grad, [0, 0])
    close(other.grad, [1, 1])


@pytest.mark.parametrize("alias", [lambda y: y, lambda y: y[0], lambda y: y.detach()])
def test_a_changed_saved_value_names_the_operation(alias):
    y = leaf([1, 2]).tanh()
    alias(y).add_(1)
    with pytest.raises(ad.GradientError, match=r"through tanh needs a float32\[2\] that has since been changed"):
        y.sum().backward()


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x[0]])
def test_a_leaf_changes_only_inside_no_grad(alias):
    x = leaf([1, 1])
    with pytest.raises(ad.GradientError, match="mul_: a leaf"):
        alias(x).mul_(2)
    close(x, [1, 1])
    with ad.no_grad():
        alias(x).mul_(2)
    assert x.is_leaf and x[0].item() == 2


@pytest.mark.parametrize("value", [2.0, leaf(2.0)], ids=["constant", "enabled"])
def test_a_view_from_no_grad_refuses_a_write_that_the_graph_would_miss(value):
    y = leaf([1, 2]) * 2
    with ad.no_grad():
        hidden = y[:1]
    with pytest.raises(ad.GradientError, match="mul_: this view was made inside no_grad"):
        hidden.mul_(value)


def test_a_write_cannot_grow_its_target():
    with pytest.raises(ad.ShapeError, match=r"add_: a float32\[2, 3\] cannot be written over a float32\[3\]"):
        ad.ones(3).add_(ad.ones(2, 3))


def test_a_view_keeps_its_history_when_its_base_gets_other_data():
    x = leaf([1, 2, 3])
    y = x * 2
    head = y[:1]
    y.data = y.data.flip(0)
    y.mul_(5)
    head.sum().backward()
    close(x.grad, [2, 0, 0])


def test_a_result_cannot_take_data_of_another_shape():
    y = leaf([1, 2]) * 2
    with pytest.raises(ad.GradientError, match="with a history"):
        y.data = ad.ones(3, 2)
