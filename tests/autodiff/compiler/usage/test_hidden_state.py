"""State and side effects that are easy for a replay to miss. Each program must give what it gives eagerly."""

import contextlib
import copy
import dataclasses
import enum
import gc
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.nn import functional as F
from tests.autodiff.compiler.twins import as_eager, assert_replayed, settle
from tests.processes import finish, start

X = ad.tensor([1.0, 2.0])


@pytest.mark.parametrize("kind", [ad.optim.Adam, ad.optim.RMSprop, ad.optim.Adagrad])
@as_eager
def test_freezing_a_layer_midway(compile, kind):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = kind(net.parameters(), lr=0.1)

    @compile
    def step(x):
        optimizer.zero_grad()
        net(x).sum().backward()
        optimizer.step()

    for n in range(8):
        net[0].requires_grad_(n < 3)
        step(X)
        yield list(net.parameters())


@as_eager
def test_python_after_a_bad_index_does_not_run(compile):
    seen = []
    step = compile(lambda index: (seen.append(X[index]), print(end="")))
    for n in (7, 0, 7, 1):
        with contextlib.suppress(IndexError):
            step(ad.tensor([n]))
        yield len(seen), seen


def with_bare_except(index):
    try:
        return X[index]
    except:  # noqa: E722
        return X[:1] * 0


def with_suppress(index):
    with contextlib.suppress(IndexError):
        return X[index]
    return X[:1] * 0


@pytest.mark.parametrize("function", [with_bare_except, with_suppress])
@as_eager
def test_a_bad_index_reaches_its_handler(compile, function):
    step = compile(function)
    yield from (step(ad.tensor([n])) for n in (0, 1, 0, 1, 9, 1))


@as_eager
def test_a_relative_import(compile, monkeypatch):
    package, config = types.ModuleType("project"), types.ModuleType("project.config")
    monkeypatch.setitem(sys.modules, "project", package)
    monkeypatch.setitem(sys.modules, "project.config", config)
    namespace = {"__package__": "project", "__name__": "project.model"}
    exec("def f(x):\n from .config import SCALE\n return x * SCALE", namespace)
    step = compile(namespace["f"])
    for config.SCALE in (1, 1, 1, 2, 2, 3):
        yield step(X)


class Scale(nn.Module):
    def __init_subclass__(cls, *, name):
        raise AssertionError(name)

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


@as_eager
def test_other_models_made_from_a_compiled_one(compile):
    net = compile(Scale(2))
    other, shallow, names, called = type(net)(5), copy.copy(net), {net: "root"}, []
    shallow.factor = 3
    net.register_forward_hook(lambda module, *_: called.append(names[module]))
    yield net(X), other(X), shallow(X), called


@as_eager
def test_a_setting_that_a_layer_reads_by_a_computed_name(compile):
    pool = compile(nn.AdaptiveAvgPool1d(1))
    for pool.output_size in (1, 1, 1, 2):
        yield pool(X[None])


def test_changes_to_a_container_of_arrays():
    @dataclasses.dataclass
    class Meter:
        weights: np.ndarray
        calls: int = 0

    @ad.compile(numpy_arguments="tensors")
    def step(meter, batch, history):
        meter.calls += 1
        batch["same"] = batch["x"] is meter.weights
        history.append(meter.calls)

    array = np.ones(2, np.float32)
    meter, batch, history = Meter(array), {"x": array}, [array]
    for _ in range(4):
        step(meter, batch, history)
    assert meter.calls == 4 and batch["same"] and history[1:] == [1, 2, 3, 4]
    assert meter.weights is batch["x"] is history[0] is array


@as_eager
def test_attributes_of_the_compiled_function(compile):
    @compile
    def step(x):
        return x * step.scale

    for step.scale in (1, 1, 1, 2):
        yield step(X)


@pytest.mark.parametrize("dtype", [ad.float32, ad.complex64])
@as_eager
def test_attributes_of_a_tensor_that_it_reaches(compile, dtype):
    table = ad.ones(2, dtype=dtype)

    @compile
    def step(x):
        try:
            return x * table.abs() * table.scale
        except AttributeError:
            return x * table.abs()

    yield from settle(step, X)
    for table.scale in (2, 3):
        yield from settle(step, X)


@pytest.mark.parametrize("dtype", [ad.float32, ad.complex64])
@as_eager
def test_attributes_of_arguments_and_results(compile, dtype):
    def mark(x):
        x.scale = 5
        return x

    read, write, make = map(compile, (lambda x: x.abs() * x.scale, mark, lambda x: mark(x + 1)))
    for scale in range(6):
        x = ad.ones(2, dtype=dtype)
        x.scale = scale
        yield read(x), write(ad.ones(2, dtype=dtype)).scale, make(ad.ones(2, dtype=dtype)).scale


@pytest.mark.parametrize("kind", [nn.Parameter, ad.Tensor])
@as_eager
def test_an_attribute_that_a_tensor_lacked(compile, kind):
    weight = kind(X.clone())

    @compile
    def step():
        weight.used = True

    for _ in range(4):
        step()
        yield weight.used
        del weight.used


@as_eager
def test_attributes_of_a_gradient(compile):
    p = nn.Parameter(X.clone())
    p.grad = ad.zeros(2)

    @compile
    def accumulate(x):
        (p * x).sum().backward()
        with contextlib.suppress(AttributeError):
            p.grad.count += 1

    for n in range(8):
        if n == 4:
            p.grad.count = 0
        accumulate(X)
    yield p.grad.count


@as_eager
def test_a_result_keeps_its_gradient_and_its_version(compile):
    @compile
    def sloped(x):
        y = (x * 2).requires_grad_()
        (y * y).sum().backward()
        return y.requires_grad_(False), y.grad

    written = compile(lambda x: (x * 2).add_(1))
    for _ in range(4):
        yield sloped(X)[0].grad, written(X)._version


class Louder(ad.Tensor):
    scale = 3.0


@pytest.mark.parametrize("change", ["class attribute", "class", "dict"])
@as_eager
def test_where_a_tensor_finds_its_attributes(compile, change):
    held = nn.Parameter(X.clone(), requires_grad=False) if change == "class attribute" else X.clone()

    @compile
    def scaled(x):
        with contextlib.suppress(AttributeError):
            return x * held.scale
        return x + 0

    with pytest.MonkeyPatch.context() as patch:
        yield [scaled(X) for _ in range(3)]
        if change == "class attribute":
            patch.setattr(nn.Parameter, "scale", 3.0, raising=False)
        else:
            setattr(held, f"__{change}__", Louder if change == "class" else {"scale": 3.0})
        yield scaled(X)


@as_eager
def test_a_slot_of_a_parameter_that_only_later_code_names(compile):
    class Scaled(nn.Parameter):
        __slots__ = ("scale",)

    def helper(x):
        return x * weight.scale

    weight = Scaled(X.clone(), requires_grad=False)
    scaled = compile(lambda x: helper(x * weight))
    for weight.scale in (2, 2, 2, 5):
        yield scaled(X)


@as_eager
def test_any_attribute_of_one_of_our_objects(compile):
    generator = ad.Generator().manual_seed(0)
    draw = compile(lambda: ad.rand(generator.shape, generator=generator))
    count = compile(lambda: ad.ones(1) * generator.counter)
    for generator.shape in ((2,), (2,), (2,), (3,)):
        yield draw(), count()


@as_eager
def test_a_view_is_not_taken_for_a_plain_tensor(compile):
    halve, cut = compile(lambda x: x.mul_(0.5).sum()), compile(lambda x: x.detach_() + 1)
    yield [(halve(X.clone()), cut(X.clone())) for _ in range(3)]
    with ad.no_grad():
        row = nn.Parameter(ad.ones(2, 2))[0]
    with pytest.raises(ad.GradientError):
        halve(row)
    cut(view := (base := ad.ones(2, 2))[0])
    base.requires_grad_()
    yield view.requires_grad


@as_eager
def test_the_version_of_a_gradient(compile):
    p = nn.Parameter(X.clone())

    @compile
    def step(x):
        p.grad = None
        (p * x).sum().backward()
        p.grad.mul_(2)

    for _ in range(4):
        step(X)
        yield p.grad._version


@as_eager
def test_an_attribute_added_to_a_generator_and_a_key_that_only_compares_equal(compile):
    generator, keyed = ad.Generator(), {1: None}
    generator.scale = 1
    scaled = compile(lambda x: x * generator.scale * next(iter(keyed)))
    yield [scaled(X.long()) for _ in range(3)]
    generator.scale = 3
    yield [scaled(X.long()) for _ in range(3)]
    keyed.clear()
    keyed[1.0] = None
    yield scaled(X.long()).is_floating_point()


@as_eager
def test_a_class_keeps_its_number_of_attributes_and_its_last(compile):
    base = type("Base", (), {"scale": 1.0})
    settings = (kind := type("Settings", (base,), {}))()
    kind.first, kind.last = 0, 0
    scaled = compile(lambda x: x * settings.scale)
    yield [scaled(X) for _ in range(3)]
    del kind.first, kind.last
    kind.scale, kind.last = 5.0, 0
    yield scaled(X)


@as_eager
def test_one_attribute_goes_as_another_comes(compile):
    class Config:
        scale = 1

    config = Config()
    config.unused = None
    step = compile(lambda x: x * config.scale)
    yield step(X), step(X)
    del config.unused
    config.scale = 2
    yield step(X)


@as_eager
def test_a_result_that_is_only_partly_spent_keeps_its_gradient(compile):
    a, b = nn.Parameter(X.clone()), nn.Parameter(X.clone())

    @compile
    def step():
        (first := (a * a).sum()).backward()
        return first + (b * b).sum()

    for _ in range(4):
        (step() + b.sum()).backward(inputs=[b])
        yield b.grad


@as_eager
def test_an_enum_with_state(compile):
    class Mode(enum.Enum):
        ONE = [1]

    step = compile(lambda x, mode: x * mode.value[0])
    for Mode.ONE.value[0] in (1, 1, 1, 2):
        yield step(X, Mode.ONE)


def test_a_plain_enum_is_replayed():
    kind = enum.IntEnum("Kind", "A B")
    step = ad.compile(lambda x, mode: x * (2 if mode is kind.A else mode.value + 1))
    assert [step(X, mode)[0].item() for mode in [*kind] * 3] == [2, 3] * 3
    assert_replayed(step)


@as_eager
def test_a_patched_function_that_a_layer_calls(compile, monkeypatch):
    layer = compile(nn.ReLU())
    yield layer(X), layer(X)
    with monkeypatch.context() as patch:
        patch.setattr(F, "relu", lambda x, *rest, **options: -x)
        yield layer(X)


@as_eager
def test_containers_that_are_copied_or_hold_themselves(compile):
    step = compile(lambda state: state.update(items=list(state["items"])))
    for _ in range(4):
        state = {"items": (items := [1])}
        step(state)
        yield state["items"] is items
    items.append(items)
    yield compile(lambda x, items: x * items[1][0])(X, items)


@as_eager
def test_attributes_of_a_decorated_function(compile):
    @ad.no_grad()
    def score(x):
        score.calls += 1
        return x * 2

    score.calls, step = 0, compile(score)
    yield from ((step(X), score.calls, step.calls) for _ in range(4))


@as_eager
def test_class_attributes_and_slots_of_a_compiled_module(compile):
    class Net(nn.Module):
        __slots__ = ("shift",)
        factor = 1

        def forward(self, x):
            return x * type(self).factor + self.shift

    (net := Net()).shift = 0
    net = compile(net)
    for type(net).factor, net.shift in ((1, 0), (1, 0), (2, 0), (2, 1)):
        yield net(X)


def test_a_write_to_a_reversed_array_in_a_container_that_holds_itself():
    array = np.arange(3, dtype=np.float32)
    (items := [array[::-1]]).append(items)
    ad.compile(lambda items: items[1][0].mul_(2).sum(), numpy_arguments="tensors")(items)
    assert array.tolist() == [0, 2, 4] and isinstance(items[0], np.ndarray)


def test_threads_may_wait_for_each_other_inside_a_first_call():
    barrier = threading.Barrier(2, timeout=20)
    step = ad.compile(lambda x: (x * 2, barrier.wait())[0])
    with ThreadPoolExecutor(2) as pool:
        assert [x.tolist() for x in pool.map(step, [X, X])] == [[2, 4]] * 2


@pytest.mark.parametrize("optimizer", ["SGD(net.parameters(), 0.1, 0.9)", "Adam(net.parameters())"])
def test_a_first_step_that_builds_a_devices_first_kernels_is_replayed(device, optimizer):
    code = f"""
import autodiff as ad
net, x = ad.nn.Linear(2, 2).to("{device}"), ad.ones(2).to("{device}")
optimizer = ad.optim.{optimizer}
step = ad.compile(lambda x: (optimizer.zero_grad(), net(x).sum().backward(), optimizer.step()))
step(x), step(x), step(x)
print(step.explain())
"""
    assert "1 replayed" in finish(start(code))[0]


def test_the_watcher_leaves_once_a_call_is_lazy():
    def probe():
        return gc.isenabled(), sys.gettrace()

    assert ad.compile(lambda x: (x.sum().item(), probe())[1])(X) == probe()


def one_hot_entropy(x):
    return ad.distributions.OneHotCategorical(logits=x, validate_args=False).entropy()


@pytest.mark.parametrize(
    ("owner", "name", "use"),
    [
        (ad.Tensor, "__matmul__", lambda x: x @ x),
        (ad.Tensor, "__len__", lambda x: x * len(x)),
        (ad.Tensor, "flatten", nn.Sequential(nn.Flatten(0), nn.Tanh())),
        (ad.Tensor, "mT", lambda x: F.linear(x, x[None] * 2).add(x[None].mT)),
        (ad.distributions.Categorical, "entropy", one_hot_entropy),
        (F, "softmax", nn.Softmax(0)),
        (nn.init, "calculate_gain", lambda x: x * nn.init.kaiming_uniform_(ad.empty(2, 2), generator=None).abs().sum()),
    ],
)
@as_eager
def test_patching_what_only_the_library_names(compile, owner, name, use, monkeypatch):
    original = getattr(owner, name)
    call = original.fget if isinstance(original, property) else original

    def doubled(*args, **kwargs):
        return 2 * call(*args, **kwargs)

    ad.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, original)
        step = compile(use)
        yield from settle(step, X)
        patch.setattr(owner, name, property(doubled) if call is not original else doubled)
        yield step(X)


@pytest.mark.parametrize("name", ["__name__", "__qualname__", "__doc__", "__module__"])
@pytest.mark.parametrize("make", [lambda: lambda: None, lambda: type("Named", (), {})])
@as_eager
def test_renaming_a_function_or_a_class(compile, name, make):
    named = make()
    named.__doc__ = "doc"
    step = compile(lambda x: x * len(named.__name__ + named.__qualname__ + named.__doc__ + named.__module__))
    yield from settle(step, X)
    setattr(named, name, "something much longer than any of those names was at first, so as to be told apart")
    yield step(X)


@as_eager
def test_changing_the_class_of_a_compiled_module(compile):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = compile(nn.Linear(2, 2).requires_grad_(False))
    yield from settle(model, X)
    model.__class__ = Doubled
    yield model(X), model.__class__ is Doubled, isinstance(model, Doubled)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint64, np.complex64])
@as_eager
def test_an_array_that_no_tensor_can_hold_stays_an_array(compile, dtype):
    step = compile(lambda x, counts: x * ad.from_numpy(abs(counts).astype(np.float32)))
    for n in range(4):
        yield step(X, np.array([n, 3], dtype))
