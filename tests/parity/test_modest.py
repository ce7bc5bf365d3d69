"""A small GPU's limits are respected, and a simulator finds no bad access or race in its kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import autodiff as ad
from autodiff.testing import assert_parity, make_tensor
from tests.parity.plugins import ALLOCATION_BYTES


def test_float64_is_refused_by_name(modest):
    with pytest.raises(ad.UnsupportedError, match="modest:0 has no float64"):
        ad.ones(2, dtype=ad.float64).to(modest)


def test_an_allocation_past_the_limit_is_an_error_and_the_device_goes_on(modest):
    with pytest.raises(ad.OutOfMemoryError):
        ad.zeros(ALLOCATION_BYTES // 4 + 1, device=modest)
    assert ad.ones(2, device=modest).tolist() == [1, 1]


def test_more_operands_than_one_kernel_may_take(modest):
    inputs = [make_tensor((3,), seed=n) for n in range(150)]
    assert_parity(lambda *xs: sum(xs), *inputs, devices=[modest], compiled=True)


def test_long_reductions_and_products(target):
    def function(x, w):
        return x.sum(), x.amax(0), x.mT @ w

    assert_parity(function, make_tensor((10_007, 3)), make_tensor((10_007, 5), seed=1), devices=[target], compiled=True)


def simulated(log, *arguments):
    """Oclgrind exits with 0 whatever it finds, so its log is what counts."""
    if shutil.which("oclgrind") is None and not os.environ.get("CI"):
        pytest.skip("oclgrind is not installed")
    return subprocess.run(
        ["oclgrind", "--data-races", "--build-options", "-cl-opt-disable", "--log", log, sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYOPENCL_NO_CACHE": "1", "OCLGRIND_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )


@pytest.mark.usefixtures("modest")
def test_oclgrind_has_nothing_to_report(tmp_path):
    result = simulated(log := tmp_path / "log", "-m", "tests.parity.simulated", "modest")
    assert (log.read_text(), result.returncode, result.stdout) == ("", 0, "Oclgrind Simulator\n"), result.stderr


@pytest.mark.usefixtures("modest")
def test_oclgrind_would_report_an_overrun(tmp_path):
    code = "import tests.opencl_probe as p; p.SOURCE = p.SOURCE.replace('(0)] =', '(0) + 1] ='); p.main()"
    simulated(log := tmp_path / "log", "-c", code)
    assert "Invalid write" in log.read_text()
