"""The datasets that are known by name."""

from __future__ import annotations

import hashlib
import http.client
import urllib.request
from importlib import resources
from pathlib import Path

import numpy as np
import platformdirs
from tqdm import tqdm

from autodiff.datasets.idx import from_folder, unpacked
from autodiff.datasets.images import ImageSet, LabelledImages
from autodiff.saving.atomic import replacing
from dispatch.errors import AutodiffError, FileFormatError

FASHION_SYSTEM_FOLDER = Path("/usr/share/datasets/fashion-mnist")
FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# The hashes are of the unpacked contents, since copies differ in how they were compressed.
FASHION_SHA256 = {
    "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


class DownloadError(AutodiffError, OSError):
    """A dataset could not be fetched."""


def digits() -> ImageSet:
    """1,797 handwritten digits of 8 by 8 pixels, shipped with the package. Every fifth is held out."""
    with resources.files("autodiff.datasets").joinpath("digits.npz").open("rb") as file, np.load(file) as arrays:
        images, labels = arrays["images"], arrays["labels"]
    held_out = np.arange(len(labels)) % 5 == 0
    return ImageSet(*(LabelledImages(images[rows], labels[rows]) for rows in (~held_out, held_out)))


def fashion_mnist() -> ImageSet:
    """70,000 pictures of clothes of 28 by 28 pixels: Debian's files if present, else a cached download."""
    if all((FASHION_SYSTEM_FOLDER / name).is_file() for name in FASHION_SHA256):
        return from_folder(FASHION_SYSTEM_FOLDER)
    folder = platformdirs.user_cache_path("autodiff") / "datasets" / "fashion-mnist"
    folder.mkdir(parents=True, exist_ok=True)
    for name, checksum in FASHION_SHA256.items():
        path = folder / name
        if not (path.is_file() and _matches(path.read_bytes(), checksum)):
            _download(f"{FASHION_URL}/{name}", path, checksum)
    return from_folder(folder)


def _matches(data: bytes, checksum: str) -> bool:
    try:
        return hashlib.sha256(unpacked(data, "the file")).hexdigest() == checksum
    except FileFormatError:
        return False


def _download(url: str, path: Path, checksum: str) -> None:
    """Fetch a file. It appears at `path` only when it is whole and right."""
    remedy = "install Debian's dataset-fashion-mnist, or pass a folder that holds the files"
    try:
        with (
            urllib.request.urlopen(url, timeout=30) as response,
            tqdm.wrapattr(response, "read", response.length, desc=path.name, leave=False, disable=None) as reader,
        ):
            data = b"".join(iter(lambda: reader.read(1 << 16), b""))
    except (OSError, http.client.HTTPException) as error:
        raise DownloadError(f"could not download {url} ({error}); {remedy}") from error
    if not _matches(data, checksum):
        raise DownloadError(f"the download of {url} has the wrong checksum; try again, {remedy}")
    with replacing(path) as file:
        file.write(data)
