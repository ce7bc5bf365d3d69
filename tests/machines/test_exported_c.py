"""Exported C cross-compiles without a warning, and gives Python's answers in WebAssembly and on Arm."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
from tests.autodiff.plans import samples
from tests.autodiff.plans.in_c import STRICT, Exported, command
from tests.machines.apart import installed

WASMTIME = """
import sys, wasmtime
store, streams = wasmtime.Store(), wasmtime.WasiConfig()
streams.inherit_stdin(), streams.inherit_stdout(), streams.inherit_stderr()
store.set_wasi(streams)
linker = wasmtime.Linker(store.engine)
linker.define_wasi()
linker.instantiate(store, wasmtime.Module.from_file(store.engine, sys.argv[1])).exports(store)["_start"](store)
"""
# Zig's options for each, and what runs it.
TARGETS = {
    "wasm": ("-target wasm32-wasi", "wasmtime"),
    "arm64": ("-target aarch64-linux-musl", "qemu-aarch64"),
    "arm32": ("-target arm-linux-musleabihf", "qemu-arm"),
}
NEWLIB = Path("/usr/include/newlib")


def require(is_there, package):
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Debian's {package} is not installed")


def runner_of(name):
    if name == "wasmtime":
        return ["env", f"PYTHONPATH={installed(name)}", sys.executable, "-c", WASMTIME]
    require(shutil.which(name), "qemu-user")
    return [name]


@pytest.mark.parametrize("target", TARGETS)
def test_the_digits_are_learnt_and_classified_on(target, tmp_path):
    options, runner = TARGETS[target][0].split(), runner_of(TARGETS[target][1])
    compiler = ["env", f"PYTHONPATH={installed('zig')}", sys.executable, "-m", "ziglang", "cc", "-O2", *options]
    model, step, batches, (images, _) = samples.digits()
    calls, _ = Exported(step.plan(*batches[0]), tmp_path).build(compiler).run(*batches, runner=runner)
    np.testing.assert_allclose([x.outputs[0] for x in calls], [step(*batch).item() for batch in batches], rtol=1e-3)
    with ad.no_grad():
        (call,), _ = (
            Exported(ad.compile(model.eval()).plan(images), tmp_path).build(compiler).run([images], runner=runner)
        )
        assert call.outputs[0].argmax(1).tolist() == model(images).argmax(1).tolist()


@pytest.mark.parametrize("processor", ["cortex-m0plus", "cortex-m4"])
def test_a_training_step_compiles_for_a_microcontroller(processor, tmp_path):
    require(NEWLIB.is_dir(), "libnewlib-dev")
    _, step, batches, _ = samples.digits()
    step.plan(*batches[0]).export_c(tmp_path, "net")
    options = ["--target=arm-none-eabi", f"-mcpu={processor}", "-isystem", NEWLIB, "-Os", "-Wframe-larger-than=2048"]
    command("clang", *options, *STRICT, "-c", "net.c", cwd=tmp_path)
    assert (tmp_path / "net.o").read_bytes()[18] == 40  # ELF's number for Arm
