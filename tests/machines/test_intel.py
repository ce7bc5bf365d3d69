"""A second vendor's OpenCL driver gives the same answers."""

import platform

import pytest

from tests.machines.apart import installed
from tests.processes import finish, start

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel's driver is for x86-64")

SHARDS = 4
SAMPLE = """
import autodiff as ad
from autodiff.testing import properties
from autodiff.testing.table import ROWS
from tests.parity.test_table import SAMPLE
device = ad.device("opencl")
examples = [x for name in SAMPLE[{shard}::{shards}] for x in properties.examples_of(ROWS[name], 2)]
for example in examples[1::2]:
    properties.check_values(example, device)
properties.check_compiled([x for x in examples if x.row.compiles], device)
"""
STEPS = """
import autodiff as ad
from tests.backends.steps import arguments, training
x = ad.rand(100) + 1
ad.testing.assert_parity(lambda x: (x.sqrt(), x.fmod(0.3)), x, devices=["opencl"], compiled=True)
ad.testing.assert_parity(training, *arguments(), devices=["opencl"], compiled=True)
"""
VENDOR = "from backends.opencl import devices; print([device.platform.vendor for device in devices.listed()])"


def run_on_intel(code, folder):
    (folder / "intel.icd").write_text(f"{installed('intel') / 'lib' / 'libintelocl.so'}\n")
    output, _ = finish(start(code + VENDOR, OCL_ICD_VENDORS=folder))
    assert output.startswith("['Intel")


@pytest.mark.parametrize("shard", range(SHARDS))
def test_the_parity_sample(shard, tmp_path):
    run_on_intel(SAMPLE.format(shard=shard, shards=SHARDS), tmp_path)


def test_vectorised_loops_and_a_training_step(tmp_path):
    run_on_intel(STEPS, tmp_path)
