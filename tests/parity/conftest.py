import os
import platform
import shutil

import pytest

from dispatch.registry import backend_for
from tests.backends.emulated import EmulatedBackend
from tests.conftest import KINDS, device_of
from tests.parity.plugins import ModestBackend, registered


@pytest.fixture
def modest():
    if "opencl" not in KINDS:
        pytest.skip("AUTODIFF_TEST_DEVICES leaves out opencl")
    device_of("opencl")
    with registered("modest", ModestBackend) as device:
        yield device


@pytest.fixture(params=[*KINDS, *["modest"] * ("opencl" in KINDS)])
def target(request):
    """Each device, and the modest GPU."""
    return request.getfixturevalue("modest") if request.param == "modest" else device_of(request.param)


@pytest.fixture
def emulated():
    if not (os.environ.get("CI") or (shutil.which("c++") and platform.machine() == "x86_64")):
        pytest.skip("the emulator needs a C++ compiler, on x86-64")
    with registered("emulated", EmulatedBackend) as device:
        yield device


def _gpu(request):
    if request.param == "emulated":
        return request.getfixturevalue("emulated")
    if not backend_for(device := device_of(request.param)).target().gpu:
        pytest.skip(f"{device} is no GPU")
    return device


@pytest.fixture(params=[kind for kind in KINDS if kind != "cpu"] + ["emulated"] * ("cuda" in KINDS))
def gpu(request):
    """Each real GPU, and the emulated one. The modest one takes too long to build many large kernels."""
    return _gpu(request)


@pytest.fixture(params=["cuda", "emulated"] * ("cuda" in KINDS))
def nvidia(request):
    return _gpu(request)
