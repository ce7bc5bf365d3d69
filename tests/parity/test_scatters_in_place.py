"""Indexed reads and writes of a large tensor touch only the elements that they name, and give the usual values."""

import random
import tracemalloc

import numpy as np
import pytest

import autodiff as ad
from autodiff.functions.indexing import picking, scattering_in_place
from dispatch import execute

ROWS = 20_000


@pytest.fixture
def scatters(monkeypatch):
    """Lets a tensor of any size take a scatter in place, and lists those scatters."""
    made, scatter_in_place = [], execute.scatter_in_place
    monkeypatch.setattr(
        execute, "scatter_in_place", lambda *arguments: (made.append(arguments[0]), scatter_in_place(*arguments))
    )
    for module in (scattering_in_place, picking):
        monkeypatch.setattr(module, "MANY", 1)
    for name in ("_LEAST_RATIO", "_ELEMENTS_PER_INDEX"):
        monkeypatch.setattr(scattering_in_place, name, 0)
    return made


def random_case(rng):
    """A view of a [5, 6, 7, 4] tensor, and a key for it with repeated and negative indices."""
    order, steps = (
        rng.sample(range(4), 4),
        [rng.choice([slice(None), slice(1, None), slice(0, None, 2)]) for _ in range(4)],
    )
    shape = np.empty((5, 6, 7, 4))[tuple(steps)].transpose(order).shape
    indexed, count = rng.sample(range(4), rng.randint(1, 3)), rng.randint(1, 6)
    key = [
        np.array([rng.randrange(-n, n) for _ in range(count)]) if d in indexed else slice(None)
        for d, n in enumerate(shape)
    ]
    return tuple(steps), order, tuple(key)


@pytest.mark.eager
@pytest.mark.parametrize("accumulate", [False, True])
def test_any_key_on_any_view(accumulate, scatters, target):
    rng = random.Random(0)
    for _ in range(40 if target.type == "cpu" else 12):
        (steps, order, key), expected = random_case(rng), np.arange(840, dtype=np.float32).reshape(5, 6, 7, 4)
        whole = ad.tensor(expected, device=target)
        view, part = whole[steps].permute(order), expected[steps].transpose(order)
        assert view[key].tolist() == part[key].tolist()
        values = -np.arange(part[key].size, dtype=np.float32).reshape(part[key].shape)
        ours = [ad.tensor(x, device=target) if isinstance(x, np.ndarray) else x for x in key]
        view.index_put_(ours, ad.tensor(values, device=target), accumulate)
        (np.add.at if accumulate else np.ndarray.__setitem__)(part, key, values)
        assert whole.tolist() == expected.tolist(), (steps, order, key)
    assert len(scatters) >= 12


@pytest.mark.eager
@pytest.mark.parametrize("dtype", [ad.float32, ad.int16, ad.bfloat16, ad.bool], ids=str)
def test_each_method_agrees_with_its_copying_form(dtype, scatters, target):
    def made(*shape):
        return (ad.arange(np.prod(shape), device=target) * 7 % 5).reshape(shape).to(dtype)

    rows, places = ad.tensor([3, 0, 3], device=target), ad.tensor([[1, 1], [4, 0], [1, 2]], device=target).int()
    calls = [
        ("index_add", (1, rows, made(6, 3)), {}),
        ("index_copy", (0, rows, made(3, 5)), {}),
        ("index_fill", (-1, rows - 4, 1), {}),
        ("scatter", (0, places, made(4, 4)), {}),
        ("scatter", (1, places), {"value": 1}),
        ("scatter", (0, places, made(3, 2)), {"reduce": "add"}),
        ("scatter_add", (-1, places, made(3, 2)), {}),
    ]
    for name, args, kwargs in calls:
        x = made(5, 6).T
        expected = getattr(x, name)(*args, **kwargs)
        assert getattr(x, f"{name}_")(*args, **kwargs) is x
        assert x.tolist() == expected.tolist(), name
    assert len(scatters) == (7 if dtype in (ad.float32, ad.int16) else 4)  # the others add up in a wider dtype


@pytest.mark.eager
@pytest.mark.parametrize(
    "statement",
    [
        "x[rows] = values",
        "x[rows] += values",
        "x.data[rows, rows % 64] = 1.0",
        "x.view(-1, 4, 8, 2)[rows, :, rows % 8] = values[:, :8].view(3, 4, 2)",
        "x.index_add_(0, rows, values, alpha=2)",
        "x.index_copy_(0, rows, values)",
        "x.index_fill_(0, rows, 1)",
        "x.scatter_(0, rows[:, None], 1.0)",
        "x.scatter_add_(0, rows[:, None], values)",
        "x[rows, :5]",
        "x.T[rows % 64, rows]",
        "x.T.index_select(1, rows)",
    ],
)
def test_nothing_as_large_as_the_tensor_is_allocated(statement):
    names = {"x": ad.zeros(ROWS, 64), "rows": ad.tensor([7, 0, ROWS - 1]), "values": ad.ones(3, 64)}
    exec(statement, names)
    tracemalloc.start()
    try:
        exec(statement, names)
        assert tracemalloc.get_traced_memory()[1] < names["x"].nbytes / 20  # the narrowest view here is 5 of 64 columns
    finally:
        tracemalloc.stop()


def test_operands_that_lie_in_the_written_memory(scatters, device):
    x = ad.tensor([1, 2, 3, 0, 9], device=device)
    x.scatter_(0, x[:4], x[1:])
    assert x.tolist() == [9, 2, 3, 0, 9]
    x.index_add_(0, x[1:4], x[:3])
    assert x.tolist() == [12, 2, 12, 2, 9]
    array = np.arange(5)
    ad.from_numpy(array).index_add_(0, ad.tensor([1, 2, 1]), ad.from_numpy(array[1:4]))
    assert array.tolist() == [0, 5, 4, 3, 4] and scatters


@pytest.mark.usefixtures("scatters")
def test_lazy_work_sees_the_values_of_its_own_time(device):
    bank, seen = ad.zeros(6, 2, device=device), []
    with ad.lazy():
        for step in range(60):
            seen.append(bank.sum())
            bank[ad.tensor([step % 6], device=device)] += ad.ones(2, device=device) * step
            if step % 2:
                assert bank.sum().item() == step * (step + 1)
    assert [x.item() for x in seen] == [step * (step - 1) for step in range(60)]


def test_a_backward_pass_notices_the_write_unless_it_went_through_data(device):
    x, rows = ad.ones(ROWS, 8, device=device), ad.tensor([1], device=device)
    weight = ad.ones((), device=device, requires_grad=True)
    loss = (x * weight).sum()
    x.data[rows] = 2.0
    loss.backward(retain_graph=True)
    assert weight.grad.item() == 8 * (ROWS + 1)
    x[rows] = 3.0
    with pytest.raises(ad.GradientError, match="changed in place"):
        loss.backward()


def test_gradients_flow_through_a_write_to_a_large_tensor(device):
    x, rows = ad.zeros(ROWS, 8, device=device), ad.tensor([5, 2], device=device)
    values = ad.ones(2, 8, device=device, requires_grad=True)
    x[rows] = values
    x.index_add_(0, rows, values, alpha=2)
    x.T[rows, rows].sum().backward()
    assert values.grad.nonzero().tolist() == [[0, 5], [1, 2]] and values.grad.sum().item() == 6


def test_a_refused_write_changes_nothing():
    x = ad.zeros(ROWS, 8)
    with pytest.raises(ad.IndexingError, match="out of range"):
        x[ad.tensor([0, ROWS])] = 1.0
    with pytest.raises(ad.IndexingError, match="out of range"):
        x.index_add_(0, ad.tensor([0, -1]), ad.ones(2, 8))
    with pytest.raises(ad.DTypeError, match="must have the dtype"):
        x.index_copy_(0, ad.tensor([0]), ad.ones(1, 8).double())
    with pytest.raises(ad.ArgumentError, match="share memory"):
        x[0].expand(ROWS, 8)[ad.tensor([0])] = 1.0
    assert not x.any()


@pytest.mark.eager
@pytest.mark.parametrize("column", [5, -7])
def test_a_bad_index_never_reaches_outside_the_view(column, target):
    x = ad.zeros(2 * ROWS, 8, device=target)
    with pytest.raises(ad.IndexingError, match="out of range"):
        x[:, :4][ad.tensor([1], device=target), ad.tensor([column], device=target)] = 1.0
        ad.synchronize(target)
    assert not x.any()


def test_the_profiler_sees_the_write_and_no_copy():
    x = ad.zeros(ROWS, 8)
    with ad.profile() as profile:
        x[ad.tensor([1, 2])] = 1.0
    assert "scatter in place" in str(profile) and str(ROWS) not in str(profile)
