"""State that the project's code reads or writes for its caller, under a name that no code spells as an attribute."""

import collections.abc
import dataclasses
import enum
import functools
import gc
import inspect
import itertools
import sys
import types
import warnings
from unittest import mock

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.nn.utils import parametrize
from autodiff.optim import lr_scheduler
from tests.autodiff.compiler.twins import Job, as_eager, assert_lazy, assert_replayed, batch, repeat, settle

X = ad.tensor([-1.0, 2.0])

HOOKS = {
    "register_forward_pre_hook": lambda module, args: args[0] * 2,
    "register_forward_hook": lambda module, args, output: output * 2,
    "register_full_backward_pre_hook": lambda module, outputs: (outputs[0] * 2,),
    "register_full_backward_hook": lambda module, inputs, outputs: (inputs[0] * 2,),
}


@pytest.mark.parametrize("register", HOOKS)
@as_eager
def test_a_hook_on_a_layer_that_has_had_one_before(compile, register):
    job = Job(compile)
    job.model[1].register_forward_hook(lambda *_: None).remove()
    yield from job.settle()
    with getattr(job.model[1], register)(HOOKS[register]):
        yield from job.run()
    yield from job.settle()


@as_eager
def test_parameters_that_change_places(compile):
    layer = nn.Linear(3, 2)
    flat = compile(lambda: ad.cat([p.detach().flatten() for p in layer.parameters()]))
    yield from settle(flat)
    parametrize.register_parametrization(layer, "weight", nn.Identity())
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    yield from settle(flat)


@as_eager
def test_an_attribute_that_becomes_a_buffer(compile):
    layer = nn.Identity()
    layer.table = X
    total = compile(lambda: sum(layer.buffers(), ad.zeros(2)))
    yield from settle(total)
    del layer.table
    layer.register_buffer("table", X)
    yield from settle(total)


@as_eager
def test_a_layer_that_is_taken_from_an_ensemble(compile):
    ensemble = nn.Ensemble([nn.ModuleDict({"head": nn.Linear(2, 2), "drop": nn.Dropout()}) for _ in range(2)])
    drop = compile(lambda x: ensemble.drop(x) * 1)
    yield from settle(drop, X)
    ensemble.eval()
    yield from settle(drop, X)


@as_eager
def test_a_setting_that_a_layer_leaves_to_its_class(compile):
    class Pool(nn.MaxPool1d):
        ceil_mode = False

    pool = Pool(2)
    del pool.ceil_mode
    forward, x = compile(lambda x: pool(x) * 1), batch()[0]
    yield from settle(forward, x)
    Pool.ceil_mode = True
    yield from settle(forward, x)


@as_eager
def test_a_schedules_state_that_is_read(compile):
    schedule = lr_scheduler.StepLR(Job(compile).optimizer, 2)
    scaled = compile(lambda x: x * schedule.state_dict()["last_epoch"])
    for _ in range(6):
        yield scaled(X)
        schedule.step()


@as_eager
def test_a_schedules_state_that_is_loaded(compile):
    schedule = lr_scheduler.StepLR(Job(compile).optimizer, 2)
    saved = schedule.state_dict()
    rewind = compile(lambda: schedule.load_state_dict(saved))
    for _ in range(6):
        schedule.step()
        rewind()
        yield schedule.last_epoch


@as_eager
def test_a_layer_that_is_described(compile):
    layer = nn.Dropout(0.1)
    describe = compile(lambda: repr(layer))
    yield from repeat(describe)
    layer.p = 0.4
    yield from repeat(describe)


@as_eager
def test_an_object_that_stands_in_for_an_optimizer(compile):
    class Wrapper:
        pass

    first, second = nn.Parameter(ad.ones(2)), nn.Parameter(ad.ones(2))
    wrapper, scaler = Wrapper(), ad.amp.GradScaler(init_scale=4.0)
    wrapper.param_groups = [{"params": [first]}]

    @compile
    def gradients(x):
        first.grad = second.grad = None
        scaler.scale((first * second * x).sum()).backward()
        scaler.unscale_(wrapper)
        scaler.update()
        return first.grad * 1, second.grad * 1

    yield from settle(gradients, X)
    wrapper.param_groups.append({"params": [second]})
    yield from settle(gradients, X)


@as_eager
def test_a_result_with_a_field_that_its_class_holds(compile):
    @dataclasses.dataclass
    class Output:
        value: ad.Tensor
        weight: float = dataclasses.field(default=1.0, init=False)

    forward = compile(lambda x: Output(x * 2))
    for n in range(8):
        Output.weight = n // 5
        yield forward(X).weight
    assert_replayed(forward)


@as_eager
def test_a_gradient_that_is_shared_under_its_private_name(compile):
    """As asynchronous actor-critic programs hand a worker's gradients to the shared model."""
    job = Job(compile)
    weight, shared = job.model[0].weight, nn.Parameter(ad.zeros(4, 3))
    for n in range(8):
        job.step(*batch(seed=n))
        if n == 5:
            weight._grad = None
        if n == 6:
            shared._grad = weight._grad
    yield weight.grad, shared.grad


SPECIAL_METHODS = {
    "a dict's": lambda table: table.get,
    "an iterator's": lambda table: staticmethod(functools.partial(next, itertools.count())),
    "a partial method": lambda table: functools.partialmethod(lambda self, key, held: held[key], held=table),
    "one that reads attributes": lambda table: object.__getattribute__,
}


@pytest.mark.parametrize("kind", SPECIAL_METHODS)
@as_eager
def test_a_special_method_that_is_no_function(compile, kind):
    table = {"scale": 1.0}
    config = type("Config", (), {"__getitem__": SPECIAL_METHODS[kind](table)})()
    forward = compile(lambda x: x * config["scale"])
    for n in range(8):
        table["scale"] = config.scale = n // 5
        yield forward(X)


@as_eager
def test_borrowed_methods_that_only_reach_items_are_replayed(compile):
    class Config(dict):
        __getattr__, __setattr__ = dict.get, dict.__setitem__

    config, size = Config(), enum.IntEnum("Size", "SMALL LARGE").LARGE
    forward = compile(lambda x: x * config.scale * size)
    for config.scale in (1.0, 3.0):
        yield from settle(forward, X)


@as_eager
def test_an_array_inside_an_optimizers_setting(compile):
    weight, decay = nn.Parameter(X.clone()), np.array(0.9)
    optimizer = ad.optim.Adam([weight], lr=0.1, betas=(decay, 0.999))

    @compile
    def step():
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()

    for n in range(8):
        decay[...] = 0.9 if n < 5 else 0.0
        step()
        yield weight


@as_eager
def test_what_a_dataclass_holds_beside_its_fields(compile):
    class Scaled:
        __slots__ = ("scale",)

    @dataclasses.dataclass
    class Batch(Scaled):
        x: ad.Tensor
        seen: bool = dataclasses.field(default=False, init=False)

    def marking(given):
        given.seen = False
        return given.x * 2

    scaled, marking = compile(lambda given: given.x * given.scale), compile(marking)
    for n in range(8):
        given = Batch(X)
        given.scale = n // 5
        yield scaled(given), marking(given), sorted(vars(given))


@pytest.mark.parametrize("base, argument", [(types.ModuleType, "config"), (np.float64, 1.0)])
@as_eager
def test_a_subclass_of_a_module_or_of_a_number(compile, base, argument):
    config = type("Config", (base,), {"__module__": "numpy_helpers"})(argument)
    closed_over, given = compile(lambda x: x * config.scale), compile(lambda x, config: x * config.scale)
    for n in range(8):
        type(config).scale = n // 5
        yield closed_over(X), given(X, config)


@as_eager
def test_a_patch_to_the_defaults_of_a_public_function(compile):
    function = nn.functional.leaky_relu
    forward = compile(lambda x: function(x))
    yield from settle(forward, X)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(function, "__defaults__", (0.4, *function.__defaults__[1:]))
        yield from settle(forward, X)


@as_eager
def test_an_attribute_that_is_added_to_the_package(compile):
    @compile
    def forward(x):
        ad.has_run = True
        return x * 2

    for _ in range(5):
        yield forward(X), vars(ad).pop("has_run", False)


def assign_data(grad, other):
    grad.data = other


@pytest.mark.parametrize("rebind", [assign_data, ad.Tensor.set_])
@as_eager
def test_a_gradient_that_is_given_other_memory(compile, rebind):
    p = nn.Parameter(ad.zeros(2))
    p.grad = ad.zeros(2)
    step = compile(lambda g: rebind(p.grad, g) is None)
    for n in range(6):
        yield step(X * n), p.grad


@pytest.mark.parametrize("start", [16.0, 0.125], ids=["another", "equal"])
@as_eager
def test_a_rate_that_becomes_a_tensor(compile, start):
    job, rate = Job(lambda f: f), ad.tensor(start)
    job.optimizer.param_groups[0]["lr"] = 0.125
    job.step = compile(lambda x, y: (rate.mul_(0.5), job.eager_step(x, y))[1])
    yield from job.settle()
    job.optimizer.param_groups[0]["lr"] = rate.fill_(start)
    yield from job.run(2)


@as_eager
def test_a_result_with_a_branch_that_backward_left_out(compile):
    v, w = nn.Parameter(X.clone()), nn.Parameter(X.clone())

    @compile
    def loss(x):
        (total := (v * x).sum() + (w * w).sum()).backward(inputs=[v])
        return total

    for _ in range(5):
        v.grad = w.grad = None
        (loss(X) + w.sum()).backward(inputs=[w])
        yield w.grad


@pytest.mark.parametrize("holder", [types.ModuleType("plugin"), type("Holder", (), {})()], ids=["module", "instance"])
@as_eager
def test_a_callback_whose_absence_is_handled(compile, holder):
    vars(holder).pop("post", None) if isinstance(holder, types.ModuleType) else setattr(holder, "post", None)

    @compile
    def call(x):
        try:
            return holder.post(x)
        except (AttributeError, TypeError):
            return x + 1

    yield from settle(call, X)
    holder.post = lambda x: x * 2
    yield from repeat(call, X)


@pytest.mark.parametrize("wrap", [staticmethod, functools.partial] if sys.version_info < (3, 13) else [staticmethod])
@as_eager
def test_a_class_attribute_that_does_not_bind(compile, wrap):
    class Holder:
        count = compile(wrap(lambda *args: args[-1] * len(args)))

    yield from settle(Holder.count, X)
    yield Holder().count(X)


@pytest.mark.parametrize("actions", ["always", "ignore always"])
@as_eager
def test_a_warning_at_every_call(compile, actions):
    @compile
    def double(x):
        with ad.autocast("cpu", dtype=ad.float64):
            return x * 2

    for action in actions.split():
        with warnings.catch_warnings(record=True, action=action) as given:
            yield from repeat(double, X)
        yield len(given)
    assert_lazy(double, "it gives a warning")


@pytest.mark.parametrize("slots", [False, True])
@as_eager
def test_a_write_to_an_unset_field_of_an_argument(compile, slots):
    @dataclasses.dataclass(slots=slots)
    class Batch:
        x: ad.Tensor
        mask: None = dataclasses.field(init=False)

    @compile
    def step(batch):
        batch.mask = None
        return batch.x + 1

    for _ in range(4):
        yield step(given := Batch(X)), hasattr(given, "mask")


@as_eager
def test_one_set_of_patches_in_place_of_another(compile):
    step = compile(lambda x: x.relu() + 1)
    for name in ("tanh", "relu"):
        with mock.patch.object(ad.Tensor, name, lambda x: x * 3), mock.patch.object(ad.Tensor, "sigmoid", None):
            yield from settle(step, X)


@as_eager
def test_a_dataclass_that_is_also_a_set(compile):
    @dataclasses.dataclass
    class Record(set):
        x: ad.Tensor

    scaled = compile(lambda record: record.x * len(record))
    for n in range(10):
        (record := Record(X)).update(range(n // 5 + 1))
        yield scaled(record)


@as_eager
def test_a_list_that_is_passed_twice_after_a_tuple_that_is(compile):
    last = compile(lambda s, t, a, b, again: X * again[0])
    s, t, a, b = tuple(range(2)), tuple(range(2)), [1.0], [2.0]
    yield from settle(last, s, s, a, b, b)
    yield last(s, t, a, b, a)


@as_eager
def test_an_attribute_of_a_public_function(compile):
    @compile
    def double(x):
        ad.relu.last = x * 2

    for n in range(5):
        double(X * n)
        yield vars(ad.relu).pop("last")


@as_eager
def test_the_settings_of_a_transformed_public_function(compile):
    dims, x = [0, 0], ad.randn(3, 3)
    mapped = ad.vmap(ad.mul, in_dims=dims)
    product = compile(lambda a, b: mapped(a, b))
    yield from repeat(product, x, x + 1)
    dims[1] = 1
    yield from repeat(product, x, x + 1)


def test_a_table_in_one_of_our_classes(monkeypatch):
    mean = ad.compile(lambda rate: ad.distributions.Exponential(rate).mean)
    with monkeypatch.context() as patch:
        patch.setattr(ad.distributions.Exponential, "arg_constraints", {})
        list(settle(mean, X))
    with pytest.raises(ValueError, match="invalid values"):
        mean(X)


@as_eager
def test_an_attribute_under_another_name(compile):
    class Base:
        __slots__ = ("other", "rate")

    class Settings(Base):
        __match_args__ = ("rate",)
        lr = Base.rate

    settings = Settings()
    settings.rate, settings.other = 1.0, 5.0

    @compile
    def matched(x):
        match settings:
            case Settings(value):
                return x * value

    aliased = compile(lambda x: x * settings.lr)
    yield from itertools.chain(settle(matched, X), settle(aliased, X))
    settings.rate = 2.0
    yield from itertools.chain(settle(matched, X), settle(aliased, X))
    Settings.__match_args__ = ("other",)
    yield matched(X)


@as_eager
def test_memory_that_numpy_reads_by_its_address(compile):
    array, frame = np.zeros(2, np.float32), type("Frame", (), {})()
    frame.__array_interface__ = array.__array_interface__
    shifted = compile(lambda x: x + ad.tensor(frame))
    for n in range(5):
        array[:] = n
        yield shifted(X)


@as_eager
def test_a_finalizer_that_runs_after_the_call(compile):
    log = []

    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            log.append(None)

    yield from repeat(compile(lambda x: (Cycle(), x * 2)[1]), X)
    gc.collect()
    yield len(log)


@as_eager
def test_a_model_may_keep_a_counter_that_no_step_reads(compile):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = nn.Linear(2, 2), 0

        def forward(self, x):
            return self.layer(x).detach()

    forward = compile(model := Model())
    for _ in range(12):
        model.seen += 1
        yield forward(X)
    assert_replayed(forward)


@as_eager
def test_the_keys_that_dict_asks_for(compile):
    class Table:
        def __getitem__(self, key):
            return 1

    table = Table()
    table.keys = {"a": 0}.keys
    scaled = compile(lambda x: x * len(dict(table)))
    yield from settle(scaled, X)
    table.keys = {"a": 0, "b": 0}.keys
    yield scaled(X)


@pytest.mark.parametrize("written", [0, 1])
def test_a_write_to_an_array_that_overlaps_a_reversed_one(written):
    array = np.ones(3, np.float32)
    with pytest.raises(ad.ArgumentError, match="overlaps a reversed one"):
        ad.compile(lambda *pair: pair[written].add_(1), numpy_arguments="tensors")(array[::-1], array)


def test_constants_do_not_follow_numpys_print_options(device):
    scaled = ad.compile(lambda x, by: x * 1234567.0 + float(by))
    with np.printoptions(legacy="1.13"):
        found = [scaled(ad.ones(1, device=device), np.float32(by)).item() for by in (2**21, 2**21 + 1)]
    assert found == [1234567 + 2**21, 1234568 + 2**21]


@as_eager
def test_settings_that_change_names_and_keep_their_order(compile):
    job = Job(compile, optimizer=functools.partial(ad.optim.SGD, weight_decay=0.5))
    yield from job.settle()
    group, other = job.optimizer.param_groups[0], {"lr": "weight_decay", "weight_decay": "lr"}
    renamed = {other.get(name, name): value for name, value in group.items()}
    group.clear()
    group.update(renamed)
    yield from job.run(2)


@as_eager
def test_a_class_that_is_later_registered_as_a_sequence(compile):
    class One:
        def __len__(self):
            return 1

        def __iter__(self):
            return iter([3])

    one = One()

    @compile
    def scaled(x):
        match one:
            case [factor]:
                return x * factor
        return x + 1

    yield from settle(scaled, X)
    collections.abc.Sequence.register(One)
    yield scaled(X)


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, first, second):
        return (second if isinstance(second, ad.Tensor) else second.loc) * self.factor


def scaled(context, gradient, factor=1):
    return gradient * factor


@pytest.mark.parametrize("make", [Scaled, lambda n: functools.partial(scaled, factor=n)], ids=["object", "partial"])
@as_eager
def test_a_backward_that_is_no_function_and_shares_its_code(compile, make):
    class Identity(ad.autograd.Function):
        forward, backward = staticmethod(lambda context, x: x * 1), staticmethod(make(2))

    w, other = nn.Parameter(ad.ones(2)), make(1)
    step = compile(lambda x: ad.autograd.grad((Identity.apply(w) * other(None, x)).sum(), w)[0] * 1)
    yield from settle(step, X)
    Identity.backward.factor = 3
    yield step(X)
    Identity.backward = staticmethod(make(4))
    yield step(X)


@as_eager
def test_a_registered_rule_with_state(compile):
    class Mine(ad.distributions.Normal):
        pass

    rule, other, p = Scaled(2), Scaled(1), Mine(X, ad.ones(2))
    ad.distributions.register_kl(Mine, Mine)(rule)
    step = compile(lambda: ad.distributions.kl_divergence(p, p) + other(p, p))
    yield from settle(step)
    rule.factor = 3
    yield step()


@as_eager
def test_a_function_that_is_given_another_dict(compile):
    def times(x):
        return x * times.factor

    times.factor, step = 2, compile(times)
    yield from settle(step, X)
    times.__dict__ = {"factor": 3}
    yield step(X)


@as_eager
def test_a_ufunc_of_a_python_function(compile):
    weights = {"a": 2}
    look_up = np.frompyfunc(weights.get, 1, 1)
    step = compile(lambda x: x * look_up("a") * float(np.sqrt(4)))
    yield from repeat(step, X)
    weights["a"] = 5
    yield step(X)


@as_eager
def test_a_compiled_method_passes_for_a_bound_one(compile):
    def loss(self, x):
        return x * 2

    loss.weight = 0.1
    holder, other = (cls := type("Holder", (), {"loss": compile(loss)}))(), cls()
    yield holder.loss == holder.loss, holder.loss == other.loss, len({holder.loss, holder.loss, other.loss})
    yield holder.loss.weight, holder.loss.__self__ is holder, holder.loss.__name__, str(inspect.signature(holder.loss))


@as_eager
def test_a_compiled_module_follows_its_original_to_another_class(compile):
    compiled = compile(layer := nn.Linear(2, 2))
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    yield compiled.weight, compiled(X)
    layer.__class__ = type("Predicting", (type(layer),), {"predict": lambda self: 3})
    yield compiled.predict()


@as_eager
def test_a_mixin_of_a_class_that_borrows_one_of_our_names(compile):
    class Mixin:
        gain = 1.0

    @functools.wraps(nn.Tanh, updated=())
    class Layer(Mixin, nn.Tanh):
        def forward(self, x):
            return x * self.gain

    layer = Layer()
    step = compile(lambda x: layer(x))
    yield from settle(step, X)
    Mixin.gain = 3.0
    yield step(X)


@as_eager
def test_an_operator_that_is_replaced_inside_a_formula(compile):
    multiply, gelu = ad.Tensor.__mul__, compile(lambda x: nn.functional.gelu(x))
    doubled = {"__mul__": lambda a, b: multiply(multiply(a, b), 2)}
    with mock.patch.object(ad.Tensor, "unrelated", 1, create=True):
        yield from settle(gelu, X)
    with mock.patch.multiple(ad.Tensor, **doubled):
        yield from settle(gelu, X)
    yield gelu(X.as_subclass(type("Doubling", (ad.Tensor,), doubled)))


@as_eager
def test_a_member_of_an_enum_that_is_also_a_dict(compile):
    class Preset(dict, enum.Enum):
        SMALL = {"scale": 2}

    step = compile(lambda x: x * Preset.SMALL["scale"])
    yield from settle(step, X)
    Preset.SMALL["scale"] = 5
    yield step(X)
