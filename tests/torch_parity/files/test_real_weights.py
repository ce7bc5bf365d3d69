"""The examples' models against those of `transformers`, on published weights. It downloads 400 MB."""

import json
import os
import re

import numpy as np
import pytest
import safetensors.torch
import torch

import autodiff as ad
from autodiff.testing import make_tensor
from tests.autodiff.onnx.running import assert_agrees, exported
from tests.autodiff.onnx.test_models import gpt2_scores
from tests.autodiff.train.test_pretrained_examples import example

pytestmark = pytest.mark.skipif(os.environ.get("AUTODIFF_TEST_PROFILE") != "long", reason="needs the long profile")
GPT2, RESNET = "distilbert/distilgpt2", "timm/resnet18.a1_in1k"
# From timm's names to those of `transformers`, whose ResNet is the same network.
RENAMED = {
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^layer(\d)": lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers",
    r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
    r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"^fc": "classifier.1",
}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def test_gpt2(transformers, device):
    tokens = transformers.AutoTokenizer.from_pretrained(GPT2)("The lighthouse keeper woke at dawn, and")["input_ids"]
    with torch.no_grad():
        expected = transformers.GPT2LMHeadModel.from_pretrained(GPT2).eval()(torch.tensor([tokens])).logits[0]
    scores_after = example("gpt2_generate.py")["load"](GPT2, len(tokens), device)
    actual = [scores_after(token, position).numpy(force=True) for position, token in enumerate(tokens)]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


def test_resnet(transformers, device):
    from huggingface_hub import hf_hub_download

    weights = safetensors.torch.load_file(hf_hub_download(RESNET, "model.safetensors"))
    for old, new in RENAMED.items():
        weights = {re.sub(old, new, name): tensor for name, tensor in weights.items()}
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "num_labels": 1000}
    theirs = transformers.ResNetForImageClassification(transformers.ResNetConfig(layer_type="basic", **sizes))
    theirs.load_state_dict(weights)
    ours = example("resnet_finetune.py")["load"](RESNET).to(device).eval()
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
    with torch.no_grad(), ad.no_grad():
        expected = theirs.eval()(torch.tensor(images)).logits
        actual = ad.compile(ours)(ad.tensor(images, device=device))
    np.testing.assert_allclose(actual.numpy(force=True), expected, rtol=0, atol=1e-3)


def test_gpt2_in_onnxruntime():
    file_of, network = (example("gpt2_generate.py")[name] for name in ("file_of", "GPT2"))
    config, weights = json.loads(file_of(GPT2, "config.json").read_text()), ad.load(file_of(GPT2, "model.safetensors"))
    theirs, ours = gpt2_scores(network(config, weights, 16), [464, 46371, 28356, 19092, 379, 17577])
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-3)


def test_resnet_in_onnxruntime():
    model = example("resnet_finetune.py")["load"](RESNET).eval()
    proto = exported(model, ad.zeros(1, 3, 224, 224), input_names=["x"], dynamic_axes={"x": [0]})
    assert_agrees(proto, model, make_tensor((3, 3, 224, 224)), tolerance=1e-3)
