"""docs/api.md is the snapshot of the public names and signatures."""

import ast
import difflib

import autodiff as ad
from tests.processes import ROOT, finish, start


def test_the_reference_is_current():
    """Built in a new process, where no other test has registered or patched anything."""
    code = "import runpy; print(runpy.run_path('tools/api_reference.py')['page'](), end='')"
    built, _ = finish(start(code, PYTHONUTF8=1))
    kept = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    changes = "\n".join(difflib.unified_diff(kept.splitlines(), built.splitlines(), n=0, lineterm=""))
    assert not changes, f"if these changes are meant, run `python tools/api_reference.py`:\n{changes}"


def test_editors_see_every_lazy_name():
    tree = ast.parse((ROOT / "autodiff/__init__.py").read_text(encoding="utf-8"))
    (block,) = (node for node in tree.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    # A type checker takes a name as exported from an installed package only if it is imported `as` itself.
    seen = {name.asname for line in block.body for name in line.names if name.asname}
    # The layers forbid `autodiff` to import from `backends`.
    assert seen == {*ad._SUBMODULES, *(name for name, home in ad._LAZY_NAMES.items() if home.startswith("autodiff."))}
