"""The branch-free math functions that CPU kernels use, against a wider type."""

import math

import numpy as np
import pytest

import autodiff as ad
from dispatch.registry import discover

pytestmark = pytest.mark.filterwarnings("error:A compiled function will run unfused")
UNARY = {
    **{
        name: getattr(np, name)
        for name in ("sin", "cos", "tan", "exp", "expm1", "log", "log1p", "sinh", "cosh", "tanh")
    },
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan")},
}
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 89.4, -709.7, 709.7]


def arguments(dtype=np.float32):
    """Every exponent, and the floats nearest to multiples of pi / 2, of which 7.729179e28 is the nearest of all."""
    bits = np.dtype(dtype).itemsize * 8
    spread = (np.arange(100_003, dtype=np.uint64) * np.uint64(2**bits // 100_003)).astype(f"u{bits // 8}").view(dtype)
    turns, rng = np.arange(1, 20_000) * np.pi / 2, np.random.default_rng(0)
    moderate = rng.normal(size=60_000) * np.repeat([0.5, 4, 40], 20_000)
    normal = spread[np.abs(spread) > 2 * np.finfo(dtype).tiny]
    x = np.concatenate([normal, np.array([*SPECIAL, 7.729179e28, *turns, *moderate], dtype)])
    return x, rng.permutation(x)


def pairs(dtype=np.float32):
    """Any two floats, two of moderate size, and every two special ones."""
    (a, b), (first, second) = arguments(dtype), np.array(np.meshgrid(SPECIAL, SPECIAL), dtype).reshape(2, -1)
    moderate = a[-60_000:]
    return np.concatenate([a, np.abs(moderate), moderate, first]), np.concatenate(
        [b, moderate[::-1], np.rint(moderate[::-1]), second]
    )


def assert_within(last_places, name, reference, operands, device):
    actual = ad.compile(getattr(ad, name))(*(ad.tensor(x, device=device) for x in operands)).cpu().numpy()
    with np.errstate(all="ignore"):
        exact = reference(*(x.astype(np.longdouble if x.itemsize == 8 else np.float64) for x in operands))
        rounded = exact.astype(actual.dtype)
        is_number = np.isfinite(rounded)
        allowed = np.maximum(
            last_places * np.spacing(np.abs(rounded)), np.finfo(actual.dtype).tiny
        )  # plans flush denormals
        assert (np.abs(actual - exact) <= allowed)[is_number].all()
    np.testing.assert_array_equal(actual[~is_number], rounded[~is_number])
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(rounded[is_number]))


@pytest.fixture
def cpu(device):
    """A GPU has its vendor's functions."""
    if discover(device.type)[device.index].gpu:
        pytest.skip("this device is no CPU")
    return device


@pytest.mark.parametrize("name", UNARY)
def test_a_float_is_within_three_last_places(name, cpu):
    assert_within(3, name, UNARY[name], arguments()[:1], cpu)


@pytest.mark.parametrize("name", [name for name in UNARY if name not in ("sin", "cos", "tan")])
def test_a_double_is_within_three_last_places(name, cpu):
    assert_within(3, name, UNARY[name], arguments(np.float64)[:1], cpu)


@pytest.mark.parametrize(("name", "last_places"), [("sin", 3), ("cos", 3), ("tan", 5)])
def test_trigonometry_of_doubles(name, last_places, cpu):
    nearest_to_a_quarter_turn = math.ldexp(6381956970095103, 797)
    assert_within(last_places, name, UNARY[name], [np.append(arguments(np.float64)[0], nearest_to_a_quarter_turn)], cpu)


def test_powers_of_doubles_are_within_a_last_place_and_exact_where_they_can_be():
    a, b = pairs(np.float64)
    near_one = np.linspace(0.6, 1.5, 20_000)
    to_the_limit = np.random.default_rng(0).uniform(-700, 700, len(near_one)) / np.log(near_one)
    assert_within(1, "pow", np.power, [np.append(a, near_one), np.append(b, to_the_limit)], "cpu")
    whole = [(n, k, n**k) for n in range(2, 300) for k in range(53) if n**k < 2**53]
    base, exponent, power = ad.tensor(whole + [(2, k, 2.0**k) for k in range(-1022, 1024)], dtype=ad.float64).T
    assert ad.equal(ad.compile(ad.pow)(base, exponent), power)


def test_the_remainder_of_doubles_is_exact():
    a, b = pairs(np.float64)
    divisors = np.linspace(0.1, 9, 1000)
    multiples = divisors * np.rint(np.geomspace(1, 2**55, 1000))
    assert_within(0, "fmod", np.fmod, [np.append(a, multiples), np.append(b, divisors)], "cpu")


def test_the_angle_and_the_error_function_of_doubles(cpu):
    assert_within(3, "atan2", np.arctan2, arguments(np.float64), cpu)
    assert_within(3, "erf", lambda x: np.vectorize(math.erf)(x.astype(np.float64)), arguments(np.float64)[:1], cpu)


@pytest.mark.parametrize(
    ("name", "reference", "last_places"), [("atan2", np.arctan2, 3), ("pow", np.power, 0.501), ("fmod", np.fmod, 0)]
)
def test_two_floats(name, reference, last_places, cpu):
    assert_within(last_places, name, reference, pairs(), cpu)
