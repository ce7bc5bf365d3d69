"""Reading IDX files, whole and damaged."""

import gzip

import numpy as np
import pytest

import autodiff as ad
from autodiff import datasets
from tests.autodiff.datasets.files import idx_bytes, write_folder


@pytest.mark.parametrize("zipped", [False, True])
def test_a_folder_is_read(tmp_path, zipped):
    images, labels = write_folder(tmp_path, zipped)
    found = datasets.from_folder(tmp_path)
    np.testing.assert_array_equal(found.train.images, images)
    np.testing.assert_array_equal(found.train.labels, labels)
    assert (found.classes, found.test.images.shape) == (3, (30, 6, 8))


def test_other_usual_names_and_both_forms_at_once(tmp_path):
    write_folder(tmp_path)
    write_folder(tmp_path, zipped=True)
    for path in list(tmp_path.iterdir()):
        path.rename(tmp_path / f"emnist-{path.name.replace('t10k', 'test').replace('-idx', '.idx')}")
    assert len(datasets.from_folder(tmp_path).test.labels) == 30


@pytest.mark.parametrize("zipped", [False, True])
def test_stray_files_are_passed_over(tmp_path, zipped):
    images, _ = write_folder(tmp_path, zipped)
    for path in list(tmp_path.iterdir()):
        for stray in ("{}:Zone.Identifier", "{}\uf03aZone.Identifier", "{}.md5", "._{}"):
            path.with_name(stray.format(path.name)).write_text("[ZoneTransfer]")
        for copy in ("{}.part", "{}.bak", "{}~", "{} (1)"):
            path.with_name(copy.format(path.name)).write_bytes(path.read_bytes()[:20])
    (tmp_path / "train-labels.csv").write_text("0,1,2")
    np.testing.assert_array_equal(datasets.from_folder(tmp_path).train.images, images)


def test_an_unusual_name_is_told_from_strays_by_its_contents(tmp_path):
    images, _ = write_folder(tmp_path)
    real = (tmp_path / "train-images-idx3-ubyte").rename(tmp_path / "train_images.idx")
    (tmp_path / "train_images.idx.md5").write_text("0123")
    np.testing.assert_array_equal(datasets.from_folder(tmp_path).train.images, images)
    real.unlink()
    with pytest.raises(ad.FileFormatError, match=r"no file named like train-images.*idx\.md5 is not an IDX file"):
        datasets.from_folder(tmp_path)


def test_archives_beside_what_was_unpacked_under_their_inner_names(tmp_path):
    images, _ = write_folder(tmp_path)
    for path in list(tmp_path.iterdir()):
        path.rename(tmp_path / path.name.replace("-idx", ".idx"))
    write_folder(tmp_path, zipped=True)
    np.testing.assert_array_equal(datasets.from_folder(tmp_path).train.images, images)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated: it has 6239 values"),
        (lambda data: data[:9], "inside its header"),
        (lambda data: b"", "inside its header"),
        (lambda data: data + b"x", "too long"),
        (lambda data: data[:4] + b"\xff" * 12, "is truncated"),
        (lambda data: gzip.compress(data)[:-20], "truncated or damaged"),
        (lambda data: b"<html>" + data, "not an IDX file"),
        (lambda data: idx_bytes(np.zeros(130)), "does not hold images"),
        (lambda data: idx_bytes(np.zeros((0, 6, 8))), "is empty"),
        (lambda data: idx_bytes(np.zeros((129, 6, 8))), "129 images, but train-labels 130"),
        (lambda data: idx_bytes(np.zeros((130, 8, 6))), "but the test images"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    write_folder(tmp_path)
    path = tmp_path / "train-images-idx3-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ad.FileFormatError, match=message):
        datasets.from_folder(tmp_path)


def test_a_missing_or_doubtful_file_is_named(tmp_path):
    with pytest.raises(ad.FileFormatError, match="no file named like train-images"):
        datasets.from_folder(tmp_path)
    write_folder(tmp_path)
    (tmp_path / "other-train-images-idx3-ubyte").touch()
    with pytest.raises(ad.FileFormatError, match="more than one train-images"):
        datasets.from_folder(tmp_path)
