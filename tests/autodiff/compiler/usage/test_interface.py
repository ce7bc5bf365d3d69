"""`explain`, `is_compiling`, `disable`, `module.compile` and `numpy_arguments`."""

import copy
import inspect
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.compiler import disable, is_compiling
from tests.autodiff.compiler.twins import as_eager, assert_lazy, assert_replayed, batch, repeat

X = ad.arange(3.0)


def test_explain_counts_the_calls():
    @ad.compile
    def double(x):
        return x * 2

    assert double.explain() == "double has not been called yet."
    list(repeat(double, X, times=5))
    assert double.explain().startswith("double is replayed")
    assert "4 replayed, 0 lazy, 1 captured" in double.explain()


def test_explain_names_the_line_and_the_remedy():
    def helper(x):
        y = x * 2
        return y.sum().item()

    line, step = inspect.currentframe().f_lineno - 2, ad.compile(lambda x: x * helper(x))
    for _ in range(3):
        step(X)
        assert_lazy(step, f"test_interface.py:{line}: .*read it outside")
    assert "0 replayed, 2 lazy, 1 captured" in step.explain()


def test_explain_names_the_object():
    class Stats:
        seen = 0

    stats, dice, table = Stats(), random.Random(0), np.ones(3, np.float32)

    def counts(x):
        stats.seen += 1

    for function, reason in [
        (counts, r"it changes stats\.seen.*outside"),
        (lambda x: x * dice.random(), "dice is a Random.*outside"),
        (lambda x: x * ad.tensor(table), "table is a ndarray.*outside"),
    ]:
        list(repeat(step := ad.compile(function), X, times=12))
        assert_lazy(step, reason)


def test_a_module_and_a_method_explain_themselves():
    class Net(nn.Module):
        @ad.compile
        def forward(self, x):
            return x.exp()

    net, layer = Net(), ad.compile(nn.Linear(3, 1))
    net(X), layer(X)
    assert "forward is replayed" in net.forward.explain()
    assert "is lazy" in layer.explain() and "requires grad" in layer.explain()


@pytest.mark.parametrize("is_lazy", [False, True])
def test_is_compiling_only_inside(is_lazy):
    step = ad.compile(lambda x: (is_compiling(), x.sum().item() if is_lazy else x.sum()))
    for _ in range(4):
        assert step(X)[0] is True and is_compiling() is False
    (assert_lazy if is_lazy else assert_replayed)(step)


def test_is_compiling_ends_with_an_error_and_belongs_to_a_thread():
    with pytest.raises(ZeroDivisionError):
        ad.compile(lambda: 1 / 0)()
    assert not is_compiling()
    with ThreadPoolExecutor(1) as other:
        assert ad.compile(lambda: (is_compiling(), other.submit(is_compiling).result()))() == (True, False)


@pytest.mark.parametrize("decorator", [disable, disable(), disable(reason="it logs")])
def test_a_disabled_function_runs_eagerly_at_every_call(decorator, device):
    seen = []

    @decorator
    def logged(x):
        seen.append((is_compiling(), (x + 1).kind))
        return x * 3

    x, step = X.to(device), ad.compile(lambda x: (logged(x + 1) + 1, is_compiling()))
    for _ in range(4):
        result, is_still_compiling = step(x)
        assert result.tolist() == [4, 7, 10] and is_still_compiling
    assert seen == [(False, x.kind)] * 4
    assert logged.__name__ == "logged" and logged(x).tolist() == [0, 3, 6]
    assert_lazy(step)


def test_a_disabled_function_is_named_and_has_no_plan():
    @disable(reason="it logs")
    def logged(x):
        return x * 3

    step = ad.compile(lambda x: logged(x) + 1)
    step(X)
    assert_lazy(step, "logged, which is disabled.*it logs")
    with pytest.raises(ad.CaptureError, match="logged, which is disabled"):
        step.plan(X)
    with pytest.raises(ad.ArgumentError, match="recursive"):
        disable(abs, recursive=False)


@as_eager
def test_a_module_that_is_compiled_in_place(compile, device):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Linear(4, 2)).to(device), batch(device=device)[0]
    if compile is ad.compile:
        assert model.compile() is None
    yield list(model.state_dict()), repr(model)
    for _ in range(3):
        model(x).sum().backward()
        yield model[0].weight.grad
    with ad.no_grad():
        yield from repeat(model, x)
        model.eval()
        yield from repeat(model, x)
        model.register_forward_hook(lambda module, inputs, output: -output)
        yield model(x)


def test_a_module_that_is_compiled_in_place_is_replayed_and_can_be_copied():
    layer = nn.Linear(3, 1, bias=False).requires_grad_(False)
    layer.compile()
    before = [layer(X).item() for _ in range(4)][-1]
    assert "3 replayed" in layer._compiled.explain()
    (twin := copy.deepcopy(layer)).weight.zero_()
    assert (layer(X).item(), twin(X).item()) == (before, 0)
    with pytest.raises(ad.ArgumentError, match="fast"):
        layer.compile(fast=True)


def spread(x):
    return isinstance(x, np.ndarray), x.std()


def test_numpy_arguments_become_tensors_with_one_warning():
    step = ad.compile(spread)
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [step(np.array([0, 2, 4], np.float32) * n) for n in (1, 2, 3)]
    assert [(is_array, std.item()) for is_array, std in results] == [(False, 2), (False, 4), (False, 6)]
    assert [("numpy_arguments" in str(warning.message), warning.filename) for warning in caught] == [(True, __file__)]


@pytest.mark.filterwarnings("error")
def test_numpy_arguments_as_tensors():
    step = ad.compile(lambda batch, *, by: batch["x"][0].relu() * by, numpy_arguments="tensors")
    for n in range(4):
        assert step({"x": [np.full(2, n, np.float32)]}, by=np.full(2, 3, np.float32)).tolist() == [3 * n] * 2
    assert_replayed(step)


@pytest.mark.filterwarnings("error")
def test_numpy_arguments_as_arrays():
    step, array = ad.compile(spread, numpy_arguments="arrays"), np.array([0, 2, 4], np.float32)
    for _ in range(4):
        array *= 2
        assert step(array) == (True, array.std())
    assert_lazy(step, "ndarray")


@pytest.mark.filterwarnings("error")
def test_numpy_arguments_of_a_module():
    wrapped, in_place = ad.compile(nn.Identity(), numpy_arguments="arrays"), nn.Identity()
    in_place.compile(numpy_arguments="tensors")
    assert wrapped(array := np.ones(2)) is array and isinstance(in_place(array), ad.Tensor)
    with pytest.raises(ad.ArgumentError, match="'tensors' or 'arrays'"):
        ad.compile(spread, numpy_arguments="lists")
