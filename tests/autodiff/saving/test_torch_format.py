"""Files in PyTorch's format, written and read back without PyTorch."""

import argparse
import dataclasses
import gzip
import io
import json
import pickle
import sys
import types
import zipfile
from collections import OrderedDict

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from tests.autodiff.saving.test_files import FILES, assert_same, sample
from tests.autodiff.saving.test_plain import plain_values
from tests.autodiff.saving.test_pytorch import assert_is_the_checkpoint


def written(value, **options):
    ad.save(value, file := io.BytesIO(), **{"format": "torch"} | options)
    return io.BytesIO(file.getvalue())


def unpickled(value, map_location=None, **options):
    return ad.load(written(value, allow_pickle=True, **options), map_location, allow_pickle=True)


@dataclasses.dataclass
class Settings:
    rate: float


class Marked(ad.Tensor):
    pass


class Scaled(nn.Parameter):
    pass


class Net(nn.Module):
    def __init__(self):
        self.embedding, self.rnn, self.head = nn.Embedding(5, 4), nn.LSTM(4, 4, 2), nn.Linear(4, 5)
        self.head.weight, self.activation = self.embedding.weight, nn.functional.gelu
        self.register_buffer("scale", ad.tensor(2.0), persistent=False)
        self.owners = [self]

    def forward(self, tokens):
        return self.head(self.activation(self.rnn(self.embedding(tokens))[0])) * self.scale


class RestoresItself(Net):
    def __setstate__(self, attributes):
        vars(self).update(attributes)


def negate(module, args, output):
    return -output


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_all_that_the_default_format_holds_comes_back(options, allow_pickle):
    value = sample() | {"leaves": [nn.Parameter(ad.ones(2)), nn.Buffer(ad.ones(1), persistent=False)]}
    value["plain"] = plain_values()
    assert_same(ad.load(written(value, **options), allow_pickle=allow_pickle), value)


def test_views_share_their_storage_again_on_their_own_device(device):
    base = ad.arange(6.0, device=device).reshape(2, 3)
    file = written([base, base.T[1:], base[0, 2].expand(4)])
    whole, part, repeated = ad.load(file)
    whole += 1
    assert (part.device, part.tolist(), repeated.tolist()) == (device, [[2, 5], [3, 6]], [3] * 4)
    assert ad.load(io.BytesIO(file.getvalue()), "cpu")[1].is_cpu


def test_a_checkpoint_of_pytorchs_can_be_saved_again():
    assert_is_the_checkpoint(ad.load(written(ad.load(FILES / "checkpoint.pt"))))
    assert_is_the_checkpoint(ad.load(FILES / "legacy.pt", allow_pickle=True))
    state = OrderedDict(weight=ad.ones(1))
    state._metadata = {"": {"version": 2}}
    assert ad.load(written(state))._metadata == state._metadata


def test_pending_lazy_values_are_saved():
    with ad.lazy():
        assert ad.load(written((ad.arange(4) * 2)[1:])).tolist() == [2, 4, 6]


@pytest.mark.parametrize("limit", [zipfile.ZIP64_LIMIT, 100])
def test_members_are_aligned_whether_or_not_they_need_zip64(limit, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", limit)
    values = [ad.rand(n) for n in (3, 50, 7)]
    file = written(values)
    assert [file.getvalue().index(x.numpy().tobytes()) % 64 for x in values] == [0, 0, 0]
    assert_same(ad.load(file), values)


def test_a_file_that_cannot_seek(tmp_path):
    with gzip.open(tmp_path / "a.gz", "wb") as file:
        ad.save(ad.ones(2), file, format="torch")
    with gzip.open(tmp_path / "a.gz") as file:
        assert ad.load(file).tolist() == [1, 1]


def test_a_failure_while_writing_leaves_the_old_file(tmp_path, monkeypatch):
    ad.save(1, path := tmp_path / "a.pt", format="torch")
    monkeypatch.setattr("autodiff.saving.pytorch.zipped.raw_bytes", lambda whole: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ad.save(ad.ones(1), path, format="torch")
    assert ad.load(path) == 1 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("torch", [None, types.ModuleType("torch")])
def test_nothing_is_asked_of_a_module_named_torch(torch, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", torch)
    layer, dtype, size = unpickled([nn.Linear(1, 2), ad.int8, ad.Size([2])])
    assert (type(layer), dtype, type(size)) == (nn.Linear, ad.int8, ad.Size)


@pytest.mark.parametrize(
    "make",
    [Net, lambda: Settings(1), lambda: Marked(1), lambda: Scaled(ad.ones(1)), lambda: negate, ad.Generator]
    + [lambda: np.zeros(1, "M8[s]"), lambda: np.ma.ones(1), lambda: Settings],
)
def test_objects_need_leave_to_be_saved_and_to_be_loaded(make):
    value = make()
    for format in ("torch", "safetensors") if not isinstance(value, ad.Tensor) else ("torch",):
        with pytest.raises(ad.DTypeError, match="allow_pickle=True"):
            written({"a": [value]}, format=format)
    with pytest.raises(ad.FileFormatError, match=r"allow_pickle=True|tolist"):
        ad.load(written(value, allow_pickle=True), weights_only=False)
    assert type(unpickled(value)) is type(value)


@pytest.mark.parametrize("kind", [Net, RestoresItself])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_module(kind, zipped, device):
    model, tokens = kind().to(device), ad.tensor([[1, 4], [0, 2]], device=device)
    model.handle = model.head.register_forward_hook(negate)
    optimizer = ad.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    value = model, optimizer, argparse.Namespace(settings=Settings(0.5))
    twin, twins_optimizer, arguments = unpickled(value, _use_new_zipfile_serialization=zipped)
    assert arguments == value[2] and twin.owners[0] is twin and twin.head.weight is twin.embedding.weight
    for net, steps in ((model, optimizer), (twin, twins_optimizer)):
        net(tokens).sum().backward()
        steps.step()
    assert_same(twin.state_dict(), model.state_dict())
    twin.handle.remove()
    assert twin(tokens).equal(-model(tokens)) and unpickled(model, "cpu").scale.is_cpu


def test_a_compiled_module_and_subclasses_of_tensors():
    model, marked = ad.compile(nn.Linear(2, 1)), Marked([1, 2])
    marked.unit = "m"
    twin, marked, view = unpickled([model, marked, marked[1:]])
    assert twin(ad.ones(2)).allclose(model(ad.ones(2)))
    assert (marked.unit, marked.tolist(), view.storage) == ("m", [1, 2], marked.storage)


def test_allowing_pickle_chooses_the_format_that_can_hold_one(tmp_path):
    ad.save(Settings(2), path := tmp_path / "a", allow_pickle=True)
    assert ad.load(path, None, pickle, allow_pickle=True, encoding="latin1") == Settings(2)


def test_a_class_that_has_gone_is_named(monkeypatch):
    file = written(Settings(1), allow_pickle=True)
    monkeypatch.delattr(sys.modules[__name__], "Settings")
    with pytest.raises(ad.FileFormatError, match=r"test_torch_format\.Settings, which cannot be imported"):
        ad.load(file, allow_pickle=True)


def test_options_that_cannot_be_honoured():
    for options, error, message in [
        ({"format": "onnx"}, ad.ArgumentError, "'safetensors' or 'torch'"),
        ({"format": "safetensors", "allow_pickle": True}, ad.ArgumentError, "holds no pickle"),
        ({"pickle_protocol": 1}, ad.ArgumentError, "from 2 to"),
        ({"pickle_module": json}, ad.UnsupportedError, "not 'json'"),
    ]:
        with pytest.raises(error, match=message):
            written(1, **options)
    with pytest.raises(ad.DTypeError, match=r"str\(device\)"):
        written(ad.device("plugin"))
    for options, error, message in [
        ({"weights_only": True, "allow_pickle": True}, ad.ArgumentError, "leave one of them out"),
        ({"encoding": "latin1"}, ad.ArgumentError, "allow_pickle=True"),
        ({"map_locaton": "cpu"}, TypeError, "map_locaton"),
    ]:
        with pytest.raises(error, match=message):
            ad.load(written(1), **options)


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


class Table(dict):
    pass


class Row(list):
    pass


class Called:
    def __init__(self, number):
        self.number = number + 1

    def __reduce__(self):
        return Called, (self.number,)


class Keyed:
    def __new__(cls, *, key):
        (self := super().__new__(cls)).key = key
        return self

    def __getnewargs_ex__(self):
        return (), {"key": self.key}

    def __getstate__(self):
        return None


def test_classes_that_were_declared_safe_are_made_as_pickle_makes_them():
    value = [Settings(ad.ones(1)), Slotted(2), Table(a=1), Row([1]), Called(0), Keyed(key=3), Marked([4]), negate]
    data = written(value, allow_pickle=True, pickle_protocol=4).getvalue()
    with ad.serialization.safe_globals([*map(type, value[:-1]), negate]):
        loaded = ad.load(io.BytesIO(data), weights_only=True)
    assert list(map(type, loaded)) == list(map(type, value)) and loaded[:4] == value[:4] and loaded[-1] is negate
    assert (loaded[4].number, loaded[5].key, loaded[6].tolist()) == (2, 3, [4])
    with pytest.raises(ad.FileFormatError, match=r"Settings.*add_safe_globals"):
        ad.load(io.BytesIO(data))


def test_a_whole_module_needs_each_of_its_classes_declared():
    model, tokens = Net(), ad.tensor([[1, 4]])
    with ad.serialization.safe_globals([Net, nn.Embedding, nn.LSTM, nn.functional.gelu]):
        with pytest.raises(ad.FileFormatError, match=r"torch\.nn\.Linear"):
            ad.load(written(model, allow_pickle=True))
        with ad.serialization.safe_globals([Net, nn.Linear]):
            twin = ad.load(written(model, allow_pickle=True))
        assert Net in ad.serialization.get_safe_globals()
    assert twin(tokens).equal(model(tokens)) and twin.owners[0] is twin


def test_the_list_of_safe_globals():
    renamed = types.SimpleNamespace, f"{__name__}.Settings"
    try:
        ad.serialization.add_safe_globals([renamed, np.dtype, np.ndarray])
        assert ad.serialization.get_safe_globals() == [renamed, np.dtype, np.ndarray]
        settings, array = ad.load(written([Settings(1), np.arange(2)], allow_pickle=True))
        assert settings == types.SimpleNamespace(rate=1) and array.tolist() == [0, 1]
    finally:
        ad.serialization.clear_safe_globals()
    for mistake in (Settings, [Slotted, "Settings"], [(Settings, 1)], [Settings(1)]):
        with pytest.raises(ad.DTypeError, match="safe global"):
            ad.serialization.add_safe_globals(mistake)
    assert ad.serialization.get_safe_globals() == []


@pytest.mark.parametrize("normalise", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_layer_whose_weight_a_hook_computes(normalise):
    layer, x = normalise(nn.Linear(2, 3)).eval(), ad.ones(2)
    assert unpickled(layer)(x).equal(layer(x))
