"""Convolutions on halo tiles, beside the CPU. Small whole numbers give one sum in every order and precision."""

import math
import random
from functools import partial
from unittest import mock

import pytest

import autodiff as ad
import autodiff.nn.functional as F
from backends.codegen.grid import tiling
from backends.codegen.grid.tiling import Arithmetic
from tests.parity.test_tiles import whole_numbers
from tests.profiles import thorough

pytestmark = pytest.mark.filterwarnings("error:.*will run unfused")

# The image's shape, the weight's, and the options.
CONVOLUTIONS = {
    "same": ((3, 16, 9, 11), (32, 16, 3, 3), {"padding": 1}),
    "valid": ((2, 48, 12, 7), (19, 48, 3, 3), {}),
    "strided": ((3, 32, 13, 14), (16, 32, 3, 3), {"stride": 2, "padding": 1}),
    "padded beyond its kernel": ((5, 32, 4, 5), (16, 32, 2, 2), {"padding": 3}),
    "cropped in backward": ((2, 32, 7, 7), (32, 32, 3, 3), {"padding": 3}),
    "dilated": ((3, 48, 101), (48, 48, 5), {"dilation": 4, "padding": 8}),
    "grouped": ((2, 32, 10, 9), (32, 16, 3, 3), {"groups": 2, "padding": 1}),
    "volume": ((2, 16, 5, 4, 6), (16, 16, 2, 2, 3), {"padding": 1}),
}


def with_input_gradient(convolve):
    def function(x, weight):
        result = convolve(x := x.detach().requires_grad_(), weight)
        return result.detach(), *ad.autograd.grad(result, x, result.detach().nan_to_num().clamp(-2, 2))

    return function


def check(case, arithmetic, device, seed):
    image, kernel, options = CONVOLUTIONS[case]
    function = with_input_gradient(partial(getattr(F, f"conv{len(image) - 2}d"), **options))
    dtype, draw, chosen = ad.bfloat16 if arithmetic is Arithmetic.HALF else ad.float32, random.Random(seed), []
    x, weight = whole_numbers(*image, dtype=dtype), whole_numbers(*kernel, dtype=dtype)
    x[1, 3].view(-1)[0] = math.nan  # which is in the halo of pixels that must not see it

    def choose(problem, fixed, machine):
        tiles = tiling.candidates(problem._replace(arithmetic=arithmetic), machine)
        halos = [tile for tile in tiles if tile.halo and tile.arithmetic is arithmetic]
        chosen.append(draw.choice(halos or tiling.candidates(problem, machine)))
        return chosen[-1]

    expected, moved = function(x, weight), (x.to(device), weight.to(device))
    with mock.patch.object(tiling, "choose_tile", choose):
        found = ad.compile(function)(*moved)
    assert any(tile.halo for tile in chosen)
    for ours, theirs in zip(found, expected, strict=True):
        ad.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=0, equal_nan=True, msg=lambda x: f"{x}\n{chosen}")


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_by_threads(gpu, case):
    for seed in range(3 if thorough(gpu) else 1):
        check(case, Arithmetic.FMA, gpu, f"{case} {seed}")


@pytest.mark.parametrize("arithmetic", [Arithmetic.TF32, Arithmetic.SPLIT, Arithmetic.HALF], ids=lambda x: x.value)
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_by_tensor_cores(nvidia, case, arithmetic):
    for seed in range(3 if thorough(nvidia) else 1):
        check(case, arithmetic, nvidia, f"{case} {seed}")
