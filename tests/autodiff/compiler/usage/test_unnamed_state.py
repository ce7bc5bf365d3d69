"""State that the project's code reads or writes for its caller, under a name that no code spells as an attribute."""

import dataclasses

import pytest

import autodiff as ad
from autodiff import nn
from autodiff.nn.utils import parametrize
from autodiff.optim import lr_scheduler
from tests.autodiff.compiler.twins import Job, as_eager, assert_replayed, batch, repeat, settle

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
