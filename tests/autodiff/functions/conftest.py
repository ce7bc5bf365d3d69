"""Runs one program eagerly, lazily and compiled."""

import pytest

import autodiff as ad
from dispatch import settings


@pytest.fixture(params=["eager", "lazy", "compiled"])
def in_mode(request, monkeypatch):
    """A decorator. In lazy mode every trace is compiled."""
    monkeypatch.setattr(settings, "compiles_always", request.param == "lazy")
    with ad.lazy(request.param == "lazy"):
        yield ad.compile if request.param == "compiled" else lambda function: function
