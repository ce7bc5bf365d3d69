"""Effects in Python that one captured call does not show, and objects that keep their identity."""

import collections
import copy
import dataclasses
import pathlib
import types

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from tests.autodiff.compiler.twins import as_eager, assert_replayed, compare, settle

X = ad.ones(2)


class Owner:
    pass


def disturbed(step, disturb, observe, replays=False):
    """Calls that settle, and then have something changed between them."""
    for n in range(10):
        if n == 5 and replays:
            assert_replayed(step)
        if n in (5, 7, 8):
            disturb(n)
        yield step(X * n), observe()


@pytest.mark.parametrize("resets", [(0, 0, 1, 0, 0, 1, 0, 1, 0), (1, 1, 1, 0, 1, 0, 0, 0, 1)])
@pytest.mark.parametrize("name", ["pending", "other"])
@as_eager
def test_a_count_that_is_also_reset(compile, resets, name):
    owner = Owner()
    owner.pending = owner.other = 0

    @compile
    def step(reset):
        owner.pending += 1
        if reset:
            setattr(owner, name, 0)

    for reset in resets:
        yield step(reset), owner.pending, type(owner.pending).__name__


@as_eager
def test_a_count_beside_a_store_of_its_name(compile):
    counted, stored = Owner(), Owner()
    counted.n, counted.time, stored.n = 0, 0.5, 1

    @compile
    def step(x):
        counted.n += 1
        counted.time += 1.0
        stored.n = len(x)

    yield from disturbed(step, lambda n: vars(counted).update(time=0.0), lambda: [vars(counted), stored.n])


@as_eager
def test_a_store_that_is_not_reached(compile):
    owner = Owner()

    @compile
    def step(x, keeps):
        if keeps:
            owner.seen, owner.n = x, 0
        return x * 2

    for n in range(40):
        owner.seen, owner.n = ad.ones(n), n
        yield step(X, False), owner.seen, owner.n


@pytest.mark.parametrize("members", [{}, {"phase": "train"}])
@as_eager
def test_a_store_to_a_class(compile, members):
    context = type("Context", (), members)

    def step(x):
        context.phase = "train"

    yield from disturbed(compile(step), lambda n: setattr(context, "phase", "eval"), lambda: context.phase, True)


@as_eager
def test_what_was_absent(compile):
    owner, config = Owner(), {}

    def step(x):
        owner.temporary = x
        del owner.temporary
        try:
            x = x * owner.scale
        except AttributeError:
            x = -x
        try:
            return x + config["shift"]
        except KeyError:
            return x

    changes = {5: (vars(owner), "scale"), 7: (config, "shift"), 8: (vars(owner), "temporary")}
    step = compile(step)
    yield from disturbed(step, lambda n: changes[n][0].update({changes[n][1]: n}), lambda: list(vars(owner)), True)


@as_eager
def test_an_outside_container_is_returned_itself(compile):
    metrics, cache = {"loss": ad.zeros(())}, [ad.zeros(2)]

    def step(x):
        metrics["loss"], metrics["top"], metrics["least"] = x.sum(), x.max(), x.min()
        cache[0] = cache[0] + x
        return metrics, cache

    yield from disturbed(compile(step), lambda n: metrics.update(loss=X), lambda: list(metrics))


@pytest.mark.parametrize("value", [[], np.zeros(2), dataclasses.make_dataclass("Config", ["size"])(3)], ids=type)
@as_eager
def test_an_outside_object_is_stored_itself(compile, value):
    owner = Owner()

    def step(x):
        owner.current = value

    step, replays = compile(step), not isinstance(value, np.ndarray)
    yield from disturbed(step, lambda n: setattr(owner, "current", None), lambda: owner.current is value, replays)


@as_eager
def test_each_call_gives_a_view_of_its_own(compile):
    weight = nn.Parameter(ad.ones(2))
    step = compile(lambda: (weight.detach(), pathlib.PurePath("equal", "paths")))
    for _ in range(5):
        view = step()[0].requires_grad_()
        view.sum().backward()
        yield view.grad


@pytest.mark.parametrize("persistent", [True, False])
@as_eager
def test_a_buffer_that_is_registered_at_the_first_call(compile, persistent):
    class Averager(nn.Module):
        def forward(self, x):
            if not hasattr(self, "total"):
                self.register_buffer("total", ad.zeros(2), persistent)
            self.total += x

    model = Averager()
    yield from disturbed(compile(model), int, lambda: [model.state_dict(), *model.buffers()])


@as_eager
def test_two_parameters_share_a_gradient(compile):
    p, q = nn.Parameter(ad.ones(2)), nn.Parameter(ad.ones(2))

    def step(x):
        p.grad = q.grad = x * 2

    yield from disturbed(compile(step), int, lambda: [p.grad.add_(1), q.grad])


def clips_by_data(compile):
    p = nn.Parameter(ad.ones(2))

    @compile
    def clip():
        p.grad.data = p.grad.data.clamp(max=0.5)

    for _ in range(4):
        p.sum().backward()
        yield clip(), p.grad


def returns_old_data(compile):
    p = ad.ones(2)

    def step(x):
        old, p.data = p[:1], p.data + x
        return old

    yield from disturbed(compile(step), int, lambda: p)


def clears_a_set(compile):
    seen = {1}
    yield from disturbed(compile(lambda x: seen.clear()), seen.add, lambda: len(seen), True)


def clears_a_deque(compile):
    seen = collections.deque([1])
    yield from disturbed(compile(lambda x: seen.clear()), seen.append, lambda: len(seen), True)


def makes_an_object(compile):
    step = compile(set)
    for n in range(5):
        (made := step()).add(n)
        yield len(made)


def renames_an_item(compile):
    step = compile(lambda batch: batch.update(input=batch.pop("x")))
    for _ in range(4):
        yield step(batch := {"x": X}), list(batch)


def writes_into_a_replaced_dict(compile):
    owner = Owner()

    @compile
    def step():
        owner.state["done"] = True
        return owner.state["h"] * 2

    for n in range(9):
        owner.state = {"h": X * n, "done": n < 6}
        yield step(), owner.state


ON_TENSORS = [clips_by_data, returns_old_data]
ON_CONTAINERS = [clears_a_set, clears_a_deque, makes_an_object, renames_an_item, writes_into_a_replaced_dict]


@pytest.mark.parametrize("program", ON_TENSORS + ON_CONTAINERS)
def test_what_only_running_its_python_gets_right(program):
    compare(program)


@dataclasses.dataclass
class Report:
    loss: object = None
    epoch: int = 0


@dataclasses.dataclass(frozen=True)
class Frozen:
    loss: object


def test_what_is_done_once_is_not_repeated():
    seen, weight = set(), ad.zeros(2)

    @ad.compile
    def step(x):
        if not seen:
            seen.add("weight")
            weight.copy_(x * 5)
        return Report(x + weight)

    assert [step(X * n).loss.tolist() for n in (1, 2, 3, 4)] == [[n, n] for n in (6, 7, 8, 9)]
    assert_replayed(step)


@as_eager
def test_a_tag_on_a_parameter(compile):
    weight = nn.Parameter(ad.zeros(2))

    def step(x):
        if not hasattr(weight, "ready"):
            weight.ready = True
            weight.data.add_(5)
        return Report(x + weight.detach())

    yield from disturbed(compile(step), int, lambda: weight.ready)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, dataclasses.replace])
@as_eager
def test_a_copy_reads_every_field(compile, copier):
    template = Report()

    def step(x):
        report = copier(template)
        return Report(x * 2), report

    for (_, report), _ in disturbed(compile(step), lambda n: setattr(template, "epoch", n), int):
        yield report.epoch, type(report.epoch).__name__


@as_eager
def test_names_that_only_look_like_reads(compile):
    class Constants(metaclass=type("ReadOnly", (type,), {"__setattr__": None})):
        epoch, scale = 3, 2

    trainer, stats = Owner(), {"steps": 0, "weight": 2}
    trainer.sum = trainer.top = None

    @compile
    def step(x):
        try:
            x = x * trainer.scale
        except (AttributeError, KeyError):
            x = x * Constants.scale
        stats["steps"] += 1
        return Frozen(x.sum()), Report(), {"top": x * stats["weight"]}

    for n in range(40):
        trainer.sum, trainer.top, stats["epoch"] = n, [n], n
        yield step(X), stats["steps"]


def test_a_store_that_changes_nothing_does_not_keep_a_plan_from_being_saved(tmp_path):
    owner = Owner()
    owner.rows = len(X)

    @ad.compile
    def step(x):
        owner.rows = len(x)
        return x * 2

    step.plan(X).save(tmp_path / "plan")
    assert ad.load_plan(tmp_path / "plan")(X).tolist() == [2, 2]


@pytest.mark.parametrize("base", [object, nn.Module])
@as_eager
def test_a_count_that_is_never_read_goes_up_at_every_call(compile, base):
    calls, stats = 0, {"seen": 0}

    class Agent(base):
        steps, time = 0, 0.0  # on the class, so that the first call creates the attributes

        def learn(self, x):
            nonlocal calls
            calls += 1
            self.steps += 1
            self.time += 0.25
            stats["seen"] += 32
            return x * 2

    agent = Agent()
    learn = compile(agent.learn)
    for n in range(12):
        if n == 7:
            agent.steps, stats = 100, {"seen": 5}
        yield learn(X), calls, agent.steps, agent.time, stats["seen"]


@as_eager
def test_the_place_of_a_count_is_guarded(compile):
    histogram, bucket = ad.zeros(3), 0

    def tally():
        histogram[bucket] += 1

    step = compile(tally)
    yield from settle(step)
    bucket = 2
    yield step(), histogram


@pytest.mark.parametrize("base", [types.SimpleNamespace, nn.Module])
@pytest.mark.parametrize("kind", [ad.clone, nn.Parameter])
@pytest.mark.parametrize("by_name", [False, True])
@as_eager
def test_storing_the_tensor_that_a_place_held_during_capture(compile, base, kind, by_name):
    owner, first, second = base(), kind(X), kind(X + 1)
    owner.chosen = first

    def assign(x, is_first):
        owner.chosen = first if is_first else second
        return x * 2

    def assign_by_name(x, is_first):
        setattr(owner, "chosen", first if is_first else second)  # noqa: B010
        return x * 2

    choose = compile(assign_by_name if by_name else assign)
    for is_first in (True, True, True, False, True, False, False, True, True):
        yield choose(X, is_first), owner.chosen is first


@as_eager
def test_a_local_count_is_stored_and_not_added(compile):
    owner = types.SimpleNamespace(n=1)

    @compile
    def measure(xs):
        n = 0
        for _ in xs:
            n += 1
        owner.n = n

    for length in (1, 2, 1, 2, 2, 1, 1, 3):
        yield measure([X] * length), owner.n
