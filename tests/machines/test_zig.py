"""The `cc` extra stands in for a system's compiler, and builds the same C for other systems."""

import shlex
import sys

import pytest

import autodiff as ad
from backends.codegen.source import program, render_launch
from backends.cpu import plans, toolchain
from tests.backends.steps import STEPS, arguments
from tests.machines.apart import installed
from tests.processes import finish, start

SAMPLE = """
import warnings
from backends.cpu import toolchain
from tests.backends.test_cpu import agrees_with_eager
from tests.parity import simulated
warnings.simplefilter("error")
agrees_with_eager()
simulated.main(simulated.ad.device("cpu"))
print(toolchain.current().command)
"""
# How each system's libraries start: PE, 64-bit Mach-O and ELF.
SYSTEMS = {"x86_64-windows-gnu": b"MZ", "aarch64-macos": b"\xcf\xfa\xed\xfe", "aarch64-linux-gnu": b"\x7fELF"}


@pytest.fixture(autouse=True)
def zig(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed("zig")))
    monkeypatch.delenv("CC", raising=False)


def test_it_is_used_where_the_system_has_no_compiler(tmp_path):
    assert "ziglang" in finish(start(SAMPLE, PATH=tmp_path, OMP_NUM_THREADS=3))[0]


def test_the_systems_compiler_comes_first():
    assert toolchain.find.__wrapped__(None).command[0] in ("cc", "gcc", "clang")


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_runtime_and_plans_build_for(system):
    processor = "x86_64_v3" if system.startswith("x86") else "baseline"
    cross = toolchain.find(shlex.join([sys.executable, "-m", "ziglang", "cc", "-target", system, f"-mcpu={processor}"]))
    runtime = cross.compile(plans.runtime_source())
    assert runtime.startswith(SYSTEMS[system]) and b"replay\0" in runtime
    machine = plans.machine_of(cross)
    sources = [render_launch(x, machine) for step in STEPS for x in ad.compile(step).plan(*arguments()).kernels]
    kernels = cross.compile(program(sources, machine))
    assert all(source.name.encode() + b"\0" in kernels for source in sources)
