"""PyTorch's checkpoints, read without it. `tests/torch_parity/test_exchange.py` writes the one kept here."""

import collections
import io
import pickle
import zipfile

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from tests.autodiff.saving.test_files import FILES


def assert_is_the_checkpoint(saved):
    model = nn.Linear(3, 2)
    optimizer = ad.optim.Adam(model.parameters())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert type(saved["model"]) is collections.OrderedDict
    assert model.weight.allclose(ad.arange(6.0).view(2, 3) - 0.5) and optimizer.param_groups[0]["lr"] == 0.5
    assert optimizer.state[model.bias]["step"] == 1 and optimizer.state[model.bias]["exp_avg"].allclose(ad.tensor(0.1))
    assert saved["schedule"]["milestones"] == {3: 1}
    whole, corner = saved["views"]
    assert corner.tolist() == [[4, 7], [5, 8]]
    corner.zero_()
    assert whole.sum() == 12
    assert [(x.dtype, x.tolist()) for x in saved["narrow"]] == [(d, [1, 0]) for d in (ad.half, ad.bfloat16, ad.bool)]
    assert type(saved["parameter"]) is nn.Parameter and saved["parameter"].requires_grad
    assert saved["plain"] == (ad.Size([2]), ad.float16, ad.device("cpu"), {1}, b"\xff", np.float64(0.5))
    assert saved["array"].tolist() == [[0, 2], [1, 3]] and saved["empty"].shape == (0, 2)


def test_a_real_checkpoint():
    assert_is_the_checkpoint(ad.load(FILES / "checkpoint.pt"))


def test_views_go_to_a_device_together(device):
    whole, corner = ad.load(FILES / "checkpoint.pt", device)["views"]
    assert whole.device is device and corner.storage is whole.storage and corner.tolist() == [[4, 7], [5, 8]]


def archive(entries):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        for name, data in entries.items():
            zipped.writestr(name, data)
    return io.BytesIO(file.getvalue())


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_name_off_the_list_is_never_called(protocol, tmp_path):
    data = pickle.dumps({"a": Calls(open, (str(tmp_path / "made"), "w"))}, protocol)
    with pytest.raises(ad.FileFormatError, match=r"refers to _?io\.open.*state_dict"):
        ad.load(archive({"a/data.pkl": data}), weights_only=False)
    assert not list(tmp_path.iterdir())


def test_a_pickle_cannot_change_a_class_on_the_list():
    data = b"\x80\x02ccollections\nCounter\nN}X\x04\x00\x00\x00markK\x01s\x86b."
    with pytest.raises(ad.FileFormatError):
        ad.load(archive({"a/data.pkl": data}))
    assert not hasattr(collections.Counter, "mark")


def test_bad_archives():
    whole = (FILES / "checkpoint.pt").read_bytes()
    with zipfile.ZipFile(io.BytesIO(whole)) as zipped:
        entries = {name: zipped.read(name) for name in zipped.namelist()}
    for file, cause in [
        (io.BytesIO(whole[:-40]), "truncated"),
        (archive({"x.npy": b""}), "not a PyTorch checkpoint"),
        (archive({"a/data.pkl": b"", "a/constants.pkl": b""}), "TorchScript"),
        (archive({"a/data.pkl": pickle.dumps(np.array([None]), 2)}), "only real numbers"),
        (archive(entries | {"checkpoint/data/0": bytes(4)}), "outside its storage"),
    ]:
        with pytest.raises(ad.FileFormatError, match=cause):
            ad.load(file)
