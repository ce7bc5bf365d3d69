"""Kernels unlike the examples, against the same arithmetic on tensors."""

import numpy as np
import pytest

import autodiff as ad
from autodiff import kernels as kl
from autodiff.testing import assert_close

ROWS, COLUMNS = 5, 77


def shifted(v, by):
    return ad.cat([ad.zeros_like(v[:, :by]), v[:, :-by]], 1)


# Each is a function of a row's values, their columns, the row and a loader; and then of whole tensors.
CASES = {
    "layer norm": (
        lambda v, j, i, at: (d := v - kl.sum(v) / COLUMNS) / kl.sqrt(kl.sum(d * d) / COLUMNS + 1e-5),
        lambda v, j, i: ad.nn.functional.layer_norm(v, [COLUMNS]),
    ),
    "stencil": (lambda v, j, i, at: v - at(j - 2, j >= 2, 0), lambda v, j, i: v - shifted(v, 2)),
    "reversal": (lambda v, j, i, at: at(COLUMNS - 1 - j), lambda v, j, i: v.flip(1)),
    "rotation": (lambda v, j, i, at: at((j - 3) % COLUMNS), lambda v, j, i: v.roll(3, 1)),
    "negative quotient": (lambda v, j, i, at: (j - 40) // 7 + (i - j) % 5, lambda v, j, i: (j - 40) // 7 + (i - j) % 5),
    "wide product": (
        lambda v, j, i, at: (j + i) * 2654435761 % 1009 + (j * 2**33 >> 35),
        lambda v, j, i: (j + i) * 2654435761 % 1009 + (j * 2**33 >> 35),
    ),
    "far comparison": (
        lambda v, j, i, at: (j - 2**32 <= i) * 1 + (j < i - 2) * 2 + (j * 2**31 < 5) * 4,
        lambda v, j, i: (j - 2**32 <= i) * 1 + (j < i - 2) * 2 + (j * 2**31 < 5) * 4,
    ),
    "narrowed index": (
        lambda v, j, i, at: (j * 2**27).to(ad.int32).to(ad.int64) // 2**27 + (j * 5).to(ad.int8),
        lambda v, j, i: (j * 2**27).int().long() // 2**27 + (j * 5).to(ad.int8),
    ),
    "NumPy scalars": (
        lambda v, j, i, at: np.float32(2) * v + (np.int64(9) < j) + at(j - 1, j > 0, np.float32(0)),
        lambda v, j, i: 2 * v + (j > 9) + shifted(v, 1),
    ),
    "causal": (lambda v, j, i, at: kl.where(j <= i, v, -1), lambda v, j, i: ad.where(j <= i, v, -1)),
    "scan of a scan": (lambda v, j, i, at: kl.cumsum(kl.cumsum(v)), lambda v, j, i: v.cumsum(1).cumsum(1)),
    "reduced scan": (
        lambda v, j, i, at: (s := kl.cumsum(v - kl.max(v))) / kl.min(s),
        lambda v, j, i: (s := (v - v.amax(1, True)).cumsum(1)) / s.amin(1, True),
    ),
    "counted mask": (
        lambda v, j, i, at: kl.cumsum(v > 0) + kl.sum(v < 0) + kl.max(v > 2),
        lambda v, j, i: (v > 0).cumsum(1) + (v < 0).sum(1, True) + (v > 2).any(1, True),
    ),
    "index from a scan": (
        lambda v, j, i, at: at(kl.cumsum(v > 0) % COLUMNS),
        lambda v, j, i: v.gather(1, (v > 0).cumsum(1) % COLUMNS),
    ),
    "index from a reduction": (
        lambda v, j, i, at: v - at(kl.min(kl.where(v == kl.max(v), j, COLUMNS))),
        lambda v, j, i: v - v.amax(1, True),
    ),
    "reduced scalar": (lambda v, j, i, at: v + kl.sum(at(0)), lambda v, j, i: v + COLUMNS * v[:, :1]),
    "own reduction of integers": (
        lambda v, j, i, at: kl.reduce((j + i) % 3, lambda a, b: a | b, 0) + j // (i - 1),
        lambda v, j, i: 3 + ad.where(i == 1, 0, j // ad.where(i == 1, 1, i - 1)),
    ),
}


def kernel_of(names):
    @ad.kernel(dtypes=[ad.float32], grid=ROWS, outputs=kl.Like((len(names), ROWS, COLUMNS)))
    def trial(x: kl.In, out: kl.Out):
        i, j = kl.program_id(), kl.arange(COLUMNS)

        def at(column, *masked):
            return kl.load(x, i * COLUMNS + column, *masked)

        for n, name in enumerate(names):
            kl.store(out, (n * ROWS + i) * COLUMNS + j, CASES[name][0](at(j), j, i, at))

    return trial


def check(names, device):
    x, j, i = ad.randn(ROWS, COLUMNS), ad.arange(COLUMNS), ad.arange(ROWS)[:, None]
    for name, got in zip(names, kernel_of(names)(x.to(device)).cpu()):
        assert_close(got, CASES[name][1](x, j, i).float().expand_as(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_checking_mode_agrees(name):
    with kl.checking():
        check([name], "cpu")


@pytest.mark.parametrize("scans", [False, True])
def test_each_device_agrees(device, scans):
    check([name for name in CASES if ("scan" in name or name == "counted mask") == scans], device)
