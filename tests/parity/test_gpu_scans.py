"""On a GPU, long scans run in short blocks, and find non-zeros and distinct values without the host."""

import math

import pytest

import autodiff as ad
from autodiff.functions.indexing import reading
from autodiff.testing import assert_close

CASES = {
    "nonzero": lambda x: [x.nonzero(), *x.mT.nonzero(as_tuple=True), x[x > 0]],
    "unique": lambda x: x.unique(return_inverse=True, return_counts=True),
    "unique_consecutive": lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
}


@pytest.mark.parametrize("length", [129, 4200])
def test_scans_in_blocks(gpu, length):
    def scans(x):
        return [x.cumsum(1), *x.cummax(1)]

    x = ad.randint(-99, 99, (3, length)).float()
    assert_close([y.cpu() for y in ad.compile(scans)(x.to(gpu))], scans(x), rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_they_agree_with_the_host(gpu, case, monkeypatch):
    monkeypatch.setattr(reading, "MANY", 4)
    x = ad.randint(-3, 4, (2, 5, 7)).float()
    x[0, 1, 2:4], x[1, 2, 0] = math.nan, -0.0
    given = x.to(gpu)
    with monkeypatch.context() as patch:
        patch.setattr("dispatch.execute.from_host", None)
        found = CASES[case](given)
    assert_close([y.cpu() for y in found], list(CASES[case](x)), rtol=0, atol=0, equal_nan=True)
