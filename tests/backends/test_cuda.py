"""Cards, drivers and memory that the CUDA backend may meet. The first tests stand in for CuPy and the driver."""

import sys
from functools import cache
from types import SimpleNamespace

import pytest

import autodiff as ad
from backends.cuda import CudaBackend, driver, nvrtc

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
