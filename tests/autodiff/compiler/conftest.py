import warnings

import pytest

from autodiff.compiler.replay import recording
from backends.cpu import CpuBackend


@pytest.fixture(autouse=True)
def no_kernels(request, monkeypatch):
    """Guards need no generated code, so unless a test asks for a device its plans replay primitives."""
    if "device" not in request.fixturenames:
        monkeypatch.setattr(CpuBackend, "target", lambda self: None)


@pytest.fixture(autouse=True)
def stays_compiled(request, monkeypatch):
    """Falling back to eager mode would hide a missing guard."""
    monkeypatch.delenv("AUTODIFF_COMPILE", raising=False)
    with warnings.catch_warnings():
        if not request.node.get_closest_marker("filterwarnings"):
            warnings.filterwarnings("error", ".*(running eagerly|run unfused)")
        yield


@pytest.fixture
def captures(monkeypatch):
    """Grows by one for each capture. A new variant takes two: one to record it and one to confirm it."""
    made, record = [], recording.Recording.__init__

    def counted(self, *arguments):
        made.append(None)
        record(self, *arguments)

    monkeypatch.setattr(recording.Recording, "__init__", counted)
    return made
