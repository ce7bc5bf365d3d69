"""Values against NumPy and `math`."""

import math

import numpy as np
import pytest

import autodiff as ad
from tests.autodiff.functions import samples

AGAINST_NUMPY = {
    "x.clamp(-0.5, 0.5)": "np.clip(x, -0.5, 0.5)",
    "T.logaddexp(x * 900, y)": "np.logaddexp(x * 900, y)",
    "T.hypot(x * 1e200, y)": "np.hypot(x * 1e200, y)",
    "n.div(-2, rounding_mode='trunc')": "np.trunc(n / -2)",
    "z.var((0, 2), keepdim=True)": "z.var((0, 2), ddof=1, keepdims=True)",
    "z.norm(3, 1)": "np.linalg.norm(z, 3, 1)",
    "z.logcumsumexp(2)": "np.logaddexp.accumulate(z, 2)",
    "odd.cummax(1).values": "np.maximum.accumulate(odd, 1)",
    "ties.argsort(descending=True)": "np.argsort(-ties, kind='stable')",
    "odd.sort(descending=True).values": "np.sort(odd)[:, ::-1]",
    "z.topk(2, largest=False).indices": "np.argsort(z)[..., :2]",
    "z.median(1).values": "np.median(z, 1)",
    "z.quantile(0.3, 2)": "np.quantile(z, 0.3, 2)",
    "T.searchsorted(v.sort()[0], x)": "np.searchsorted(np.sort(v), x)",
    "T.isin(n, i)": "np.isin(n, i)",
    "x.corrcoef()": "np.corrcoef(x)",
    "z.roll((1, -1), (0, 2))": "np.roll(z, (1, -1), (0, 2))",
    "x.rot90(3)": "np.rot90(x, 3)",
    "x.repeat(2, 1, 2)": "np.tile(x, (2, 1, 2))",
    "x.repeat_interleave(i, 0)": "np.repeat(x, i, 0)",
    "z.movedim((0, 1), (2, 0))": "np.moveaxis(z, (0, 1), (2, 0))",
    "z.triu(1)": "np.triu(z, 1)",
    "v.diag(-2)": "np.diag(v, -2)",
    "T.meshgrid(v, x[:, 0], indexing='xy')[1]": "np.meshgrid(v, x[:, 0])[1]",
    "n.unique(return_counts=True)[1]": "np.unique(n, return_counts=True)[1]",
    "i.bincount(v[:3], 5)": "np.bincount(i, v[:3], 5)",
    "x.kron(sq)": "np.kron(x, sq)",
    "sq.cross(sq.T, 1)": "np.cross(sq, sq.T)",
    "T.cdist(x, y)": "np.linalg.norm(x[:, None] - y, axis=2)",
    **{
        text: text.replace("T.", "np.")
        for text in [
            "T.asinh(x * 1e12)", "T.acosh(1 + p)", "T.atanh(p)", "T.sinc(x)", "T.copysign(x, odd)", "T.tensordot(z, x)",
            "T.einsum('...ij,kj,kk->i...', z, x, sq)", "T.linalg.norm(x, inf)", "z[[0, 1, 0], :, i]", "z[:, m]",
            "x[-i[:, None], -j]", "z[..., None, 1::2]", "c = x + 0; c[m] = y[m]; c", "c = z + 0; c[:, i, i] = v[:3]; c",
        ]
    },
}  # fmt: skip


@pytest.mark.parametrize("expression", AGAINST_NUMPY)
def test_against_numpy(expression):
    got = samples.evaluate(ad, expression, samples.inputs(ad, expression, ad.float64))
    want = samples.evaluate(None, AGAINST_NUMPY[expression], samples.ARRAYS)
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(("dtype", "rtol"), [(ad.float32, 5e-6), (ad.float64, 1e-13)])
@pytest.mark.parametrize(("name", "low", "high"), [("erfc", -4, 8), ("lgamma", 1e-3, 40)])
def test_higher_functions_are_relatively_accurate(name, low, high, dtype, rtol):
    x = ad.linspace(low, high, 301, dtype=dtype)
    own_error = 1e-15 if name == "lgamma" else 0  # Python's lgamma is only absolutely accurate near its zeros
    np.testing.assert_allclose(getattr(ad, name)(x), [getattr(math, name)(v) for v in x.tolist()], rtol, own_error)


def test_inverses_undo_their_functions_in_the_tails():
    x = ad.linspace(-30, 3, 100, dtype=ad.float64)
    np.testing.assert_allclose(ad.special.ndtri(ad.special.ndtr(x)), x, atol=1e-12)
    np.testing.assert_allclose((x / 10).erf().erfinv(), x / 10, atol=1e-11)


def test_digamma_and_its_derivative_at_known_points():
    x = ad.tensor([1, 0.5, -0.5], dtype=ad.float64, requires_grad=True)
    at_half = -np.euler_gamma - 2 * math.log(2)
    np.testing.assert_allclose(x.digamma().detach(), [-np.euler_gamma, at_half, at_half + 2], rtol=1e-13)
    (slope,) = ad.autograd.grad(x.digamma().sum(), x)
    np.testing.assert_allclose(slope, [math.pi**2 / 6, math.pi**2 / 2, math.pi**2 / 2 + 4], rtol=1e-14)


def test_logarithms_are_exact_at_powers_of_their_base():
    assert ad.tensor([2.0**k for k in range(-100, 100)]).log2().tolist() == list(range(-100, 100))
    assert ad.tensor([10**k for k in range(11)]).log10().tolist() == list(range(11))


def test_narrow_scatter_add_does_not_stall():
    ones, first = ad.ones(3000, dtype=ad.float16), ad.zeros(3000, dtype=ad.int64)
    assert ad.zeros(1, dtype=ad.float16).scatter_add(0, first, ones).item() == 3000


def test_long_cumsum_goes_by_blocks():
    values = np.arange(2 * 3001).reshape(3001, 2)
    np.testing.assert_array_equal(ad.tensor(values).cumsum(0), values.cumsum(0))


@pytest.mark.parametrize("divisor", [256, ad.tensor(256)], ids=["number", "tensor"])
def test_a_divisor_that_wraps_to_zero_is_zero(divisor):
    with pytest.raises(ZeroDivisionError):
        ad.tensor([200], dtype=ad.uint8) % divisor


def test_alpha_scales_a_0d_operand_in_the_results_dtype():
    assert ad.ones(1).add(ad.tensor(200, dtype=ad.uint8), alpha=2).tolist() == [401]
    assert ad.zeros(1, dtype=ad.float64).add(ad.tensor(1.0), alpha=0.1).tolist() == [0.1]


def test_einsum_rounds_a_16_bit_result_once():
    a, b, c = (ad.tensor(x, dtype=ad.float16) for x in ([[1, 1]], [[2048, 2048], [1, 0]], [[1], [-1]]))
    assert ad.einsum("ab,bc,cd->ad", a, b, c).tolist() == [[1]]


def test_a_long_cumprod_does_not_drift():
    factors = np.full(1 << 20, 1 + 3e-6, np.float32)
    np.testing.assert_allclose(ad.tensor(factors).cumprod(0), np.cumprod(factors.astype(float)), rtol=1e-6)
