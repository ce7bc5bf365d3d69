"""Steps as people write them do what they do eagerly, and are replayed where they can be."""

import collections
import dataclasses
import functools
import types

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.compiler.budget import FREE_TRIES
from autodiff.nn import functional as F
from tests.autodiff.compiler.twins import Job, as_eager, assert_lazy, assert_replayed, batch, compare, repeat, settle

X = ad.arange(3.0)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    value: object
    scale: float = 1.0


@as_eager
def test_a_step_with_dropout_a_schedule_and_a_ragged_batch(compile, device):
    job = Job(compile, nn.Dropout(0.3), device=device)
    schedule = ad.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.5)
    for rows in (4, 3, 4):
        yield from job.settle(3, rows)
        schedule.step()
    job.model.eval()
    yield from job.run(1)


def test_a_result_stays_valid_after_later_calls(device):
    job = Job(ad.compile, device=device)
    kept = [(job.step(*batch(seed=n, device=device)), job.model[0].bias.grad) for n in range(4)]
    assert len({loss.item() for loss, _ in kept}) == len({grad[0].item() for _, grad in kept}) == 4
    assert_replayed(job.step)


@pytest.mark.parametrize("clears", ["outside", "inside", "with zeros", "on a flag"])
@as_eager
def test_gradients_accumulate_across_calls(compile, clears):
    job = Job(compile)

    @compile
    def accumulate(x, y, update):
        F.cross_entropy(job.model(x), y).backward()
        if update:
            job.optimizer.step()
            job.optimizer.zero_grad()

    @compile
    def update():
        job.optimizer.step()
        job.optimizer.zero_grad(set_to_none=clears == "inside")

    for n in range(15):
        accumulate(*batch(seed=n), clears == "on a flag" and n % 3 == 2)
        if n % 3 == 2 and clears == "outside":
            job.optimizer.step()
            job.optimizer.zero_grad()
        elif n % 3 == 2 and clears != "on a flag":
            update()
        yield job.state() if n % 4 == 0 else job.model.state_dict()  # reading a gradient copies it out


@as_eager
def test_an_eager_gradient_joins_a_step_that_clears_last(compile):
    job = Job(compile)

    @compile
    def step(x, y):
        F.cross_entropy(job.model(x), y).backward()
        job.optimizer.step()
        job.optimizer.zero_grad()

    yield from settle(step, *batch())
    job.model(batch()[0]).sum().backward()
    yield from repeat(step, *batch())
    yield job.state()


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", ad.zeros(3))
        self.last, self.rows = None, 0

    def forward(self, x):
        self.last, self.rows, self.stats = x * 2, len(x), {"top": x.max()}
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)


@as_eager
def test_what_a_step_stores_on_a_module(compile):
    keeper = Keeper()
    step = compile(keeper)
    for seed, rows in enumerate([4, 4, 4, 4, 2, 4, 2, 4, 2, 4]):
        step(batch(rows, seed)[0])
        yield keeper.last, keeper.rows, keeper.stats, keeper.state_dict()


@as_eager
def test_a_store_of_the_value_that_was_there(compile):
    status = types.SimpleNamespace(phase="train")

    @compile
    def step(x):
        status.phase = "train"
        return x + 1

    yield from settle(step, X)
    status.phase = "eval"
    yield step(X), status.phase


@as_eager
def test_a_step_that_switches_modes_and_freezes(compile):
    job = Job(compile, nn.Dropout(0.5))

    @compile
    def train(x, y):
        job.model.train().requires_grad_(True)
        return job.eager_step(x, y)

    @compile
    def score(x):
        return job.model.eval().requires_grad_(False)(x)

    for n in range(16):
        yield train(*batch()) if n % 4 < 2 else score(batch()[0])
        yield job.model.training, job.model[0].bias.requires_grad
        if n % 2:
            assert_replayed(train if n % 4 < 2 else score)


@as_eager
def test_nested_arguments_and_results(compile):
    @compile
    def step(items, *, record):
        total = items["a"][0] + items["a"][1].second * record.value * record.scale
        return {"total": [total, (total * 2, None)], "pair": Pair(total.sum(), "text"), "record": Record(total, 2.0)}

    for n in range(5):
        result = step({"a": [X + n, Pair(0, X * n)]}, record=Record(X - n, n / 2))
        yield result, repr([type(x) for x in (result["total"], result["total"][1], result["pair"], result["record"])])


@as_eager
def test_the_same_tensor_twice(compile):
    step = compile(lambda a, b: a.add_(1) * b)
    a, b = X.clone(), X.clone()
    for pair in [(a, b)] * 3 + [(a, a)] * 3 + [(b, a)]:
        yield step(*pair), a, b
        assert_replayed(step)


@as_eager
def test_arguments_that_share_memory(compile):
    state, whole = X.clone(), ad.arange(4.0)
    overlapping, with_state = compile(lambda a, b: a.add_(1) * b), compile(lambda a: state.add_(1) * a)
    yield from settle(overlapping, X.clone(), X)
    yield overlapping(whole[:3], whole[1:]), whole
    yield from settle(with_state, X)
    yield with_state(state)


@as_eager
def test_writes_to_a_strided_argument_and_views_as_results(compile):
    state = X.clone()
    step = compile(lambda a: (a.mul_(2), state[1:], (y := a + 1), y[0]))
    for _ in range(4):
        whole = ad.arange(6.0).reshape(2, 3)
        same, part, y, first = step(column := whole[:, 1])
        part += 1
        first += 1
        yield whole, same is column, state, y


@pytest.mark.parametrize("base", [object, nn.Module])
@as_eager
def test_a_method_serves_several_instances(compile, base):
    @dataclasses.dataclass(eq=False)
    class Scaler(base):
        layer: nn.Module
        by: int

        @compile
        def run(self, x):
            self.last = self.layer(x)
            return self.last * self.by

    scalers = [Scaler(nn.Linear(3, 1), 2) for _ in range(10)]
    for _ in range(3):
        yield [(scaler.run(X), scaler.last) for scaler in scalers]
    scalers[3].by = 5
    yield [scaler.run(X) for scaler in scalers]


@pytest.mark.parametrize("base", [object, nn.Module])
@as_eager
def test_a_method_is_replayed_for_each_instance(compile, base):
    class Scaler(base):
        by = 2

        @compile
        def run(self, x):
            return x * self.by

    scalers = [Scaler() for _ in range(3)]
    for scaler in scalers:
        yield from settle(scaler.run, X)
    scalers[1].by = 5
    yield [scaler.run(X) for scaler in scalers]


def clip(model, optimizer):
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    nn.utils.clip_grad_value_(model.parameters(), 0.03)
    optimizer.step()
    return norm


def through_data(model, optimizer):
    for p in model.parameters():
        p.data -= 0.1 * p.grad.data
        p.data.clamp_(-0.4, 0.4)


def rebinding_data(model, optimizer):
    for p in model.parameters():
        p.data = p.data - 0.1 * p.grad


def masked(model, optimizer):
    for p in model.parameters():
        p.grad[p.grad.abs() < 0.05] = 0
    optimizer.step()


def noisy(model, optimizer):
    for p in model.parameters():
        p.grad = p.grad + ad.randn_like(p)
    optimizer.step()
    return ad.multinomial(model[0].weight.detach().softmax(1), 2)


@pytest.mark.parametrize("update", [clip, through_data, rebinding_data, masked, noisy])
@as_eager
def test_ways_to_update(compile, update):
    job = Job(compile)

    @compile
    def step(x, y):
        job.model.zero_grad()
        F.cross_entropy(job.model(x), y).backward()
        return update(job.model, job.optimizer)

    for seed in range(5):
        yield step(*batch(seed=seed)), job.state()
    (assert_lazy if update is rebinding_data else assert_replayed)(step)


@as_eager
def test_weights_passed_as_arguments(compile):
    @compile
    def step(w, x):
        (w * x).square().sum().backward()
        with ad.no_grad():
            w -= 0.1 * w.grad
        w.grad.zero_()

    for w in (ad.ones(3, requires_grad=True), nn.Parameter(ad.ones(3))):
        for _ in range(5):
            yield step(w, X), w, w.grad
    assert_replayed(step)


@as_eager
def test_two_optimizers(compile):
    maker, critic = nn.Linear(2, 3), nn.Linear(3, 1)
    first, second = ad.optim.Adam(maker.parameters(), 0.1), ad.optim.RMSprop(critic.parameters())

    @compile
    def step(real):
        fake = maker(ad.randn(4, 2))
        second.zero_grad()
        (F.softplus(critic(fake.detach())) + F.softplus(-critic(real))).mean().backward()
        second.step()
        first.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        first.step()

    for seed in range(5):
        yield step(batch(seed=seed)[0]), maker.weight, critic.weight, critic.weight.grad
    assert_replayed(step)


@pytest.mark.parametrize("keeps", ["argument", "attribute", "closure"])
@as_eager
def test_a_carried_hidden_state(compile, keeps):
    cell, hidden = nn.LSTMCell(3, 2), None
    optimizer = ad.optim.SGD(cell.parameters(), 0.5)

    def advance(x, state):
        optimizer.zero_grad()
        state = cell(x, state and tuple(part.detach() for part in state))
        state[0].sum().backward()
        optimizer.step()
        return state

    def on_attribute(x):
        cell.hidden = advance(x, getattr(cell, "hidden", None))

    def in_closure(x):
        nonlocal hidden
        hidden = advance(x, hidden)

    step = compile({"argument": advance, "attribute": on_attribute, "closure": in_closure}[keeps])
    for n in range(40):
        x = batch(seed=n)[0]
        if keeps == "argument":
            hidden = step(x, hidden)
        else:
            step(x)
        yield hidden, getattr(cell, "hidden", None), cell.weight_hh
        if n % 10 == 9:
            hidden = cell.hidden = None
    (assert_replayed if keeps == "argument" else assert_lazy)(step)


@pytest.mark.parametrize("cache", ["attribute", "try", "dict", "lru_cache", "cached_property"])
@as_eager
def test_a_mask_built_on_first_use(compile, cache):
    def build(n):
        return ad.ones(n, n).tril()

    class Net(nn.Module):
        remembered = staticmethod(functools.lru_cache(build))
        lazy = functools.cached_property(lambda self: build(4))

        def mask(self, n):
            if cache == "attribute":
                if not hasattr(self, "kept") or len(self.kept) != n:
                    self.kept = build(n)
                return self.kept
            if cache == "dict":
                return masks[n] if n in masks else masks.setdefault(n, build(n))
            if cache == "try":
                try:
                    return self.random[:n, :n]
                except AttributeError:
                    self.random = ad.rand(4, 4)
                    return self.random[:n, :n]
            return self.remembered(n) if cache == "lru_cache" else self.lazy[:n, :n]

    net, masks = Net(), {}
    step = compile(lambda x: net.mask(len(x)) @ x)
    for rows in (4, 2, 4, 4, 4, 2, 2, 2, 4):
        yield step(batch(rows)[0]), net.mask(rows)


@as_eager
def test_a_layer_built_on_first_use(compile):
    class Lazy(nn.Module):
        def forward(self, x):
            if not hasattr(self, "head"):
                self.head, self.scale = nn.Linear(x.shape[1], 1), nn.Parameter(ad.ones(1))
            return self.head(x).sum() * self.scale

    model = compile(Lazy())
    for _ in range(4):
        model(batch()[0]).backward()
        yield [(p, p.grad) for p in model.parameters()]


@as_eager
def test_a_tensor_made_on_the_cpu_and_moved(compile, device):
    step = compile(lambda x: x * ad.tensor([1.0, 2.0, 4.0]).to(device) + ad.rand(3).to(device))
    yield from settle(step, X.to(device))


def test_numpy_arguments_and_new_offsets_are_data(captures):
    compile, data = ad.compile(numpy_arguments="tensors"), np.arange(40, dtype=np.float32)
    double, converting = compile(lambda x: x * 2), compile(lambda x: ad.from_numpy(x) * 2)
    for step, whole in [(double, data), (converting, data), (double, ad.tensor(data))]:
        for start in range(20):
            assert step(whole[start : start + 3]).tolist() == (data[start : start + 3] * 2).tolist()
        assert_replayed(step)
    assert len(captures) == 3  # a view is captured apart from a tensor that is none, since a write to it can differ


@pytest.mark.parametrize("function", [lambda x: x.relu(), lambda x: ad.from_numpy(x).relu()])
def test_numpy_arguments_are_data_when_it_is_lazy_too(function):
    step = ad.compile(function, numpy_arguments="tensors")
    assert [step(np.ones(n, np.float32)).sum().item() for n in range(8)] == list(range(8))
    assert_lazy(step)


class Lion(ad.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.99)})

    @ad.no_grad()
    def step(self):
        for group in self.param_groups:
            first, second = group["betas"]
            for p in group["params"]:
                if not (state := self.state[p]):
                    state["mean"] = ad.zeros_like(p)
                p.add_((first * state["mean"] + (1 - first) * p.grad).tanh(), alpha=-group["lr"])
                state["mean"].mul_(second).add_(p.grad, alpha=1 - second)


class Clipped(ad.optim.AdamW):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step()


@pytest.mark.parametrize("optimizer", [ad.optim.AdamW, Lion, Clipped])
def test_a_whole_training_loop_settles(optimizer, captures):
    class Trainer(Job):
        def loop(self, score):
            schedule = ad.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, 40)
            compiled, self.step = self.step, 0
            for self.epoch in range(8):
                settled.append(len(captures))
                self.model.train()
                for rows in (4, 4, 4, 3):
                    self.loss = compiled(*batch(rows, self.step)).item()
                    self.step += 1
                    schedule.step()
                self.model.eval()
                with ad.no_grad():
                    yield [score(batch(rows)[0]) for rows in (4, 4, 2)]

    def program(compile):
        trainer = Trainer(compile, nn.Dropout(0.2), optimizer=optimizer)
        step, score = trainer.step, compile(trainer.model)
        yield from trainer.loop(score)
        assert_replayed(score)
        (assert_replayed if optimizer is ad.optim.AdamW else assert_lazy)(step)  # the others reach the changing rate

    settled = []
    compare(program)
    if optimizer is Clipped:  # each batch size has its free tries, before the rate is known to keep changing
        assert 0 < len(captures) <= 2 * FREE_TRIES + 2
    else:
        assert 0 < len(captures) == settled[-6] <= 10


@as_eager
def test_an_own_optimizer_that_counts_in_python_is_lazy(compile):
    class Decaying(ad.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})

        def step(self):
            for p in self.param_groups[0]["params"]:
                self.state[p]["step"] = self.state[p].get("step", 0) + 1
                p.data -= p.grad / self.state[p]["step"]

    job = Job(compile, optimizer=Decaying)
    yield from job.run(12)
    assert_lazy(job.step, "optimizer.state")
