"""`vmap` gives what a loop gives, whatever is inside or around it."""

import copy

import numpy as np
import pytest

import autodiff as ad
from autodiff import func, nn
from autodiff.base import trees
from autodiff.nn import functional as F
from autodiff.testing import assert_close, make_tensor


def looped(function, in_dims=0):
    def run(*args):
        dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(args)
        size = next(trees.leaves(x)[0].shape[dim] for x, dim in zip(args, dims) if dim is not None)

        def example(n):
            return [x if d is None else trees.mapped(lambda x, d=d: x.select(d, n), x) for x, d in zip(args, dims)]

        answers = [function(*example(n)) for n in range(size)]
        return trees.filled(answers[0], map(ad.stack, zip(*map(trees.leaves, answers))))

    return run


def assert_same(actual, expected):
    for ours, theirs in zip(trees.leaves(actual), trees.leaves(expected), strict=True):
        assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def tensors(*shapes, device="cpu"):
    return [make_tensor(shape, seed=n, device=device, requires_grad=True) for n, shape in enumerate(shapes)]


def loss(w, x):
    return (x @ w).tanh().square().sum()


class Cube(ad.autograd.Function):
    """Its gradient is deliberately not the true one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].sin()


def filled_in(w, x):
    out = ad.zeros(2, 3, device=x.device)
    row = out[1]
    out[0] = x @ w
    out[1, 1:] += x[:2].detach() * w[0, 0]
    return out * row.relu()


# Each takes the transformation, a weight (4, 3) and a batch (5, 4).
PROGRAMS = {
    "a shared weight": lambda V, w, x: V(loss, (None, 0))(w, x),
    "a weight that it closes over": lambda V, w, x: (s := w.sin(), V(lambda x: loss(w, x) * loss(s, x) + w.sum())(x)),
    "a result that is shared": lambda V, w, x: V(lambda x: (w * 2, x, x))(x),
    "nested": lambda V, w, x: V(lambda a: V(lambda b: (a * b).sum().sin() + loss(w, b))(x))(w.T),
    "of grad": lambda V, w, x: V(func.grad(loss), (None, 0))(w, x),
    "of grad, by what it closes over": lambda V, w, x: V(lambda x: func.grad(lambda w: loss(w, x))(w))(x),
    "under grad": lambda V, w, x: func.grad(lambda w, x: V(loss, (None, 0))(w, x).sum(), (0, 1))(w, x),
    "of jvp": lambda V, w, x: V(lambda x: func.jvp(lambda w: loss(w, x), (w,), (w.cos(),)))(x),
    "under jvp": lambda V, w, x: func.jvp(V(loss, (None, 0)), (w, x), (w.cos(), x)),
    "of hessian": lambda V, w, x: V(func.hessian(loss, 1), (None, 0))(w, x),
    "under jacrev": lambda V, w, x: func.jacrev(V(loss, (None, 0)))(w, x),
    "of a Function": lambda V, w, x: V(lambda x: Cube.apply(x @ w / 4))(x),
    "of writes": lambda V, w, x: V(filled_in, (None, 0))(w, x),
    "of a write to an argument": lambda V, w, x: (V(lambda row: row.mul_(w[:, 0]).sum())(y := x + 1), y),
    "of an embedding": lambda V, w, x: V(lambda x: F.embedding(x.argsort()[:3], w) * x[:3])(x),
    "of a compiled function": lambda V, w, x: V(ad.compile(loss), (None, 0))(w, x),
    "of a checkpoint": lambda V, w, x: V(lambda x: ad.utils.checkpoint.checkpoint(loss, w, x, use_reentrant=False))(x),
}


def with_derivatives(outputs, inputs):
    """The outputs, the gradient of a function of them, and the gradient of a function of that."""
    first = ad.autograd.grad(sum(y.sin().sum() for y in trees.leaves(outputs)), inputs, create_graph=True)
    return outputs, first, ad.autograd.grad(sum((g / 9).sin().sum() for g in first), inputs, materialize_grads=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_and_two_derivatives(name):
    w, x = (x.detach().double().requires_grad_() for x in tensors((4, 3), (5, 4)))
    ad.set_default_dtype(ad.float64)
    try:
        assert_same(*(with_derivatives(PROGRAMS[name](V, w, x), (w, x)) for V in (ad.vmap, looped)))
    finally:
        ad.set_default_dtype(ad.float32)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("mode", ["eager", "lazy", "compiled"])
def test_a_training_step(name, mode):
    def step(V, w, x):
        w.grad = x.grad = None
        sum(y.sin().sum() for y in trees.leaves(PROGRAMS[name](V, w, x))).backward()
        return w.grad.clone(), x.grad.clone()

    w, x = tensors((4, 3), (5, 4))

    def ours():
        return step(ad.vmap, w, x)

    run = ad.compile(ours) if mode == "compiled" else ours
    for _ in range(3):
        with ad.lazy(mode == "lazy"):
            actual = run()
        assert_same(actual, step(looped, w, x))
        with ad.no_grad():
            w *= 0.9
    if mode == "compiled":
        assert "is replayed" in run.explain(), run.explain()


def test_dimensions_and_containers():
    x, y = tensors((2, 5, 3), (3, 5))
    result = ad.vmap(
        lambda d, k, *, s: {"a": d["x"] @ d["y"] * k, "b": [s, None]}, ({"x": 1, "y": -1}, None), {"a": 1, "b": None}
    )
    found = result({"x": x, "y": y}, 2, s=y)
    assert_same(found["a"], ad.einsum("ibj,jb->ib", x, y) * 2)
    assert ad.equal(found["b"][0], y) and found["b"][1] is None
    assert ad.vmap(ad.sum)(ad.zeros(0, 3)).shape == (0,)


def test_chunks():
    w, x = tensors((4, 3), (5, 4))
    chunked = ad.vmap(lambda x: x @ w, out_dims=1, chunk_size=2)(x)
    assert_same(with_derivatives(chunked, (w, x)), with_derivatives((x @ w).T, (w, x)))


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_randomness(chunk_size, device):
    def drop(randomness):
        return ad.vmap(F.dropout, randomness=randomness, chunk_size=chunk_size)(ad.ones(4, 200, device=device))

    assert len(drop("same").cpu().unique(dim=0)) == 1 and len(drop("different").cpu().unique(dim=0)) == 4
    assert drop("different").mean().item() == pytest.approx(1, abs=0.2)
    with pytest.raises(ad.UnsupportedError, match=r"randomness='different'"):
        drop("error")


def test_compiled_draws_are_the_eager_ones():
    function = ad.vmap(ad.vmap(ad.randn_like, randomness="different"), randomness="different")
    found = []
    for run in (function, ad.compile(function)):
        ad.manual_seed(3)
        found.append([run(ad.zeros(2, 3, 5)) for _ in range(3)])
    assert_same(*found)
    assert len(ad.stack(found[0]).unique()) == 90


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.lstm, self.attention = nn.LSTM(4, 4), nn.TransformerEncoderLayer(4, 2, 8, dropout=0)

    def forward(self, x):
        x = F.max_pool2d(self.norm(self.conv(x)).relu_(), 2).flatten(2).permute(2, 0, 1)
        return self.attention(self.lstm(x)[0]).mean(0)[:, 0]


def test_stacked_modules_train_as_they_would_alone(device):
    models, x = [Everything().to(device) for _ in range(3)], make_tensor((2, 1, 4, 4), device=device)
    state, template = func.stack_module_state(models), copy.deepcopy(models[0]).to("meta")
    outputs = ad.vmap(lambda state: func.functional_call(template, state, x))(state)
    outputs.square().sum().backward()
    for n, model in enumerate(models):
        (alone := model(x)).square().sum().backward()
        assert_same(outputs[n], alone)
        assert_same([p.grad[n] for p in state[0].values()], [p.grad for p in model.parameters()])
        assert_same([b[n] for b in state[1].values()], list(model.buffers()))


def test_a_shared_weights_gradient_is_not_made_for_each_example():
    layers, ids = nn.Sequential(nn.Embedding(300, 200), nn.Linear(200, 100)), ad.arange(64)
    outputs = ad.vmap(layers)(ids)
    with ad.profile() as profile:
        outputs.sum().backward()
    assert not [event.name for event in profile.events if "[64, 100, 200]" in event.name or "[64, 300" in event.name]
    assert_same(layers[1].weight.grad, layers[0].weight[:64].sum(0).expand(100, 200))


def test_is_grads_batched():
    (x,) = tensors((3,))
    assert_same(ad.autograd.grad(x.sin(), x, ad.eye(3), is_grads_batched=True)[0], x.cos().diag())


def test_a_jacobian_does_not_loop_unless_a_backward_pass_reads_values():
    class ThroughNumPy(Cube):
        @staticmethod
        def backward(ctx, g):
            return ad.tensor(g.numpy() * np.float32(2))

    def operations(size):
        with ad.profile() as profile:
            func.hessian(lambda x: x.sin().sum())(ad.ones(size))
        return len(profile.events)

    assert operations(3) == operations(30)
    assert_same(func.jacrev(ThroughNumPy.apply)(ad.ones(3)), 2 * ad.eye(3))


def test_a_write_outside_is_seen_by_the_backward_pass():
    (x,) = tensors((2, 3))
    (y := ad.vmap(ad.exp)(x)).add_(1)
    with pytest.raises(ad.GradientError, match="changed in place"):
        y.sum().backward()


def test_what_is_shared_can_be_read_and_kept():
    kept, limit = [], ad.tensor(1.0)
    ad.vmap(lambda x: kept.extend([limit + 1, x + 1]) or (x * 2 if limit * 2 > 1 else x))(ad.ones(2))
    assert (kept[0] * 2).item() == 4
    with pytest.raises(ad.UnsupportedError, match="made inside vmap"):
        kept[1] * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * x.sum().item(), "cannot be read"),
        (lambda x: x if x.sum() > 0 else -x, "cannot be read"),
        (lambda x: x[x > 0], "give a shape"),
        (lambda x: x.detach().numpy(), "cannot be read"),
        (lambda x, total=ad.zeros(3): total.add_(x.detach()), "each example would write"),  # noqa: B008
        (lambda x: x.sum().backward(), "use func.grad"),
        (lambda x: 1.0, "returned a float"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ad.AutodiffError, match=message):
        ad.vmap(function)(*tensors((2, 3)))
    assert ad.ones(1).add(1).item() == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ad.vmap(ad.add)(ad.ones(2), ad.ones(3)), r"one size, but have \[2, 3\]"),
        (lambda: ad.vmap(ad.add)(ad.ones(2), 1), "cannot map over a int"),
        (lambda: ad.vmap(ad.add, (0,))(ad.ones(2), ad.ones(2)), "nested like"),
        (lambda: ad.vmap(ad.neg, 1)(ad.ones(2)), "no dimension 1"),
        (lambda: ad.vmap(ad.neg, None)(ad.ones(2)), "needs a tensor"),
        (lambda: ad.vmap(ad.neg, 0, 2)(ad.ones(2)), "out of range"),
        (lambda: ad.vmap(ad.neg, 0, None)(ad.ones(2)), "depends on the examples"),
        (lambda: ad.vmap(ad.neg, randomness="other"), "randomness must be"),
        (lambda: ad.vmap(ad.neg, chunk_size=0), "chunk_size"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ad.AutodiffError, match=message):
        call()
