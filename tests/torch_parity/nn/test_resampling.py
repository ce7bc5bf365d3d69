"""Antialiased and 8-bit resizing, and sampling on grids, against PyTorch's."""

import numpy as np
import pytest
import torch

import autodiff as ad
from tests.torch_parity.nn.comparison import RNG, assert_same, compare_functions, grid, normal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZES = [{"size": size} for size in ((4, 5), (1, 30), (13, 9), (29, 2), (13, 17))]
SIZES += [{"scale_factor": factor} for factor in (0.43, (1.7, 0.3))]
NEARLY_ONE = {"scale_factor": (1.01, 0.5)}  # which leaves the height as it is
FILTERS = grid(mode=["bilinear", "bicubic"], align_corners=[False, True], antialias=[True, False])
FILTERS.append({"mode": "lanczos", "antialias": True})


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_resized_floats_and_their_gradients(options):
    for size in SIZES:
        compare_functions(
            lambda nn, x, size=size: nn.functional.interpolate(x, **size, **options), normal(2, 2, 13, 17)
        )


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_a_factor_too_near_one_to_change_a_size(options):
    # With antialias, PyTorch's gradient is not that of its own result here, so differences are the reference.
    image = normal(1, 1, 5, 6)
    assert_same(*([T.nn.functional.interpolate(T.tensor(image), **NEARLY_ONE, **options)] for T in (ad, torch)))
    x = ad.tensor(image, requires_grad=True)
    assert ad.autograd.gradcheck(lambda x: ad.nn.functional.interpolate(x, **NEARLY_ONE, **options), (x,))


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_resized_bytes_are_exact(options):
    image = RNG.integers(0, 256, (2, 3, 13, 17), np.uint8)
    for size in (*SIZES, NEARLY_ONE):
        ours, theirs = (T.nn.functional.interpolate(T.tensor(image), **size, **options).numpy() for T in (ad, torch))
        np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=str(size))


@pytest.mark.parametrize(
    "options",
    grid(
        mode=["bilinear", "nearest", "bicubic"],
        padding_mode=["zeros", "border", "reflection"],
        align_corners=[False, True],
    ),
    ids=str,
)
def test_grid_sample(options):
    def sample(nn, x, places):
        return nn.functional.grid_sample(x, places, **options)

    compare_functions(sample, normal(2, 3, 4, 5), normal(2, 6, 3, 2) * 2)
    compare_functions(sample, normal(1, 2, 1, 2), normal(1, 3, 3, 2))
    compare_functions(sample, normal(1, 1, 5, 5), np.array([[[[-1.0, 1], [0, 0.5], [1, -1]]]]))
    compare_functions(sample, normal(0, 2, 3, 3), normal(0, 3, 3, 2))
    if options["mode"] != "bicubic":
        compare_functions(sample, normal(2, 2, 3, 4, 5), normal(2, 2, 4, 3, 3) * 2)


@pytest.mark.parametrize("align_corners", [None, True])
@pytest.mark.parametrize("size", [(2, 3, 4, 5), (1, 1, 1, 2), (2, 1, 3, 4, 2)])
def test_affine_grid(size, align_corners):
    theta = normal(size[0], len(size) - 2, len(size) - 1)
    compare_functions(lambda nn, theta: nn.functional.affine_grid(theta, size, align_corners), theta)
