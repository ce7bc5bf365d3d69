"""Checkpoints in every form that PyTorch writes or reads. Run as a module, it writes two that `make test` reads."""

import dataclasses
import functools
import importlib
import io
import json
import pickle
import struct

import numpy as np
import pytest
import safetensors.torch
import torch

import autodiff as ad
from tests.autodiff.saving.test_files import FILES, assert_same, reloaded
from tests.autodiff.saving.test_plain import plain_values
from tests.autodiff.saving.test_pytorch import (
    Calls,
    assert_holds_the_extras,
    assert_is_the_checkpoint,
    pickles,
    stream,
    tar,
)
from tests.torch_parity.files.test_exchange import write_checkpoint


def written(value, zipped=True, protocol=2):
    torch.save(value, file := io.BytesIO(), pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return io.BytesIO(file.getvalue())


def checkpoint():
    write_checkpoint(file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def extras():
    base, marked = torch.tensor([1.0, 2, 3]), torch.tensor([3.0], requires_grad=True)
    marked.unit, marked.scale = "m", torch.tensor(2)
    parameter = torch.nn.Parameter(torch.ones(1))
    parameter.decays = False
    return {
        "plain": plain_values(),
        "version": torch.__version__,
        "negated": [base[1:]._neg_view(), base],
        "buffer": torch.nn.Buffer(torch.tensor([1, 2]), persistent=False),
        "marked": marked,
        "parameter": parameter,
    }


@pytest.fixture(params=[(zipped, protocol) for zipped in (True, False) for protocol in (2, 3, 4, 5)], ids=str)
def write(request):
    return functools.partial(written, zipped=request.param[0], protocol=request.param[1])


def test_a_training_checkpoint(write):
    assert_is_the_checkpoint(ad.load(write(checkpoint())))


def test_plain_values_and_marked_tensors(write):
    assert_holds_the_extras(loaded := ad.load(write(extras())))
    assert_same(reloaded(loaded)["plain"], plain_values())
    assert loaded["version"] == reloaded(torch.__version__) == str(torch.__version__)


def test_numpy_values_in_any_order(write):
    cube = np.arange(24.0).reshape(2, 3, 4)
    values = [cube, cube.T, cube.transpose(1, 2, 0), cube[:, ::2], cube.astype(object).T, np.array(1), cube[:0]]
    values += [np.str_("cat"), np.str_(""), np.bytes_(b"a"), np.float16(2), np.dtype("i2"), np.float32]
    assert_same(ad.load(write(values)), values)
    assert ad.load(write(cube.astype(">f4"))).tolist() == cube.tolist()


def test_the_negation_bit(write):
    negated = torch.tensor([[1 + 2j, 3 - 4j]]).conj().imag.T
    assert negated.is_neg()
    for tensor in (negated, negated.expand(2, 3), torch.nn.Parameter(negated), torch.nn.Buffer(negated.detach())):
        loaded = ad.load(write(tensor))
        assert loaded.tolist() == tensor.tolist() and loaded.requires_grad == tensor.requires_grad and loaded.is_leaf


def test_a_file_without_checksums():
    with importlib.import_module("torch.utils.serialization").config.patch({"save.compute_crc32": False}):
        assert not torch.serialization.get_crc32_options()
        file = written(checkpoint())
    assert_is_the_checkpoint(ad.load(file))


class Net(torch.nn.Module):
    pass


class Wrapped(torch.Tensor):
    pass


@dataclasses.dataclass
class Settings:
    width: int = 4


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (Net, r"Net.*state_dict\(\)s and not whole objects"),
        (lambda: torch.optim.SGD([torch.ones(1)]), r"SGD.*state_dict\(\)s and not whole objects"),
        (Settings, "Settings.*replace that value"),
        (lambda: torch.ones(1).as_subclass(Wrapped), "Wrapped.*replace that value"),
        (lambda: torch.eye(2).to_sparse(), "to_dense"),
        (lambda: torch.ones(1).to(torch.float8_e5m2), r"float\(\)"),
        (lambda: torch.ones(1, device="meta"), "meta device"),
    ],
)
def test_a_refusal_gives_advice_that_applies(make, advice, zipped):
    with pytest.raises(ad.FileFormatError, match=advice):
        ad.load(written({"weight": torch.ones(1), "other": make()}, zipped))


@dataclasses.dataclass
class Outside:
    """Is pickled as a reference to something outside the pickle."""

    reference: object


def pickled(value):
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return value.reference if isinstance(value, Outside) else None

    Pickler(file := io.BytesIO(), 2).dump(value)
    return file.getvalue()


SIX_FLOATS = struct.pack("<q6f", 6, *range(6))


def assert_read_as_pytorch_reads(file, expected):
    """PyTorch no longer writes these forms, so its reader vouches for the file."""
    for T in (torch, ad):
        whole, part = T.load(file, weights_only=False)
        assert [whole.tolist(), part.tolist()] == expected
        assert isinstance(whole, T.nn.Parameter) and whole.requires_grad and not part.requires_grad
    part.zero_()
    assert whole.sum() == 15 - sum(expected[1])


def test_an_early_stream_with_a_view_of_a_storage(tmp_path):
    def tensor(view, *layout):
        return Calls(
            torch._utils._rebuild_tensor, (Outside(("storage", torch.FloatStorage, "1", "cpu", 6, view)), *layout)
        )

    value = [Calls(torch.nn.Parameter, (tensor(None, 0, (6,), (1,)), True)), tensor(("2", 2, 3), 1, (2,), (1,))]
    (path := tmp_path / "a.pth").write_bytes(stream(pickled(value), pickles(["1"]) + SIX_FLOATS).read())
    assert_read_as_pytorch_reads(path, [[0, 1, 2, 3, 4, 5], [3, 4]])


def test_the_tar_format(tmp_path):
    storages = pickles(1, (1, "cpu", torch.FloatStorage)) + SIX_FLOATS + pickles([(2, 1, 2, 3)])
    tensors = pickles(2, (3, 1, torch.FloatTensor)) + struct.pack("<6q", 2, 2, 3, 1, 2, 0)
    tensors += pickles((4, 2, torch.FloatTensor)) + struct.pack("<4q", 1, 2, 1, 1)
    value = [Calls(torch.nn.Parameter, (), (Outside("3"), None, None, True, False)), Outside("4")]
    (path := tmp_path / "a.pth").write_bytes(tar(pickled(value), storages, tensors).read())
    assert_read_as_pytorch_reads(path, [[[0, 2, 4], [1, 3, 5]], [3, 4]])


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_shards(save, tmp_path):
    state = torch.nn.LSTM(2, 3).state_dict()
    homes = {name: f"part-{n % 3}" for n, name in enumerate(state)}
    for file in set(homes.values()):
        save({name: tensor for name, tensor in state.items() if homes[name] == file}, tmp_path / file)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": homes}))
    loaded = ad.load(tmp_path / "index.json")
    assert [(k, x.tolist()) for k, x in loaded.items()] == [(k, x.tolist()) for k, x in state.items()]


if __name__ == "__main__":
    (FILES / "legacy.pt").write_bytes(written(checkpoint(), zipped=False).read())
    (FILES / "extras.pt").write_bytes(written(extras()).read())
