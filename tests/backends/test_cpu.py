"""Generated C: its math functions, its compilers, its threads and its accesses to memory."""

import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import autodiff as ad
from autodiff.testing import assert_close
from backends.cpu import toolchain
from dispatch import settings
from tests.backends.steps import STEPS, arguments

EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}


@pytest.mark.parametrize("name", EXACT)
@np.errstate(all="ignore")
def test_math_functions_are_within_three_units_everywhere(name):
    spread = np.arange(0, 2**32, 40_009, dtype=np.uint64).astype(np.uint32).view(np.float32)
    edges = [np.inf, -np.inf, np.nan, 0.0, -0.0, 1e-45, 88.72283, 88.72284, -87.3365, 0.625, 1, 4, 10]
    x = np.concatenate([spread, np.linspace(-11, 11, 50_001), edges], dtype=np.float32)
    got, want = ad.compile(getattr(ad, name))(ad.tensor(x)).numpy(), EXACT[name](x.astype(np.float64))
    finite = np.isfinite(want.astype(np.float32))
    np.testing.assert_array_equal(got[~finite], want[~finite].astype(np.float32))
    tiny = np.finfo(np.float32).tiny  # a denormal result may be flushed
    allowed = np.where(abs(want) < tiny, tiny, 3 * np.spacing(abs(want).astype(np.float32)))
    assert (abs(got - want) <= allowed)[finite].all()


@pytest.mark.parametrize(("shape", "dim"), [((65536,), 0), ((2, 200_000), 1), ((32768, 3), 0), ((2000, 40), 0)])
def test_a_long_sum_of_equal_terms_does_not_drift(shape, dim):
    total = ad.compile(lambda x: x.sum(dim))(ad.full(shape, 0.1))
    assert_close(total.double(), ad.full(total.shape, float(np.float32(0.1)) * shape[dim]).double(), rtol=1e-6, atol=0)


def test_a_loop_of_math_functions_is_vectorised():
    found = toolchain.find(None)
    (kernel,) = ad.compile(lambda x: x.exp().log().tanh().erf()).plan(ad.ones(512)).kernels
    report = "-Rpass=loop-vectorize" if "__clang__" in found.macros else "-fopt-info-vec-optimized"
    command = [
        *found.command,
        *(flag for flag in found.flags if flag != "-w"),
        report,
        "-S",
        "-x",
        "c",
        "-",
        "-o",
        os.devnull,
    ]
    assert "vectorized" in subprocess.run(command, input=kernel.source, capture_output=True, text=True).stderr


def agrees_with_eager():
    for step in STEPS:
        for got, want in zip(ad.compile(step)(*arguments()), step(*arguments()), strict=True):
            assert_close(got, want, rtol=2e-3 if got.dtype is ad.float16 else 1e-4, atol=1e-4)


def in_a_process(**environment):
    code = "from tests.backends.test_cpu import agrees_with_eager; agrees_with_eager()"
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def require(program):
    if not shutil.which(program) and not os.environ.get("CI"):
        pytest.skip(f"{program} is not installed")


def test_clang_builds_them():
    require("clang")
    in_a_process(CC="clang")


def test_no_access_is_outside_a_buffer():
    """Without -march=native this also covers the portable vectors."""
    require("gcc")
    library = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    baseline = "-march=x86-64" if "__x86_64__" in toolchain.find("gcc").macros else ""
    in_a_process(CC=f"gcc -fsanitize=address {baseline}", LD_PRELOAD=library, ASAN_OPTIONS="detect_leaks=0")


@pytest.mark.parametrize("threads", [1, 5])
def test_any_number_of_threads_gives_the_answer_and_the_same_bits_again(monkeypatch, threads):
    monkeypatch.setattr(settings, "threads", None)
    ad.set_num_threads(threads)
    a, b = ad.randn(301, 700), ad.randn(301, 130)
    function = ad.compile(lambda a, b: ((a.T @ b).tanh(), a.sum(0), a.softmax(1)))
    first = function(a, b)
    for got, want in zip(first, ((a.T @ b).tanh(), a.sum(0), a.softmax(1))):
        assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert all(ad.equal(x, y) for _ in range(20) for x, y in zip(first, function(a, b)))
    assert ad.get_num_threads() == threads


def test_threads_follow_the_environment_and_the_affinity(monkeypatch):
    monkeypatch.setattr(settings, "threads", None)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert ad.get_num_threads() == 3
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    assert settings.available_cores.__wrapped__() == 1


def test_eager_erf_is_within_four_last_places_and_saturates():
    x = np.concatenate([np.linspace(-12, 12, 50_001), np.logspace(-30, 30, 601), [np.inf, -np.inf]]).astype(np.float32)
    found, exact = ad.tensor(x).erf().numpy(), EXACT["erf"](x.astype(np.float64))
    assert (abs(found - exact) <= 4 * np.spacing(abs(exact).astype(np.float32))).all()
    assert (abs(found[abs(x) > 4.1]) == 1).all()


@pytest.mark.parametrize("width", [2, 3, 4, 5])
def test_masked_loads_with_a_stride(width):
    def function(x):
        padded = ad.nn.functional.pad(x, (0, 0, 1, 1))
        return x.unfold(0, 2, 1).unfold(1, 2, 2), padded[:, :2] * 2, padded.flip(1) * 2, padded[:, :1].repeat(1, 2)

    x = ad.testing.make_tensor((257, width), requires_grad=True)
    ad.testing.assert_parity(function, x, devices=["cpu"], compiled=True)
