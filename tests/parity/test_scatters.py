"""Scatters with so many indices that a GPU sorts them. Values are whole numbers, so every order sums alike."""

import pytest

import autodiff as ad

PLACES, TURNS = 9001, 2100
INDICES = {
    "even": lambda: ad.randint(PLACES, (TURNS,)),
    "one place": lambda: ad.full((TURNS,), PLACES - 1),
    "skewed": lambda: (ad.rand(TURNS) ** 8 * 300).long(),
    "whole chunks": lambda: ad.arange(TURNS) // 32,
    "every length": lambda: (2 * ad.arange(TURNS)).sqrt().long()[ad.randperm(TURNS)],
}


def whole_numbers(*shape, dtype=ad.float32):
    return ad.randint(-9, 10, shape).to(dtype)


def assert_as_on_the_cpu(function, device, *arguments):
    expected, moved = function(*arguments), [x.to(device) for x in arguments]
    assert ad.equal(function(*moved).cpu(), expected)
    assert ad.equal(ad.compile(function)(*moved).cpu(), expected)


@pytest.mark.parametrize("scatter", [ad.index_add, ad.index_copy])
@pytest.mark.parametrize("indices", INDICES)
def test_rows(target, scatter, indices):
    arguments = whole_numbers(PLACES, 3), INDICES[indices](), whole_numbers(TURNS, 3)
    assert_as_on_the_cpu(lambda x, index, rows: scatter(x + 1, 0, index, 2 * rows) - 1, target, *arguments)


@pytest.mark.parametrize(("scatter", "dtype"), [(ad.scatter_add, ad.bfloat16), (ad.scatter, ad.int16)])
def test_lines_with_indices_of_their_own(target, scatter, dtype):
    index = ad.stack([make() for make in [*INDICES.values(), INDICES["even"]]]).reshape(2, 3, TURNS).mT
    arguments = whole_numbers(2, PLACES, 3, dtype=dtype), index, whole_numbers(2, TURNS, 3, dtype=dtype)
    assert_as_on_the_cpu(lambda x, index, source: scatter(x, 1, index, source), target, *arguments)


def test_negative_indices_count_from_the_end(target):
    arguments = whole_numbers(PLACES, 3), ad.randint(-PLACES, PLACES, (TURNS,)), whole_numbers(TURNS, 3)
    assert_as_on_the_cpu(lambda x, index, rows: x.index_put((index,), rows, accumulate=True), target, *arguments)


@pytest.mark.parametrize("scatter", [ad.Tensor.index_add_, ad.Tensor.index_copy_])
def test_a_moving_average_in_place(target, scatter):
    index, rows = INDICES["even"](), whole_numbers(TURNS, 3)
    expected, state = ad.ones(PLACES, 3), ad.ones(PLACES, 3, device=target)
    update = ad.compile(lambda index, rows: scatter(state.mul_(0.5), 0, index, rows))
    for _ in range(3):
        update(index.to(target), rows.to(target))
        assert ad.equal(state.cpu(), scatter(expected.mul_(0.5), 0, index, rows))


def test_setting_a_few_of_many_places_takes_little_memory(modest):
    flags, index = ad.zeros(9_000_000, dtype=ad.bool, device=modest), ad.arange(TURNS, device=modest)
    assert ad.compile(lambda flags, index: flags.index_fill(0, index, True)).plan(flags, index).scratch_bytes < 100_000


def test_a_gpu_sorts_these(modest):
    arguments = [x.to(modest) for x in (whole_numbers(PLACES, 3), INDICES["even"](), whole_numbers(TURNS, 3))]
    plan = ad.compile(lambda x, index, rows: x.index_add(0, index, rows)).plan(*arguments)
    assert max(part.columns for launch in plan.kernels for part in launch.parts) < TURNS // 16


def test_an_index_out_of_range_is_reported_and_changes_nothing(target):
    table, index = ad.zeros(PLACES, 3, device=target), INDICES["even"]()
    index[5], index[-1] = PLACES, -PLACES - 1
    step = ad.compile(lambda index: table.index_add_(0, index, ad.ones(TURNS, 3, device=target)).sum())
    with pytest.raises(IndexError):
        step(index.to(target)).item()
    assert not table.any()
