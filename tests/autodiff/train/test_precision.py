import json

import pytest

import autodiff as ad
from autodiff.cli import main
from tests.autodiff.train.test_another_run import parts, train

LOW = pytest.mark.parametrize("low", ["bfloat16", "float16"])


@LOW
def test_the_command_learns_the_digits(low, tmp_path, capsys):
    main(["train", "--device", "cpu", "--model", "mlp", "--precision", low, "--out", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["test_accuracy"] > 0.95
    assert {x.dtype for x in ad.load(tmp_path / "model.safetensors").values()} == {ad.float32}
    assert ("scaler" in ad.load(tmp_path / "last.safetensors")) == (low == "float16")


@LOW
def test_a_resumed_run_ends_with_the_same_bits(low, tmp_path):
    precision, weights = getattr(ad, low), {}
    for name, stops, dtype in [("whole", [3], precision), ("resumed", [1, 3], precision), ("float32", [3], None)]:
        for epochs in stops:
            train(tmp_path / name, made := parts(), epochs=epochs, precision=dtype)
        weights[name] = made[0][0].weight.tolist()
    assert weights["whole"] == weights["resumed"] != weights["float32"]


def test_the_precision_may_change_on_resuming(tmp_path):
    for epochs, precision in enumerate([None, ad.float16, ad.bfloat16], 1):
        assert len(train(tmp_path, parts(), epochs=epochs, precision=precision)) == epochs


def test_an_unknown_precision_is_refused(tmp_path):
    with pytest.raises(ad.AutodiffError, match="precision must be"):
        train(tmp_path, parts(), precision="bf16")
