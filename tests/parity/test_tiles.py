"""The matmul template's tiles, and vector loads. Small whole numbers give one sum in every order and precision."""

import itertools
import math
from unittest import mock

import pytest

import autodiff as ad
from backends.codegen.grid import tiling
from backends.codegen.grid.tiling import Arithmetic
from dispatch.registry import backend_for
from tests.profiles import thorough

pytestmark = pytest.mark.filterwarnings("error:.*will run unfused")

DTYPES = {Arithmetic.HALF: (ad.bfloat16, ad.float16)}


def whole_numbers(*shape, dtype=ad.float32):
    return ad.randint(-3, 4, shape).to(dtype)


def tiles_of(arithmetic, device, widths=(1, 1)):
    problem = tiling.Problem((1, 512, 512, 512), 4, arithmetic, widths)
    return [x for x in tiling.candidates(problem, backend_for(device).machine) if x.arithmetic is arithmetic]


def multiplied(tile, function, *operands):
    with mock.patch.object(tiling, "choose_tile", return_value=tile) as chooser:
        result = ad.compile(lambda *operands: function(*operands))(*operands)
    assert chooser.called
    return result.cpu()


def check_tiles(arithmetic, device, share):
    """Sizes take turns at being odd, even and multiples of a vector."""
    layouts = list(itertools.product([lambda x: x, lambda x: x.mT.contiguous().mT], repeat=2))
    sizes = [(152, 296, 136), (150, 290, 134), (149, 291, 135)]
    cases = itertools.cycle(itertools.product(DTYPES.get(arithmetic, [ad.float32]), layouts, sizes))
    tiles = list(zip(tiles_of(arithmetic, device, (4, 4)), cases))
    tiles = tiles[share::4] if thorough(device) else tiles[share * 5 :: len(tiles) // 2 + 1]
    assert tiles
    for tile, (dtype, (first, second), (m, k, n)) in tiles:

        def multiply(a, b, by_row=first is second):
            return a @ b + 1 if by_row else (a @ b).mT.contiguous()

        def laid_out(a, b, first=first, second=second):
            return multiply(first(a), second(b))

        a, b = whole_numbers(2, m, k, dtype=dtype), whole_numbers(2, k, n, dtype=dtype)
        assert ad.equal(multiplied(tile, laid_out, a.to(device), b.to(device)), multiply(a, b)), tile


@pytest.mark.parametrize("share", range(4))
def test_tiles_for_threads(gpu, share):
    check_tiles(Arithmetic.FMA, gpu, share)


@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("arithmetic", [Arithmetic.TF32, Arithmetic.SPLIT, Arithmetic.HALF], ids=lambda x: x.value)
def test_tiles_for_tensor_cores(nvidia, arithmetic, share):
    check_tiles(arithmetic, nvidia, share)


@pytest.mark.parametrize("dtype", [ad.float32, ad.bfloat16], ids=str)
def test_operands_may_start_anywhere(gpu, dtype):
    size = 8 + 2048 * backend_for(gpu).target().units
    function = ad.compile(lambda a, b, long: (a @ b, long.mul_(2) + 1))
    flat = whole_numbers(size + 8, dtype=dtype)
    for start in (0, 1, 2, 4):
        on_each = []
        for x in (flat.clone(), flat.to(gpu)):
            long = x[start : start + size]
            a, b = (long[n : n + 3200].clone() if start == 4 else x.clone()[start + n :][:3200] for n in (0, 8))
            on_each.append([*(function(a.view(40, 80), b.view(80, 40), long)), x])
        assert all(ad.equal(expected, found.cpu()) for expected, found in zip(*on_each))


SPLIT, PLAIN = tiling.Tile(64, 64, 32, 4, 4, Arithmetic.SPLIT), tiling.Tile(64, 64, 32, 4, 4)


@pytest.mark.parametrize("depth", [128, 1000])
@pytest.mark.parametrize("draw", [ad.randn, ad.rand], ids=["signed", "positive"])
def test_split_operands_are_as_accurate_as_fmas(nvidia, depth, draw):
    a, b = draw(64, depth), draw(depth, 64)
    exact = a.double() @ b.double()
    split, plain = ((multiplied(x, ad.matmul, a.to(nvidia), b.to(nvidia)) - exact).norm() for x in (SPLIT, PLAIN))
    assert split <= plain


def test_split_operands_select_and_count_exactly(nvidia):
    x, counts = ad.randn(64, 128), ad.zeros(64, 128)
    counts[:, 5] = ad.arange(4095, 4031, -1)
    for a, b in ((x, ad.eye(128).flip(0)), (counts, counts.T)):
        assert ad.equal(multiplied(SPLIT, ad.matmul, a.to(nvidia), b.to(nvidia)), a @ b)


def test_split_operands_give_the_same_infinities_and_nan(nvidia):
    a, b = whole_numbers(64, 128), whole_numbers(128, 64)
    a[1, 2], a[3, 4], a[3, 5], a[6, 7], b[8, 9] = math.inf, math.inf, -math.inf, math.nan, -math.inf
    a[10], a[10, 11] = 0, ad.finfo(ad.float32).max
    found = multiplied(SPLIT, ad.matmul, a.to(nvidia), b.to(nvidia))
    ad.testing.assert_close(found, a @ b, rtol=0, atol=0, equal_nan=True)
