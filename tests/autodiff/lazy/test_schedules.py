"""A composite that recurs skips its Python and runs its schedule, which must give the very bits of its parts."""

from functools import partial

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.base import trees
from autodiff.base.variants import unpaired
from autodiff.nn import functional as F
from autodiff.tape.composites.folding import Fold
from autodiff.testing import properties
from autodiff.testing.table import ROWS
from dispatch import execute
from dispatch.graph import schedule
from dispatch.graph.composite import Composite
from tests.autodiff.lazy.helpers import batches, on_host, perceptron, started, train, wave
from tests.parity.effort import LONG


@pytest.fixture
def runs(monkeypatch):
    """The names of the composites that have run at once."""
    names, run_now = [], Composite.run_now

    def noted(composite, *given):
        if (results := run_now(composite, *given)) is not None:
            names.append(composite.name)
        return results

    monkeypatch.setattr(Composite, "run_now", noted)
    return names


def bits(values):
    return [(x.shape, x.dtype, x.tobytes()) if isinstance(x, np.ndarray) else repr(x) for x in on_host(values)]


def assert_same_bits(program, lazy=False, note=""):
    ad.manual_seed(0)
    with execute.active.eager_plans.paused():
        expected = bits(program())
    ad.manual_seed(0)
    with ad.lazy(lazy):
        assert bits(program()) == expected, note


def with_gradients(example, hooked):
    """A hook keeps the backward pass from being one composite, so each layer's gradient is one."""
    leaves = [x.detach().requires_grad_(x.requires_grad) for x in example.tensors]
    results = example.run(leaves, ad.device("cpu"))
    if outputs := [y for y in trees.tensors(results) if y.requires_grad]:
        total = sum((y * ad.arange(y.numel()).reshape(y.shape).cos()).sum() for y in outputs)
        if hooked:
            total.register_hook(lambda g: None)
        total.backward()
    return results, [x.grad for x in leaves], [unpaired(y).origin is None for y in trees.tensors(results)]


@pytest.mark.usefixtures("schedules_at_once")
@pytest.mark.parametrize("shard", range(8))
def test_every_operation_and_its_gradient(shard, runs):
    examples = [x for row in list(ROWS.values())[shard::8] for x in properties.examples_of(row, 12 if LONG else 2)]
    for n, example in enumerate(examples):
        assert_same_bits(partial(with_gradients, example, hooked=n % 3), note=example)
    assert "backward" in runs and any(name.startswith("gradient of") for name in runs)


@pytest.mark.usefixtures("schedules_at_once")
@pytest.mark.parametrize("kind", [ad.optim.SGD, ad.optim.AdamW, ad.optim.RMSprop])
def test_a_loop_with_draws_clipping_and_a_schedule(kind, device, runs):
    def program():
        net = nn.Sequential(perceptron(device), nn.Dropout(0.25), nn.BatchNorm1d(2).to(device))
        optimizer = kind(net.parameters(), lr=0.05)
        rates, losses = ad.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
        for _ in range(4):
            losses.append(train(net, optimizer, ad.randn(5, 3, device=device)))
            losses.append(nn.utils.clip_grad_norm_(net.parameters(), 0.1))
            rates.step()
        return losses, list(net.state_dict().values())

    assert_same_bits(program)
    assert {"normal", "linear", "backward", f"{kind.__name__}.step"} <= {*runs}


def episodes(device):
    """No two have one length, so no backward pass recurs."""
    net, state = perceptron(device), wave(device, 3)
    for length in range(8, 20):
        choices = [ad.distributions.Categorical(logits=net(state * n)) for n in range(length)]
        sum(choice.log_prob(choice.sample()) for choice in choices).backward()
    return [p.grad for p in net.parameters()]


@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
def test_the_layers_of_a_graph_that_never_recurs_stay_folded(lazy, device, runs, monkeypatch):
    assert_same_bits(lambda: episodes(device), lazy)
    assert {"linear", "gradient of linear", "weighted_draws"} <= {*runs} and "backward" not in runs
    unfolded, unfold = [], Fold.unfold
    monkeypatch.setattr(Fold, "unfold", lambda fold: unfolded.append(fold) or unfold(fold))
    with ad.lazy(lazy):
        episodes(device)
    assert len(unfolded) < 10  # of about 650


def unrolled(kind, device, meddle=None):
    """An LSTM cell has two results, and a GRU cell sends two cotangents to its state."""
    cell, state, states = started(kind(3, 4), device), None, []
    for x in batches(device, 6):
        states.append(trees.tensors(state := cell(x, state)))
    (total := sum(parts[n % len(parts)].sin().sum() for n, parts in enumerate(states))).register_hook(lambda g: None)
    if meddle:
        meddle(states[2][-1])
    total.backward()
    return [p.grad for p in cell.parameters()], states[2][-1].grad if meddle is ad.Tensor.retain_grad else None


@pytest.mark.usefixtures("schedules_at_once")
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_the_gradient_of_a_recurrent_cell_is_one_operation(kind, device, runs):
    assert_same_bits(lambda: unrolled(kind, device))
    assert runs.count("gradient of recurrent_cell") == 6


@pytest.mark.usefixtures("schedules_at_once")
@pytest.mark.parametrize("meddle", [ad.Tensor.retain_grad, lambda c: c.register_hook(lambda g: g * 2)])
def test_a_hook_on_one_of_two_results_sees_what_passes_through_it_from_the_other(meddle, runs):
    assert_same_bits(lambda: unrolled(nn.LSTMCell, "cpu", meddle))
    assert runs.count("gradient of recurrent_cell") == 5


@pytest.mark.usefixtures("schedules_at_once")
@pytest.mark.parametrize("sliced", [0, 1])
def test_a_slice_of_one_of_two_results_is_added_in_the_same_order(sliced):
    def gradients():
        cell, state, total = started(nn.LSTMCell(3, 8), "cpu"), None, 0
        for x in batches("cpu", 6):
            total = total + (state := cell(x, state))[sliced][:, :5].sin().sum()
        total.register_hook(lambda g: None)
        total.backward()
        return [p.grad for p in cell.parameters()]

    assert_same_bits(gradients)


@pytest.mark.usefixtures("schedules_at_once")
@pytest.mark.parametrize("meddling", ["hook", "retain_grad", "nested pass"])
def test_a_hook_may_meddle_with_a_node_that_is_still_to_come(meddling):
    def program():
        weight, seen = wave("cpu", 3, 3).requires_grad_(), []
        hidden = F.linear(wave("cpu", 2, 3), weight, weight[0])
        actions = {
            "hook": lambda: hidden.register_hook(lambda g: g * 2),
            "retain_grad": hidden.retain_grad,
            "nested pass": lambda: seen.append(ad.autograd.grad(hidden, weight, hidden, create_graph=True)),
        }
        (total := hidden.tanh().sum()).register_hook(lambda g: actions[meddling]() and None)
        total.backward()
        return weight.grad, hidden.grad if meddling == "retain_grad" else None, seen

    assert_same_bits(program)


@pytest.mark.usefixtures("schedules_at_once")
def test_a_folded_node_refuses_what_its_parts_would(runs):
    def hooked_loss(x):
        (total := F.linear(x, weight).sum()).register_hook(lambda g: None)
        return total

    weight = wave("cpu", 3, 3).requires_grad_()
    (total := hooked_loss(x := wave("cpu", 2, 3))).backward(retain_graph=True)
    total.backward()
    assert runs.count("gradient of linear") == 2
    with pytest.raises(ad.GradientError, match="a second time"):
        total.backward()
    total = hooked_loss(x)
    x += 1
    with pytest.raises(ad.GradientError, match="changed in place"):
        total.backward()


@pytest.mark.usefixtures("schedules_at_once")
def test_bad_values_are_raised_at_once_and_in_their_own_words(runs):
    x = wave("cpu", 2, 3)
    x[ad.tensor([1])], ad.multinomial(x.abs(), 1)
    assert {"rows", "are_weights"} <= {*runs}
    with pytest.raises(IndexError, match="index 2 is out of range"):
        x[ad.tensor([2])]
    with pytest.raises(ad.ArgumentError, match="multinomial: weights"):
        ad.multinomial(-x.abs(), 1)


@pytest.mark.parametrize("mode", [lambda f: f, ad.lazy, ad.compile], ids=["eager", "lazy", "compiled"])
@pytest.mark.parametrize("make", [lambda w: F.embedding(ad.tensor([[0, 1]]), w), lambda w: ad.stack([*w])])
def test_a_write_to_a_result_never_passes_by_its_hook(make, mode):
    def gradient():
        y = make(weight := ad.ones(2, 3, requires_grad=True))
        y.register_hook(lambda g: g * 10)
        y[..., 0] = 0
        y.sum().backward()
        return weight.grad

    run = mode(gradient)
    assert [run().tolist() for _ in range(60)] == [[[0, 10, 10]] * 2] * 60


@pytest.mark.usefixtures("schedules_at_once")
def test_a_subclass_that_overrides_a_method_is_never_stood_in_for(runs):
    class Tagged(nn.Parameter):
        pass

    class Halving(nn.Parameter):
        def copy_(self, value):
            return super().copy_(value / 2)

        def to(self, *args, **kwargs):
            return super().to(*args, **kwargs) / 2

    assert Tagged(ad.ones(2)).mean().item() == 1 and runs == ["mean"]
    p = Halving(ad.ones(2))
    assert p.mean().item() == 0.5
    p.grad = ad.zeros(2)
    ad.optim.SGD([p], lr=1).step()
    assert p.tolist() == [0.5, 0.5]


def test_a_script_is_written_only_for_a_schedule_that_keeps_running(monkeypatch):
    written, x = [], wave("cpu", 2, 3)
    monkeypatch.setattr("backends.scripts.for_schedule", lambda backend, given: written.append(given))
    for _ in range(20):
        x.softmax(1)
    assert not written
    for _ in range(60):
        x.softmax(1)
    assert written and all(type(given) is schedule.Schedule for given in written)
