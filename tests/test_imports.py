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


# As a module loads, it imports only from the folders and files before its own.
ORDER = {
    "dispatch": """
        errors wording settings caches devices dtypes layout primitives backend meta registry tensor transfer
        storages tiering execute graph ir fusion plan lazy""",
    "backends": "junk cache scripts arrays codegen building eager generated cpu cuda opencl",
    "autodiff": """
        base tape lazy_mode functions autograd tensor_class complex sparse special linalg func fusion kernels
        nn fft signal optim amp accelerator cuda backends distributions compiler saving serialization plans export onnx
        datasets utils distributed utils.data.distributed train testing compat cli __main__""",
}

# The only imports against that order, each made inside a function.
ON_FIRST_USE = {
    # The first operations of a program must not wait for the planner.
    "dispatch/execute.py": {"lazy"},
    "dispatch/tiering/eager_plans.py": {"graph", "lazy"},
    # Complex and sparse tensors are built on dense ones, whose functions hand over to them.
    "autodiff/base/variants.py": {"complex"},
    "autodiff/functions/conversion/sparsity.py": {"sparse"},
    "autodiff/functions/decorators.py": {"tensor_class"},
    # PyTorch's spelling puts these methods and names below what they use.
    "autodiff/compiler/function.py": {"plans"},
    "autodiff/complex/matrices.py": {"linalg"},
    "autodiff/functions/methods.py": {"fft"},
    "autodiff/functions/reductions/statistics.py": {"linalg"},
    "autodiff/nn/functional/normalization.py": {"distributed"},
    "autodiff/nn/modules/batchnorm.py": {"distributed"},
    "autodiff/nn/modules/module.py": {"compiler"},
    "autodiff/plans/exporting.py": {"export"},
    "autodiff/utils/data/__init__.py": {"distributed"},
}


def on_loading(node, left_out=ast.FunctionDef):
    """The statements that run when a module is imported."""
    for child in ast.iter_child_nodes(node):
        is_for_types = isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        if not (is_for_types or isinstance(child, left_out)):
            yield from (child, *on_loading(child, left_out))


def ever_running(node):
    return on_loading(node, left_out=())


def imports_of(path, walk=ast.walk):
    """Every name that a file imports, in full. By default, wherever in the file it does so."""
    package = path.relative_to(ROOT).parent.parts
    for node in walk(ast.parse(path.read_text(encoding="utf-8"))):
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


@pytest.mark.parametrize("package", ORDER)
def test_the_folders_of_a_package_import_one_way(package):
    units = [f"{package}.{unit}." for unit in ORDER[package].split()]

    def rank(name):
        """None for another package, and for a name at the top of this one."""
        return max((n for n, unit in enumerate(units) if f"{name}.".startswith(unit)), default=None)

    paths = set((ROOT / package).rglob("*.py")) - {ROOT / package / "__init__.py"}
    ranks = {path: rank(".".join(path.relative_to(ROOT).with_suffix("").parts)) for path in paths}
    assert [path for path in paths if ranks[path] is None] == []

    def upward(walk):
        found = {x: {name.split(".")[1] for name in imports_of(x, walk) if (rank(name) or 0) > ranks[x]} for x in paths}
        return {path.relative_to(ROOT).as_posix(): units for path, units in found.items() if units}

    assert upward(on_loading) == {}
    assert upward(ever_running) == {path: units for path, units in ON_FIRST_USE.items() if path.startswith(package)}


def test_only_the_comparisons_import_pytorch():
    assert offenders([path for path in (ROOT / "tests").rglob("*.py") if "torch_parity" not in path.parts], PEERS) == []


def test_every_folder_of_code_is_a_package():
    """Otherwise it works from a clone, but is left out of an install."""
    folders = {path.parent for name in ("autodiff", "dispatch", "backends") for path in (ROOT / name).rglob("*.py")}
    assert [folder for folder in folders if not (folder / "__init__.py").exists()] == []


def printed_by(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_importing_leaves_the_rest_for_later():
    """The planner would double the time that `import autodiff` takes, and each of the others adds a few percent."""
    later = ("dispatch.plan", "dispatch.ir", "dispatch.graph.", "autodiff.nn", "hashlib", "pathlib", "random")
    later += ("autodiff.autograd.functional",)
    code = "import sys, numpy; before = {*sys.modules}; import autodiff; print(*sys.modules.keys() - before)"
    modules = printed_by(code).split()
    assert "autodiff.tensor_class" in modules
    assert [name for name in modules if name.startswith(later)] == []


@pytest.mark.parametrize("before", ["pass", "gc.disable()", "gc.freeze()"])
def test_importing_leaves_the_garbage_collector_as_it_was(before):
    state = "print(gc.isenabled(), gc.get_freeze_count() > 2000)"
    first, second = printed_by(f"import gc; {before}; {state}; import autodiff; {state}").splitlines()
    assert first == second


def test_importing_starts_no_driver():
    code = """
import json, sys
import autodiff, autodiff.accelerator, autodiff.backends.cudnn, autodiff.cli, autodiff.cuda.amp
import autodiff.distributions, autodiff.nn.functional, autodiff.optim, autodiff.utils.data
from dispatch import registry
autodiff.device("cuda"), autodiff.device("opencl:1"), autodiff.transfer_matrix()
print(json.dumps({"started": len(registry.started()), "modules": [name.split(".")[0] for name in sys.modules]}))
"""
    found = json.loads(printed_by(code))
    assert found["started"] == 0
    assert set(found["modules"]) & {"backends", "mpi4py", *DRIVERS} == set()
