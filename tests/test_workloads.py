"""The six benchmark jobs reach PyTorch's losses, eager and compiled, on every device.

`workload_losses.json` holds PyTorch's. To make it again: python -m tests.torch_parity.workload_losses
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
from benchmarks import workloads
from tests.profiles import require_thorough

RECORDED = Path(__file__).with_name("workload_losses.json")
STEPS = 4


def losses(library, name, device, compile=lambda step: step):
    loss_of, optimizer = workloads.build(library, name, device)

    @compile
    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss

    # Each batch comes twice, so that a wrong update shows in the next loss.
    pool = [[library.tensor(array).to(device) for array in pair] for pair in workloads.batches(name, 2)]
    return [step(*pool[n // 2]).item() for n in range(STEPS)]


@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize("name", workloads.NAMES)
def test_a_job_reaches_pytorchs_losses(device, name, how):
    if name != "tiny" and device.type != "cpu":
        require_thorough(device)
    steps = []

    def compile(function):
        steps.append(ad.compile(function))
        return steps[-1]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*run unfused")
        found = losses(ad, name, device, compile if how == "compiled" else lambda step: step)
    assert all("is replayed" in step.explain() for step in steps)
    np.testing.assert_allclose(found, json.loads(RECORDED.read_text())["losses"][name], rtol=1e-4)
