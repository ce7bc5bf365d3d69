"""PyTorch opens what `save(format="torch")` writes, and whole modules go both ways."""

import io
import sys
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch

import autodiff as ad
from dispatch import dtypes
from tests.autodiff.saving.test_torch_format import negate, written
from tests.processes import finish, start
from tests.torch_parity.files.test_checkpoints import written as written_by_pytorch

ZIPPED = pytest.mark.parametrize("zipped", [True, False])


def opened(value, zipped=True):
    return torch.load(written(value, _use_new_zipfile_serialization=zipped), weights_only=True)


@ZIPPED
def test_every_dtype_from_every_device(zipped, device):
    ours = [ad.tensor([0, 1, 100], device=device).to(dtype) for dtype in dtypes.ALL]
    file = written([*ours, *dtypes.ALL], _use_new_zipfile_serialization=zipped)
    theirs = torch.load(file, "cpu" if device.type == "cuda" else None, weights_only=True)
    for x, y, dtype in zip(ours, theirs, theirs[len(ours) :]):
        assert (y.dtype, dtype, y.tolist()) == (getattr(torch, x.dtype.name), y.dtype, x.tolist())


@ZIPPED
def test_views_parameters_and_plain_values(zipped):
    base, parameter = ad.arange(6.0).reshape(2, 3), ad.nn.Parameter(ad.ones(2))
    parameter.decays = False
    state = OrderedDict(a=ad.zeros(0, 3), b=ad.tensor(1.0, requires_grad=True))
    state._metadata = {"": {"version": 2}}
    plain = [None, 2**70, "naïve", base.device.type, b"\xff", {1}, Counter("aab"), 1j]
    value = [base, base.T[1:], parameter, parameter, ad.nn.Buffer(ad.ones(1), persistent=False), state, plain]
    whole, part, first, second, buffer, state, their_plain = opened(value, zipped)
    whole += 1
    assert (part.tolist(), part.stride(), their_plain) == ([[2, 5], [3, 6]], (1, 3), plain)
    assert type(first) is torch.nn.Parameter and first is second and first.requires_grad and not first.decays
    assert isinstance(buffer, torch.nn.Buffer) and not buffer.persistent
    assert state._metadata == {"": {"version": 2}} and state["a"].shape == (0, 3) and state["b"].requires_grad
    size, *devices = opened([ad.Size([2]), *map(ad.device, ["cpu", "cuda:1", "opencl:1", "meta"])], zipped)
    assert type(size) is torch.Size and list(map(str, devices)) == ["cpu", "cuda:1", "opencl:1", "meta"]


def test_numpy_values_need_what_they_need_in_pytorchs_own_files():
    value = [np.arange(3, dtype=np.uint32), np.float64(0.5)]
    makers = [x.__reduce__()[0] for x in value]
    with torch.serialization.safe_globals([*makers, np.ndarray, np.dtype, *(type(x.dtype) for x in value)]):
        array, number = opened(value)
    assert (array.dtype, array.tolist(), type(number), number) == (np.uint32, [0, 1, 2], np.float64, 0.5)


@pytest.mark.parametrize("limit", [zipfile.ZIP64_LIMIT, 100])
def test_a_file_can_be_mapped_with_or_without_zip64(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", limit)
    ad.save(ours := [ad.rand(n) for n in (3, 50, 7)], tmp_path / "a.pt", format="torch")
    theirs = torch.load(tmp_path / "a.pt", mmap=True, weights_only=True)
    assert [(x.tolist(), x.data_ptr() % 64) for x in theirs] == [(x.tolist(), 0) for x in ours]


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
def test_pytorch_resumes_our_training(name):
    def trainer(lib):
        model = lib.nn.Sequential(lib.nn.Linear(2, 3, bias=False), lib.nn.BatchNorm1d(3))
        optimizer = getattr(lib.optim, name)(model.parameters(), lr=0.1)
        return model, optimizer, lib.optim.lr_scheduler.MultiStepLR(optimizer, [2])

    def train(lib, model, optimizer, scheduler):
        optimizer.zero_grad()
        model(lib.tensor([[1.0, 2], [0, -1], [3, 1]])).exp().sum().backward()
        optimizer.step()
        scheduler.step()

    ours, theirs = trainer(ad), trainer(torch)
    train(ad, *ours)
    for holder, state in zip(theirs, opened([holder.state_dict() for holder in ours])):
        holder.load_state_dict(state)
    for _ in range(2):
        train(ad, *ours), train(torch, *theirs)
    for x, y in zip(ours[0].state_dict().values(), theirs[0].state_dict().values(), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4)


LAYERS = {
    "Conv1d(3, 2, 2, padding=1, padding_mode='reflect')": [(2, 3, 4)],
    "Conv2d(3, 2, (2, 3), padding='same', padding_mode='circular')": [(2, 3, 4, 4)],
    "ConvTranspose2d(3, 2, 2, stride=2)": [(2, 3, 4, 4)],
    "Sequential(nn.BatchNorm2d(3), nn.ReLU6(), nn.ZeroPad2d(1), nn.MaxPool2d(2), nn.Flatten())": [(2, 3, 4, 4)],
    "Sequential(nn.AvgPool1d(2), nn.Upsample(scale_factor=2), nn.GroupNorm(1, 3), nn.GELU())": [(2, 3, 4)],
    "LSTM(4, 3, 2, bidirectional=True, proj_size=2)": [(2, 3, 4)],
    "GRU(4, 3, bias=False)": [(2, 3, 4)],
    "RNN(4, 3, nonlinearity='relu')": [(2, 3, 4)],
    "RNNCell(4, 3, nonlinearity='relu')": [(2, 4)],
    "GRUCell(4, 3)": [(2, 4)],
    "LSTMCell(4, 3)": [(2, 4)],
    "MultiheadAttention(4, 2, kdim=3)": [(2, 3, 4), (2, 3, 3), (2, 3, 4)],
    "Transformer(4, 2, 1, 1, 8, activation='gelu', batch_first=True)": [(2, 3, 4), (2, 3, 4)],
    "TransformerEncoderLayer(4, 2, 8, activation=lib.tanh)": [(2, 3, 4)],
    "PairwiseDistance(1)": [(2, 4), (2, 4)],
}


def result(lib, layer, shapes):
    random = np.random.default_rng(0)
    output = layer.eval()(*(lib.tensor(random.normal(size=shape).astype("f")) for shape in shapes))
    return (output[0] if isinstance(output, tuple) else output).detach().numpy()


def doubled_input(module, args, kwargs):
    return (args[0] * 2,), kwargs


def stamp(module, state, prefix, metadata):
    state["stamp"] = 1


def crossed(layer):
    """Saved whole by its own library, and loaded by the other."""
    if isinstance(layer, ad.nn.Module):
        return torch.load(written(layer, allow_pickle=True), weights_only=False)
    return ad.load(written_by_pytorch(layer), allow_pickle=True)


@pytest.mark.parametrize(("lib", "other"), [(ad, torch), (torch, ad)], ids=["to PyTorch", "from PyTorch"])
class TestWholeModules:
    @pytest.mark.parametrize("source", LAYERS)
    def test_the_same_result(self, source, lib, other):
        layer = eval(f"nn.{source}", {"nn": lib.nn, "lib": lib})
        twin = crossed(layer)
        assert all(isinstance(module, other.nn.Module) for module in twin.modules())
        assert list(twin.state_dict()) == list(layer.state_dict()) and repr(twin)
        np.testing.assert_allclose(result(other, twin, LAYERS[source]), result(lib, layer, LAYERS[source]), atol=1e-5)

    def test_hooks_keep_their_options(self, lib, other):
        layer = lib.nn.Identity()
        layer.register_forward_pre_hook(doubled_input, with_kwargs=True)
        layer.register_forward_hook(negate)
        layer.register_state_dict_post_hook(stamp)
        twin = crossed(layer)
        assert twin(other.ones(1)).tolist() == [-2] and twin.state_dict() == {"stamp": 1}

    def test_containers_of_parameters(self, lib, other):
        listed = crossed(lib.nn.ParameterList([lib.ones(1), lib.zeros(2)]))
        named = crossed(lib.nn.ParameterDict({"a": lib.ones(1)}))
        assert [x.tolist() for x in (*listed, *named.values())] == [[1], [0, 0], [1]]


def test_every_layer_from_pytorch_has_the_attributes_that_ours_would():
    """So that a new attribute of one of our layers cannot be forgotten in `saving/pytorch/layers.py`."""
    checked = 0
    for name, kind in vars(ad.nn).items():
        if not (isinstance(kind, type) and issubclass(kind, ad.nn.Module)) or name.startswith("Lazy"):
            continue
        for arguments in [(), (4,), (4, 4), (4, 4, 3), (1, (2, 2))]:
            try:
                ours, theirs = kind(*arguments), getattr(torch.nn, name)(*arguments)
            except (AttributeError, KeyError, TypeError, ValueError):
                continue
            assert vars(ours).keys() - vars(crossed(theirs)).keys() == set(), name
            checked += 1
            break
    assert checked > 100


class Block(torch.nn.Module):
    def __init__(self, nn=torch.nn):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.layer.register_forward_hook(negate)

    def forward(self, x):
        return x + self.layer(x)


@ZIPPED
def test_a_class_of_ones_own_must_be_built_on_autodiff_by_then(zipped, monkeypatch):
    data = written_by_pytorch(block := Block(), zipped).getvalue()
    with pytest.raises(ad.FileFormatError, match="Block, which is built on the real PyTorch"):
        ad.load(io.BytesIO(data), allow_pickle=True)
    monkeypatch.setattr(sys.modules[__name__], "Block", type("Block", (ad.nn.Module,), {"forward": Block.forward}))
    twin = ad.load(io.BytesIO(data), allow_pickle=True)
    np.testing.assert_allclose(result(ad, twin, [(3, 2)]), result(torch, block, [(3, 2)]), atol=1e-6)


def from_an_old_version():
    del (layer := torch.nn.LayerNorm(2)).eps
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.optim.SGD([torch.ones(1)]), "SGD, which nothing here can stand for.*state_dict"),
        (from_an_old_version, "without the attribute 'eps'"),
        (lambda: torch.eye(2).to_sparse(), "to_dense"),
        (lambda: torch.nn.ParameterList(["text"]), "other than parameters"),
    ],
)
def test_what_cannot_be_stood_for_says_why(make, reason):
    with pytest.raises(ad.FileFormatError, match=reason):
        ad.load(written_by_pytorch(make()), allow_pickle=True)


def test_layers_that_were_declared_safe_stand_for_pytorchs():
    layer = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh())
    with ad.serialization.safe_globals([ad.nn.Sequential, ad.nn.Linear, ad.nn.Tanh]):
        twin = ad.load(written_by_pytorch(layer), weights_only=True)
    np.testing.assert_allclose(result(ad, twin, [(3, 2)]), result(torch, layer, [(3, 2)]), atol=1e-6)


def test_what_a_script_saves_under_run_opens_in_pytorch(device, tmp_path):
    (script := tmp_path / "save.py").write_text(
        "import torch; torch.save([torch.ones(1).cuda(), torch.__version__], __file__ + '.pt')"
    )
    finish(start(f"from autodiff.cli import main; main({['run', '--device', str(device), str(script)]})"))
    x, version = torch.load(f"{script}.pt", "cpu" if device.type == "cuda" else None, weights_only=True)
    assert x.tolist() == [1] and type(version) is str
