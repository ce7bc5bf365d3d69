"""`autodiff parity`, and plug-ins found through their entry points."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
from autodiff.cli import main
from tests.parity.plugins import HostBackend, registered, with_forms

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "plugin_backend"

Unsound = with_forms(
    sin=lambda a: os._exit(9), cos=np.sin, tanh=lambda a: 1 // 0, exp=lambda a: print("noise") or np.exp(a)
)


@pytest.fixture
def command(tmp_path):
    """Runs the command as if the example, and a backend with faults, were installed."""
    points = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]["autodiff.backends"]
    points["unsound"] = f"{__name__}:Unsound"
    (info := tmp_path / "plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[autodiff.backends]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, (tmp_path, EXAMPLE, ROOT)), *sys.path])}
    return lambda line: subprocess.run(
        [sys.executable, "-m", "autodiff", *line.split()], env=environment, cwd=tmp_path, capture_output=True, text=True
    )


def test_the_example_joins_the_matrix_and_trains(command):
    assert any(line.split()[:2] == ["toy", "download"] for line in command("devices").stdout.splitlines())
    report = json.loads(command("train --device toy --epochs 2 --json").stdout.splitlines()[-1])
    assert report["device"] == "toy:0" and report["test_accuracy"] > 0.9


def test_the_example_passes_parity_with_only_its_declared_refusals(command):
    result = command("parity --device toy --examples 1 --json")
    outcomes = json.loads(result.stdout)["results"]
    assert [outcome for outcome in outcomes if outcome["status"] not in ("ok", "refused")] == []
    refused = {x["operation"]: x["detail"].split()[3].strip(";") for x in outcomes if x["status"] == "refused"}
    needs_tan = ["tan", "Tensor.cauchy_", "digamma", "polygamma", "Tensor.polygamma"]
    needs_tan += ["lgamma", "mvlgamma"]  # for their gradients
    needs_float64 = ["Tensor.double", "Tensor.cdouble", "float_power", "nextafter"]
    assert refused == dict.fromkeys(needs_tan, "tan") | dict.fromkeys(needs_float64, "float64")
    assert result.returncode == 0 and len(outcomes) > 350


def test_a_crash_or_a_wrong_answer_fails_only_its_operation(command):
    result = command("parity --device unsound --device toy --ops sin,cos,tanh,exp,tan")
    table = {line.split()[0]: line.split()[1:] for line in result.stdout.splitlines()[:6]}
    assert table["operation"] == ["unsound:0", "toy:0"]
    assert [table[name][0] for name in ("sin", "cos", "tanh")] == ["CRASHED", "WRONG", "CRASHED"]
    assert float(table["exp"][0]) <= 1 and table["tan"][1] == "refused"
    assert "the process exited with 9" in result.stdout and "ZeroDivisionError" in result.stdout
    assert result.returncode == 1


def test_an_operation_answers_to_any_spelling(capsys):
    assert main(["parity", "--device", "cpu", "--ops", "negative,neg_,relu6", "--examples", "1", "--json"]) == 0
    assert [outcome["operation"] for outcome in json.loads(capsys.readouterr().out)["results"]] == ["neg", "F.relu6"]


@pytest.mark.parametrize(
    ("option", "message"), [("--ops=matmull", "try matmul"), ("--device=none", "no backend named")]
)
def test_a_mistake_is_one_line(capsys, option, message):
    assert main(["parity", option]) == 1
    assert message in capsys.readouterr().err


def test_a_registered_backend_carries_gradients_and_replays_compiled_functions():
    with registered("host", HostBackend) as device:
        assert ad.transfer_matrix()["host", "opencl"].name == "staged through the host"
        x = ad.tensor([1.0, 2.0], requires_grad=True)
        ad.compile(lambda y: (y * y).sum())(x.to(device)).backward()
        assert (x.grad.tolist(), x.grad.device) == ([2, 4], x.device)
        with pytest.raises(ad.ArgumentError, match="already"):
            ad.register_backend("host", HostBackend)
