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
    with registered("emulated", EmulatedBackend) as device:
        yield device


def _gpu(request):
    if request.param in ("modest", "emulated"):
        return request.getfixturevalue(request.param)
    if not backend_for(device := device_of(request.param)).target().gpu:
        pytest.skip(f"{device} is no GPU")
    return device


_STAND_INS = {"cuda": "emulated", "opencl": "modest"}


@pytest.fixture(params=[name for pair in _STAND_INS.items() if pair[0] in KINDS for name in pair])
def gpu(request):
    """Each real GPU, and a stand-in for each."""
    return _gpu(request)


@pytest.fixture(params=["cuda", "emulated"] * ("cuda" in KINDS))
def nvidia(request):
    return _gpu(request)
