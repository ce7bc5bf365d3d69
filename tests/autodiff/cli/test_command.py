"""The command, as its user sees it."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import autodiff as ad
from autodiff.cli import main, train
from autodiff.train.history import can_plot
from tests.autodiff.datasets.files import write_folder

CLASSIFIER = """
#include <stdio.h>
#include "model.h"
static model_model model;
int main(void) {
    float image[model_INPUT0_SIZE], scores[model_OUTPUT0_SIZE];
    model_reset(&model);
    while (fread(image, sizeof image, 1, stdin) && model_run(&model, image, scores) == model_OK)
        fwrite(scores, sizeof scores, 1, stdout);
}
"""


def trained(capsys, *arguments):
    assert main(["train", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_digits_reach_97_percent(device, capsys):
    result = trained(capsys, "--device", device)
    assert result["device"] == str(device) and result["seconds"] > 0
    assert 0.97 <= result["test_accuracy"] <= 1


def test_a_folder_of_images_that_are_not_square(tmp_path, capsys):
    write_folder(tmp_path, zipped=True, size=(5, 9))
    assert trained(capsys, tmp_path, "--device", "cpu", "--epochs", 30)["test_accuracy"] == 1


def test_exports_classify_as_the_trained_model_did(tmp_path, capsys):
    result = trained(capsys, "--device", "cpu", "--epochs", 2, "--out", tmp_path, "--export", "onnx,c")
    images, labels = ad.datasets.digits().test
    pixels = images[:, None].astype(np.float32)
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["scores"], {"images": pixels})
    assert (scores.argmax(1) == labels).mean() == pytest.approx(result["test_accuracy"])
    (tmp_path / "main.c").write_text(CLASSIFIER)
    subprocess.run(["cc", "-O1", "main.c", "model.c", "-lm"], cwd=tmp_path, check=True)
    written = subprocess.run([tmp_path / "a.out"], input=pixels.tobytes(), capture_output=True, check=True).stdout
    np.testing.assert_allclose(np.frombuffer(written, np.float32).reshape(scores.shape), scores, atol=1e-4)

    trained(capsys, "--device", "cpu", "--epochs", 1, "--out", tmp_path)
    assert [path.name for path in tmp_path.glob("model.*")] == ["model.safetensors"]


def test_the_seed_fixes_the_result(capsys):
    scores = [
        trained(capsys, "--model", "mlp", "--device", "cpu", "--epochs", 1, "--seed", seed)["test_accuracy"]
        for seed in (1, 2, 1)
    ]
    assert scores[0] == scores[2] != scores[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "is not digits, fashion-mnist or a folder"),
        (["--device", "cpu:7"], "no such index"),
        (["--device", "cpu,cpu"], "mpiexec -n 2"),
        (["--resume"], "needs --out"),
        (["--device", "abacus"], "no backend named"),
        (["--device", "?"], "does not name a device"),
        (["cut", "--device", "cpu"], "train-labels-idx1-ubyte is truncated"),
        (["narrow", "--device", "cpu"], "use --model mlp"),
    ],
)
def test_an_expected_error_is_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "narrow", size=(3, 2))
    write_folder(tmp_path / "cut")
    (tmp_path / "cut/train-labels-idx1-ubyte").write_bytes(b"\0\0")
    assert main(["train", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("arguments", [[], ["train", "--epochs", "0"], ["train", "--model", "vit"]])
def test_bad_usage_is_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_devices_accounts_for_every_kind():
    command = [sys.executable, "-m", "autodiff", "devices"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    lines = output.splitlines()
    for kind in ("cpu", "cuda", "opencl"):
        line = next(line for line in lines if line.startswith(kind))
        assert ("not available: " in line) == all(device.type != kind for device in ad.devices())
    assert "staged through the host" in output and lines[-1] == f"best device: {ad.best_device()}"


def test_out_and_resume(tmp_path, capsys, monkeypatch):
    arguments = ["--model", "mlp", "--device", "cpu", "--epochs", "2", "--out"]
    whole = trained(capsys, *arguments, tmp_path / "whole")
    names = {"model.safetensors", "best.safetensors", "last.safetensors", "metrics.csv"}
    assert {path.name for path in (tmp_path / "whole").iterdir()} == names | ({"loss.png"} if can_plot() else set())

    def interrupt(self):
        if self.generator.counter:
            raise KeyboardInterrupt
        return batches(self)

    batches = train._Shuffled.__iter__
    with monkeypatch.context() as patch:
        patch.setattr(train._Shuffled, "__iter__", interrupt)
        assert main(["train", *arguments, str(tmp_path / "broken"), "--resume"]) == 130
    assert len((tmp_path / "broken/metrics.csv").read_text().splitlines()) == 2
    assert trained(capsys, *arguments, tmp_path / "broken", "--resume")["test_accuracy"] == whole["test_accuracy"]
    assert len({(tmp_path / run / "model.safetensors").read_bytes() for run in ("whole", "broken")}) == 1
    assert main(["train", *arguments, str(tmp_path / "broken"), "--resume", "--epochs", "3"]) == 1
    assert "its --epochs was 2 and is now 3" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1"])
def test_resume_refuses_other_data_of_the_same_shape(name, tmp_path, capsys):
    write_folder(tmp_path / "data")
    arguments = [str(tmp_path / "data"), "--model", "mlp", "--device", "cpu", "--epochs", "1", "--resume"]
    arguments += ["--out", str(tmp_path / "run")]
    trained(capsys, *arguments)
    path = tmp_path / "data" / f"{name}-ubyte"
    contents = path.read_bytes()
    path.write_bytes(contents[:-1] + bytes([not contents[-1]]))
    assert main(["train", *arguments]) == 1
    assert "its data's checksum was" in capsys.readouterr().err


def test_a_tilde_is_the_home_folder_and_a_new_run_leaves_no_earlier_results(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "data")
    arguments = ["~/data", "--model", "mlp", "--device", "cpu", "--epochs", "1", "--out=~/run"]
    trained(capsys, *arguments)
    assert (tmp_path / "run/model.safetensors").exists() and not (tmp_path / "~").exists()
    monkeypatch.setattr(train, "LEARNING_RATE", 1e30)
    assert main(["train", *arguments, "--batch-size", "2"]) == 1
    assert "NaN or infinite at step 2 of epoch 1" in capsys.readouterr().err.splitlines()[-1]
    assert {path.name for path in (tmp_path / "run").iterdir()} == {
        "last.safetensors",
        "best.safetensors",
        "metrics.csv",
    }
