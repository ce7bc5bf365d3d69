"""The design's import directions: autodiff → dispatch ← backends."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DRIVERS = {"cupy", "cupy_backends", "cuda", "pyopencl"}
PEERS = {"torch", "jax", "tinygrad"}


def imports_of(path):
    """Every name that a file imports, in full, wherever in the file it does so."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def offenders(paths, forbidden):
    assert paths
    return [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in paths
        for name in imports_of(path)
        if any(f"{name}.".startswith(f"{prefix}.") for prefix in forbidden)
    ]


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("autodiff", {"backends", *DRIVERS}),
        ("dispatch", {"autodiff", "backends", *DRIVERS}),
        ("backends", {"autodiff", "dispatch.tensor"}),
    ],
    ids=["autodiff", "dispatch", "backends"],
)
def test_a_package_imports_only_what_the_design_allows(folder, forbidden):
    assert offenders(list((ROOT / folder).rglob("*.py")), {*forbidden, *PEERS, "tests"}) == []


def test_only_the_comparisons_import_pytorch():
    assert offenders([path for path in (ROOT / "tests").rglob("*.py") if "torch_parity" not in path.parts], PEERS) == []


def test_every_folder_of_code_is_a_package():
    """Otherwise it works from a clone, but is left out of an install."""
    folders = {path.parent for name in ("autodiff", "dispatch", "backends") for path in (ROOT / name).rglob("*.py")}
    assert [folder for folder in folders if not (folder / "__init__.py").exists()] == []


def test_importing_leaves_the_planner_for_later():
    """It would double the time that `import autodiff` takes."""
    code = "import sys, autodiff; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert [name for name in modules.split() if name.startswith(("dispatch.plan", "dispatch.ir", "autodiff.nn"))] == []


def test_importing_starts_no_driver():
    code = """
import json, sys
import autodiff, autodiff.accelerator, autodiff.backends.cudnn, autodiff.cli, autodiff.cuda.amp
import autodiff.distributions, autodiff.nn.functional, autodiff.optim, autodiff.utils.data
from dispatch import registry
autodiff.device("cuda"), autodiff.device("opencl:1"), autodiff.transfer_matrix()
print(json.dumps({"started": len(registry.started()), "modules": [name.split(".")[0] for name in sys.modules]}))
"""
    found = json.loads(
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    )
    assert found["started"] == 0
    assert set(found["modules"]) & {"backends", "mpi4py", *DRIVERS} == set()
