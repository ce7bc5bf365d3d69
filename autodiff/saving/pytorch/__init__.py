"""Reads and writes PyTorch's checkpoints without PyTorch.

Unless the caller allows it, the pickle inside is never given a real class or function. Each name becomes an inert
record of how it was used, and values are made afterwards from the records whose names are on an allow-list.
"""

from __future__ import annotations

import io
import pickle
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

from autodiff.saving.placing import Placer
from autodiff.saving.pytorch import legacy, pickling, trusting, zipped
from autodiff.saving.pytorch.building import Builder
from autodiff.saving.pytorch.records import Checkpoint, unpickled
from autodiff.saving.pytorch.trusting import Trust
from dispatch.errors import FileFormatError

_DAMAGE = (zipfile.BadZipFile, zlib.error, tarfile.TarError, struct.error, pickle.UnpicklingError, EOFError)


def _opener(data: bytes) -> Callable[[bytes], Checkpoint] | None:
    if data[8:9] == b"{":  # which opens a safetensors header, after eight bytes that could be anything
        return None
    if data.startswith(b"PK\x03\x04"):
        return zipped.opened
    if legacy.is_stream(data):
        return legacy.opened_stream
    return legacy.opened_tar if legacy.is_tar(data) else None


def recognises(data: bytes) -> bool:
    """Whether a file is laid out as one of PyTorch's three formats."""
    return _opener(data) is not None


def read(data: bytes, place: Placer, trust: Trust | None) -> Any:
    """The value in a file that `recognises` accepts. Tensors that shared a storage still do."""
    opener = _opener(data)
    assert opener is not None
    try:
        checkpoint = opener(data)
        builder, file = Builder(checkpoint.storage_bytes, place), io.BytesIO(checkpoint.pickled)
        if trust is None:
            return builder.value(unpickled(file, checkpoint.resolve))
        return trusting.unpickled(file, lambda pid: builder.value(checkpoint.resolve(pid)), trust)
    except _DAMAGE as error:
        raise FileFormatError(f"it is a truncated or damaged PyTorch checkpoint ({error})") from None
    except RecursionError:
        raise FileFormatError("it holds a value that contains itself, or is nested too deeply") from None


def writer(value: Any, protocol: int, allow_pickle: bool, as_zip: bool) -> Callable[[IO[bytes]], None]:
    """A function that writes a checkpoint to a file. What cannot be saved is refused now, before any file is open."""
    pickled, storages = pickling.pickled(value, protocol, allow_pickle, as_zip)
    return lambda file: (zipped.write if as_zip else legacy.write_stream)(file, pickled, storages)
