"""What PyTorch wrote before 1.6: pickles and then storages in one stream, and in its first releases a tar archive."""

from __future__ import annotations

import io
import pickle
import struct
import tarfile
from typing import IO, Any

from autodiff.saving.container import raw_bytes, write_all
from autodiff.saving.pytorch.allowed import constant
from autodiff.saving.pytorch.records import STORAGE, Checkpoint, named, unpickled
from autodiff.tensor_class import Tensor
from dispatch.errors import FileFormatError

_FIRST_NUMBER = 0x1950A86A20F9469CFC6C
_MAGIC = b"\x8a\x0a" + _FIRST_NUMBER.to_bytes(10, "little")  # as it is pickled, after its opcode
_VERSION = 1001
_TAR_MEMBERS = ("storages", "tensors", "pickle")


def is_stream(data: bytes) -> bool:
    return data.startswith(b"\x80") and _MAGIC in data[:24]  # later protocols put a frame's length in between


def is_tar(data: bytes) -> bool:
    return data[257:262] == b"ustar"


def opened_stream(data: bytes) -> Checkpoint:
    file = io.BytesIO(data)
    _magic, version, _machine = (unpickled(file) for _ in range(3))  # storages are little-endian on any machine
    if version != _VERSION:
        raise FileFormatError(f"it is damaged: its version is {version!r}, and PyTorch has written only {_VERSION}")
    kinds = {}

    def resolve(pid: Any) -> Any:
        if pid[0] == "module":  # a module's class, with its source
            return pid[1]
        _, kind, key, device, _count, view = pid
        kinds[key] = kind
        return named(STORAGE)(kind, key, device, *(view[1:] if view else ()))

    start = file.tell()
    unpickled(file, resolve)  # only the value says how wide each storage's elements are
    pickled = data[start : file.tell()]
    storages = {key: _next_storage(file, data, kinds[key]) for key in unpickled(file)}
    return Checkpoint(pickled, resolve, storages.__getitem__)


def write_stream(file: IO[bytes], pickled: bytes, storages: dict[str, Tensor]) -> None:
    machine = {"protocol_version": _VERSION, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}
    opening = b"".join(pickle.dumps(value, 2) for value in (_FIRST_NUMBER, _VERSION, machine))
    write_all(file, opening + pickled + pickle.dumps(list(storages), 2))
    for whole in storages.values():
        write_all(file, struct.pack("<Q", whole.numel()))
        write_all(file, raw_bytes(whole))


def _next_storage(file: IO[bytes], data: bytes, kind: Any) -> memoryview:
    """A count of elements and then the elements, where `file` has got to in `data`."""
    size = _integers(file, 1)[0] * constant(kind.name).itemsize
    start = file.tell()
    if start + size > len(data):
        raise FileFormatError(f"it is truncated: a storage lacks {start + size - len(data):,} of its {size:,} bytes")
    file.seek(start + size)
    return memoryview(data)[start : start + size]


def _integers(file: IO[bytes], count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}Q", file.read(8 * count))


def opened_tar(data: bytes) -> Checkpoint:
    storages, tensors, value = _tar_members(data)
    contents, records = _tar_storages(storages)
    records |= _tar_tensors(tensors, records)
    return Checkpoint(value, lambda pid: pid[0] if isinstance(pid, tuple) else records[int(pid)], contents.__getitem__)


def _tar_members(data: bytes) -> list[bytes]:
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        files = {member.name: file for member in archive if (file := member.isfile() and archive.extractfile(member))}
        if not files.keys() & {*_TAR_MEMBERS, "sys_info"}:
            raise FileFormatError("it is a tar archive, but not a PyTorch checkpoint; unpack it first")
        return [files[name].read() for name in _TAR_MEMBERS]


def _tar_storages(data: bytes) -> tuple[dict[int, memoryview], dict[int, Any]]:
    """The bytes of each storage, and a record for it and for each part of one that is used as a storage."""
    file, contents, records = io.BytesIO(data), {}, {}
    for _ in range(unpickled(file)):
        key, device, kind = unpickled(file)
        contents[key], records[key] = _next_storage(file, data, kind), named(STORAGE)(kind, key, device)
    for key, whole, start, count in unpickled(file):
        records[key] = named(STORAGE)(*records[whole].arguments, start, count)
    return contents, records


def _tar_tensors(data: bytes, storages: dict[int, Any]) -> dict[int, Any]:
    file, records = io.BytesIO(data), {}
    for _ in range(unpickled(file)):
        key, storage, _kind = unpickled(file)
        (ndim,) = struct.unpack("<I4x", file.read(8))
        shape, strides, (offset,) = _integers(file, ndim), _integers(file, ndim), _integers(file, 1)
        records[key] = named("torch._utils._rebuild_tensor")(storages[storage], offset, shape, strides)
    return records
