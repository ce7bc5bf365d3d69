"""What `save` writes, `load` gives back; and a bad file says what is wrong with it."""

import bz2
import gzip
import io
import json
import lzma
import math
import tarfile
import tracemalloc
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import autodiff as ad
from autodiff import nn
from dispatch import dtypes

FILES = Path(__file__).with_name("files")


def sample():
    """What `files/format1.safetensors` holds."""
    tied = ad.tensor([[1.5, -2.0], [0.25, 8.0]])
    return {
        "z": OrderedDict([("b.weight", tied), ("a.weight", tied.detach()), ("turned", tied.T)]),
        3: (1, [2.5, None, True], "naïve", b"\0\xff", 2**70, -0.0, math.inf, ()),
        "3": {(1, "x"): {4}, None: frozenset("a"), "__metadata__": ad.tensor(7)},
        "dtypes": [ad.tensor([0, 1, 100]).to(dtype) for dtype in dtypes.ALL],
        "numpy": [np.arange(6, dtype=np.uint32).reshape(2, 3).T, np.float64(0.1), np.bool_(True), np.zeros((0, 2))],
        "others": [ad.Size([2, 3]), ad.bfloat16, ad.device("opencl:1"), Path("runs/a"), ad.zeros(0, 3)],
        "leaves": [nn.Parameter(ad.ones(2)), ad.ones(1).requires_grad_(checkpointing="balanced")],
    }


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, ad.Tensor):
        assert (actual.device, repr(actual.autodiff)) == (expected.device, repr(expected.autodiff))
        assert_same(actual.numpy(force=True), expected.numpy(force=True))
    elif isinstance(expected, np.ndarray) and expected.dtype.hasobject:
        assert (actual.dtype, actual.shape, actual.tolist()) == (expected.dtype, expected.shape, expected.tolist())
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
        assert getattr(actual, "default_factory", None) is getattr(expected, "default_factory", None)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert repr(actual) == repr(expected)


def saved(value):
    ad.save(value, file := io.BytesIO())
    return file.getvalue()


def reloaded(value, **options):
    return ad.load(io.BytesIO(saved(value)), **options)


def test_a_round_trip_through_a_path_and_through_a_file(tmp_path):
    ad.save(sample(), tmp_path / "a.pt")
    assert_same(ad.load(str(tmp_path / "a.pt")), sample())
    assert_same(reloaded(sample()), sample())
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]


def test_format_1_stays_readable():
    assert_same(ad.load(FILES / "format1.safetensors"), sample())


def test_what_format_1_can_hold_is_written_as_it_always_was():
    assert saved(sample()) == (FILES / "format1.safetensors").read_bytes()


@pytest.mark.parametrize(
    "value",
    [
        None,
        1,
        math.nan,
        {},
        {"__metadata__": ad.ones(1)},
        {"a.b": ad.ones(1), "a": {"b": ad.zeros(1)}},
        ad.eye(3)[1:, ::2],
    ],
)
def test_odd_values(value):
    assert_same(reloaded(value), value)


def test_tied_tensors_stay_tied_and_all_can_be_written():
    loaded = reloaded(sample())
    loaded["z"]["a.weight"].zero_()
    loaded["numpy"][0][...] = 0
    assert not loaded["z"]["b.weight"].any() and loaded["z"]["turned"].any()


def test_the_safetensors_package_reads_and_writes_a_state_dict(tmp_path):
    weight = ad.randn(3, 2)
    state = {"w": weight, "tied": weight, "t": weight.T, "half": weight.half(), "brain": weight.bfloat16()}
    ad.save(state, tmp_path / "ours")
    arrays = safetensors.numpy.load_file(tmp_path / "ours")
    safetensors.numpy.save_file(arrays, tmp_path / "theirs")
    back = ad.load(tmp_path / "theirs")
    assert back.keys() == state.keys()
    for name, tensor in state.items():
        assert_same(back[name], tensor)


def test_map_location(device):
    x, cpu = ad.arange(3.0).to(device), ad.device("cpu")
    assert_same(reloaded(x), x)
    assert_same(reloaded(x.cpu(), map_location=device), x)
    for place in ("cpu", {str(device): "cpu"}, lambda tensor, saved: tensor):
        assert reloaded(x, map_location=place).device is cpu
    assert reloaded(x, map_location=lambda tensor, saved: None).device is device


def test_an_absent_device_suggests_map_location():
    data = saved(ad.ones(1)).replace(b'\\"cpu\\"', b'\\"tpu\\"')
    with pytest.raises(ad.DeviceUnavailableError, match="map_location='cpu'"):
        ad.load(io.BytesIO(data))
    assert ad.load(io.BytesIO(data), "cpu").item() == 1


def test_training_state_goes_on_as_if_unbroken():
    def build():
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
        optimizer = ad.optim.AdamW(model.parameters())
        return model, optimizer, ad.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)

    def advance(model, optimizer, schedule):
        for _ in range(3):
            optimizer.zero_grad()
            model(ad.randn(5, 3)).square().sum().backward()
            optimizer.step()
            schedule.step()
        return model.state_dict()

    advance(*(first := build()))
    states, random = reloaded(([part.state_dict() for part in first], ad.get_rng_state()))
    expected, second = advance(*first), build()
    for part, state in zip(second, states):
        part.load_state_dict(state)
    ad.set_rng_state(random)
    assert_same(advance(*second), expected)


class FrozenDict(dict):
    def __hash__(self):
        return 0


def test_what_cannot_be_saved_leaves_the_old_file(tmp_path):
    ad.save(1, path := tmp_path / "a")
    (loop := []).append(loop)
    for value, message in [
        (nn.Linear(1, 1), r"a Linear, .*state_dict\(\)"),
        ({"a": [object()]}, r"object at \['a'\]\[0\].*vars\(\)"),
        (ad.Generator(), "get_state"),
        (np.zeros(1, "M8[s]"), "ndarray of datetime64"),
        (np.array([print]), "a builtin_function"),
        ({"a": {(1, FrozenDict()): 2}}, r"FrozenDict as a key at \['a'\]"),
        ({FrozenDict()}, "FrozenDict as a key"),
        (loop, "hold itself"),
    ]:
        with pytest.raises(ad.DTypeError, match=message):
            ad.save(value, path)
    with pytest.raises(ad.ArgumentError, match="binary mode"):
        ad.save(1, io.StringIO())
    with pytest.raises(ad.CaptureError, match="between calls"):
        ad.capture(lambda x: ad.save(x, path), ad.ones(1))
    assert ad.load(path) == 1


def test_loading_takes_twice_the_size_even_if_every_tensor_is_copied(tmp_path):
    ad.save([ad.ones(500_000) for _ in range(8)], path := tmp_path / "a")
    tracemalloc.start()
    try:
        ad.load(path, lambda tensor, device: tensor.clone())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2.2 * path.stat().st_size


def written(write, *values):
    write(file := io.BytesIO(), *values)
    return file.getvalue()


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (saved(ad.ones(9))[:30], "truncated"),
        (saved(ad.ones(9))[:-1], "truncated"),
        (saved(ad.ones(9)) + b"more", "damaged"),
        (b"<!DOCTYPE html><html>", "neither safetensors nor"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"\x80\x02\x8a\x0alegacy file", "pickle"),
        (written(np.save, np.ones(3)), r"\.npy file.*numpy\.load"),
        (written(np.savez, np.ones(3)), r"\.npz archive.*numpy\.load"),
        (written(np.savez_compressed, np.ones(3)), r"\.npz archive.*numpy\.load"),
        (gzip.compress(saved(1)), r"gzip\.open"),
        (bz2.compress(saved(1)), r"bz2\.open"),
        (lzma.compress(saved(1)), r"lzma\.open"),
        (tarfile.TarInfo("model.pt").tobuf() + bytes(1024), "tar archive.*unpack"),
        (with_header({"__metadata__": {"autodiff.format": "4"}}), "format 4, which is newer"),
        (with_header({"__metadata__": {"autodiff.format": "1", "autodiff.tree": '{"array": "x"}'}}), "damaged"),
        (with_header({"x": {"dtype": "C64", "shape": [0], "data_offsets": [0, 0]}}), "C64"),
        (safetensors.numpy.save({"x": np.ones(1, "u4")}), "'x' has the dtype uint32"),
    ],
    ids=range(18),
)
def test_a_bad_file_is_named_with_the_cause(data, cause, tmp_path):
    (tmp_path / "bad.bin").write_bytes(data)
    with pytest.raises(ad.FileFormatError, match=rf"bad\.bin: .*{cause}"):
        ad.load(tmp_path / "bad.bin")


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_the_remedy_for_a_compressed_file_works(library, tmp_path):
    (path := tmp_path / "packed").write_bytes(library.compress(saved(sample())))
    with library.open(path) as file:
        assert_same(ad.load(file), sample())


@pytest.mark.parametrize("start", [b"{", b" {", b"\x1f\x8b", b"\x80\x02"])
def test_a_headers_length_is_not_taken_for_another_format(start):
    length = int.from_bytes(start, "little")
    assert ad.load(io.BytesIO(start.ljust(8, b"\0") + b"{}".ljust(length))) == {}


@pytest.mark.parametrize(
    "name", ["format1.safetensors", "format2.safetensors", "checkpoint.pt", "legacy.pt", "extras.pt"]
)
def test_damage_anywhere_gives_a_value_or_our_error(name):
    whole, random, refused = (FILES / name).read_bytes(), np.random.default_rng(0), 0
    for place in random.integers(len(whole), size=300):
        try:
            ad.load(io.BytesIO(whole[:place] + random.bytes(1) + whole[place + 1 :]), "cpu")
        except ad.FileFormatError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("kind", [KeyError, ValueError, EOFError, ad.FileFormatError])
def test_an_error_in_map_location_is_not_blamed_on_the_file(kind):
    error = kind("mine")

    def refuse(tensor, saved):
        raise error

    with pytest.raises(kind) as caught:
        ad.load(FILES / "format1.safetensors", refuse)
    assert caught.value is error


def test_map_location_must_give_a_tensor():
    with pytest.raises(ad.DTypeError, match="a tensor or None, not a str"):
        ad.load(FILES / "format1.safetensors", lambda tensor, saved: "cpu")
