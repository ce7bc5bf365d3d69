"""Which of the slow tests run."""

import os

import pytest

from dispatch.registry import discover

LONG = os.environ.get("AUTODIFF_TEST_PROFILE") == "long"


def thorough(device):
    """Whether to run the slow form of a test: in the long profile, or on a real GPU."""
    return LONG or discover(device.type)[device.index].gpu


def require_thorough(device):
    if not thorough(device):
        pytest.skip("slow without a GPU; set AUTODIFF_TEST_PROFILE=long")
