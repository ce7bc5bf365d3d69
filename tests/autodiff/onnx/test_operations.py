"""Each operation in the parity table is exported rightly, or is among the few that are refused."""

import re
from random import Random

import numpy as np
import pytest

import autodiff as ad
from autodiff.export.onnx.checking import Runtime
from autodiff.nn import functional as F
from autodiff.testing import make_tensor
from autodiff.testing.table import ROWS
from dispatch.devices import CPU
from dispatch.primitives.base import TABLE
from tests.autodiff.onnx.running import assert_agrees, exported, run


def assert_exported_rightly(example):
    def call(*tensors):
        return [x for x in example.run(tensors, CPU) if isinstance(x, ad.Tensor)]

    if not (expected := call(*map(ad.clone, example.tensors))):
        return
    proto = exported(call, tuple(example.tensors))
    found = Runtime(proto).run(example.tensors)
    for theirs, ours in zip(found, expected, strict=True):
        is_narrow = {example.dtype, ours.dtype} & {ad.float16, ad.bfloat16}
        tolerance = 0 if not ours.dtype.is_floating_point else 3e-2 if is_narrow else 1e-4
        assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype.numpy), example
        np.testing.assert_allclose(
            theirs.astype(float), ours.detach().double(), tolerance, tolerance, err_msg=repr(example)
        )


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.compiles and not row.random])
def test_a_row(name):
    """ONNX shifts only unsigned integers, and has none of the routines, such as LAPACK's, that backends leave out."""
    row, source = ROWS[name], Random(name)
    for dtype in (row.dtypes[0], None, None):
        try:
            assert_exported_rightly(row.draw(source, dtype, "smooth"))
        except ad.UnsupportedError as error:
            needed = re.search(r"needs (\w+), has no ONNX form$", str(error))
            assert needed and (needed[1].startswith("shift") or needed[1] not in TABLE), error


def written_through_views(x):
    y = x * 2
    row, column = y[0], y.detach().T[1]
    y[1:, ::2] += 1
    column.mul_(row[:1])
    y.diagonal().neg_()
    x.relu_()
    return y, row, column, x


def with_any_strides(x):
    return (x + 1).as_strided((2, 3), (1, 2), 1), x.unfold(1, 2, 1).flip(0)


@pytest.mark.parametrize("function", [written_through_views, with_any_strides])
def test_views(function):
    assert_agrees(exported(function, make_tensor((3, 4))), function, make_tensor((3, 4), seed=1))


def test_nan_sorts_last():
    x = ad.tensor([2.0, float("nan"), float("inf"), -1.0, 2.0])
    assert run(exported(ad.argsort, x), x)[0].tolist() == [3, 0, 4, 2, 1]


def test_random_draws_are_the_runtimes():
    def draws(x):
        return ad.rand_like(x), 1 + 2 * ad.randn_like(x), F.dropout(x + 1, 0.25)

    proto = exported(draws, ad.zeros(2), dynamic_axes={"x": [0]})
    uniform, normal, dropped = run(proto, ad.zeros(100_000))
    assert [uniform.mean(), normal.mean(), normal.std(), dropped.mean(), (dropped == 0).mean()] == pytest.approx(
        [0.5, 1, 2, 1, 0.25], abs=0.04
    )
