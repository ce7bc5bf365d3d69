"""Whole models give onnxruntime the answers that they give here, on inputs and at sizes that the export never saw."""

import json
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.nn import functional as F
from autodiff.testing import make_tensor
from benchmarks import workloads
from tests.autodiff.onnx.running import assert_agrees, exported, operators, run, shape_of
from tests.autodiff.train.test_pretrained_examples import example, write_gpt2

BATCH = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
OTHERS = "resnet resnet-wide depthwise autoencoder dilated gru mlp-wide encoder recommender graph"


@pytest.mark.parametrize("name", [*workloads.NAMES, *OTHERS.split()])
def test_a_benchmark(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(workloads.__file__).parent)
    source = workloads if name in workloads.NAMES else __import__("other_models")
    model, ((first, _), (fresh, _), *_) = source.network(ad, name, "cpu").eval(), source.batches(name)
    if name == "graph":  # whose rows are the nodes of one graph
        assert_agrees(exported(model, ad.tensor(first)), model, ad.tensor(fresh))
        return
    proto = exported(model, ad.tensor(first[:1]), **BATCH)
    assert shape_of(proto.graph.output[0])[0] == "batch"
    for size in (1, 9):
        assert_agrees(proto, model, ad.tensor(fresh[:size]))


def test_layers_are_onnxs_own_operators_under_their_modules_names():
    def nodes(name):
        proto = exported(workloads.network(ad, name, "cpu"), ad.tensor(workloads.batches(name)[0][0]))
        return [node.name for node in proto.graph.node], {x.name for x in proto.graph.initializer}

    stage = ["conv{}/Conv", "norm{}/BatchNormalization", "Relu", "MaxPool"]
    names, weights = nodes("cnn")
    assert names[:4] == [x.format(1) for x in stage] and names[8:] == ["Reshape", "head/Gemm"]
    assert {"conv1.weight", "norm2.running_var", "head.bias"} <= weights
    assert {"blocks.3.norm2/LayerNormalization", "token/Gather", "blocks.0/Gelu"} <= set(nodes("gpt")[0])
    assert "lstm/LSTM" in nodes("lstm")[0]


def test_the_resnet_example_at_any_image_size():
    model = example("resnet_finetune.py")["ResNet18"](4, 7).eval()
    proto = exported(model, make_tensor((1, 3, 64, 64)), input_names=["x"], dynamic_axes={"x": [0, 2, 3]})
    assert_agrees(proto, model, make_tensor((3, 3, 45, 70), seed=1))


def gpt2_scores(model, tokens):
    """From onnxruntime, with the caches that each call returns given to the next, and from the model."""
    proto = exported(model, (ad.tensor([0]), ad.tensor([0])))
    caches, theirs = [np.zeros(shape_of(x), np.float32) for x in proto.graph.input[2:]], []
    for position, token in enumerate(tokens):
        scores, *caches = run(proto, np.array([token]), np.array([position]), *caches)
        theirs.append(scores)
    assert [x.name for x in proto.graph.input[:3]] == ["token", "position", "cache.0.0"]
    assert [x.name for x in proto.graph.output[:2]] == ["output", "cache.0.0.next"]
    return theirs, [model(ad.tensor([token]), ad.tensor([position])).numpy() for position, token in enumerate(tokens)]


def test_the_gpt2_example_takes_and_returns_its_caches(tmp_path):
    write_gpt2(tmp_path)
    config, weights = json.loads((tmp_path / "config.json").read_text()), ad.load(tmp_path / "model.safetensors")
    theirs, ours = gpt2_scores(example("gpt2_generate.py")["GPT2"](config, weights, 6), [1, 4, 2, 2, 0])
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False}]
)
def test_a_recurrent_layer_takes_any_length(kind, options):
    model = kind(4, 6, **options)
    proto = exported(model, make_tensor((5, 2, 4)), input_names=["x"], dynamic_axes={"x": {0: "first", 1: "second"}})
    assert operators(proto).count(kind.__name__) == model.num_layers
    assert_agrees(proto, model, make_tensor((13, 1, 4), seed=1))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 8, 3, padding="same"), nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = F.gelu(F.max_pool1d(self.conv(x), 2, ceil_mode=True)).mT
        x = self.norm(self.attention(x, x, x)[0])
        x[:, 0] = 0
        return x.softmax(1), x.mean((1, 2)), x.argmax(-1)


@pytest.mark.parametrize("opset", range(11, 24))
def test_each_opset(opset):
    model = Mixed().eval()
    proto = exported(model, make_tensor((2, 4, 9)), opset_version=opset, dynamic_axes={"x": {0: "batch", 2: "time"}})
    assert proto.opset_import[0].version == opset
    assert_agrees(proto, model, make_tensor((5, 4, 20), seed=1))


@pytest.mark.parametrize("dtype", [ad.float64, ad.float16, ad.bfloat16])
def test_other_floats(dtype):
    proto = exported(Mixed().to(dtype).forward, make_tensor((2, 4, 9), dtype))
    assert proto.graph.input[0].type.tensor_type.elem_type == proto.graph.output[0].type.tensor_type.elem_type


def test_a_model_on_a_device_or_compiled_or_lazy(device):
    model, x = Mixed().to(device).eval(), make_tensor((2, 4, 9), device=device)
    with ad.lazy():
        proto = exported(ad.compile(model), x, **BATCH)
    assert_agrees(proto, model, make_tensor((3, 4, 9), seed=1, device=device))
