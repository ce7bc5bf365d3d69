"""Loops whose steps differ in ways that must not keep them from sharing a plan, and the memory that plans hold."""

import gc
import random
import threading
import weakref

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.utils.data import DataLoader
from dispatch.lazy import trace
from dispatch.storages import pending
from tests.autodiff.lazy.helpers import batches, both_ways, perceptron, started, train, wave

pytestmark = pytest.mark.usefixtures("always")


def counted_after(warm_up, steps):
    """The report starts anew once this many steps have been taken."""
    for n, step in enumerate(steps):
        if n == warm_up:
            ad.lazy_report(reset=True)
        yield step


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("share", [ad.from_numpy, lambda array: ad.tensor(array)])
def test_the_gradient_through_a_slice_of_shared_memory(share, create_graph):
    def program():
        net, data = perceptron("cpu"), share(wave("cpu", 40, 3).numpy().copy())
        visible = data.numpy()
        losses = [net(data[n : n + 5]).square().sum() for n in (0, 7, 30)]
        return [visible.copy(), *(ad.autograd.grad(x, [*net.parameters()], create_graph=create_graph) for x in losses)]

    both_ways(program)


def test_stacking_samples_that_repeat_at_random(device):
    def program():
        net, samples, draw = perceptron(device), [wave(device, 3, phase=n) for n in range(6)], random.Random(0)
        optimizer = ad.optim.SGD(net.parameters(), lr=0.1)
        return [
            train(net, optimizer, ad.stack(draw.choices(samples, k=12))).item() for _ in counted_after(2, range(10))
        ]

    assert both_ways(program).plans_compiled == 0


def test_a_dataset_that_flips_samples_at_random():
    class Flipped(list):
        def __getitem__(self, index):
            return -super().__getitem__(index) if draw.random() < 0.5 else super().__getitem__(index)

    def program():
        draw.seed(0)
        net = perceptron("cpu")
        optimizer = ad.optim.SGD(net.parameters(), lr=0.1)
        return [train(net, optimizer, x).item() for x in counted_after(2, DataLoader(samples, batch_size=4))]

    draw, samples = random.Random(), Flipped(wave("cpu", 3, phase=n) for n in range(40))
    assert both_ways(program).plans_compiled == 0


def test_two_optimizers_that_differ_only_in_a_flag():
    def program():
        nets = [perceptron("cpu"), perceptron("cpu")]
        optimizers = [ad.optim.Adam(net.parameters(), weight_decay=decay) for net, decay in zip(nets, (0, 0.5))]
        return [train(*pair, x).item() for x in counted_after(3, batches("cpu", 8)) for pair in zip(nets, optimizers)]

    assert both_ways(program).plans_compiled == 0


def test_two_moving_indices_into_one_parameter(device):
    def program():
        table, draw = started(nn.Linear(3, 30, bias=False), device).weight, random.Random(0)
        optimizer = ad.optim.SGD([table], lr=0.1)
        for _ in counted_after(20, range(30)):
            train(lambda pair: table[pair[0]] + table[pair[1]] * 2, optimizer, draw.sample(range(30), 2))
        return table

    assert both_ways(program).plans_compiled == 0


def test_reading_the_report_changes_nothing(monkeypatch):
    monkeypatch.setattr("dispatch.settings.compiles_always", False)
    monkeypatch.setattr(trace, "_MOST_SKIPPED", 10)
    x = ad.ones(3)
    with ad.lazy():
        first = ad.lazy_report()
        for _ in range(200):
            x = x + 1
            ad.lazy_report()
        assert x.tolist() == [201] * 3
    assert ad.lazy_report().flushes and not first.flushes


def test_a_result_prints_as_it_does_eagerly():
    both_ways(lambda: repr(perceptron("cpu")(batches("cpu")[0]).grad_fn))


def test_threads_that_end_leave_no_work_behind():
    results = []
    for _ in range(5):
        thread = threading.Thread(target=lambda: (ad.set_lazy(True), results.append(ad.tensor([1.0]) * 2)))
        thread.start()
        thread.join()
    waiting = len(pending.traces)
    ad.set_lazy(False)
    assert waiting == 1 and [x.item() for x in results] == [2] * 5


def test_empty_cache_frees_what_plans_hold():
    x = wave("cpu", 64, 64)
    with ad.lazy():
        held = weakref.ref((x @ x).tanh().storage.buffer)
        assert held() is not None
        ad.empty_cache()
        gc.collect()
        assert held() is None
        np.testing.assert_allclose((x @ x).tanh().numpy(), np.tanh(x.numpy() @ x.numpy()), rtol=1e-4, atol=1e-5)
