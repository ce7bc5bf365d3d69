"""A new user's mistakes give errors that name the cause and the remedy."""

import dataclasses
import functools
import inspect

import numpy as np
import pytest

import autodiff as ad
import autodiff.nn.functional as F
from autodiff import cli, nn, optim
from autodiff.nn.utils import rnn

M, X, Y = nn.Linear(4, 3), ad.ones(5, 4), ad.tensor([0, 1, 2, 0, 1])
LOSSES = [name for name in F.__all__ if name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"]

# Stand-ins, so that these tests need no PyTorch.
TorchTensor = type("Tensor", (), {"__module__": "torch", "__dlpack__": None, "layout": "torch.strided"})
TorchLinear = type("Linear", (), {"__module__": "torch.nn.modules.linear"})
T = TorchTensor()


class HalfPorted(nn.Module):
    def __init__(self):
        self.head = TorchLinear()

    def forward(self, x):
        return self.head(x)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 3)]

    def forward(self, x):
        return self.layers[0](x)


def captured(function, *args):
    return lambda: ad.capture(function, *args)


MISTAKES = {
    "torch input": (lambda: M(T), r"torch\.Tensor; use autodiff\.tensor\(\).*import of torch"),
    "torch operand": (lambda: X + T, r"torch\.Tensor"),
    "torch comparison": (lambda: X == T, r"torch\.Tensor"),
    "torch argument": (lambda: ad.add(X, T), r"torch\.Tensor.*import of torch"),
    "torch indices": (lambda: nn.Embedding(5, 3)(T), r"not a torch\.Tensor"),
    "torch parameter": (lambda: nn.Parameter(T), r"torch\.Tensor.*import of torch"),
    "torch buffer": (lambda: nn.Module().register_buffer("b", T), r"torch\.Tensor.*import of torch"),
    "torch state": (lambda: M.load_state_dict({"weight": T, "bias": T}), r"(?s)torch\.Tensor.*autodiff\.tensor\(value"),
    "torch layer": (lambda: nn.Sequential(TorchLinear()), r"torch\.Linear; take it from autodiff\.nn"),
    "torch model": (lambda: optim.SGD([T]), r"torch\.Tensor; build the model from autodiff\.nn"),
    "case": (lambda: nn.Relu, "nearest name is 'ReLU'"),
    "typo": (lambda: nn.Linaer, "nearest name is 'Linear'"),
    "lazy name": (lambda: ad.complie, "nearest name is 'compile'"),
    "init": (lambda: nn.init.xavier_uniform, "nearest name is 'xavier_uniform_'"),
    "utils": (lambda: nn.utils.stateless, r"'stateless': PyTorch's is not supported here; docs/pytorch\.md"),
    "loss from data": (lambda: nn.CrossEntropyLoss(M(X), Y), r"loss first.*CrossEntropyLoss\(\)\(input, target\)"),
    "layer from data": (lambda: nn.ReLU(X), r"layer first.*ReLU\(\)\(input\)"),
    "bare layer from data": (lambda: nn.Sigmoid(X), "layer first"),
    "list of layers": (lambda: nn.Sequential([M]), r"\*layers"),
    "generator of layers": (lambda: nn.Sequential(m for m in [M]), r"\*layers"),
    "class of layer": (lambda: nn.Sequential(M, nn.ReLU), r"the class ReLU.*nn\.ReLU\(\)"),
    "function as layer": (lambda: nn.ModuleList([F.relu]), "a function; use a layer"),
    "model's state": (lambda: optim.Adam(M.parameters()).load_state_dict(M.state_dict()), r"'weight'.*model\.load"),
    "path as state": (lambda: optim.Adam(M.parameters()).load_state_dict("a.pt"), r"optimizer\.state_dict.*a str"),
    "model to optimize": (lambda: optim.Adam(M), r"a Linear; pass model\.parameters\(\)"),
    "method to optimize": (lambda: optim.Adam(M.parameters), r"a method; pass model\.parameters\(\)"),
    "model in a group": (lambda: optim.SGD([{"params": M}]), r"pass model\.parameters\(\)"),
    "model to clip": (lambda: nn.utils.clip_grad_norm_(M, 1), r"pass model\.parameters\(\)"),
    "captured mask": (captured(lambda x, y: x[y > 0], X, Y), r"ignore_index.*mask\.nonzero\(\) outside"),
    "captured one_hot": (captured(lambda y: F.one_hot(y), Y), "Pass num_classes"),
    "captured packing": (captured(lambda x, n: rnn.pack_padded_sequence(x, n), X, Y[:4]), "packing.*padded.*mask"),
    "captured packed input": (captured(lambda x: nn.GRU(4, 3)(rnn.pack_sequence([x])), X), "packing.*padded.*mask"),
    "NumPy indices": (lambda: nn.Embedding(5, 3)(Y.numpy()), r"numpy\.ndarray; use autodiff\.tensor"),
    "float indices": (lambda: nn.Embedding(5, 3)(X), r"not a float32\[5, 4\]; .*\.long\(\)"),
}

NOTES = {
    "list": (lambda: M(X.tolist()), ["layer Linear, called with a list", "use autodiff.tensor()"]),
    "tuple": (
        lambda: nn.Sequential(nn.GRU(4, 3), nn.Linear(3, 2))(X),
        ["layer Linear, called with a tuple (float32[5, 3] on cpu, float32[1, 3] on cpu)", "its first item"],
    ),
    "tuple to a function": (lambda: nn.Tanh()((X, X)), ["layer Tanh", "its first item"]),
    "torch": (lambda: nn.Conv1d(5, 2, 1)(T), ["layer Conv1d, called with a torch.Tensor", "import of torch"]),
    "keyword": (lambda: nn.GRU(4, 3)(input=X.tolist()), ["GRU, called with input=a list", "autodiff.tensor()"]),
    "shape": (lambda: nn.Sequential(M, M)(X), ["layer Linear, called with float32[5, 3] on cpu"]),
    "torch member": (lambda: HalfPorted()(X), ["layer HalfPorted", "'head' is a torch.Linear"]),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_error_gives_the_remedy(name):
    mistake, message = MISTAKES[name]
    with pytest.raises(ad.AutodiffError, match=message):
        mistake()


@pytest.mark.parametrize("name", NOTES)
def test_a_note_names_the_innermost_layer(name):
    mistake, parts = NOTES[name]
    with pytest.raises((TypeError, AttributeError, RuntimeError)) as caught:
        mistake()
    assert all(part in note for part, note in zip(parts, caught.value.__notes__, strict=True))


def test_an_error_that_takes_no_note_passes_through():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    class Raising(nn.Module):
        def forward(self):
            raise Frozen

    with pytest.raises(Frozen):
        Raising()()


@pytest.mark.parametrize("convert", [ad.Tensor.numpy, ad.Tensor.tolist, lambda _: T], ids=["numpy", "list", "torch"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_asks_for_tensors(name, convert):
    loss = getattr(F, name)
    required = [p.name for p in inspect.signature(loss).parameters.values() if p.default is p.empty]
    given = dict.fromkeys(required, X)
    if name in ("cross_entropy", "nll_loss", "multi_margin_loss", "cosine_embedding_loss"):
        given["target"] = Y
    if name == "ctc_loss":
        given = {"log_probs": X, "targets": Y[1:3]}
        loss = functools.partial(loss, input_lengths=[5], target_lengths=[2])
    for key, tensor in given.items():
        try:
            result = loss(*{**given, key: convert(tensor)}.values())
        except ad.DTypeError as error:
            assert f"{name}: {key} must be a tensor, not " in str(error) and "autodiff.tensor()" in str(error)
        else:  # arithmetic takes NumPy's arrays
            assert isinstance(convert(tensor), np.ndarray) and result.item() == loss(**given).item()


@pytest.mark.parametrize("name", [name for name in nn.__all__ if name.endswith("Loss")])
def test_each_loss_must_be_constructed_first(name):
    with pytest.raises(ad.DTypeError, match="construct the loss first"):
        getattr(nn, name)(X, Y)


def test_constructors_that_do_take_tensors():
    class Scaled(nn.MSELoss):
        def __init__(self, scale: float, shift: float):
            super().__init__()

    Scaled(X, X), nn.Identity(X), nn.ParameterList(X), nn.NLLLoss(X[0], True)
    nn.BCEWithLogitsLoss(X[0], None, None, "sum", X[0])


def test_the_warning_about_broadcasting_points_to_the_caller():
    with pytest.warns(UserWarning, match="broadcast") as caught:
        F.mse_loss(X, X[0])
    assert caught[0].filename == __file__


@pytest.mark.parametrize(("layer", "input"), [(M, X), (nn.Embedding(5, 3), Y), (nn.LayerNorm(4), X)])
def test_a_model_that_was_not_moved(layer, input, device):
    if device.type == "cpu":
        pytest.skip("needs a second device")
    with pytest.raises(ad.DeviceError, match=rf"model\.to\('{device}'\)"):
        layer(input.to(device))


def test_what_was_left_on_the_cpu_is_named(device):
    if device.type == "cpu":
        pytest.skip("needs a second device")
    scores = M(X).to(device)
    with pytest.raises(ad.DeviceError, match=rf"but target \(int64\[5\]\) is on cpu; move it with .to\('{device}'\)"):
        F.cross_entropy(scores, Y)
    with pytest.raises(ad.DeviceError, match=r"but weight \(float32\[3\]\) is on cpu"):
        nn.CrossEntropyLoss(weight=ad.ones(3))(scores, Y.to(device))
    with pytest.raises(ad.DeviceError, match=r"Listed\.layers is a plain list"):
        Listed().to(device)(X.to(device))


@pytest.mark.parametrize("compile", [lambda f: f, ad.compile], ids=["eager", "compiled"])
def test_logits_for_probabilities(device, compile):
    x = X.to(device)
    with pytest.raises(ad.ArgumentError, match="binary_cross_entropy was not between 0 and 1"):
        compile(F.binary_cross_entropy)(5 * x, x).item()


@pytest.mark.parametrize("layer", [nn.LayerNorm(4), nn.GroupNorm(2, 4), nn.BatchNorm1d(4)], ids=str)
def test_float64_data_for_a_float32_norm(layer):
    with pytest.raises(ad.DTypeError, match=r"float64\[5, 4\] meets a float32\[4\]"):
        layer(X.double())
    assert layer(X.bfloat16()).dtype is ad.bfloat16


@pytest.mark.parametrize("command", ["train", "devices", "parity"])
def test_an_unknown_option_points_to_the_subcommands_help(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main([command, "--devcie", "cpu"])
    assert f"(see autodiff {command} --help)" in capsys.readouterr().err
