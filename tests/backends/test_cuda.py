"""Cards, drivers and memory that the CUDA backend may meet. The first tests stand in for CuPy and the driver."""

import sys
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import autodiff as ad
from backends import junk
from backends.cuda import CudaBackend, driver, nvrtc
from tests.conftest import device_of

RELEASES = {12: nvrtc.Compiler(None, (12, 4), [50, 61, 75, 90]), 13: nvrtc.Compiler(None, (13, 0), [75, 90, 120])}


def discovered(monkeypatch, cards, releases, driver_version):
    """What is found with cards of these compute capabilities, these releases of NVRTC, and this driver."""

    def properties(index):
        major, minor = divmod(cards[index], 10)
        return {"name": b"Card %d" % index, "major": major, "minor": minor, "integrated": 0, "totalGlobalMem": 1}

    def version(pointer):
        pointer._obj.value = driver_version

    runtime = SimpleNamespace(getDeviceCount=lambda: len(cards), getDeviceProperties=properties)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
    monkeypatch.setattr(driver, "library", lambda: SimpleNamespace(cuDriverGetVersion=version))
    monkeypatch.setattr(nvrtc, "installed", lambda: map(RELEASES.get, releases))
    monkeypatch.setattr(nvrtc, "compiler_for", cache(nvrtc.compiler_for.__wrapped__))
    return CudaBackend.discover()


@pytest.mark.parametrize(
    ("card", "releases", "driver_version", "message"),
    [
        (61, [13], 13000, "Card 0, NVRTC 13.0 does not compile for sm_61; pip install .*nvrtc-cu12$"),
        (90, [13], 12040, "NVRTC 13.0 is too new for this driver; pip install .*nvrtc-cu12$"),
        (120, [12], 13000, "NVRTC 12.4 does not compile for sm_120; pip install .*nvrtc$"),
        (75, [], 13000, "was not found; pip install .*nvrtc$"),
        (75, [13, 12], 11080, "update NVIDIA's driver"),
        (35, [12], 12040, "too old for CUDA 12.*OpenCL"),
    ],
)
def test_a_card_without_a_compiler_says_what_to_install(monkeypatch, card, releases, driver_version, message):
    with pytest.raises(ad.DeviceUnavailableError, match=message):
        discovered(monkeypatch, [card], releases, driver_version)


@pytest.mark.parametrize(("card", "driver_version", "release"), [(61, 13000, 12), (90, 12040, 12), (90, 13000, 13)])
def test_an_older_nvrtc_is_used_where_the_newer_does_not_suit(monkeypatch, card, driver_version, release):
    assert discovered(monkeypatch, [card], [13, 12], driver_version)[0].gpu
    assert nvrtc.compiler_for(card) is RELEASES[release]


def test_an_old_card_beside_a_new_one_is_passed_over(monkeypatch):
    assert [info.gpu for info in discovered(monkeypatch, [61, 90], [13], 13000)] == [False, True]
    with pytest.raises(ad.DeviceUnavailableError, match=r"cuda:0 is not available: for Card 0.*nvrtc-cu12"):
        CudaBackend(ad.device("cuda:0"))


@pytest.fixture
def cupy():
    device_of("cuda")
    return pytest.importorskip("cupy")


def keep_busy():
    """Queue far more work than the host takes for the lines that follow."""
    x = ad.zeros(1 << 26, device="cuda")
    with mock.patch.object(junk, "ENABLED", False):  # filling each temporary would keep the host behind the device
        for _ in range(200):
            x += 1
    return x


@pytest.mark.parametrize("size", [8, 1 << 20])
def test_pinned_memory_may_be_reused_once_it_is_uploaded(cupy, size):
    batch = np.frombuffer(cupy.cuda.alloc_pinned_memory(4 * size), np.float32, size)
    for value in range(3):  # the first also fills the pool, which waits for the device
        batch[:] = value
        keep_busy()
        uploaded = ad.from_numpy(batch).cuda()
        batch[:] = -1
        assert (uploaded.cpu() == value).all()


def test_no_block_passes_between_our_work_and_a_non_blocking_stream(cupy):
    size = 1 << 20
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(3):
            ours = ad.ones(size, device="cuda")
            keep_busy()
            doubled, address = ours * 2, ours.storage.buffer.ptr
            del ours
            theirs = cupy.full(size, 7, "float32")
            stream.synchronize()
            assert theirs.data.ptr != address and (doubled.cpu() == 2).all()
            address = theirs.data.ptr
            del theirs
            assert ad.empty(size, device="cuda").storage.buffer.ptr != address


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_memory_on_the_last_gpu_is_shared_whichever_is_current(cupy, protocol):
    index = cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(index):
        array = cupy.arange(3.0)
        interface = SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)
    with cupy.cuda.Device(0):
        taken = ad.from_dlpack(array if protocol == "dlpack" else interface)
    assert taken.device == ad.device("cuda", index) and taken.storage.buffer.ptr == array.data.ptr
    assert taken.add_(1).tolist() == array.tolist() == [1, 2, 3]
