"""An optimizer's hooks. Their order and arguments are compared with PyTorch's in `tests/torch_parity`."""

import copy
import functools
import math

import pytest

import autodiff as ad
from autodiff.optim.optimizer import register_optimizer_step_post_hook
from tests.autodiff.compiler.twins import as_eager, assert_lazy, assert_replayed
from tests.autodiff.optim.test_grad_scaler import scaled_step
from tests.autodiff.optim.test_optimizers import descend, start


class Wrapping:
    def step(self):
        return super().step()


class Mixed(Wrapping, ad.optim.SGD):
    pass


class Decorated(ad.optim.SGD):
    step = functools.wraps(ad.optim.SGD.step)(lambda self: None)


@pytest.mark.parametrize("kind", [Mixed, Decorated, type("Deeper", (Mixed,), {"step": lambda self: Mixed.step(self)})])
def test_they_run_once_around_a_subclass(kind):
    optimizer, calls = kind([ad.ones(1)]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.step()
    assert calls == ["before", "after"]


@pytest.mark.parametrize("name", ["Adam", "own"])
@pytest.mark.parametrize("everywhere", [False, True])
@as_eager
def test_a_replay_follows_hooks_as_they_come_and_go(compile, name, everywhere):
    params, optimizer = start(name)
    step = compile(lambda: descend(params, optimizer))

    def shrink(*_):
        with ad.no_grad():
            params[0].mul_(0.5)

    def settled():
        for _ in range(4):
            yield step(), params
        assert_replayed(step)

    yield from settled()
    with (register_optimizer_step_post_hook if everywhere else optimizer.register_step_post_hook)(shrink):
        yield from settled()
    yield from settled()


@as_eager
def test_a_hook_with_an_effect_runs_at_every_call(compile):
    (params, optimizer), rates = start("SGD"), []
    optimizer.register_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"]))
    step = compile(lambda: descend(params, optimizer))
    for _ in range(12):
        yield step(), params, list(rates)
    assert_lazy(step)


def test_a_skipped_step_runs_no_hook():
    (params, optimizer), calls = start("SGD"), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    step = scaled_step(params, optimizer, ad.GradScaler())
    step(1.0), step(math.inf), step(1.0)
    assert len(calls) == 2


def test_a_hook_may_remove_itself_and_a_copy_has_none():
    (params, optimizer), calls = start("SGD"), []
    handle = optimizer.register_step_pre_hook(lambda *_: (calls.append(1), handle.remove())[0])
    copy.deepcopy(optimizer).step()
    assert not calls
    descend(params, optimizer, 2)
    assert calls == [1]


def test_bad_hooks_are_named_and_do_not_silence_later_ones():
    (params, optimizer), calls = start("SGD"), []
    with pytest.raises(ad.DTypeError, match="must be a function"):
        optimizer.register_step_pre_hook(3)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    with optimizer.register_step_pre_hook(lambda *_: 3), pytest.raises(ad.ArgumentError, match=r"\(args, kwargs\)"):
        descend(params, optimizer)
    assert params[0].tolist() == [1, -2]
    descend(params, optimizer)
    assert calls == [1]
