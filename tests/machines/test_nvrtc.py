"""With NVRTC 12 installed behind a newer one, kernels compile for cards from Pascal to Blackwell."""

import sys
from functools import cache

import pytest

from backends.cuda import driver, nvrtc
from tests.backends.steps import STEPS
from tests.backends.test_nvrtc import check_elementwise_compiles, check_plan_compiles, own_kernels, templates
from tests.machines.apart import installed


@pytest.fixture(autouse=True)
def both_releases(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(installed("nvrtc12"))])
    monkeypatch.setattr(nvrtc, "compiler_for", cache(nvrtc.compiler_for.__wrapped__))


@pytest.mark.parametrize(("newest", "releases"), [(13, [12, 13]), (12, [12, 12])])
def test_the_release_suits_the_card_and_the_driver(monkeypatch, newest, releases):
    monkeypatch.setattr(driver, "supports", lambda release: release <= newest)
    assert [nvrtc.compiler_for(architecture).version[0] for architecture in (61, 75)] == releases


@pytest.mark.parametrize("architecture", [61, 75, 120])
def test_the_sample_kernels_compile(monkeypatch, architecture):
    for step in (*STEPS, own_kernels, templates):
        check_plan_compiles(monkeypatch, step, architecture)
    check_elementwise_compiles(architecture)
