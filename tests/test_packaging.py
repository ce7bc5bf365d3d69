"""What is built from the checkout is whole, and works away from it."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.processes import ROOT
from tests.profiles import LONG

PACKAGES = ("autodiff", "backends", "dispatch")
# Runs the command line as if no optional package were installed.
BARE = """
import sys
sys.modules.update(dict.fromkeys(["cupy", "hypothesis", "matplotlib", "mpi4py", "pandas", "pyopencl"]))
import autodiff.cli, backends, dispatch
assert all(package.__file__.startswith(sys.argv[1]) for package in (autodiff, backends, dispatch))
sys.exit(autodiff.cli.main(sys.argv[2:]))
"""
TYPED = """
import autodiff as ad
from autodiff import Tensor, nn, zeros
x = ad.ones(2, 3)
reveal_type(x.sum(0).exp().reshape(-1))
reveal_type(x @ x.T + 1)
reveal_type(ad.nn.functional.relu(ad.nn.Linear(3, 2).weight))
reveal_type(ad.utils.data.TensorDataset(x).tensors[0])
reveal_type(ad.compile)
"""


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "AUTODIFF_DEVICE")}
    done = subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def build(kind, source):
    if not os.environ.get("CI"):
        pytest.importorskip("setuptools", "70.1")
    run(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_{kind}('{kind}')", cwd=source)
    (built,) = (source / kind).iterdir()
    return built


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that building leaves nothing in the checkout."""
    copy = tmp_path_factory.mktemp("source")
    for name in (*PACKAGES, "tests"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.cfg"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def unpacked(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with zipfile.ZipFile(build("wheel", source)) as wheel:
        wheel.extractall(folder)
    return folder


def package_files(folder):
    paths = (path for package in PACKAGES for path in (folder / package).rglob("*"))
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file() and path.suffix != ".pyc"}


def check_commands(autodiff):
    """`autodiff(*arguments, **environment)` runs the command line."""
    assert "cpu" in autodiff("devices").stdout
    assert json.loads(autodiff("parity", "--ops", "add", "--examples", "2", "--json").stdout)["passed"]
    program = "import torch; print(type(torch.ones(2).cuda()).__module__)"
    assert autodiff("run", "-m", "timeit", "-n1", "-r1", program).stdout.startswith("autodiff")
    for compiler in ({}, {"CC": "/nonexistent"}):
        done = autodiff("train", "--model", "mlp", "--epochs", "1", "--json", **compiler)
        assert json.loads(done.stdout.splitlines()[-1])["test_accuracy"] > 0.7
    assert done.stderr.count("No working C compiler") == 1 and "gcc" in done.stderr


def test_the_wheel_holds_the_packages_and_nothing_else(source, unpacked):
    (metadata,) = unpacked.glob("*.dist-info")
    assert {path.name for path in unpacked.iterdir()} == {*PACKAGES, metadata.name}
    assert package_files(unpacked) == package_files(source) >= {f"{package}/py.typed" for package in PACKAGES}
    assert "MIT License" in next(metadata.rglob("LICENSE")).read_text()
    assert "autodiff = autodiff.cli:main" in (metadata / "entry_points.txt").read_text()


def test_the_wheel_runs_without_optional_packages(unpacked, tmp_path):
    def autodiff(*arguments, **environment):
        only_cpu = ("--device", "cpu") * (arguments[0] != "devices")
        command = (sys.executable, "-c", BARE, unpacked, arguments[0], *only_cpu, *arguments[1:])
        return run(*command, cwd=tmp_path, PYTHONPATH=str(unpacked), **environment)

    check_commands(autodiff)


@pytest.mark.skipif(not LONG, reason="downloads the dependencies; set AUTODIFF_TEST_PROFILE=long")
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installing_in_a_new_environment(kind, source, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    scripts = tmp_path / "env" / "bin"
    requirement = f"git+{ROOT.as_uri()}" if kind == "git" else build(kind, source)
    run(scripts / "python", "-m", "pip", "install", "--quiet", "--no-compile", requirement, cwd=tmp_path)
    check_commands(lambda *arguments, **environment: run(scripts / "autodiff", *arguments, cwd=tmp_path, **environment))

    (tmp_path / "use.py").write_text(TYPED)
    typed = run(sys.executable, "-m", "mypy", "--python-executable", scripts / "python", "use.py", cwd=tmp_path)
    assert typed.stdout.count('Revealed type is "autodiff.tensor_class.Tensor"') == 4, typed.stdout
    assert 'Revealed type is "Any"' not in typed.stdout
