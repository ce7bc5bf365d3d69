"""Runs a script that is written for PyTorch."""

import os
import subprocess
import sys
import textwrap

from tests.processes import ROOT, finish


def launch(folder, *words, libraries=()):
    path = os.pathsep.join(map(str, filter(None, [ROOT, *libraries, os.environ.get("PYTHONPATH")])))
    environment = os.environ | {"PYTHONPATH": path, "TORCH_HOME": str(folder)}
    command, pipe = [sys.executable, "-m", "autodiff", "run", *map(str, words)], subprocess.PIPE
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=pipe, stderr=pipe, text=True)


def run(folder, script, *arguments, device="cpu", status=0, libraries=()):
    """Its output and its errors. It has `raises` from pytest."""
    (folder / "script.py").write_text(f"from pytest import raises\n{textwrap.dedent(script)}")
    return finish(launch(folder, "--device", device, "script.py", *arguments, libraries=libraries), status)
