"""Asking for a device that is absent says why, and what to install."""

import queue
import sys
import types

import pytest

import autodiff as ad
from backends.cuda import CudaBackend
from tests.processes import finish, start

ASK = """
import autodiff as ad
try:
    ad.ones(1, device="{}")
except ad.DeviceUnavailableError as error:
    print(error)
print("{}" in [device.type for device in ad.devices()], ad.ones(1).item())
"""


@pytest.mark.parametrize(("kind", "package"), [("cuda", "cupy"), ("opencl", "pyopencl")])
def test_no_package(kind, package):
    message, rest = finish(start(f"import sys; sys.modules['{package}'] = None" + ASK.format(kind, kind)))[
        0
    ].splitlines()
    assert message.startswith(f"{kind}:0 is not available") and "is not installed" in message
    assert package in message.partition("pip install")[2]
    assert rest == "False 1.0"


def test_no_opencl_driver():
    mock = "import sys, types; sys.modules['pyopencl'] = types.SimpleNamespace(get_platforms=list, Error=OSError)"
    assert "no OpenCL driver lists a device; install" in finish(start(mock + ASK.format("opencl", "opencl")))[0]


def test_no_cuda_driver(monkeypatch):
    def count():
        raise RuntimeError("cudaErrorInsufficientDriver")

    runtime = types.SimpleNamespace(getDeviceCount=count)
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime)))
    with pytest.raises(ad.DeviceUnavailableError, match=r"no driver.*install NVIDIA's driver"):
        CudaBackend.discover()


def test_no_such_index(device):
    with pytest.raises(ad.DeviceUnavailableError, match=f"{device.type}:99 .* no such index, only {device}"):
        ad.ones(1, device=f"{device.type}:99")


def test_no_such_kind():
    with pytest.raises(
        ad.DeviceUnavailableError, match="no backend named 'abacus'; the backends are cpu, cuda, opencl"
    ):
        ad.ones(1).to("abacus")


def test_the_environment_chooses_the_best_device(device, monkeypatch):
    monkeypatch.setenv("AUTODIFF_DEVICE", str(device))
    assert ad.best_device() == device and device in ad.devices()


def test_a_captured_value_has_its_real_device_and_the_kind_capture(device):
    seen = queue.SimpleQueue()  # a dry run would put a list back as it found it
    ad.capture(lambda x: seen.put(((x + 1).kind, (x + 1).device)), ad.ones(1).to(device))
    assert seen.get_nowait() == ("capture", device)
