"""IDX files for tests."""

import gzip
import struct

import numpy as np


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()


def write_folder(folder, zipped=False, size=(6, 8)):
    """Three classes, each a bright row of its own. Gives the training images and labels."""
    rng = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for part, count in (("t10k", 30), ("train", 130)):
        labels, images = np.arange(count) % 3, rng.integers(0, 60, (count, *size))
        images[np.arange(count), labels] = 255
        for name, array in ((f"{part}-images-idx3-ubyte", images), (f"{part}-labels-idx1-ubyte", labels)):
            contents = idx_bytes(array)
            (folder / (f"{name}.gz" if zipped else name)).write_bytes(gzip.compress(contents) if zipped else contents)
    return images, labels
