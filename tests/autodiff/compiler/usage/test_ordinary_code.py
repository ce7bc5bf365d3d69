"""Pieces of ordinary training code that compilers are known to get wrong, on every device."""

import itertools
import math
import operator

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.nn import functional as F
from tests.autodiff.compiler.twins import as_eager, assert_lazy, assert_replayed


def wave(device, *shape, phase=0.0):
    values = np.sin(np.arange(math.prod(shape)) * 1.3 + phase + 0.4).astype(np.float32)
    return ad.tensor(values.reshape(shape), device=device)


def mlp(device, out=2):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, out)).to(device)


def batches(device, count=5):
    return [wave(device, 4, 3, phase=0.9 * n) for n in range(count)]


# Updates


@as_eager
def test_a_moving_average_through_state_dicts(compile, device):
    net, average = mlp(device), mlp(device)

    @compile
    def blend():
        for old, new in zip(average.state_dict().values(), net.state_dict().values()):
            old.lerp_(new, 0.25)

    for _ in range(4):
        yield blend(), average.state_dict()
    assert_replayed(blend)


@as_eager
def test_a_schedule_that_is_stepped_inside(compile, device):
    net = mlp(device)
    optimizer = ad.optim.AdamW(net.parameters(), lr=0.05)
    schedule = ad.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)

    @compile
    def step(x):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
        schedule.step()

    for x in batches(device):
        yield step(x), net.state_dict(), schedule.get_last_lr()
    assert_lazy(step)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@as_eager
def test_a_scaled_loss_skips_the_step_that_overflows(compile, device):
    net = compile(mlp(device))
    optimizer, scale, skipped = ad.optim.SGD(net.parameters(), lr=0.1), 65536.0, []
    for n, x in enumerate(batches(device, 4)):
        optimizer.zero_grad()
        (net(x).square().mean() * (math.inf if n == 1 else 1) * scale).backward()
        for p in net.parameters():
            p.grad.div_(scale)
        if nn.utils.clip_grad_norm_(net.parameters(), 1.0).isfinite():
            optimizer.step()
        else:
            scale /= 2
            skipped.append(n)
        yield net.state_dict()
    assert skipped == [1]


def test_stochastic_rounding_to_bfloat16(device):
    @ad.compile
    def narrow(x, noise):
        spacing = 2.0 ** (x.log2().floor() - 7)
        return ((x / spacing + noise / 65536).floor() * spacing).bfloat16().float()

    noise = ad.tensor([0, 20000, 40000, 65535], dtype=ad.int32, device=device)
    for _ in range(3):
        assert narrow(ad.full((4,), 1.004, device=device), noise).tolist() == [1, 1, 1.0078125, 1.0078125]
    assert_replayed(narrow)


@as_eager
def test_tied_weights_after_an_assigning_load(compile, device):
    def build():
        net = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
        net[1].weight = net[0].weight
        return net.to(device)

    net = build()
    net.load_state_dict(build().state_dict(), assign=True)
    optimizer, compiled = ad.optim.Adam(net.parameters(), lr=0.1), compile(net)
    for _ in range(3):
        optimizer.zero_grad()
        compiled(ad.tensor([0, 2], device=device)).square().sum().backward()
        optimizer.step()
        yield net[0].weight, net[1].weight
    assert len(list(net.parameters())) == 1


# Gradients through a call


@as_eager
def test_a_gradient_penalty_through_a_compiled_critic(compile, device):
    critic = compile(mlp(device, 1))
    for x in batches(device, 3):
        (slope,) = ad.autograd.grad(critic(x.requires_grad_()).sum(), x, create_graph=True)
        (slope.norm(dim=1) - 1).square().mean().backward()
        yield critic[0].weight.grad


class SpectralLinear(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("u", F.normalize(ad.ones(2), dim=0))

    def forward(self, x):
        with ad.no_grad():
            v = F.normalize(self.weight.t() @ self.u, dim=0)
            self.u.copy_(F.normalize(self.weight @ v, dim=0))
        return F.linear(x, self.weight / (self.u.clone() @ self.weight @ v), self.bias)


@as_eager
def test_a_spectral_norm_that_is_called_twice_before_backward(compile, device):
    layer = compile(SpectralLinear().to(device))
    for x in batches(device, 3):
        (layer(x).mean() - layer(x * 3).mean()).backward()
        yield layer.weight.grad, layer.u


def features_and_score(x):
    features = x * 2
    return features, features.square().sum()


@as_eager
def test_a_hook_on_a_returned_intermediate(compile, device):
    both, x = compile(features_and_score), wave(device, 3).requires_grad_()
    for _ in range(3):
        features, score = both(x)
        features.register_hook(lambda grad: -grad)
        features.retain_grad()
        score.backward()
        yield x.grad, features.grad


@as_eager
def test_the_gradient_of_one_result_by_another(compile, device):
    both = compile(features_and_score)
    for _ in range(3):
        features, score = both(wave(device, 3).requires_grad_())
        yield ad.autograd.grad(score + features.sum(), features, retain_graph=True), ad.autograd.grad(score, features)


@as_eager
def test_a_backward_for_each_of_two_results(compile, device):
    both, x = compile(lambda x: (x.exp().sum(), x.square().sum())), wave(device, 3).requires_grad_()
    for _ in range(3):
        for result in both(x):
            result.backward()
            yield x.grad


@as_eager
def test_a_policy_returns_a_distribution(compile, device):
    net = mlp(device)
    policy = compile(lambda x: ad.distributions.Normal(net(x), 0.5))
    for x in batches(device, 3):
        policy(x).log_prob(x[:, :2]).sum().backward()
        yield net[0].weight.grad


# Python inside a call


@as_eager
def test_hooks_append_to_a_list_that_is_cleared(compile, device):
    net, seen = mlp(device), []
    for layer in net:
        layer.register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
    compiled = compile(net)
    for x in batches(device):
        seen.clear()
        yield compiled(x), seen


@as_eager
def test_a_hook_asks_whether_it_is_compiled(compile, device):
    net, seen = mlp(device), {}

    def keep(module, inputs, output):
        seen["hidden"] = output.clone() if ad.compiler.is_compiling() else output

    net[1].register_forward_hook(keep)
    compiled = compile(net)
    for x in batches(device, 4):
        yield compiled(x), seen


@as_eager
def test_the_load_of_experts_by_bincount(compile, device):
    @compile
    def balance(scores):
        load = ad.bincount(scores.topk(2).indices.flatten(), minlength=3)
        return (load * scores.softmax(-1).mean(0)).sum()

    yield [balance(x) for x in batches(device, 3)]


@as_eager
def test_a_cache_counts_its_tokens_in_python(compile, device):
    class Cache:
        def __init__(self):
            self.keys, self.seen = ad.zeros(8, device=device), 0

        def update(self, new, where):
            self.keys[where] = new
            self.seen += new.shape[0]
            return self.keys.sum()

    cache = Cache()
    update = compile(cache.update)
    for n in range(6):
        yield update(wave(device, 1, phase=n), ad.tensor([n], device=device)), cache.seen


# State that is easy to miss


class Settings:
    scale = 1


def calls(step, device, change):
    """Eight calls, with a change after the fifth."""
    for n in range(8):
        if n == 5:
            change()
        yield step(ad.ones(1, device=device))


@as_eager
def test_a_warm_up_from_a_generator(compile, device):
    weights = (float(n >= 3) for n in itertools.count())
    yield from calls(compile(lambda x: x * next(weights)), device, lambda: None)


@as_eager
def test_a_setting_read_by_match(compile, device):
    settings = Settings()

    @compile
    def step(x):
        match settings:
            case Settings(scale=1):
                return x + 1
        return x - 1

    yield from calls(step, device, lambda: (assert_replayed(step), setattr(settings, "scale", 2)))


@as_eager
def test_a_setting_read_by_attrgetter(compile, device):
    settings, read = Settings(), operator.attrgetter("scale")
    yield from calls(compile(lambda x: x * read(settings)), device, lambda: setattr(settings, "scale", 2))


@as_eager
def test_a_setting_with_null_in_its_name(compile, device):
    settings = Settings()
    settings.NULL_WEIGHT = 1
    step = compile(lambda x: x * settings.NULL_WEIGHT)
    yield from calls(step, device, lambda: (assert_replayed(step), setattr(settings, "NULL_WEIGHT", 2)))


@as_eager
def test_a_large_array_that_is_refilled(compile, device):
    buffer = np.zeros(400_000, np.float32)
    step = compile(lambda x: x * ad.from_numpy(buffer[:4]).to(device).sum())
    yield from calls(step, device, lambda: buffer.fill(1))


@as_eager
def test_a_staging_array_that_is_reused(compile, device):
    net, stage = mlp(device), np.zeros((4, 3), np.float32)
    optimizer = ad.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)

    @compile
    def step(x, n):
        stage[:] = n / 10
        loss = net(ad.from_numpy(stage).to(device) * x).square().mean()
        stage[:] = 99
        optimizer.zero_grad(), loss.backward(), optimizer.step()

    for n, x in enumerate(batches(device, 12)):
        yield step(x, n), net[0].weight


@as_eager
def test_an_exported_array_sees_later_writes(compile, device):
    total = ad.zeros(3)
    window, add = total.numpy(), compile(lambda x: total.add_((x * 2).cpu()))
    for n in range(12):
        add(wave(device, 3, phase=n))
        yield window.copy()


@as_eager
def test_a_step_that_branches_on_its_loss(compile, device):
    net = mlp(device)
    optimizer = ad.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)

    @compile
    def step(x, n):
        loss = net(x).square().mean()
        if loss.item() > 0.05 or n % 3 == 0:
            optimizer.zero_grad(), (loss / (1 + n)).backward(), optimizer.step()

    for n, x in enumerate(batches(device, 12)):
        yield step(x, n), net[0].weight
