"""`scan` gives what a Python loop gives."""

import pytest

import autodiff as ad
from autodiff import func, nn
from autodiff.base import trees
from autodiff.nn import functional as F
from tests.autodiff.batching.test_vmap import assert_same, looped, tensors, with_derivatives


def loop(step, carry, xs=None, *, length=None, reverse=False):
    order, outputs = range(length or len(trees.leaves(xs)[0])), {}
    for n in reversed(order) if reverse else order:
        carry, outputs[n] = step(carry, trees.mapped(lambda x, n=n: x if x is None else x[n], xs))
    columns = zip(*(trees.leaves(outputs[n]) for n in order))
    return carry, trees.filled(outputs[0], [None if parts[0] is None else ad.stack(parts) for parts in columns])


def recurrence(w):
    return lambda h, x: (h := (h @ w.T @ w + x @ w).tanh(), h.sum())


def counted(w):
    def step(carry, x):
        h = carry["h"] * w[carry["n"] % 4].sin() + x[:3]
        h[0] = x[3]
        return {"h": h, "n": carry["n"] + 1}, [h, None, x.argmax()]

    return step


def start(x):
    return x.new_zeros(3)


# Each takes the loop, a weight (4, 3) and a sequence (5, 4).
PROGRAMS = {
    "a recurrence": lambda S, w, x: S(recurrence(w), w[0], x),
    "in reverse": lambda S, w, x: S(recurrence(w), start(x), x, reverse=True),
    "with integers": lambda S, w, x: S(counted(w), {"h": start(x), "n": x.new_zeros((), dtype=ad.long)}, x),
    "with no sequence": lambda S, w, x: S(lambda h, _: (h + (h @ w.T).sin() @ w / 9, None), x[:, :3], length=12),
    "with no carry": lambda S, w, x: S(lambda _, x: (None, x @ w), None, x),
    "that swaps carries": lambda S, w, x: S(lambda c, x: ((c[1], c[0] * x), c[0]), (w[:, 0], w[:, 1]), x),
    "with dropout": lambda S, w, x: S(lambda h, x: (h.sin() + F.dropout(x) @ w, ad.rand(2)), start(x), x),
    "nested": lambda S, w, x: S(lambda h, row: S(recurrence(w * row[0]), h, x), start(x), x[:3]),
    "of grad": lambda S, w, x: S(lambda w, x: (w - func.grad(lambda w: (x @ w).sin().sum())(w) / 9, None), w, x),
    "of vmap": lambda S, w, x: S(lambda hs, x: ad.vmap(recurrence(w), (0, None))(hs, x), w, x),
    "under vmap": lambda S, w, x: (ad.vmap if S is func.scan else looped)(
        lambda h, scale: S(recurrence(w * scale[0]), h, x * scale[1])
    )(w, x[:4]),
    "under jacrev": lambda S, w, x: func.jacrev(lambda w: S(recurrence(w), start(x), x)[0])(w),
}


def results(name, S, w, x):
    ad.manual_seed(0)
    return trees.tensors(PROGRAMS[name](S, w / 3, x))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_and_two_derivatives(name):
    w, x = (x.detach().double().requires_grad_() for x in tensors((4, 3), (5, 4)))
    assert_same(*(with_derivatives(results(name, S, w, x), (w, x)) for S in (func.scan, loop)))


@pytest.mark.parametrize("name", ["a recurrence", "with integers", "with dropout", "under vmap"])
@pytest.mark.parametrize("mode", ["lazy", "compiled"])
def test_a_training_step(name, mode, device):
    def train(S, wrap):
        w, x = tensors((4, 3), (5, 4), device=device)
        optimizer = ad.optim.SGD([w], 0.01)

        def step():
            optimizer.zero_grad()
            (
                loss := sum(y.sin().sum().to(device) for y in trees.tensors(PROGRAMS[name](S, w / 3, x.detach())))
            ).backward()
            optimizer.step()
            return loss.detach()

        ad.manual_seed(0)
        run = wrap(step)
        return run, [run() for _ in range(4)]

    with ad.lazy(mode == "lazy"):
        run, losses = train(func.scan, ad.compile if mode == "compiled" else lambda step: step)
    assert_same(losses, train(loop, lambda step: step)[1])
    if mode == "compiled":
        assert "is replayed" in run.explain(), run.explain()


def test_the_plan_does_not_grow_with_the_length():
    cell = nn.GRUCell(3, 4)

    def gradient(xs):
        return ad.autograd.grad(func.scan(lambda h, x: (cell(x, h), None), ad.zeros(4), xs)[0].sum(), cell.weight_hh)

    short, long = (len(ad.compile(gradient).plan(ad.zeros(length, 3)).kernels) for length in (7, 7000))
    assert short == long


def test_draws_under_vmap():
    def walk(start):
        return func.scan(lambda x, _: (x, (ad.rand(3), ad.rand(2))), start, length=4)[1]

    def draws(randomness):
        return ad.cat(ad.vmap(walk, randomness=randomness)(ad.zeros(5)), 2)

    assert len(draws("different").unique()) == 100 and len(draws("same").unique()) == 20


def test_no_steps():
    (x,) = tensors((3,))
    carry, ys = func.scan(lambda h, x: (h * x, h), x, ad.zeros(0, 3))
    assert ys.shape == (0, 3) and ad.autograd.grad(carry.sum(), x)[0].tolist() == [1, 1, 1]


def test_a_saved_plan_holds_it_unrolled(tmp_path):
    run = ad.compile(lambda xs: func.scan(lambda h, x: (h * 2 + x, h), ad.zeros(()), xs))
    run.plan(ad.ones(3)).save(tmp_path / "scan.plan")
    assert [y.tolist() for y in ad.load_plan(tmp_path / "scan.plan")(ad.ones(3))] == [7, [0, 1, 3]]


def test_what_it_closes_over_must_not_change_before_backward():
    (x,), scale = tensors((3,)), ad.ones(3)
    last, _ = func.scan(lambda h, _: ((h + scale).sin(), None), x, length=2)
    scale += 1
    with pytest.raises(ad.GradientError, match="changed in place"):
        last.sum().backward()


def test_a_bad_index_is_reported():
    with pytest.raises(ad.IndexingError):
        func.scan(lambda h, n: (h + h[n], None), ad.ones(3), ad.tensor([0, 3]))[0].tolist()


OUTSIDE = ad.zeros(3)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda h, x: (h * x.sum().item(), None), r"test_scan.py:\d+: scan cannot capture this step.*item"),
        (lambda h, x: (h, OUTSIDE.add_(x)), "writes to a float32.3. from outside"),
        (lambda h, x: (h, h.sum().backward()), "use func.grad"),
        (lambda h, x: h, r"must return \(carry, y\)"),
        (lambda h, x: ((h, h), None), "nested like"),
        (lambda h, x: (h.double(), None), "starts as a float32.3. on cpu, but the step returns a float64"),
        (lambda h, x: (h, 1), "y holds a int"),
    ],
)
def test_refusals(step, message):
    with pytest.raises(ad.AutodiffError, match=message):
        func.scan(step, ad.ones(3), ad.ones(2, 3))


@pytest.mark.parametrize(
    ("xs", "length"), [(None, None), ((ad.ones(2), ad.ones(3)), None), (ad.ones(2), 3), (None, -1)]
)
def test_one_length(xs, length):
    with pytest.raises(ad.ShapeError, match="needs one length"):
        func.scan(lambda h, x: (h, None), ad.ones(1), xs, length=length)
