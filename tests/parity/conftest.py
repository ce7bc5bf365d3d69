import pytest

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
