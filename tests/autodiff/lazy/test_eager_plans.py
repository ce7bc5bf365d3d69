"""Eager mode's plans: when they are made, and that they do what the parts would."""

import gc
import threading

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.nn import functional as F
from dispatch import execute
from dispatch.lazy import fused, policy
from dispatch.tiering import costs, eager_plans
from tests.autodiff.lazy.helpers import assert_same, batches, on_host, perceptron, started, train, wave
from tests.processes import finish, start


def plan_calls():
    return ad.lazy_report().eager_plan_calls


def with_and_without_plans(program, *args):
    """Require the same results both ways, and give the number of calls that ran on a plan."""
    ad.manual_seed(0)
    with execute.active.eager_plans.paused():
        expected = on_host(program(*args))
    ad.manual_seed(0)
    ad.lazy_report(reset=True)
    assert_same(on_host(program(*args)), expected)
    return plan_calls()


@pytest.fixture
def cheap_compiler(monkeypatch):
    monkeypatch.setattr(costs, "compile_seconds", lambda calls: 0.01)


@pytest.mark.usefixtures("plans_at_once")
@pytest.mark.parametrize("kind", [ad.optim.SGD, ad.optim.AdamW])
def test_a_loop_with_a_schedule_dropout_and_running_statistics(kind, device):
    def program():
        net = started(nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.25)), device)
        optimizer = kind(net.parameters(), lr=0.05)
        schedule, losses = ad.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
        for x in batches(device):
            losses.append(train(net, optimizer, x))
            schedule.step()
        return losses, list(net.state_dict().values())

    assert with_and_without_plans(program) >= 4 * 4


@pytest.mark.usefixtures("cheap_compiler")
def test_in_lazy_mode_the_layers_of_a_trace_that_never_recurs_get_plans(device):
    @ad.lazy
    def program():
        cell, x = started(nn.LSTMCell(3, 4), device), wave(device, 5, 3)
        for length in range(20, 32):
            state = cell(x * length)
            for _ in range(length):
                state = cell(x, state)
            state[0].sum().backward()
            ad.synchronize()
        return [p.grad / 100 for p in cell.parameters()]

    assert with_and_without_plans(program) > 100
    ad.lazy_report(reset=True)
    with ad.backends.cudnn.flags(deterministic=True):
        program()
    assert plan_calls() == 0


@pytest.mark.usefixtures("cheap_compiler")
def test_the_layers_of_a_recorded_trace_that_has_no_plan_get_theirs(device, monkeypatch):
    monkeypatch.setattr(policy, "sample", lambda entry, now: 1)
    monkeypatch.setattr(policy.TraceCompiler, "_compile", lambda self, ending: None)

    @ad.lazy
    def program():
        net, x = started(nn.Sequential(nn.LayerNorm(3), nn.Dropout(0.25), nn.Softmax(1)), device), wave(device, 6, 3)
        optimizer = ad.optim.AdamW(net.parameters(), lr=0.001)
        return [train(net, optimizer, x[n % 3 :][:3]) for n in range(400)], list(net.parameters())

    assert with_and_without_plans(program) > 400
    assert ad.lazy_report().fused_operations == 0


@pytest.mark.usefixtures("plans_at_once")
def test_operands_at_any_offset_and_in_one_storage(device):
    def program():
        whole = wave(device, 6, 3)
        return [F.linear(whole[n : n + 2], whole[4 - n : 6 - n], whole[n, :2]) for n in range(5)]

    with_and_without_plans(program)
    assert execute.active.eager_plans._plans


@pytest.mark.usefixtures("plans_at_once")
def test_gradients_accumulate_and_second_derivatives_and_hooks_work(device):
    def program():
        net, seen = perceptron(device), []
        for x in batches(device, 3):
            net(x).square().sum().backward()
        (slope,) = ad.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
        slope.register_hook(seen.append)
        slope.square().sum().backward()
        return seen, [p.grad for p in net.parameters()]

    assert with_and_without_plans(program) >= 3 * 3 + 3


@pytest.mark.usefixtures("plans_at_once")
def test_mistakes_are_raised_at_their_line():
    net, x = perceptron("cpu"), wave("cpu", 5, 3)
    optimizer = ad.optim.SGD(net.parameters(), lr=0.1)
    F.cross_entropy(x, ad.tensor([0, 1, 2, 1, 0]))
    with pytest.raises(IndexError):
        F.cross_entropy(x, ad.tensor([0, 1, 3, 1, 0]))
    train(net, optimizer, x)
    loss, before = net(x).sum(), plan_calls()
    optimizer.step()
    assert plan_calls() == before + 1
    with pytest.raises(ad.GradientError):
        loss.backward()


@pytest.mark.usefixtures("plans_at_once")
def test_a_bad_argument_is_raised_at_once_and_in_its_own_words(device):
    indices, table = ad.arange(3, device=device), wave(device, 3, 2)
    F.embedding_bag(indices, table, indices)
    with pytest.raises(ad.ArgumentError, match="never fall"):
        F.embedding_bag(indices, table, ad.tensor([0, 2, 1], device=device))


@pytest.mark.usefixtures("plans_at_once")
def test_an_update_of_memory_that_is_shared_runs_its_parts():
    def program():
        array = np.ones(3, np.float32)
        first, second = (nn.Parameter(ad.from_numpy(array)) for _ in range(2))
        first.grad, second.grad = ad.ones(3), ad.full((3,), 2.0)
        ad.optim.SGD([first, second], lr=0.25).step()
        return array

    assert with_and_without_plans(program) == 0


@pytest.mark.usefixtures("plans_at_once")
def test_waiting_work_sees_the_values_from_before_an_update():
    def program():
        weight = nn.Parameter(wave("cpu", 3))
        weight.grad, doubled = ad.ones(3), []
        recorded, may_end = threading.Event(), threading.Event()

        def record():
            execute.active.lazy = True
            doubled.append(weight.detach() * 2)
            recorded.set()
            may_end.wait()

        (thread := threading.Thread(target=record)).start()
        recorded.wait()
        ad.optim.SGD([weight], lr=0.5).step()
        may_end.set()
        thread.join()
        return doubled, weight

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dispatch.settings.compiles_always", True)  # so that the product is recorded at first sight
        assert with_and_without_plans(program) == 1


@pytest.mark.usefixtures("plans_at_once")
def test_a_signal_handler_may_make_the_call_that_it_interrupts(monkeypatch):
    x, inner = wave("cpu", 2, 3), []
    run = fused.KernelReplay.__call__

    def interrupted(replay, arguments):
        inner.append(F.softmax(-x, 1))
        return run(replay, arguments)

    monkeypatch.setattr(fused.KernelReplay, "__call__", interrupted)
    assert_same(
        on_host([F.softmax(x, 1), inner]),
        on_host([x.exp() / x.exp().sum(1, True), 1 / (x.exp() * (-x).exp().sum(1, True))]),
    )
    assert plan_calls() == 1


@pytest.mark.usefixtures("plans_at_once")
def test_a_plan_outlasts_empty_cache_and_follows_the_number_of_threads(monkeypatch):
    x = wave("cpu", 4, 3)
    expected = F.softmax(x, 1)
    (plan,) = execute.active.eager_plans._plans.values()
    ad.empty_cache()
    assert plan._replay is None and ad.equal(F.softmax(x, 1), expected)
    monkeypatch.setattr("dispatch.settings.threads", 3)
    assert ad.equal(F.softmax(x, 1), expected) and plan not in execute.active.eager_plans._plans.values()


@pytest.mark.usefixtures("plans_at_once")
def test_a_users_provider_is_not_asked(request):
    class Zeroing(ad.fusion.Provider):
        name = "zeroing"

        def rewrite(self, graph):
            return ad.fusion.replace_nodes(
                graph, lambda x: (ad.zeros_like, ad.fusion.operands(x)) if x.name == "exp" else None
            )

    ad.fusion.register(Zeroing())
    request.addfinalizer(lambda: ad.fusion.remove("zeroing"))
    assert with_and_without_plans(lambda: F.softmax(wave("cpu", 2, 3), 1)) == 1


@pytest.mark.usefixtures("plans_at_once")
def test_a_failure_to_compile_leaves_the_parts(monkeypatch):
    monkeypatch.setattr(fused, "Plan", None)
    with pytest.warns(UserWarning, match="softmax.* will run unfused") as caught:
        assert with_and_without_plans(lambda: [F.softmax(wave("cpu", 2, 3), 1) for _ in range(3)]) == 0
    assert len(caught) == 1


@pytest.mark.usefixtures("plans_at_once")
@pytest.mark.parametrize("dtype", [ad.float32, ad.float64, ad.int32])
def test_large_primitives_take_each_calls_numbers_and_offsets(dtype):
    def program():
        x = (wave("cpu", 603, 500) * 4).to(dtype)
        rows = [x[n : n + 600] for n in range(3)]
        return [((y * (n + 0.5)).tanh().sum(1), y.T.contiguous()[0], (y > n).sum(), y + n) for n, y in enumerate(rows)]

    assert with_and_without_plans(program) >= 3 * 4


@pytest.mark.usefixtures("cheap_compiler")
def test_a_bare_matmul_gets_a_plan_only_beside_others():
    x = wave("cpu", 100, 100)
    for _ in range(100):
        x @ x
    assert plan_calls() == 0
    large = wave("cpu", 1 << 19)
    for _ in range(100):
        x @ x, large.exp()
    assert {composite.name for composite in execute.active.eager_plans._plans} == {"matmul", "exp"}


def steps(count, size=5):
    net = perceptron("cpu")
    optimizer = ad.optim.Adam(net.parameters())
    for n in range(count):
        train(net, optimizer, wave("cpu", size or n + 1, 3))


@pytest.mark.usefixtures("plans_at_once")
def test_a_step_on_plans_leaves_no_object_behind():
    net, x = perceptron("cpu"), wave("cpu", 5, 3)
    optimizer = ad.optim.Adam(net.parameters())

    def objects_after(count):
        for _ in range(count):
            train(net, optimizer, x)
        return len(gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = objects_after(5)
        assert objects_after(300) - before < 20 and plan_calls() > 900
    finally:
        gc.enable()


def test_a_short_run_compiles_nothing():
    steps(300)
    assert plan_calls() == 0


@pytest.mark.usefixtures("cheap_compiler")
def test_the_backward_pass_keeps_its_plan_when_a_layer_gets_one():
    net = started(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 2)), "cpu")
    optimizer, x = ad.optim.Adam(net.parameters()), wave("cpu", 128, 64)
    for _ in range(400):
        train(net, optimizer, x)
    names = [composite.name for composite in execute.active.eager_plans._plans]
    assert names.count("backward") == 1 and {"Adam.step", "layer_norm", "linear"} <= {*names}


@pytest.mark.usefixtures("cheap_compiler")
def test_shapes_that_never_recur_get_no_plan_and_a_bounded_count(monkeypatch):
    monkeypatch.setattr(eager_plans, "_MOST_SIGNATURES", 16)
    steps(300, size=None)
    plans = execute.active.eager_plans
    assert len(plans._accounts) <= 16 and {composite.name for composite in plans._plans} <= {"Adam.step"}


@pytest.mark.usefixtures("plans_at_once")
@pytest.mark.parametrize("switch", ["deterministic", "environment", "fit"])
def test_what_keeps_it_from_switching(switch, monkeypatch):
    monkeypatch.setattr("dispatch.settings.deterministic", switch == "deterministic")
    monkeypatch.setenv("AUTODIFF_COMPILE", "off" if switch == "environment" else "on")
    if switch == "fit":
        with execute.active.eager_plans.paused():  # the draws for its first weights are no part of `fit`
            net, data = perceptron("cpu"), [(wave("cpu", 5, 3), wave("cpu", 5, 2))]
        optimizer = ad.optim.Adam(net.parameters())
        ad.lazy_report(reset=True)  # the first weights were drawn outside
        ad.train.fit(net, F.mse_loss, optimizer, data, epochs=3, compile=False, progress=False)
    else:
        steps(3)
    assert plan_calls() == 0


SAME_BITS = """
import zlib, autodiff as ad
ad.manual_seed(0)
net = ad.nn.Sequential(ad.nn.Linear(400, 400), ad.nn.Tanh(), ad.nn.Linear(400, 1))
optimizer = ad.optim.Adam(net.parameters())
for _ in range(500):
    optimizer.zero_grad()
    net(ad.randn(128, 400)).square().mean().backward()
    optimizer.step()
print(ad.lazy_report().eager_plan_calls, zlib.crc32(net[0].weight.detach().numpy().tobytes()))
"""


def test_a_cold_and_a_warm_cache_give_the_same_bits(tmp_path):
    cold, warm = (finish(start(SAME_BITS, AUTODIFF_LAZY="0", AUTODIFF_CACHE=tmp_path))[0] for _ in range(2))
    assert cold == warm and int(cold.split()[0]) > 100
