"""PyTorch's checkpoints, read without it. Modules in `tests/torch_parity` write the ones kept here."""

import argparse
import collections
import copy
import io
import pickle
import tarfile
import zipfile
from pathlib import PurePosixPath, PureWindowsPath

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.saving.pytorch import tensors
from tests.autodiff.saving.test_files import FILES, assert_same, reloaded
from tests.autodiff.saving.test_plain import plain_values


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


def assert_holds_the_extras(saved):
    assert_same(saved["plain"], plain_values())
    assert type(saved["version"]) is str and saved["version"].startswith("2.")
    negated, base = saved["negated"]
    assert negated.tolist() == [-2, -3] and base.tolist() == [1, 2, 3]
    buffer, marked, parameter = saved["buffer"], saved["marked"], saved["parameter"]
    assert type(buffer) is nn.Buffer and vars(buffer) == {"persistent": False} and buffer.tolist() == [1, 2]
    assert marked.unit == "m" and marked.scale.item() == 2 and marked.requires_grad and (marked * 2).tolist() == [6]
    assert type(parameter) is nn.Parameter and parameter.decays is False and parameter.requires_grad


@pytest.mark.parametrize("name", ["checkpoint.pt", "legacy.pt"])
def test_a_real_checkpoint(name):
    assert_is_the_checkpoint(ad.load(FILES / name))


def test_plain_values_and_marked_tensors_beside_the_weights(device):
    assert_holds_the_extras(ad.load(FILES / "extras.pt", device))


def test_a_tensor_with_attributes_works_as_any_other():
    marked = ad.load(FILES / "extras.pt")["marked"]
    ad.compile(lambda x: (x * x).sum())(marked).backward()
    assert marked.grad.tolist() == [6] and copy.deepcopy(marked).unit == "m" and reloaded(marked).tolist() == [3]


def test_a_legacy_checkpoint_cut_anywhere_is_truncated():
    whole = (FILES / "legacy.pt").read_bytes()
    for end in [*range(16, len(whole), 37), len(whole) - 1]:
        with pytest.raises(ad.FileFormatError, match="truncated"):
            ad.load(io.BytesIO(whole[:end]))


@pytest.mark.parametrize("name", ["checkpoint.pt", "legacy.pt"])
def test_views_go_to_a_device_together(name, device):
    whole, corner = ad.load(FILES / name, device)["views"]
    assert whole.device is device and corner.storage is whole.storage and corner.tolist() == [[4, 7], [5, 8]]


def archive(entries):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        for name, data in entries.items():
            zipped.writestr(name, data)
    return io.BytesIO(file.getvalue())


def pickles(*values):
    return b"".join(pickle.dumps(value, 2) for value in values)


def stream(data, storages=None):
    """A pickle in the format that came before the zip archive."""
    return io.BytesIO(pickles(0x1950A86A20F9469CFC6C, 1001, {}) + data + (storages or pickles([])))


def tar(data, storages=None, tensors=None):
    """A pickle in PyTorch's first format."""
    members = {"storages": storages or pickles(0, []), "tensors": tensors or pickles(0), "pickle": data}
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tarred:
        for name, contents in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            tarred.addfile(member, io.BytesIO(contents))
    return io.BytesIO(file.getvalue())


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    "hide", [lambda x: x, lambda x: argparse.Namespace(a=x), lambda x: collections.deque([x]), lambda x: np.array([x])]
)
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_name_off_the_list_is_never_called(protocol, hide, tmp_path):
    data = pickle.dumps({"a": hide(Calls(open, (str(tmp_path / "made"), "w")))}, protocol)
    for file in (archive({"a/data.pkl": data}), stream(data), tar(data)):
        with pytest.raises(ad.FileFormatError, match=r"refers to _?io\.open.*state_dict"):
            ad.load(file, weights_only=False)
    assert not list(tmp_path.iterdir())


def test_a_function_cannot_be_a_default_factory():
    with pytest.raises(ad.FileFormatError, match=r"refers to builtins\.print"):
        ad.load(stream(pickle.dumps(collections.defaultdict(print), 2)))


@pytest.mark.parametrize("dtype", [np.dtype(object), "O", np.dtype("T")])
def test_bytes_are_never_taken_for_the_addresses_of_objects(dtype):
    from_buffer = np.zeros(1).__reduce_ex__(5)[0]
    with pytest.raises(ad.FileFormatError, match="damaged"):
        ad.load(stream(pickle.dumps(Calls(from_buffer, (b"A" * 16, dtype, (-1,), "C")), 5)))


@pytest.mark.parametrize("data", [b"\x80\x05\x96" + bytes([1] * 8) + b".", b"\x80\x02Nr\0\0\x10\0."])
def test_a_damaged_size_is_not_allocated(data):
    with pytest.raises(ad.FileFormatError, match="damaged"):
        ad.load(stream(data))


def test_a_tensor_cannot_hide_the_size_of_its_storage():
    whole = tensors.of_class(ad.Tensor, ad.ones(1), {"numel": lambda: 100})
    with pytest.raises(ad.FileFormatError, match="something else for its storage"):
        tensors.view(whole, 0, (100,), (1,))


def test_a_value_that_holds_itself():
    (loop := []).append(loop)
    with pytest.raises(ad.FileFormatError, match="contains itself"):
        ad.load(stream(pickle.dumps(loop, 2)))


def test_paths_from_other_systems_and_pythons():
    data = b"\x80\x02cpathlib._local\nWindowsPath\nVC:/runs\nVa\n\x86Rcpathlib\nPosixPath\nV/runs/a\n\x85R\x86."
    assert ad.load(stream(data)) == (PureWindowsPath(r"C:\runs\a"), PurePosixPath("/runs/a"))


def test_the_strings_of_python_2_are_text_or_an_arrays_bytes():
    dtype = b"cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<tb"
    data = b"\x80\x02U\x05caf\xc3\xa9cnumpy.core.multiarray\nscalar\n" + dtype + b"U\x04\0\0\xc0\x3f\x86R\x86."
    assert_same(ad.load(stream(data)), ("café", np.float32(1.5)))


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
        (archive({"model.pt": whole}), "not a PyTorch checkpoint; unpack it to reach 'model.pt'"),
        (archive({"a/data.pkl": b"", "a/constants.pkl": b""}), "TorchScript"),
        (archive({"a/data.pkl": pickle.dumps(np.zeros(1, "i4,O"), 2)}), "only numbers, strings and objects"),
        (io.BytesIO(whole.replace(np.arange(9).tobytes(), bytes(72))), "Bad CRC"),
        (archive(entries | {"checkpoint/data/0": bytes(4)}), "outside its storage"),
    ]:
        with pytest.raises(ad.FileFormatError, match=cause):
            ad.load(file)
