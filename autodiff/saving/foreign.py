"""Says what a file is that cannot be loaded, and what to do with it."""

from __future__ import annotations

# Descriptions of other file formats, by the bytes that such a file starts with.
_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"\x93NUMPY": "a NumPy .npy file; read it with numpy.load, and give the array to from_numpy",
    b"\x1f\x8b": "compressed with gzip; unpack it, or pass gzip.open(path)",
    b"BZh": "compressed with bzip2; unpack it, or pass bz2.open(path)",
    b"\xfd7zXZ": "compressed with xz; unpack it, or pass lzma.open(path)",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard; unpack it with `zstd -d`",
    b"\x89HDF": "an HDF5 file; read it with h5py, and give each array to from_numpy",
    b"\x80": "a pickle that torch.save did not write; if you trust it, read it with pickle.load",
}


def described(data: bytes) -> str:
    """What follows "it is" in an error."""
    unknown = f"neither safetensors nor a PyTorch checkpoint; it starts with {data[:12]!r}"
    return next((text for start, text in _FORMATS.items() if data.startswith(start)), unknown)
