"""Long rows take other algorithms than the short ones in the parity table, and must give the same answers."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.testing import assert_close

ODD = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 1.0]


def rows(kind, dtype, length=3001):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((3, length)) * 1e6 if kind == "distinct" else rng.integers(-3, 3, (3, length))
    if kind == "odd" and np.dtype(dtype).kind == "f":
        values = rng.choice(ODD, (3, length))
        values[1], values[2, : length - 3] = np.nan, np.nan
        values[1, [700, length - 1]] = np.inf
    elif kind == "odd":
        values = rng.choice(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype), (3, length), p=[0.999, 0.001])
        values[1] = ~values[1]
    return values.astype(dtype)


def stable_order(values, descending):
    if descending:
        return values.shape[1] - 1 - np.argsort(values[:, ::-1], kind="stable")[:, ::-1]
    return np.argsort(values, kind="stable")


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("kind", ["distinct", "ties", "odd"])
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_and_selecting(kind, dtype, descending):
    values = rows(kind, dtype)
    x, order = ad.tensor(values), stable_order(values, descending)
    np.testing.assert_array_equal(x.T.argsort(0, descending).T, order)
    for count in (1, 5, 80):
        np.testing.assert_array_equal(x.T.topk(count, 0, descending).indices.T, order[:, :count])


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_sorting_keys_that_differ_only_in_their_last_bits(dtype):
    rng = np.random.default_rng(0)
    bits = rng.choice([2**62, 2**61, 5 - 2**62], (3, 700)) + rng.integers(0, 300, (3, 700)) * [[1], [10**9], [7]]
    np.testing.assert_array_equal(ad.tensor(bits.view(dtype)).argsort(), stable_order(bits.view(dtype), False))


@pytest.mark.parametrize("compiled", [False, True])
def test_selecting_on_each_device(device, compiled):
    def both_ends(x):
        return x.topk(4).indices, x.kthvalue(3).indices

    values = rows("ties", np.float32, 500)
    top, third = (ad.compile(both_ends) if compiled else both_ends)(ad.tensor(values, device=device))
    np.testing.assert_array_equal(top.cpu(), stable_order(values, True)[:, :4])
    np.testing.assert_array_equal(third.cpu(), stable_order(values, False)[:, 2])


def test_scans(device):
    values = np.random.default_rng(0).uniform(0.99, 1.01, (20_001, 2)).astype(np.float32)
    x, wide = ad.tensor(values, device=device, requires_grad=True), values.astype(np.float64)
    np.testing.assert_array_equal(x.detach().cummax(0).values.cpu(), np.maximum.accumulate(values))
    np.testing.assert_allclose(x.detach().logcumsumexp(0).cpu(), np.logaddexp.accumulate(wide), rtol=1e-5)
    products = np.multiply.accumulate(wide)
    (gradient,) = ad.autograd.grad((found := x.cumprod(0)).sum(), x)
    assert_close(found.cpu(), ad.tensor(products, ad.float32))
    np.testing.assert_allclose(gradient.cpu(), products[::-1].cumsum(0)[::-1] / wide, rtol=1e-5)


@pytest.mark.parametrize(("kind", "dtype"), [("odd", np.float32), ("ties", np.float32), ("odd", np.int32)])
@pytest.mark.parametrize(("name", "combine"), [("cummax", np.maximum), ("cummin", np.minimum)])
def test_running_extremes_name_their_latest_position(name, combine, kind, dtype, device):
    values = np.roll(rows(kind, dtype), 3, 1)
    best = combine.accumulate(values, 1)
    latest = np.maximum.accumulate(((values == best) | (values != values)) * np.arange(values.shape[1]), 1)
    found = getattr(ad, name)(ad.tensor(values, device=device), 1)
    np.testing.assert_array_equal(found.values.cpu(), best)
    np.testing.assert_array_equal(found.indices.cpu(), latest, strict=True)


@pytest.mark.parametrize(("dtype", "limit"), [(np.int8, 127), (np.int32, 2**20), (np.int64, 2**23), (np.int64, 2**30)])
def test_integer_products_are_exact_and_wrap(dtype, limit):
    a, b = np.random.default_rng(0).integers(-limit, limit, (2, 40, 40)).astype(dtype)
    np.testing.assert_array_equal((ad.tensor(a) @ ad.tensor(b)).numpy(), a @ b, strict=True)


def test_large_eager_calls_agree_with_their_small_parts():
    """Above a few thousand elements the CPU has other ways to gather, scatter, clamp and convert."""
    ad.manual_seed(0)
    x, index = 100 * ad.randn(80, 90), ad.randint(90, (80, 70))
    odd = x.clone().index_fill_(1, ad.tensor([3]), ad.nan)
    for function, operands in [
        (lambda x, index: x.gather(1, index), (x, index)),
        (lambda x, index: x.scatter_add(1, index, x[:, :70]), (x, index)),
        (lambda x: x.relu().clamp_max(50), (odd,)),
        (lambda x: x.mT.relu().mT, (odd,)),
        (lambda x: x.to(ad.int8), (odd,)),
        (lambda x: x.to(ad.int32), (x,)),
    ]:
        parts = [function(*rows) for rows in zip(*(x.split(8) for x in operands))]
        ad.testing.assert_close(function(*operands), ad.cat(parts), rtol=0, atol=0, equal_nan=True)
