"""Weights in several files, loaded by their index."""

import io
import json

import numpy as np
import pytest
import safetensors.numpy

import autodiff as ad

HOMES = {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}
EXPECTED = [("a", [0]), ("b", [1]), ("c", [2])]


@pytest.fixture
def index(tmp_path):
    safetensors.numpy.save_file({"a": np.float32([0]), "c": np.float32([2])}, tmp_path / "one.safetensors")
    safetensors.numpy.save_file({"b": np.float32([1])}, tmp_path / "two.safetensors")
    path = tmp_path / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {"total_size": 12}, "weight_map": HOMES}, indent=2))
    return path


def values(weights):
    return [(name, tensor.tolist()) for name, tensor in weights.items()]


def test_shards_are_joined_in_the_order_of_the_index(index, device):
    weights = ad.load(index, device)
    assert values(weights) == EXPECTED and all(tensor.device is device for tensor in weights.values())
    with index.open("rb") as file:
        assert values(ad.load(file)) == EXPECTED


def test_an_index_that_windows_saved(index):
    index.write_text("\n" + index.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert values(ad.load(index)) == EXPECTED


def test_a_folder_of_links_to_files_with_other_names(index, tmp_path):
    files = list(tmp_path.iterdir())
    (snapshot := tmp_path / "snapshot").mkdir()
    for n, path in enumerate(files):
        (snapshot / path.name).symlink_to(path.rename(tmp_path / f"blob{n}"))
    assert values(ad.load(snapshot / index.name)) == EXPECTED


def test_tied_and_unlisted_names_are_kept(index):
    index.write_text(json.dumps({"metadata": {"tied": "a", "sizes": [1]}, "weight_map": {"a": HOMES["a"]}}))
    weights = ad.load(index)
    assert values(weights) == [("a", [0]), ("c", [2]), ("tied", [0])] and weights["tied"] is weights["a"]


@pytest.mark.parametrize(
    ("home", "cause"),
    [
        ("three.safetensors", r"index\.json: its shard three\.safetensors is missing"),
        ("one.safetensors", r"index\.json: it puts 'b' in one\.safetensors, which lacks it"),
        ("../two.safetensors", "outside its folder"),
        ("model.safetensors.index.json", "neither safetensors nor"),
        (2, "no weight_map"),
    ],
)
def test_a_wrong_index(index, home, cause):
    index.write_text(json.dumps({"weight_map": HOMES | {"b": home}}))
    with pytest.raises(ad.FileFormatError, match=cause):
        ad.load(index)


@pytest.mark.parametrize("name", ["two.safetensors", "model.safetensors.index.json"])
def test_the_truncated_file_is_the_one_named(index, name):
    path = index.with_name(name)
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(ad.FileFormatError, match=f"{name}: it is truncated"):
        ad.load(index)


def test_an_index_without_a_folder_and_json_that_is_no_index(index):
    with pytest.raises(ad.FileFormatError, match="give its path"):
        ad.load(io.BytesIO(index.read_bytes()))
    with pytest.raises(ad.FileFormatError, match="JSON, but has no weight_map"):
        ad.load(io.BytesIO(b'{"n_layer": 6}'))
