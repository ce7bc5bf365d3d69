"""A compiled module, and an eager backward through compiled code."""

import copy
import pickle

import pytest

import autodiff as ad
from autodiff import nn
from tests.autodiff.compiler.twins import Job, as_eager, batch, repeat, settle

X = ad.arange(3.0)


def net():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 2))


def gradients(model):
    found = [p.grad for p in model.parameters()]
    model.zero_grad()
    return found


def test_it_is_still_the_module():
    model = net()
    model.width = 4
    compiled = ad.compile(model)
    assert isinstance(compiled, nn.Sequential)
    assert (compiled.width, compiled[0], repr(compiled)) == (4, model[0], repr(model))
    assert list(compiled.state_dict()) == list(model.state_dict())
    compiled.eval().width = 5
    assert (model.training, model.width) == (False, 5)
    assert ad.compile(compiled) is compiled


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_parameters_of_its_own(clone):
    compiled = ad.compile(nn.Linear(3, 1, bias=False))
    before = [compiled(X).item() for _ in range(3)][-1]
    twin = clone(compiled)
    twin.weight.data.zero_()
    assert (compiled(X).item(), twin(X).item()) == (before, 0)


@ad.compile
def doubled(x):
    return x * 2


def test_a_decorated_function_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(doubled)) is doubled


@pytest.mark.parametrize("calls", [1, 3])
@as_eager
def test_calls_and_then_an_eager_backward(compile, calls):
    model = compile(net())
    optimizer = ad.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        inputs = [batch(seed=n)[0].requires_grad_() for n in range(calls)]
        sum(model(x * 2).square().sum() for x in inputs).backward()
        optimizer.step()
        yield gradients(model), [x.grad for x in inputs], model.state_dict()


@as_eager
def test_a_recurrence_through_one_compiled_cell(compile, device):
    cell = compile(nn.Linear(3, 3).to(device))
    x = batch(device=device)[0].requires_grad_()
    cell(cell(cell(x))).sum().backward()
    yield x.grad, gradients(cell)


@as_eager
def test_only_the_outputs_that_are_used_give_gradients(compile):
    first, second = nn.Linear(3, 1), nn.Linear(3, 1)
    both = compile(lambda x: (first(x).exp(), second(x).exp(), x.argmax()))
    for used in ([0], [1], [0, 1], [0]):
        outputs = both(X)
        sum(outputs[n] for n in used).backward()
        yield gradients(first), gradients(second)


@as_eager
def test_an_output_that_its_own_backward_left_alone(compile):
    first, second = nn.Linear(3, 1), nn.Linear(3, 1)

    @compile
    def step(x):
        (loss := first(x).exp()).backward()
        return loss, second(x).exp()

    for _ in range(4):
        step(X)[1].backward()
        yield gradients(first), gradients(second)


@as_eager
def test_a_parameter_that_was_frozen_for_a_while(compile):
    layer = compile(nn.Linear(3, 1))
    yield from repeat(layer, X)
    layer.requires_grad_(False).requires_grad_(True)
    yield ad.autograd.grad(layer(X), layer.weight)


@as_eager
def test_compiled_functions_nest(compile):
    job = Job(compile, compile(nn.Dropout(0.2)), compile(nn.Linear(4, 4)))
    yield from job.settle()
    job.model[2].p = 0.7
    yield from job.run()
    yield from repeat(job.model, batch()[0])


def test_misuse_of_the_graph_is_an_error_as_in_eager_mode():
    layer = ad.compile(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)))
    (out := layer(X)).backward()
    with pytest.raises(ad.GradientError, match="a second time"):
        out.backward()


@as_eager
def test_a_second_derivative(compile):
    layer = compile(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)))
    for _ in range(3):
        layer(x := X.clone().requires_grad_()).backward(create_graph=True)
        yield ad.autograd.grad(x.grad.square().sum(), x), gradients(layer)


@as_eager
def test_inference_is_replayed_and_follows_the_module(compile):
    model = net()
    compiled = compile(model)
    with ad.no_grad():
        yield from settle(compiled, batch()[0])
        model.eval()
        yield from settle(compiled, batch()[0])


def test_a_replay_counts_as_a_write_to_its_parameters():
    job = Job(ad.compile)
    list(job.settle())
    loss = job.model(batch()[0]).sum()
    job.step(*batch())
    with pytest.raises(ad.GradientError, match="changed in place"):
        loss.backward()


@as_eager
def test_a_backward_inside_that_reaches_an_arguments_history_or_hook(compile):
    step = compile(lambda x: x.square().sum().backward())
    w = X.clone().requires_grad_()
    yield from repeat(step, w)
    step(w * 2)
    yield w.grad
    w.register_hook(lambda grad: grad * 5)
    yield step(w), w.grad


@as_eager
def test_an_outside_tensor_with_a_history(compile):
    w = X.clone().requires_grad_()

    @compile
    def step():
        (loss := hidden.square().sum()).backward()
        return loss

    for _ in range(4):
        hidden = w.exp()
        yield step(), w.grad


@as_eager
def test_an_argument_with_a_history_that_is_changed_in_place(compile):
    w, relu = (X - 1).requires_grad_(), compile(nn.ReLU(inplace=True))
    relu(w * 2).sum().backward()
    yield w.grad


@pytest.mark.parametrize("on", ["tensor", "module"])
@as_eager
def test_hooks_inside_see_every_eager_backward(compile, on):
    layer, seen = nn.Linear(3, 2), []
    if on == "module":
        layer.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))

    @compile
    def forward(x):
        hidden = layer(x)
        if on == "tensor":
            hidden.register_hook(seen.append)
        return hidden.exp().sum()

    for n in range(4):
        forward((X + n).requires_grad_()).backward()
    yield seen


@pytest.mark.parametrize("change", [lambda x: setattr(x, "data", x * 2), lambda x: x.unsqueeze_(0)])
@as_eager
def test_an_argument_that_is_given_other_memory_or_another_shape(compile, change):
    compile(change)(x := X.clone())
    yield x


@as_eager
def test_a_leaf_that_is_made_inside(compile):
    leaf, square = compile(lambda x: ((y := x.clone().requires_grad_()), y * y))(X)
    yield ad.autograd.grad(square.sum(), leaf)
