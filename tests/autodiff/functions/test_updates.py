"""In-place operations that skip their temporary must still act as a computation followed by a write."""

import tracemalloc

import pytest

import autodiff as ad
from autodiff.functions import updates
from dispatch.execute import active
from dispatch.tiering import eager_plans

PLACES = {
    "whole": lambda x: (x, x * 2 + 1),
    "number": lambda x: (x, 3),
    "huge number": lambda x: (x, 1e300 if x.is_floating_point() else 2**40 + 1),
    "itself": lambda x: (x, x),
    "its transpose": lambda x: (x, x.T),
    "its own row": lambda x: (x, x[1]),
    "shifted": lambda x: (x[1:], x[:-1]),
    "a column": lambda x: (x[:, 2], x[3]),
    "0-d": lambda x: (x[1, 1], x[2, 2]),
    "wider": lambda x: (x, x.double() / 7 if x.is_floating_point() else x.long()),
}


@pytest.fixture(params=["out", "plan"])
def way(request, monkeypatch):
    if request.param == "plan":
        monkeypatch.setattr(updates, "_LARGE", 1)
        monkeypatch.setattr(eager_plans, "_break_even", lambda *_: 1)


@pytest.mark.parametrize("dtype", [ad.float32, ad.bfloat16, ad.int32], ids=str)
@pytest.mark.parametrize("place", PLACES)
def test_it_gives_what_the_function_does(place, dtype):
    for name in ("add", "sub", "mul", "div")[: 4 if dtype.is_floating_point else 3]:
        found, expected = (ad.arange(1, 17).reshape(4, 4).to(dtype) for _ in range(2))
        target, other = PLACES[place](expected)
        target.copy_(getattr(ad, name)(target, other))
        target, other = PLACES[place](found)
        assert getattr(target, f"{name}_")(other) is target
        assert found.tolist() == expected.tolist() and found._version == 1


@pytest.mark.eager
def test_a_recurring_update_makes_no_temporary(way):
    x, y = ad.zeros(200, 200), ad.ones(200, 200)
    for _ in range(100):
        x += y
    tracemalloc.start()
    x += y
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4 and x.unique().tolist() == [101] and x._version == 101


def test_what_a_write_refuses_is_still_refused(way):
    w, row = ad.ones(3, requires_grad=True), ad.ones(3)
    for _ in range(100):
        row.mul_(1.0)
        (row.expand(2, 3) * 1.0).mul_(1.0)
    with ad.no_grad():
        view = w[:]
    with pytest.raises(ad.GradientError, match="inside no_grad"):
        view.mul_(2.0)
    with pytest.raises(ad.ArgumentError, match="share memory"):
        row.expand(2, 3).mul_(1.0)
    loss = (w * row).sum()
    row.data.mul_(2.0)
    assert ad.autograd.grad(loss, w, retain_graph=True)[0].tolist() == [2, 2, 2]
    row.mul_(2.0)
    with pytest.raises(ad.GradientError, match="changed in place"):
        loss.backward()


@pytest.mark.eager
def test_an_activation_in_place_is_counted_as_one_function(monkeypatch):
    monkeypatch.setattr(updates, "_LARGE", 1)
    for _ in range(50):
        ad.nn.functional.leaky_relu(ad.ones(3), inplace=True)
    assert 0 < len(active.eager_plans._countdowns) < 5
