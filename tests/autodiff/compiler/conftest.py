import warnings

import pytest

from autodiff.compiler.replay import recording
from backends.cpu import CpuBackend
from dispatch.plan.plan import Plan


@pytest.fixture(autouse=True)
def no_kernels(request, monkeypatch):
    """Guards need no generated code, so unless a test asks for a device its plans replay primitives."""
    if "device" not in request.fixturenames:
        monkeypatch.setattr(CpuBackend, "target", lambda self: None)


@pytest.fixture(autouse=True)
def stays_fused(monkeypatch):
    """Falling back to primitives would hide a kernel that does not build."""
    monkeypatch.delenv("AUTODIFF_COMPILE", raising=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*run unfused")
        yield


@pytest.fixture
def captures(monkeypatch):
    """Grows by one for each capture, whether or not it can then be replayed."""
    made, record = [], recording.Recording.__init__

    def counted(self, *arguments):
        made.append(None)
        record(self, *arguments)

    monkeypatch.setattr(recording.Recording, "__init__", counted)
    return made


@pytest.fixture
def plans(monkeypatch):
    """Each plan that is made for generated kernels, by a capture or by lazy mode."""
    made, plan = [], Plan.__init__

    def counted(self, *arguments, **options):
        plan(self, *arguments, **options)
        if options.get("generate", True):
            made.append(self)

    monkeypatch.setattr(Plan, "__init__", counted)
    return made
