"""The zip archive that PyTorch has written since 1.6: one pickle, and a member for each storage."""

from __future__ import annotations

import io
import struct
import zipfile
from typing import IO, Any

from autodiff.saving.container import raw_bytes, write_all
from autodiff.saving.pytorch.records import STORAGE, Checkpoint, named
from autodiff.tensor_class import Tensor
from dispatch.errors import FileFormatError

_ALIGNMENT = 64  # of each member's data, which `torch.load(mmap=True)` uses where it lies
_HEADER_BYTES, _ZIP64_FIELD_BYTES, _FIELD_HEADER_BYTES = 30, 20, 4
_PADDING_FIELD = 0xD935  # an extra field that zip readers know as padding


def opened(data: bytes) -> Checkpoint:
    archive = zipfile.ZipFile(io.BytesIO(data))
    if not any(member.CRC for member in archive.infolist()):  # as after `set_crc32_options(False)`
        for member in archive.infolist():
            del member.CRC  # `zipfile` checks only a sum that is there
    folder = _folder(archive)
    pickled = archive.read(f"{folder}data.pkl")
    return Checkpoint(pickled, lambda pid: named(STORAGE)(*pid[1:4]), lambda key: archive.read(f"{folder}data/{key}"))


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


def write(file: IO[bytes], pickled: bytes, storages: dict[str, Tensor]) -> None:
    """The storages come to the host one at a time."""
    stream: Any = _Stream(file)
    with zipfile.ZipFile(stream, "w") as archive:

        def add(name: str, data: Any) -> None:
            member, large = zipfile.ZipInfo(f"archive/{name}"), len(data) > zipfile.ZIP64_LIMIT
            header = _HEADER_BYTES + len(member.filename) + _FIELD_HEADER_BYTES + _ZIP64_FIELD_BYTES * large
            padding = -(stream.tell() + header) % _ALIGNMENT
            member.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=large) as opened:
                opened.write(data)

        add("data.pkl", pickled)
        add("byteorder", b"little")
        for key, whole in storages.items():
            add(f"data/{key}", raw_bytes(whole))
        add("version", b"3\n")


class _Stream:
    """A file that cannot seek, so that `zipfile` only appends, as a pipe or a compressed file needs."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._written = file, 0

    def write(self, data: Any) -> int:
        write_all(self._file, data)
        self._written += len(data)
        return len(data)

    def tell(self) -> int:
        return self._written

    def flush(self) -> None:
        """Flushing is left to the file's owner."""
