"""Tensors that share memory across the edge of a compiled function."""

import collections
import types

import numpy as np
import pytest

import autodiff as ad
from tests.autodiff.compiler.twins import as_eager, assert_lazy, assert_replayed, settle


def halving(weight):
    @ad.compile
    def halve():
        weight.data = weight.data / 2

    return halve


def test_setting_data_spares_whoever_holds_the_old_values():
    weight = ad.nn.Parameter(ad.full((2,), 64.0))
    halve = halving(weight)
    for _ in range(4):
        halve()
    before = weight.detach()
    halve(), halve()
    assert (before.tolist(), weight.tolist()) == ([4, 4], [1, 1])
    assert_lazy(halve, "it changes weight")


def test_setting_data_spares_a_parameter_that_it_was_copied_from():
    online, target = ad.nn.Parameter(ad.ones(2)), ad.nn.Parameter(ad.zeros(2))
    target.data = online.data
    halving(target)()
    assert (online.tolist(), target.tolist()) == ([1, 1], [0.5, 0.5])


def test_a_returned_gradient_is_the_parameters_own():
    weight = ad.nn.Parameter(ad.ones(2))

    @ad.compile
    def gradient(x):
        weight.grad = None
        (weight * x).sum().backward()
        return weight.grad

    for _ in range(3):
        gradient(ad.full((2,), 5.0)).clamp_(-1, 1)
        assert weight.grad.tolist() == [1, 1]


def test_a_deque_of_tensors_is_read_afresh():
    frames = collections.deque([ad.ones(())], maxlen=2)
    total = ad.compile(lambda: sum(frames))
    for n in range(2, 6):
        frames.append(ad.tensor(float(n)))
        assert total().item() == total().item() == 2 * n - 1
        assert_replayed(total)


def test_counting_in_an_array_or_a_list_goes_on():
    count, seen = np.zeros(1), []

    def in_array(x):
        count[0] += 1
        return x * 2 if count[0] > 4 else x

    def in_list(x):
        seen.append(1)
        return x * 2 if len(seen) > 4 else x

    for function, name in ((in_array, "count"), (in_list, "seen")):
        step = ad.compile(function)
        assert [step(ad.ones(())).item() for _ in range(12)] == [1] * 4 + [2] * 8
        assert_lazy(step, name)
    assert count[0] == len(seen) == 12


@as_eager
def test_a_write_through_from_numpy(compile):
    total = np.zeros(2, np.float32)
    add = compile(lambda x: ad.from_numpy(total).add_(x))
    for _ in range(4):
        add(ad.ones(2))
        yield total.tolist()


@pytest.mark.parametrize(
    ("view", "expected"),
    [(lambda x: x.contiguous(), 0), (lambda x: x.reshape(-1), 0), (lambda x: x.t().reshape(-1), 6)],
)
def test_strides_decide_whether_a_write_reaches_an_argument(view, expected):
    whole, compiled = ad.zeros(2, 3), ad.compile(lambda x: view(x).add_(1).sum())
    list(settle(compiled, ad.zeros(3, 2)))
    for calls in (1, 2, 3):
        compiled(whole.t())
        assert whole.sum() == expected * calls
    assert_replayed(compiled)


def test_a_view_of_an_argument_writes_through(device):
    whole, first_row = ad.ones(3, 2, device=device), ad.compile(lambda x: x[0])
    first_row(whole[1:]).zero_()
    assert whole.tolist() == [[1, 1], [0, 0], [1, 1]]
    first_row(whole.t()).zero_()
    assert whole.tolist() == [[0, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize("holder", ["attribute", "item"])
def test_a_count_in_a_tensor_follows_a_new_tensor(holder):
    state = types.SimpleNamespace(count=ad.zeros(()))
    items = vars(state)

    def by_attribute():
        state.count += 1

    def by_item():
        items["count"] += 1

    tick = ad.compile(by_attribute if holder == "attribute" else by_item)
    for _ in range(4):
        tick()
    assert_replayed(tick)
    old, state.count = state.count, ad.zeros(())
    tick()
    assert (old.item(), state.count.item()) == (4, 1)


def test_getattr_is_followed_however_it_is_spelled():
    config = types.SimpleNamespace(scale=1.0, w0=1.0)
    configs, number = {"train": config}, 0
    functions = [
        ad.compile(lambda x: x * getattr(configs["train"], "scale", 1.0)),
        ad.compile(lambda x: x * getattr(config, "w{}".format(number))),  # noqa: UP032
        ad.compile(lambda x: x * getattr(config, "scale", 1.0)),
    ]
    for _ in range(4):
        assert [function(ad.ones(())).item() for function in functions] == [1, 1, 1]
    config.scale = config.w0 = 3.0
    assert [function(ad.ones(())).item() for function in functions] == [3, 3, 3]


def test_a_backward_that_would_fail_eagerly_still_does():
    weight = ad.ones(2, requires_grad=True)
    spoiled = ad.compile(lambda x: (x * weight).exp().add_(1))(ad.ones(2))
    with pytest.raises(ad.GradientError, match="changed in place"):
        (spoiled.sum() + weight.sum()).backward()


def test_a_lazy_call_takes_arrays_and_changes_its_own_list():
    def function(array, log):
        log.append(1)
        return ad.from_numpy(array) * 2

    step, log = ad.compile(function, numpy_arguments="tensors"), []
    assert [step(np.ones(2), log).tolist() for _ in range(12)] == [[2, 2]] * 12
    assert log == [1] * 12


def share_a_parameter(p, q, x):
    p.data = q.data
    q.data.add_(1)


def share_the_argument(p, q, x):
    p.data = x


def share_with_each_other(p, q, x):
    p.data = q.data = x * 2


def share_the_result(p, q, x):
    p.data = result = x * 2
    return result


def share_a_gradient(p, q, x):
    p.data = q.grad = x * 2


def swap(p, q, x):
    p.data, q.data = q.data, p.data


def share_for_a_while(p, q, x):
    own, p.data = p.data, q.data
    p.data.add_(x)
    p.data = own


def share_a_temporary(p, q, x):
    p.data = temporary = x * 2
    temporary.add_(1)


SHARING = [share_a_parameter, share_the_argument, share_with_each_other, share_the_result, share_a_gradient]


@pytest.mark.parametrize("change", [*SHARING, swap, share_for_a_while, share_a_temporary])
@as_eager
def test_setting_data_shares_memory(compile, change):
    p, q, step = ad.nn.Parameter(ad.zeros(2)), ad.nn.Parameter(ad.ones(2)), compile(change)
    for n in range(12):
        result = step(p, q, x := ad.full((2,), float(n)))
        p.data.add_(100)
        yield p, q, q.grad, x, result
