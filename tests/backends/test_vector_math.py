"""The math functions that plans on a CPU have of their own, over the whole range of float32."""

import numpy as np
import pytest

import autodiff as ad

NAMES = {"sin": np.sin, "cos": np.cos, "expm1": np.expm1, "log1p": np.log1p, "atan": np.arctan, "atan2": np.arctan2}


def arguments():
    """Every exponent, and the floats nearest to multiples of pi / 2, of which 7.729179e28 is the nearest of all."""
    spread = np.arange(0, 2**32, 40_009, dtype=np.int64).astype(np.uint32).view(np.float32)
    special = [0.0, -0.0, np.inf, -np.inf, 1.0, -1.0, 7.729179e28, *(np.arange(1, 20_000) * np.pi / 2)]
    x = np.concatenate([spread[~(np.abs(spread) < 2e-38)], np.array(special, np.float32)])
    return x, np.random.default_rng(0).permutation(x)


@pytest.mark.parametrize("name", NAMES)
@np.errstate(all="ignore")
def test_within_three_last_places(name):
    operands = arguments()[: 1 + (name == "atan2")]
    actual = ad.compile(getattr(ad, name))(*map(ad.tensor, operands)).numpy()
    exact = NAMES[name](*(x.astype(np.float64) for x in operands))
    rounded, is_number = exact.astype(np.float32), np.isfinite(exact.astype(np.float32))
    allowed = np.maximum(3 * np.spacing(np.abs(rounded)), 1.2e-38)  # plans flush denormals
    assert (np.abs(actual - exact) <= allowed)[is_number].all()
    np.testing.assert_array_equal(actual[~is_number], rounded[~is_number])
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(rounded[is_number]))
