"""The zip archive that PyTorch has written since 1.6: one pickle, and a member for each storage."""

from __future__ import annotations

import io
import zipfile

from autodiff.saving.pytorch.records import STORAGE, Checkpoint, named, unpickled
from dispatch.errors import FileFormatError


def opened(data: bytes) -> Checkpoint:
    archive = zipfile.ZipFile(io.BytesIO(data))
    if not any(member.CRC for member in archive.infolist()):  # as after `set_crc32_options(False)`
        for member in archive.infolist():
            del member.CRC  # `zipfile` checks only a sum that is there
    folder = _folder(archive)
    root = unpickled(io.BytesIO(archive.read(f"{folder}data.pkl")), lambda pid: named(STORAGE)(*pid[1:4]))
    return Checkpoint(root, lambda key: archive.read(f"{folder}data/{key}"))


def _folder(archive: zipfile.ZipFile) -> str:
    """The folder that holds everything, once it is known to be a checkpoint that can be read."""
    names = archive.namelist()
    folder = names[0].partition("/")[0] + "/"
    if all(name.endswith(".npy") for name in names):
        raise FileFormatError("it is a NumPy .npz archive; read it with numpy.load, and give each array to from_numpy")
    if f"{folder}data.pkl" not in names:
        raise FileFormatError(f"it is a zip archive, but not a PyTorch checkpoint; unpack it to reach {names[0]!r}")
    if f"{folder}constants.pkl" in names:
        raise FileFormatError("it is a TorchScript program; in PyTorch, save its state_dict()")
    if f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") != b"little":
        raise FileFormatError("it was written on a big-endian machine; save it as safetensors there")
    return folder
