import random

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings

import autodiff as ad
from autodiff.testing import devices, dtypes, shapes, tensors
from autodiff.testing.samples import on_host
from tests.parity.effort import seeded

WANTED = {
    "0-d": lambda x: x.ndim == 0,
    "empty": lambda x: x.numel() == 0,
    "one past a work-group": lambda x: 257 in x.shape,
    "strided": lambda x: not x.is_contiguous(),
    "offset": lambda x: x.storage_offset() > 0,
    "expanded": lambda x: x.layout.overlaps,
    "nan": lambda x: np.isnan(on_host(x)).any(),
    "infinite": lambda x: np.isinf(on_host(x)).any(),
    "negative zero": lambda x: (np.signbit(on_host(x)) & (on_host(x) == 0)).any(),
}


def found(strategy, condition):
    return find(
        strategy, condition, settings=settings(seeded(2000, 2000), phases=[Phase.generate]), random=random.Random(0)
    )


@pytest.mark.parametrize("kind", WANTED)
def test_tensors_include_the_awkward_ones(kind):
    assert WANTED[kind](found(tensors(), WANTED[kind]))


def test_integers_include_the_extremes():
    assert found(tensors((99,), ad.int64), lambda x: x.min().item() == -(2**63)).dtype is ad.int64


@seeded(30)
@given(tensors(shapes(1, 2, min_side=8), dtypes(floating=True), special=False, requires_grad=True))
def test_tensors_keep_to_their_arguments(x):
    assert x.ndim in (1, 2) and min(x.shape) >= 8
    assert x.requires_grad and x.is_leaf and x.isfinite().all()


@seeded(5)
@given(tensors((2, 3), device=devices()))
def test_tensors_can_be_on_any_device(x):
    assert x.device in ad.devices() and x.shape == (2, 3)
