"""The rules that every backend answers, each stated with literal values. Most run both eagerly and compiled."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import autodiff as ad
from autodiff.testing import make_tensor, shapes
from dispatch import dtypes
from dispatch.registry import backend_for
from tests.parity.effort import seeded

NAN, INF, LEAST = math.nan, math.inf, -(2**63)


@pytest.fixture(params=["eager", "compiled"])
def answers(request, device):
    """Calls a function on lists, made tensors on the device, and gives its results as lists."""

    def call(function, *inputs):
        tensors = [ad.as_tensor(x).to(device) for x in inputs]
        return [y.tolist() for y in (ad.compile(function) if request.param == "compiled" else function)(*tensors)]

    return call


def test_dtypes_promote_by_category(device):
    half, long, single = (ad.tensor([1], dtype=dtype, device=device) for dtype in (ad.float16, ad.int64, ad.float32))
    assert ad.tensor(1.5, device=device).dtype is ad.float32
    assert (half + 1.5).dtype is ad.float16
    assert (long + single).dtype is ad.float32
    assert ad.tensor([1], dtype=ad.int8, device=device).sum().dtype is ad.int64


def test_narrow_floats_are_computed_and_summed_in_float32(answers):
    ones = ad.ones(3000, 2, dtype=ad.float16)
    assert answers(lambda x, y: [x.sum(0), y.mean(0)], ones, ad.full((512,), 3.0, dtype=ad.bfloat16)) == [[3000] * 2, 3]


def test_long_sums_are_blocked_along_every_axis(answers):
    down, across = answers(lambda x, y: [x.mean(0), y.mean(1)], ad.full((2**19, 2), 0.1), ad.full((2, 2**19), 0.1))
    assert down + across == pytest.approx([0.1] * 4, rel=1e-5)


def test_division_floors_and_halves_round_to_even(answers):
    found = answers(lambda a, b, x: [a // b, a % b, x.round()], [-7, 7, LEAST], [2, -2, -1], [0.5, 1.5, -2.5])
    assert found == [[-4, -4, LEAST], [1, -1, 0], [0, 2, -2]]


def test_integer_division_by_zero_is_an_error_and_the_device_goes_on(answers):
    with pytest.raises(ZeroDivisionError):
        answers(lambda a, b: [a // b], [1, 2], [1, 0])
    assert answers(lambda a, b: [a // b], [1, 2], [1, 2]) == [[1, 1]]


def test_integers_never_pass_through_float_and_casts_saturate(answers):
    found = answers(lambda n, x: [n + 2, n.sum(), x.int()], [2**62 + 1, 2], [1e30, -INF, NAN, -1.9])
    assert found == [[2**62 + 3, 4], 2**62 + 3, [2**31 - 1, -(2**31), 0, -1]]


def test_nan_propagates_and_sorts_last(answers):
    *nans, order = answers(lambda x: [x.max(), x.min(), x.clamp(0, 1)[1], x.relu()[1], x.argsort()], [INF, NAN, -1.0])
    assert all(map(math.isnan, nans)) and order == [2, 0, 1]


def test_the_first_tie_wins_ties_share_a_gradient_and_sorting_is_stable(answers):
    def function(x):
        return [x.argmax(), ad.func.grad(lambda y: y.amax())(x), x.argsort()]

    assert answers(function, [1.0, 3.0, 1.0, 3.0]) == [1, [0, 0.5, 0, 0.5], [0, 2, 1, 3]]


def test_arithmetic_is_neither_contracted_nor_reordered(answers):
    x = 1 + 2**-12  # its square needs one more bit than float32 has
    found = answers(lambda a, b, c: [a * a - b, (a + c) - c, (c * c) * 0], [x], [1 + 2**-11], [1e30])
    assert found[:2] == [[0], [0]] and math.isnan(found[2][0])


def test_float32_products_keep_all_their_bits(answers):
    x = make_tensor((64, 64))
    assert answers(lambda a, b: [a @ b], x, ad.eye(64)) == [x.tolist()]


def test_empty_and_0d_tensors_work(answers):
    found = answers(lambda x, y: [x.sum(0), x.mT @ x, x + y, y.sum(0)], ad.zeros(0, 2), 3.0)
    assert found == [[0, 0], [[0, 0], [0, 0]], [], 3]


@pytest.mark.parametrize("bad", [3, -4, 2**40])
def test_an_index_out_of_range_is_an_error_and_the_device_goes_on(answers, bad):
    with pytest.raises(IndexError):
        answers(lambda x, index: [x[index]], [1.0, 2.0, 3.0], [0, bad])
    assert answers(lambda x, index: [x[index]], [1.0, 2.0, 3.0], [0, -1]) == [[1, 3]]


def test_a_plan_that_meets_a_bad_index_writes_no_state(device):
    state, table = ad.tensor([0.0, 0.0], device=device), ad.tensor([1.0, 2.0], device=device)

    @ad.compile
    def step(index):
        state.add_(1)
        return table[index]

    step(ad.tensor([0], device=device))
    with pytest.raises(IndexError):
        step(ad.tensor([5], device=device)).tolist()
    assert state.tolist() == [1, 1]
    assert (step(ad.tensor([1], device=device)).tolist(), state.tolist()) == ([2], [2, 2])


def test_a_seed_gives_numpys_philox(answers):
    ad.manual_seed(7)
    words = np.random.Philox(key=7).random_raw(5).view(np.uint32)
    assert answers(lambda x: [ad.rand_like(x)], [0.0] * 10) == [(words % 2**24 / 2**24).tolist()]


def test_every_run_gives_the_same_bits(device):
    def function(x, index):
        return x.sum(), x[:7].scatter_add(0, index, x)

    x, index = make_tensor((5000,), device=device), make_tensor((5000,), ad.int64, low=0, high=7, device=device)
    for form in (function, ad.compile(function)):
        assert len({str([y.tolist() for y in form(x, index)]) for _ in range(5)}) == 1


@seeded(20)
@given(shapes(), st.sampled_from(dtypes.ALL[1:]), st.integers(0, 99))
def test_a_move_there_and_back_keeps_every_bit(device, other_device, shape, dtype, seed):
    """Random bytes include NaNs with payloads, and the zeroed ones make denormals."""
    random, size = np.random.default_rng(seed), math.prod(shape) * dtype.itemsize
    data = (random.integers(0, 256, size) * (random.random(size) < 0.7)).astype(np.uint8)
    x = ad.tensor(data.view(dtype.numpy).reshape(shape))
    if dtype in backend_for(device).missing_dtypes | backend_for(other_device).missing_dtypes:
        with pytest.raises(ad.UnsupportedError, match=dtype.name):
            x.to(device).to(other_device)
    else:
        assert x.to(device).to(other_device).cpu().numpy().tobytes() == data.tobytes()


@pytest.mark.parametrize("dtype", [ad.float32, ad.float16, ad.bfloat16], ids=str)
def test_a_strided_copy_keeps_denormals_and_payloads(device, dtype):
    bits = np.array([[1, -1], [-3, 2]], f"i{dtype.itemsize}")
    x = ad.tensor(bits.view(dtype.numpy), device=device)
    assert x.mT.contiguous().cpu().numpy().tobytes() == bits.T.tobytes()


@pytest.mark.eager
@pytest.mark.parametrize("dtype", [ad.float32, ad.float64], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_whole_powers_of_two_are_exact(dtype, compiled, gpu):
    facts = np.finfo(dtype.numpy)
    exponents = np.arange(facts.minexp - facts.nmant - 2, facts.maxexp + 2)
    with np.errstate(over="ignore"):
        expected = np.ldexp(dtype.numpy.type(1), exponents)
    exp2 = ad.compile(ad.exp2) if compiled else ad.exp2
    np.testing.assert_array_equal(exp2(ad.tensor(exponents, dtype, gpu)).cpu().numpy(), expected)
    others = ad.tensor([0.5, -1e30, 1e30, -np.inf, np.inf, np.nan], dtype, gpu)
    np.testing.assert_allclose(exp2(others).cpu().numpy(), [2**0.5, 0, np.inf, 0, np.inf, np.nan], 4 * facts.eps)
