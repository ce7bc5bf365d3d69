"""Whatever changes between two calls takes effect at the second."""

import argparse
import collections
import copy
import dataclasses
import sys
import threading
import types

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from tests.autodiff.compiler.twins import Job, as_eager, assert_lazy, batch, repeat, settle

X = ad.arange(3.0)
WEIGHT = 1.0


def add_layer(job):
    job.model.append(layer := nn.Linear(2, 2))
    job.optimizer.add_param_group({"params": layer.parameters()})


def replace_parameter(job):
    job.model[0].bias = job.optimizer.param_groups[0]["params"][1] = nn.Parameter(ad.ones(4))


def replace_momentum(job):
    job.optimizer.state[job.model[0].bias]["momentum_buffer"] = ad.ones(4)


def load_optimizer(job):
    saved = copy.deepcopy(job.optimizer.state_dict())
    saved["state"][0]["momentum_buffer"] += 1
    job.optimizer.load_state_dict(saved)


CHANGES = {
    "scheduler": lambda job: ad.optim.lr_scheduler.ConstantLR(job.optimizer, 0.1),
    "learning rate": lambda job: job.optimizer.param_groups[0].update(lr=0.5),
    "weight decay": lambda job: job.optimizer.param_groups[0].update(weight_decay=0.5),
    "fewer parameters": lambda job: job.optimizer.param_groups[0]["params"].pop(),
    "other parameters": lambda job: job.optimizer.param_groups[0].__setitem__("params", [job.model[0].bias]),
    "no groups": lambda job: setattr(job.optimizer, "param_groups", []),
    "new optimizer": lambda job: setattr(job, "optimizer", ad.optim.Adam(job.model.parameters())),
    "replaced state": replace_momentum,
    "cleared state": lambda job: job.optimizer.state.clear(),
    "loaded optimizer": load_optimizer,
    "eval": lambda job: job.model.eval(),
    "frozen": lambda job: job.model[0].weight.requires_grad_(False),
    "replaced parameter": replace_parameter,
    "replaced layer": lambda job: job.model.__setitem__(1, nn.Sigmoid()),
    "added layer": add_layer,
    "new data": lambda job: setattr(job.model[0].bias, "data", ad.ones(4)),
    "loaded model": lambda job: job.model.load_state_dict({k: v * 2 for k, v in job.model.state_dict().items()}),
    "seed": lambda job: ad.manual_seed(7),
    "eager step": lambda job: job.eager_step(*batch(seed=9)),
    "eager write": lambda job: job.model[0].weight.data.mul_(2),
    "attribute": lambda job: setattr(job.model[2], "p", 0.1),
    "module hook": lambda job: job.model[0].register_forward_hook(lambda module, inputs, output: output * 2),
    "gradient hook": lambda job: job.model[0].weight.register_hook(lambda grad: grad * 3),
    "forward": lambda job: setattr(job.model[1], "forward", ad.sin),
}


@pytest.mark.parametrize("change", CHANGES)
@as_eager
def test_a_change_to_a_model_or_its_optimizer(compile, change):
    job = Job(compile, nn.Dropout(0.3), nn.BatchNorm1d(4))
    yield from job.settle()
    CHANGES[change](job)
    yield from job.run()


@as_eager
def test_moving_a_model(compile, device):
    job = Job(compile)
    yield from job.settle(3)
    job.model.to(device)
    job.device = device
    yield from job.run(2)


@as_eager
def test_a_tensor_that_is_only_asked_for_its_dtype(compile):
    layer = nn.Linear(1, 1)
    make = compile(lambda: ad.ones(2, dtype=layer.weight.dtype))
    yield from settle(make)
    layer.double()
    yield make()


@as_eager
def test_python_arguments(compile):
    scaled = compile(lambda x, by: ad.ones(1, dtype=ad.int8) * by if by is not None else x)
    for by in (1, True, 1.0, None, 2):
        yield from settle(scaled, X, by)


@as_eager
def test_the_sign_of_a_zero(compile):
    by = 0.0
    inverse = compile(lambda x: 1 / (x * by))
    yield from settle(inverse, X + 1)
    by = -0.0
    yield inverse(X + 1)


def weighted(x):
    return x * WEIGHT


@pytest.mark.parametrize("values", [(1, 2, 3), (0.5, 1.5, 2.5), tuple(ad.ones(3) * n for n in range(20))])
@as_eager
def test_a_global_in_a_function_that_it_calls(compile, values, monkeypatch):
    step = compile(lambda x: weighted(x) + 1)
    for n, value in enumerate(values):
        monkeypatch.setitem(globals(), "WEIGHT", value)
        yield from (settle if n < 3 else repeat)(step, X)  # one that keeps changing ends up lazy


@as_eager
def test_a_closure_variable(compile):
    step = compile(lambda x: x * weight)
    for weight in (1, 2, 2.5):  # noqa: B007
        yield from settle(step, X)


@dataclasses.dataclass
class Fields:
    weight: int


class Slots:
    __slots__ = ("weight",)


class Forwarding:
    def __init__(self):
        self.__dict__["values"] = {}

    def __getattr__(self, name):
        return self.values[name] if name == "weight" else object.__getattribute__(self, name)

    def __setattr__(self, name, value):
        self.values[name] = value


class Property:
    weight = property(lambda self: self.hidden, lambda self, value: setattr(self, "hidden", value))


OBJECTS = {
    "namespace": types.SimpleNamespace,
    "argparse": argparse.Namespace,
    "dataclass": lambda: Fields(0),
    "slots": Slots,
    "class": lambda: type("Config", (), {}),
    "python module": lambda: types.ModuleType("config"),
    "module": nn.Module,
    "__getattr__": Forwarding,
    "property": Property,
    "function": lambda: lambda: None,
    "thread's own": threading.local,
}


@pytest.mark.parametrize("kind", OBJECTS)
@pytest.mark.parametrize("spelling", ["closure", "argument", "computed name"])
@as_eager
def test_a_setting_read_as_an_attribute(compile, kind, spelling):
    config, name = OBJECTS[kind](), "weight"
    function, *arguments = {
        "closure": (lambda x: x * config.weight, X),
        "argument": (lambda x, config: x * config.weight, X, config),
        "computed name": (lambda x: x * getattr(config, name), X),
    }[spelling]
    step, is_guarded = compile(function), spelling != "computed name" and kind not in ("__getattr__", "thread's own")
    for config.weight in (1, 2):
        yield from (settle if is_guarded else repeat)(step, *arguments)


CONTAINERS = {
    "dict": (dict, lambda c: c["weight"]),
    "long dict": (lambda: dict.fromkeys(range(5000)), lambda c: c["weight"]),
    "unpacked": (dict, lambda c: (lambda weight: weight)(**c)),
    "user dict": (collections.UserDict, lambda c: c["weight"]),
    "chain": (collections.ChainMap, lambda c: c["weight"]),
}


@pytest.mark.parametrize("kind", CONTAINERS)
@as_eager
def test_a_setting_read_as_an_item(compile, kind):
    make, read = CONTAINERS[kind]
    config = make()
    step = compile(lambda x: x * read(config))
    for config["weight"] in (1, 2):
        yield from (repeat if kind in ("user dict", "chain") else settle)(step, X)


EDITS = {
    "list item": (lambda: [1, 2], lambda c: c.__setitem__(0, 5)),
    "list length": (lambda: [1, 2], lambda c: c.append(5)),
    "set": (lambda: {1, 2}, lambda c: c.symmetric_difference_update({2, 5})),
    "deque": (lambda: collections.deque([1, 2], 2), lambda c: c.append(5)),
    "dict keys": (lambda: {1: 0}, lambda c: c.setdefault(5)),
    "array": (lambda: np.array([1, 2]), lambda c: c.fill(5)),
}


@pytest.mark.parametrize("kind", EDITS)
@as_eager
def test_a_container_that_is_edited(compile, kind):
    make, edit = EDITS[kind]
    numbers = make()
    step = compile(lambda x: x * int(sum(numbers)))
    yield from (repeat if kind == "array" else settle)(step, X)
    edit(numbers)
    yield step(X)


@pytest.mark.parametrize("make", [types.SimpleNamespace, nn.Module])
@as_eager
def test_an_attribute_that_appears(compile, make):
    def caught(x):
        try:
            return x * config.weight
        except AttributeError:
            return x * 1

    config = make()
    by_name, by_catching = compile(lambda x: x * getattr(config, "weight", 1)), compile(caught)
    yield from repeat(by_name, X)
    yield from settle(by_catching, X)
    config.weight = 2
    yield by_name(X), by_catching(X)


@as_eager
def test_a_class_that_is_edited(compile):
    class Net(nn.Module):
        scale = 2

        def forward(self, x):
            return x * self.scale

    net = Net()
    step = compile(lambda x: net(x))
    for owner, name, value in [(Net, "scale", 3), (net, "scale", 4), (Net, "forward", lambda self, x: -x)]:
        yield from settle(step, X)
        setattr(owner, name, value)
    yield step(X)


@as_eager
def test_the_class_of_a_dataclass_argument(compile, monkeypatch):
    step = compile(lambda x, fields: x * fields.scale)
    for scale in (1, 2):
        monkeypatch.setattr(Fields, "scale", scale, raising=False)
        yield from settle(step, X, Fields(0))


def test_an_attribute_that_it_does_not_name_may_change_freely(captures):
    config = Fields(2)
    step = ad.compile(lambda x: x * config.weight)
    for config.epoch in range(5):
        step(X)
    assert len(captures) == 1
    config.weight = 3
    assert step(X)[1].item() == 3


@as_eager
def test_an_item_that_changes_beside_one_that_it_reads(compile):
    config = {"weight": 2, "epoch": 0}
    step = compile(lambda x: x * config["weight"])
    yield from settle(step, X)
    for config["epoch"] in range(12):
        yield step(X)
    config["weight"] = 3
    yield step(X)


@as_eager
def test_a_setting_imported_inside(compile, monkeypatch):
    monkeypatch.setitem(sys.modules, "some_settings", settings := types.ModuleType("some_settings"))

    @compile
    def step(x):
        from some_settings import weight

        return x * weight

    for settings.weight in (1, 2):
        yield from settle(step, X)


@as_eager
def test_a_setting_read_by_a_hook_or_by_a_custom_backward(compile):
    factors = {"hook": 1, "reverse": 1}

    class Reverse(ad.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: grad * -REVERSE.strength)

    (w := ad.ones(3, requires_grad=True)).register_hook(lambda grad: grad * factors["hook"])
    whole, forward = compile(lambda: (w * X).sum().backward()), compile(lambda: Reverse.apply(w).sum())
    for factors["hook"], REVERSE.strength in [(1, 1)] * 4 + [(2, 3)]:
        w.grad = None
        whole()
        forward().backward()
        yield w.grad


@as_eager
def test_a_setting_read_by_a_backward_inside(compile):
    class Reverse(ad.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad * -REVERSE.strength

    w = ad.ones(3, requires_grad=True)
    slope = compile(lambda x: ad.autograd.grad((Reverse.apply(w) * x).sum(), w))
    for REVERSE.strength in (1, 3):
        yield from settle(slope, X)


REVERSE = types.SimpleNamespace()


@as_eager
def test_a_distribution_and_a_schedule_that_are_read(compile):
    prior = ad.distributions.Normal(ad.zeros(3), ad.ones(3))
    schedule = ad.optim.lr_scheduler.StepLR(ad.optim.SGD([ad.ones(1)], lr=1.0), 1)
    step = compile(lambda x: prior.log_prob(x) * schedule.get_last_lr()[0])
    yield from settle(step, X)
    prior.loc = ad.ones(3)
    yield from settle(step, X)
    schedule.step()
    yield step(X)


@as_eager
def test_the_default_dtype_and_the_grad_mode(compile):
    w = ad.ones(1, requires_grad=True)

    @compile
    def step():
        with ad.enable_grad():
            inner = w * 2
        return ad.ones(1), w * 2, inner

    def flags():
        return [(x, x.requires_grad) for x in step()]

    yield from repeat(flags)
    for mode in (ad.no_grad, ad.inference_mode):
        with mode():
            yield from repeat(flags)
    ad.set_default_dtype(ad.float64)
    try:
        yield flags()
    finally:
        ad.set_default_dtype(ad.float32)


@as_eager
def test_an_outside_tensor_that_changes_shape(compile):
    table = ad.ones(2, 3)
    step = compile(lambda: table * 2)
    yield from settle(step)
    table.t_()
    yield step()


@as_eager
def test_under_a_profiler(compile):
    weight = 1
    step = compile(lambda x: x * weight)
    sys.setprofile(lambda *event: None)
    try:
        yield from settle(step, X)
        weight = 2
        yield step(X)
    finally:
        sys.setprofile(None)


@as_eager
def test_a_replay_follows_the_default_dtype_and_the_grad_mode(compile):
    w = ad.ones(1, requires_grad=True)
    ones, doubled = compile(lambda: ad.ones(1)), compile(lambda: w * 2)
    with ad.no_grad():
        yield from settle(doubled)
    yield doubled().requires_grad
    assert_lazy(doubled, "requires grad")
    yield from settle(ones)
    ad.set_default_dtype(ad.float64)
    try:
        yield ones()
    finally:
        ad.set_default_dtype(ad.float32)
