"""How much is tested. Building kernels is the cost, so a CPU's OpenCL driver gets a sample and a GPU everything."""

import os

from hypothesis import HealthCheck, settings

from dispatch import registry

LONG = os.environ.get("AUTODIFF_TEST_PROFILE") == "long"


def is_gpu(device):
    return device.type != "modest" and registry.discover(device.type)[device.index].gpu


def seeded(quick, long=100):
    """Hypothesis's settings, with the same examples on every run."""
    return settings(
        max_examples=long if LONG else quick,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
