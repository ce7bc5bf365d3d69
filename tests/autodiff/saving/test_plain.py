"""The values that people keep beside their weights, at any size."""

import argparse
import datetime
import enum
import io
import math
import uuid
from collections import Counter, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import autodiff as ad
from autodiff import nn
from autodiff.saving import container
from tests.autodiff.saving.test_files import FILES, assert_same, reloaded, saved


def plain_values():
    """What `files/format2.safetensors` holds. Each needs that format."""
    zone = datetime.timezone(datetime.timedelta(hours=-3))
    return {
        "arguments": argparse.Namespace(width=4, out=Path("runs/a"), sizes=[1, 2], inner=argparse.Namespace()),
        "settings": SimpleNamespace(rate=0.5),
        "recent": [deque([1.5, 2.5], maxlen=3), deque(), deque("a")],
        "counts": [defaultdict(int, a=1), defaultdict(list, b=[2]), defaultdict(Counter), defaultdict(float)],
        "spans": [range(1, 10, 3), slice(None, -1)],
        "numbers": [1 - 2j, Decimal("0.10"), Fraction(1, 3)],
        "buffer": bytearray(b"\0\xff"),
        "moments": [datetime.datetime(2020, 2, 29, 1, 2, 3, 4, zone), datetime.date(2020, 1, 2), datetime.time(1, 2)],
        "elapsed": datetime.timedelta(-1, 2, 3),
        "run": uuid.UUID(int=7),
        "classes": [np.array([["cat", "naïve"], ["", "x"]]).T, np.array([b"a", b"bc"]), np.array([], "U3")],
        "objects": [np.array(["cat", None, [1, 2]], object), np.array([[1], "a"], object)[:1], np.array(["a"], "T")],
        "spectrum": np.array([1j, 2], np.complex64),
    }


def format_of(value):
    return container.read(saved(value))[0]["autodiff.format"]


@pytest.mark.parametrize("name", plain_values())
def test_a_plain_value_comes_back(name):
    value = plain_values()[name]
    assert_same(reloaded(value), value)
    assert format_of(value) == "2"


def test_format_2_stays_readable():
    assert_same(ad.load(FILES / "format2.safetensors"), plain_values())


def test_tensors_inside_them_are_named_by_their_path():
    value = argparse.Namespace(mean=ad.ones(2), last=deque([ad.zeros(1)]), sums=defaultdict(int, a=ad.tensor(3)))
    assert safetensors.numpy.load(saved(value)).keys() == {"mean", "last.0", "sums.a"}
    assert_same(reloaded(value), value)


def test_a_subclass_comes_back_as_its_base_in_format_1():
    rate = enum.Enum("Rate", {"LOW": 0.5, "NONE": math.inf}, type=float)
    value = [*rate, enum.IntEnum("Level", "ONE").ONE, enum.StrEnum("Mode", "fast").fast, np.str_("a")]
    value += [Counter("a"), defaultdict(lambda: 1, a=2)]
    assert_same(reloaded(value), [0.5, math.inf, 1, "fast", "a", {"a": 1}, {"a": 2}])
    assert format_of(value) == "1"


@pytest.mark.parametrize("persistent", [False, True])
def test_a_buffer_stays_one(persistent):
    buffer = nn.Buffer(ad.ones(2), persistent=persistent)
    assert_same(back := reloaded(buffer), buffer)
    assert back.persistent is persistent and format_of(buffer) == "1"


def test_an_integer_of_any_length():
    numbers = [10**4300 - 1, -(10**4300), 7**9000]
    assert reloaded(numbers) == numbers


@pytest.mark.parametrize(
    ("wrap", "least"),
    [(lambda x: [x], 450), (lambda x: (x,), 300), (lambda x: {0: x}, 200), (lambda x: defaultdict(int, {0: x}), 180)],
)
def test_the_deepest_value_that_saves_loads_even_from_deeper_in_the_stack(wrap, least):
    def loaded(data, calls):
        return loaded(data, calls - 1) if calls else ad.load(io.BytesIO(data))

    value, depth = ad.ones(1), 0
    with pytest.raises(ad.DTypeError, match="nested too deeply"):
        while True:
            data = saved(value := wrap(value))
            depth += 1
    value = loaded(data, 100)
    for _ in range(depth):
        value = value[0]
    assert depth >= least and value.tolist() == [1]


def test_a_tree_too_deep_for_the_stack_is_not_called_damaged():
    container.write(file := io.BytesIO(), {}, {"autodiff.format": "1", "autodiff.tree": "[" * 10**6 + "]" * 10**6})
    with pytest.raises(ad.FileFormatError, match="nested too deeply"):
        ad.load(io.BytesIO(file.getvalue()))


def test_a_value_too_large_for_the_header(tmp_path):
    blob = bytes(range(256)) * 300_000
    ad.save({"blob": blob, "autodiff.tree": ad.ones(2)}, path := tmp_path / "a")
    back = ad.load(path)
    assert list(back) == ["blob", "autodiff.tree"] and back["autodiff.tree"].tolist() == [1, 1]
    assert len(back["blob"]) == len(blob) and hash(back["blob"]) == hash(blob)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["autodiff.format"] == "2"


def test_the_longest_header_that_is_written_is_read():
    metadata = {"a": "x" * (container.HEADER_LIMIT - len('{"__metadata__":{"a":""}}'))}
    container.write(file := io.BytesIO(), {}, metadata)
    assert file.tell() == 8 + container.HEADER_LIMIT and ad.load(io.BytesIO(file.getvalue())) == {}
    assert not container.fits({}, {"ab": metadata["a"]})


def test_too_many_tensors_leave_the_old_file(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "HEADER_LIMIT", 1000)
    ad.save("old", path := tmp_path / "a")
    for target in (path, file := io.BytesIO()):
        with pytest.raises(ad.ArgumentError, match="stack small tensors"):
            ad.save(list(ad.ones(30)), target)
    assert ad.load(path) == "old" and list(tmp_path.iterdir()) == [path] and not file.getvalue()
