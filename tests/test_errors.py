"""Each error in docs/errors.md is provoked, and no other kind is raised."""

import ast
import builtins
import os
import re
import types

import pytest

import autodiff as ad
from autodiff.datasets import idx, named
from autodiff.distributed import world
from autodiff.utils.data import DataLoader
from backends.building import CompilerLog, KernelLibrary
from backends.codegen.source import render_launch
from backends.cpu import plans, toolchain
from tests.processes import ROOT, finish, start

ROWS = re.findall(r"^\| `(\w+Error)` \| (.*?) \|", (ROOT / "docs/errors.md").read_text(encoding="utf-8"), re.MULTILINE)
DOCUMENTED = {name: re.findall(r"\w+", bases) for name, bases in ROWS}
SOURCES = [path for name in ("autodiff", "dispatch", "backends") for path in (ROOT / name).rglob("*.py")]


def backward_twice(folder):
    (y := ad.ones(1, requires_grad=True).exp()).backward()
    y.backward()


def build_with_a_failing_compiler(folder):
    def build(text, names):
        raise CompilerLog("the log")

    machine = plans.machine_of(toolchain.find(os.environ.get("CC")))
    source = render_launch(ad.compile(ad.exp).plan(ad.ones(2)).kernels[0], machine)
    KernelLibrary(build, 1).functions([source], machine, ["exp"])


def read_a_damaged_file(folder):
    (folder / "images").write_bytes(b"not IDX")
    idx.read_idx(folder / "images")


class Dying(list):
    def __getitem__(self, index):
        os._exit(3)


def start_under_the_wrong_launcher(folder):
    alone = types.SimpleNamespace(Get_rank=lambda: 0, Get_size=lambda: 1)
    with pytest.MonkeyPatch.context() as patch:
        mpi = types.SimpleNamespace(COMM_WORLD=types.SimpleNamespace(Dup=lambda: alone))
        patch.setattr(world, "_started_mpi", lambda *args: mpi)
        patch.setenv("PMI_SIZE", "2")
        world.MpiWorld(1.0)


PROVOKED = {
    "ArgumentError": (lambda _: ad.nn.Dropout(2.0)(ad.ones(1)), "2.0"),
    "ShapeError": (lambda _: ad.ones(2, 3) @ ad.ones(4, 5), r"matmul.*\[2, 3\].*\[4, 5\]"),
    "DTypeError": (lambda _: ad.ones(2, dtype=ad.int64).requires_grad_(), r"int64\[2\].*\.float\(\)"),
    "IndexingError": (lambda _: ad.ones(3)[5], "5.*3"),
    "DivisionByZeroError": (lambda _: ad.tensor([1]) // ad.tensor([0]), "zero"),
    "LinAlgError": (lambda _: ad.zeros(3, 2, 2).inverse(), "inv: batch element 0 is singular.*pinv"),
    "DeviceError": (lambda _: ad.device("GPU 0"), "like 'cpu'"),
    "DeviceUnavailableError": (lambda _: ad.ones(1, device="cpu:1"), "no such index"),
    "UnsupportedError": (lambda _: ad.nn.Module()(1), "define one"),
    "ComplexError": (lambda _: ad.tensor([1j]).floor(), r"floor.*\.real"),
    "OutOfMemoryError": (lambda _: ad.empty(10**9, 10**9), r"float32.*\[1000000000, 1000000000\]"),
    "GradientError": (backward_twice, "exp.*retain_graph=True"),
    "CaptureError": (lambda _: ad.capture(lambda x: x.item(), ad.ones(1)), r"test_errors\.py:\d+.*outside"),
    "KernelError": (build_with_a_failing_compiler, r"(?s)failed to build.*exp.*the log.*void"),
    "KernelDefinitionError": (lambda _: ad.kernel(dtypes=[ad.int32]), r"test_errors\.py:\d+.*needs a grid"),
    "MissingAttributeError": (lambda _: ad.no_such_name, "pytorch.md"),
    "MemberNameError": (lambda _: ad.nn.Module().register_buffer("a.b", None), "a dot"),
    "FileFormatError": (read_a_damaged_file, "images"),
    "GradcheckError": (
        lambda _: ad.autograd.gradcheck(lambda x: x * x.detach(), ad.ones(1, dtype=ad.float64, requires_grad=True)),
        "gradcheck",
    ),
    "ExchangeError": (lambda _: ad.ones(1, requires_grad=True).__dlpack__(), "detach"),
    "WorkerError": (lambda _: list(DataLoader(Dying([0]), num_workers=1)), "exit code 3.*num_workers=0"),
    "DownloadError": (lambda folder: named._download((folder / "absent").as_uri(), folder / "x", ""), "pass a folder"),
    "DistributedError": (start_under_the_wrong_launcher, "2 ranks.*mpiexec"),
}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_each_documented_error(name, tmp_path):
    provoke, message = PROVOKED[name]
    with pytest.raises(ad.AutodiffError, match=message) as caught:
        provoke(tmp_path)
    assert caught.type.__name__ == name
    assert all(isinstance(caught.value, getattr(builtins, base)) for base in DOCUMENTED[name])


def nodes(kind):
    for path in SOURCES:
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, kind))


def test_every_error_is_documented():
    """A class that only joins a documented one to another, for programs that catch either, needs no row."""
    classes = [node for _, node in nodes(ast.ClassDef) if node.name.endswith("Error")]
    joins = {x.name for x in classes if len(x.bases) == 2 and ast.unparse(x.bases[0]) in DOCUMENTED}
    defined = {node.name for node in classes} - (joins - set(DOCUMENTED))
    assert defined - {"AutodiffError"} == set(DOCUMENTED) == set(PROVOKED)


def test_no_plain_built_in_error_is_raised():
    """Besides those that the docs name, and a `MemoryError` from a backend to its base class."""
    allowed = {"autodiff/testing": "AssertionError", "autodiff": "ImportError", "backends": "MemoryError"}
    stray = [
        f"{where}:{node.lineno} raises {name}"
        for path, node in nodes(ast.Raise)
        if isinstance(node.exc, ast.Call) and hasattr(builtins, name := ast.unparse(node.exc.func))
        if (where := path.relative_to(ROOT).as_posix()) and name not in ("OSError", "SystemExit", "type")
        if not any(where.startswith(start) and name == kind for start, kind in allowed.items())
    ]
    assert stray == []


@pytest.mark.parametrize("file", ["dispatch.py", "backends.py", "backends/__init__.py"])
def test_a_users_file_that_hides_a_package(file, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    last_line = finish(start("import autodiff", cwd=tmp_path), status=1)[1].splitlines()[-1]
    assert re.fullmatch(rf"ImportError: .*{file} hides autodiff's own package '\w+'; rename it.*", last_line)


def test_a_plain_folder_of_the_same_name_hides_nothing(tmp_path):
    (tmp_path / "backends").mkdir()
    assert finish(start("import autodiff; print(autodiff.ones(1).item())", cwd=tmp_path))[0] == "1.0\n"
