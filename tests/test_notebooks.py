"""The tutorials run on whatever devices exist, and are committed with small outputs."""

import importlib
import json
import os
import re

import pytest

from tests.processes import ROOT

each_notebook = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


def outputs_of(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", ())]


def has_picture(notebook):
    return any("image/png" in output.get("data", ()) for output in outputs_of(notebook))


@each_notebook
def test_runs(path, tmp_path, monkeypatch):
    need = importlib.import_module if os.environ.get("CI") else pytest.importorskip
    nbclient, nbformat, _, _ = map(need, ["nbclient", "nbformat", "ipykernel", "matplotlib"])
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert has_picture(notebook)


@each_notebook
def test_is_committed_with_small_clean_outputs(path):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    counts = [cell["execution_count"] for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert counts == list(range(1, len(counts) + 1)), "restart the kernel and run all the cells"
    assert has_picture(notebook) and path.stat().st_size < 150_000
    for output in outputs_of(notebook):
        assert output["output_type"] != "error" and output.get("name") != "stderr"
        text = "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))
        assert not re.search(r"(?<![\w.])/\w+/\w+", text), "an output shows a path"


@each_notebook
def test_links_lead_somewhere(path):
    links = re.findall(r"\]\(([\w./-]+\.(?:md|ipynb))\)", path.read_text(encoding="utf-8"))
    assert links and not [link for link in links if not (path.parent / link).exists()]
