"""IDX, the format of MNIST and its relatives: a short big-endian header, then the values."""

from __future__ import annotations

import gzip
import math
import os
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from autodiff.datasets.images import ImageSet, LabelledImages
from dispatch.errors import FileFormatError

_GZIP, _UNSIGNED_BYTES = b"\x1f\x8b", b"\x00\x00\x08"


def unpacked(data: bytes, source: object) -> bytes:
    """The contents of a file that may be gzipped, whatever its name says."""
    try:
        return gzip.decompress(data) if data.startswith(_GZIP) else data
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FileFormatError(f"{source} is truncated or damaged: {error}") from error


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """The array in an IDX file of unsigned bytes, gzipped or not."""
    data = unpacked(Path(path).read_bytes(), path)
    if len(data) >= 4 and not (data.startswith(_UNSIGNED_BYTES) and 1 <= data[3] <= 4):
        raise FileFormatError(f"{path} is not an IDX file of unsigned bytes: it starts with {data[:4].hex(' ')}")
    if len(data) < 4 or len(data) < (header := 4 + 4 * data[3]):
        raise FileFormatError(f"{path} is truncated: it ends inside its header")
    shape = struct.unpack(f">{data[3]}I", data[4:header])
    expected, found = math.prod(shape), len(data) - header
    if found != expected or not found:
        fault = "is truncated" if found < expected else "is too long" if found else "is empty"
        raise FileFormatError(f"{path} {fault}: it has {found} values, and its header gives the shape {shape}")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape).copy()


def from_folder(folder: str | os.PathLike[str]) -> ImageSet:
    """Read four IDX files, named as MNIST's are: `train` or `t10k` (or `test`), then `images` or `labels`."""
    train, test = (_labelled(Path(folder), part) for part in ("train", "t10k"))
    if (size := train.images.shape[1:]) != (other := test.images.shape[1:]):
        raise FileFormatError(f"{folder}: the training images have size {size}, but the test images {other}")
    return ImageSet(train, test)


def _labelled(folder: Path, part: str) -> LabelledImages:
    images, labels = _read(folder, part, "images", 3), _read(folder, part, "labels", 1)
    if len(images) != len(labels):
        raise FileFormatError(
            f"{folder}: {part}-images has {len(images)} images, but {part}-labels {len(labels)} labels"
        )
    return LabelledImages(images, labels)


def _read(folder: Path, part: str, contents: str, ndim: int) -> np.ndarray:
    path = _find(folder, part, contents, ndim)
    array = read_idx(path)
    if array.ndim != ndim:
        raise FileFormatError(f"{path} does not hold {contents}: its shape is {array.shape}, not {ndim}-dimensional")
    return array


def _find(folder: Path, part: str, contents: str, ndim: int) -> Path:
    """The usual name wins over the backups, checksums and download marks whose names extend it."""
    stem = rf"(?!\.)(.*[-_.])?({part.replace('t10k', 't10k|test')})[-_.]{contents}"
    alike = sorted(
        path for path in folder.iterdir() if path.is_file() and re.fullmatch(rf"{stem}([-_.].*)?", path.name)
    )
    usual = [path for path in alike if re.fullmatch(rf"{stem}[-_.]idx\d[-_.]ubyte(\.gz)?", path.name)]
    found = usual or list(filter(_may_be_idx, alike))
    if not found:
        others = "".join(f"; {path.name} is not an IDX file" for path in alike)
        raise FileFormatError(
            f"{folder} has no file named like {part}-{contents}-idx{ndim}-ubyte, gzipped or not{others}"
        )
    # MNIST's archives hold names with a dot before `idx`, which some unpackers use.
    if len({path.name.removesuffix(".gz").replace(".idx", "-idx") for path in found}) > 1:
        raise FileFormatError(f"{folder} has more than one {part}-{contents} file: {', '.join(p.name for p in found)}")
    return found[0]


def _may_be_idx(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3).startswith((_GZIP, _UNSIGNED_BYTES))
