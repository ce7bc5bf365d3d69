"""Loops as people write them give eager mode's answers, with every trace compiled."""

import copy
import io

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.nn import functional as F
from autodiff.utils.checkpoint import checkpoint
from tests.autodiff.lazy.helpers import batches, both_ways, perceptron, started, train, wave
from tests.parity.plugins import HostBackend, registered

pytestmark = pytest.mark.usefixtures("always")
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def step(body):
    """A program that calls `body` for each batch, and gives the weights and all that it returned."""

    def loop(device):
        net = perceptron(device)
        optimizer = ad.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
        return [body(n, net, optimizer, x) for n, x in enumerate(batches(device, 5))], list(net.parameters())

    loop.__name__ = body.__name__
    return program(loop)


@step
def reads_intermediates_steps_later(n, net, optimizer, x):
    optimizer.zero_grad()
    hidden = net[0](x)
    net[2](hidden.tanh()).square().mean().backward()
    optimizer.step()
    return (hidden, net[0].weight.grad) if n > 1 else None


@step
def branches_on_its_loss(n, net, optimizer, x):
    loss = net(x).square().mean()
    if loss.item() > 0.05 or n % 3 == 0:
        optimizer.zero_grad()
        (loss / (1 + n)).backward()
        optimizer.step()


@step
def has_hooks(n, net, optimizer, x):
    optimizer.zero_grad()
    hidden, seen = net[0](x), []
    if n % 2:
        hidden.register_hook(lambda g: seen.append(g.sum().item()) or -g)
        hidden.retain_grad()
    net[2](hidden).sum().backward()
    optimizer.step()
    return seen, hidden.grad


class Cube(ad.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return g * 3 * ctx.saved_tensors[0] ** 2


@step
def uses_a_function(n, net, optimizer, x):
    return train(lambda x: Cube.apply(net(x)), optimizer, x)


@step
def penalises_its_gradient(n, net, optimizer, x):
    optimizer.zero_grad()
    x.requires_grad_()
    (slope,) = ad.autograd.grad((net(x) * (n + 1)).sum(), x, create_graph=True)
    (curvature,) = ad.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    (slope.square().mean() + curvature.square().mean()).backward()
    optimizer.step()
    return slope, x.grad


@step
def accumulates_gradients(n, net, optimizer, x):
    net(x).square().mean().backward()
    if n % 2:
        optimizer.step()
        optimizer.zero_grad(set_to_none=n == 1)


@step
def edits_grad_and_data(n, net, optimizer, x):
    optimizer.zero_grad()
    net(x).square().mean().backward()
    net[0].weight.grad[0] = 0
    net[0].bias.grad = net[0].bias.grad * n
    net[2].weight.data.mul_(0.9)
    net[2].bias.data = net[2].bias.data + 1
    norm = nn.utils.clip_grad_norm_(net.parameters(), 0.1 * (n + 1))
    nn.utils.clip_grad_value_(net.parameters(), 0.05)
    optimizer.step()
    return norm


@step
def replaces_optimizer_state(n, net, optimizer, x):
    kept = optimizer.state[net[0].bias]
    train(net, optimizer, x)
    kept["momentum_buffer"] = kept["momentum_buffer"] * 0
    optimizer.param_groups[0].update(lr=0.1 / (n + 1), nesterov=n > 2)


@step
def updates_by_hand(n, net, optimizer, x):
    net(x).square().mean().backward()
    with ad.no_grad():
        for p in net.parameters():
            p -= 0.1 * p.grad
            p.grad = None


@step
def copies_and_saves_in_mid_step(n, net, optimizer, x):
    optimizer.zero_grad()
    net(x).square().mean().backward()
    net[0].weight.data.add_(1)
    twin, file = copy.deepcopy(net), io.BytesIO()
    ad.save(net.state_dict(), file)
    optimizer.step()
    return twin[0].weight, twin[0].weight.grad, dict(ad.load(io.BytesIO(file.getvalue())))


@step
def restores_the_random_state(n, net, optimizer, x):
    state, first = ad.get_rng_state(), F.dropout(x, 0.5)
    ad.set_rng_state(state)
    return first, train(lambda x: net(F.dropout(x, 0.5)), optimizer, x), ad.rand(2, device=x.device)


@step
def raises_in_mid_step(n, net, optimizer, x):
    try:
        net[0].bias.data.add_(0.1)
        hidden = net[0](x)
        if n == 2:
            raise KeyboardInterrupt
        return train(net[2], optimizer, hidden if n != 3 else x)
    except (KeyboardInterrupt, ad.ShapeError) as error:
        return hidden, str(error)


@step
def checkpoints_a_block(n, net, optimizer, x):
    return train(lambda x: net[2](checkpoint(lambda x: F.dropout(net[0](x).tanh()), x)), optimizer, x)


@step
def calls_a_compiled_function(n, net, optimizer, x):
    net.__dict__.setdefault("fast", ad.compile(lambda x: net[0](x) * 2))
    net[0].weight.data.mul_(0.9)
    return train(lambda x: net[2](net.fast(x + 1)), optimizer, x)


@step
def slices_at_moving_offsets(n, net, optimizer, x):
    data = wave(x.device, 9, 8)
    return train(lambda x: net(x)[n] + net(data[n : n + 2, n : n + 3]).sum() + data[n].flip(0)[:2], optimizer, x)


@step
def keeps_a_graph_for_a_second_pass(n, net, optimizer, x):
    out = net(x)
    out.sum().backward(retain_graph=True)
    out.backward(out.detach())
    with pytest.raises(ad.GradientError, match="a second time"):
        out.sum().backward()
    out = net(x)
    optimizer.step()
    with pytest.raises(ad.GradientError, match="changed in place"):
        out.sum().backward()
    optimizer.zero_grad()


@program
def reuses_a_staging_array(device):
    net, stage = perceptron(device), np.zeros((5, 3), np.float32)
    optimizer = ad.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
    for n, x in enumerate(batches(device)):
        stage[:] = n / 10
        loss = net(ad.from_numpy(stage).to(device) * x).square().mean()
        stage[:] = 99
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return list(net.parameters())


@program
def has_two_optimizers(device):
    maker, critic = started(nn.Linear(3, 3), device), perceptron(device)
    making, judging = ad.optim.Adam(maker.parameters(), 0.01), ad.optim.RMSprop(critic.parameters(), 0.01)
    for x in batches(device):
        fake = maker(x)
        judging.zero_grad()
        F.binary_cross_entropy(critic(x).sigmoid(), x.new_ones(5, 2)).backward()
        F.binary_cross_entropy_with_logits(critic(fake.detach()), x.new_zeros(5, 2)).backward()
        judging.step()
        train(critic, making, fake)
    return [*maker.parameters(), *critic.parameters()]


@program
def trains_a_convolutional_network(device):
    layers = nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    net = started(nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, 3)), device)
    optimizer = ad.optim.AdamW(net.parameters(), 0.01)
    schedule = ad.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for n in range(3):
        optimizer.zero_grad()
        F.cross_entropy(net(wave(device, 3, 1, 6, 6, phase=n)), ad.tensor([0, 2, n or -100], device=device)).backward()
        optimizer.step()
        schedule.step()
    return dict(net.state_dict()), net.eval()(wave(device, 3, 1, 6, 6))


@program
def carries_recurrent_state(device):
    layer, cell = started(nn.GRU(3, 2, 2, dropout=0.3), device), started(nn.LSTMCell(2, 2), device)
    optimizer, hidden, seen = ad.optim.Adagrad([*layer.parameters(), *cell.parameters()], 0.1), None, []
    for n, x in enumerate(batches(device, 3)):
        optimizer.zero_grad()
        out, hidden = layer(x[:2], None if hidden is None else hidden.detach())
        h, c = cell(out)
        if n == 2:
            c.register_hook(seen.append)
        h.sum().backward()
        optimizer.step()
    return seen, hidden, [*layer.parameters(), *cell.parameters()]


@program
def fills_a_buffer_row_by_row(device):
    rows, state = ad.zeros(4, 3, device=device), wave(device, 3)
    for n in range(4):
        rows[n] = state = (state * 2 + rows.sum(0)).tanh()
    return rows


@program
def gives_changing_numbers_of_every_type(device):
    x, counts, results = wave(device, 4), ad.arange(4, device=device, dtype=ad.int32), []
    for number in (0.0, -0.0, 2.7, -3.5, float("inf")):
        results += x.new_full((2,), number).reciprocal(), (x.half() > number).sum(), F.pad(x, (1, 0), value=number)
        results += counts.new_full((2,), min(number, 9.0)), counts.to(ad.uint8) * int(min(number, 200))
        ad.synchronize()
    return results


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_program_gives_eager_results(program, device):
    assert both_ways(program, device).fused_operations > 0


def test_a_model_may_span_devices(device, other_device):
    def spanning():
        first, second = started(nn.Linear(3, 4), device), started(nn.Linear(4, 2), other_device)
        optimizer = ad.optim.Adam([*first.parameters(), *second.parameters()], 0.01)
        losses = [train(lambda x: second(first(x).to(other_device)), optimizer, x) for x in batches(device, 3)]
        return losses, first.weight, second.weight

    assert both_ways(spanning).fused_share > 0.9


@pytest.mark.parametrize("program", [trains_a_convolutional_network, slices_at_moving_offsets])
def test_a_plug_in_backend_runs_its_primitives(program):
    with registered("plain", HostBackend) as device:
        assert "plain:0 has no kernel generator" in str(both_ways(program, device))
