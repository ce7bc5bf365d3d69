"""`export`'s arguments and refusals, and what it does to the model and the disk."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.testing import make_tensor
from tests.autodiff.onnx.running import assert_agrees, exported, operators, run
from tests.processes import finish, start

X = make_tensor((4, 20))


def network():
    return nn.Sequential(nn.Linear(20, 30), nn.BatchNorm1d(30), nn.Dropout(), nn.Linear(30, 2))


def names(entries):
    return [entry.name for entry in entries]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + ad.randint(9, x.shape), r"randint, which needs random_bits, in 1 has no ONNX form"),
        (lambda x: x.long() << 2, "needs shift_left"),
        (lambda x: x * x.sum().item(), "no ONNX form, since .*item"),
        (lambda x: x[x > 0], "no ONNX form, since .*mask"),
        (lambda x: x.index_add(0, ad.tensor([0]), x[:1]), "index_add.*no reduction in opset 13; choose a later"),
    ],
)
def test_an_operation_with_no_form_is_named_with_its_line(function, message, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"earlier")
    with pytest.raises(ad.UnsupportedError, match=f"test_export.py:{function.__code__.co_firstlineno}: .*{message}"):
        ad.onnx.export(nn.Sequential(nn.ReLU(), Calls(function)), X, path, opset_version=13)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"


def test_what_no_result_needs_is_left_out():
    assert operators(exported(lambda x: (ad.randint(9, (3,)), x.exp())[1], X)) == ["Exp"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset_version": 9}, "from 11 to 23"),
        ({"opset_version": 17.0}, "from 11 to 23"),
        ({"dynamic_axes": ["input"]}, "dynamic_axes must be a dict"),
        ({"kwargs": [1]}, "kwargs must be a dict"),
        ({"input_names": "x"}, "must be a list"),
        ({"output_names": ["a", "b"]}, "2 output_names were given for 1"),
        ({"input_names": ["x"], "output_names": ["x"]}, "two inputs or outputs are named 'x'"),
        ({"dynamic_axes": {"images": [0]}}, r"names 'images', but the inputs and outputs are \['input', 'output'\]"),
        ({"dynamic_axes": {"input": [2]}}, "no axis 2"),
        ({"dynamic_axes": {"input": {0: "n", 1: "n"}}}, "have the sizes 4 and 20"),
        ({"dynamic_shapes": {"x": {0: "n"}}}, "does not match"),
        ({"training": True}, "must be a TrainingMode"),
        ({"custom_opsets": {"mine": 1}}, "custom_opsets belongs to PyTorch"),
        ({"opset": 17}, "no argument 'opset'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ad.AutodiffError, match=message):
        exported(network(), X, **options)


def test_a_state_dict_is_no_model():
    with pytest.raises(ad.AutodiffError, match="load the state dict into it"):
        exported(network().state_dict(), X)


def test_values_that_would_be_frozen_are_refused():
    with pytest.raises(ad.DTypeError, match="ndarray, whose contents would be fixed"):
        exported(lambda x, y: x + ad.tensor(y), (X, X.numpy()))
    with pytest.raises(ad.DTypeError, match="returns a int"):
        exported(lambda x: (x, len(x)), X)


def test_nested_arguments_and_results():
    def function(pair, scale, *, shift):
        return {"sum": pair[0] * scale + pair[1] + shift, "none": None, "same": (pair[0], pair[0])}

    proto = exported(function, ([X, X], 2.0), kwargs={"shift": X[0]}, input_names=["a/b c"], output_names=["é"])
    assert names(proto.graph.input) == ["a/b c", "pair_1", "shift"]
    assert names(proto.graph.output) == ["é", "output_1", "output_2"]
    assert_agrees(proto, lambda a, b, c: function([a, b], 2.0, shift=c), X * 2, X + 1, X[1])
    older = exported(function, ([X, X], 2.0, {"shift": X[0]}), dynamo=False)
    assert operators(older) == operators(proto)


def test_it_exports_evaluation_and_leaves_the_model_as_it_was():
    model = network()
    model[1].eval()
    state, rng_state = {name: x.clone() for name, x in model.state_dict().items()}, ad.get_rng_state()
    proto = exported(model, X, verify=True)
    training = exported(model, X, training=ad.onnx.TrainingMode.TRAINING, verify=True)
    assert [x.training for x in model] == [True, False, True, True] and ad.equal(ad.get_rng_state(), rng_state)
    assert all(ad.equal(x, state[name]) for name, x in model.state_dict().items())
    assert "1.running_mean.next" in names(training.graph.output) and "RandomUniformLike" in operators(training)
    assert_agrees(proto, model.eval(), X + 1)


class Remembering(nn.Module):
    def __init__(self, total=None):
        super().__init__()
        self.total = total

    def forward(self, x):
        self.total = x * 2 if self.total is None else self.total + x
        return self.total


def test_attributes_that_forward_sets():
    exported(model := Remembering(), X, dynamic_axes={"x": [0]})
    assert model.total is None
    with pytest.raises(ad.UnsupportedError, match="reads total and replaces it"):
        exported(Remembering(ad.zeros(20)), X)


def test_modules_that_a_function_calls_are_treated_as_the_model():
    model = nn.Sequential(network(), Remembering())
    proto = exported(lambda x: model(x).exp(), X, dynamic_axes={"x": [0]})
    assert model.training and model[1].total is None and "model.0.0.weight" in names(proto.graph.initializer)
    assert_agrees(proto, lambda x: model.eval()(x).exp(), X[:3])


def test_the_older_spectral_norm():
    model = nn.utils.spectral_norm(nn.Linear(20, 3)).eval()
    assert_agrees(exported(model, X), model, X + 1)


def test_a_program_can_be_called():
    model = network().eval()
    program = ad.onnx.export(model, X, operator_export_type=ad.onnx.OperatorExportTypes.ONNX)
    assert ad.allclose(program(X + 1)[0], model(X + 1), atol=1e-5)
    with pytest.raises(ad.AutodiffError, match=r"takes the tensors \['input'\], but was given 2"):
        program(X, X)


@pytest.mark.parametrize("file", [io.StringIO(), b"model.onnx", 3])
def test_what_cannot_be_written_to(file):
    with pytest.raises(ad.AutodiffError, match="a path or to a file opened with 'wb'"):
        ad.onnx.export(network(), X, file)


@pytest.mark.parametrize("listed", [False, True])
def test_the_weights_of_a_model_too_large_for_one_file_go_in_a_second(listed, tmp_path, monkeypatch):
    monkeypatch.setattr("autodiff.export.onnx.files._LARGEST_INTERNAL", 2000)
    model, path = network().eval(), tmp_path / "model.onnx"
    program = ad.onnx.export(model, X, path, dynamic_axes={"input": [0]}, keep_initializers_as_inputs=listed)
    assert (tmp_path / "model.onnx.data").stat().st_size == 20 * 30 * 4
    assert_agrees(onnx.load(path), model, X[:3])
    with pytest.raises(ad.AutodiffError, match="a model of 2 GB or more needs a path"):
        program.save(io.BytesIO())


def test_weights_as_inputs():
    model = network().eval()
    bare = exported(model, X, export_params=False, verify=True)
    weights = [model.state_dict()[name] for name in names(bare.graph.input)[1:]]
    assert len(weights) == 8 and not bare.graph.initializer
    np.testing.assert_allclose(run(bare, X, *weights)[0], model(X).detach(), atol=1e-5)
    listed = exported(model, X, keep_initializers_as_inputs=True)
    assert names(listed.graph.input)[1:] == names(listed.graph.initializer)


def test_a_tied_weight_is_written_once():
    model = nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 1000, bias=False))
    model[1].weight = model[0].weight
    assert exported(model, ad.zeros(2, 3, dtype=ad.long)).ByteSize() < 1.1 * 1000 * 16 * 4


def test_external_data(tmp_path):
    model = network().eval()
    program = ad.onnx.export(model, X)
    program.save(path := tmp_path / "modèle.onnx", external_data=True)
    assert path.stat().st_size < 20 * 30 * 4 == (tmp_path / "modèle.onnx.data").stat().st_size
    assert_agrees(onnx.load(path), model, X)
    assert onnxruntime.InferenceSession(path).run(None, {"input": X.numpy()})[0].shape == (4, 2)


def test_the_missing_package_is_named():
    code = "import sys, autodiff as ad; sys.modules['onnx'] = None; ad.onnx.export(ad.relu, ad.zeros(1))"
    assert "needs onnx: pip install 'autodiff-dispatch[onnx]'" in finish(start(code), status=1)[1]
