"""Reads PyTorch's checkpoints without PyTorch.

The pickle inside is never given a real class or function. Each name becomes an inert record of how it was used, and
values are made afterwards from the records whose names are on an allow-list.
"""

from __future__ import annotations

import pickle
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

from autodiff.saving.placing import Placer
from autodiff.saving.pytorch import legacy, zipped
from autodiff.saving.pytorch.building import Builder
from autodiff.saving.pytorch.records import Checkpoint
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


def read(data: bytes, place: Placer) -> Any:
    """The value in a file that `recognises` accepts. Tensors that shared a storage still do."""
    opener = _opener(data)
    assert opener is not None
    try:
        checkpoint = opener(data)
        return Builder(checkpoint.storage_bytes, place).value(checkpoint.root)
    except _DAMAGE as error:
        raise FileFormatError(f"it is a truncated or damaged PyTorch checkpoint ({error})") from None
    except RecursionError:
        raise FileFormatError("it holds a value that contains itself, or is nested too deeply") from None
