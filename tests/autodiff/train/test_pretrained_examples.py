"""The examples that load published weights, given a folder of tiny random ones."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad

EXAMPLES = Path(__file__).parents[3] / "examples"
WORDS = ["one", "two", "three", "four", "five"]


def example(name):
    return runpy.run_path(str(EXAMPLES / name))


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setenv("AUTODIFF_DEVICE", "cpu")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        example(name)["main"]()
        return capsys.readouterr().out

    return run


def write_gpt2(folder, width=8):
    shapes = {"wte.weight": (len(WORDS), width), "wpe.weight": (16, width)}
    layers = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for name, (inputs, outputs) in layers.items():
        shapes |= {f"h.0.{name}.weight": (inputs * width, outputs * width), f"h.0.{name}.bias": (outputs * width,)}
    shapes |= {f"{name}.{part}": (width,) for name in ("h.0.ln_1", "h.0.ln_2", "ln_f") for part in ("weight", "bias")}
    ad.save({f"transformer.{name}": ad.randn(shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    config = {"n_head": 2, "n_embd": width, "n_layer": 1, "n_positions": 16, "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "gpt2", "vocab_size": len(WORDS)}))


def test_gpt2_continues_a_prompt(run, tmp_path):
    tokenizers = pytest.importorskip("tokenizers", minversion="1")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "one"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write_gpt2(tmp_path)
    words = run("gpt2_generate.py", "two five", "--model", tmp_path, "--tokens", 6).split()
    assert words[:2] == ["two", "five"] and len(words) == 8 and set(words) <= set(WORDS)


def test_resnet_learns_new_classes(run, tmp_path):
    image = pytest.importorskip("PIL.Image")
    ad.save(example("resnet_finetune.py")["ResNet18"](4, 7).state_dict(), tmp_path / "model.safetensors")
    random = np.random.default_rng(0)
    for name, low in {"dark": 0, "light": 200}.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for n in range(10):
            image.fromarray(random.integers(low, low + 50, (9, 12), np.uint8)).save(tmp_path / f"data/{name}/{n}.png")
    output = run("resnet_finetune.py", "--model", tmp_path, "--data", tmp_path / "data", "--size", 8, "--epochs", 8)
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", output)]
    assert len(losses) == 8 and losses[-1] < 0.7 * losses[0]
