"""`ad.save` and `ad.load`: nested tensors and plain values in one safetensors file."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from autodiff.saving import container, pytorch, shards
from autodiff.saving.atomic import replacing
from autodiff.saving.flattening import flattened
from autodiff.saving.placing import MapLocationFailed, placer
from autodiff.saving.rebuilding import rebuilt
from dispatch import execute
from dispatch.errors import ArgumentError, DeviceUnavailableError, FileFormatError, UnsupportedError

__all__ = ["load", "save"]

File = str | os.PathLike[str] | IO[bytes]
# What the readers raise on meeting a value of the wrong type or size.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def save(obj: Any, f: File) -> None:
    """Write nested tensors, arrays and plain values to a path or a binary file. A path is replaced atomically."""
    execute.refuse_capture("save", "save between calls")
    metadata, values = flattened(obj)
    if isinstance(f, str | os.PathLike):
        with replacing(f) as file:
            container.write(file, values, metadata)
    else:
        container.write(_binary(f, "write"), values, metadata)


def load(f: File, map_location: Any = None, *, weights_only: bool | None = None, mmap: bool | None = None) -> Any:
    """Read what `save` wrote, any safetensors file, or a PyTorch checkpoint.

    For weights in several files, give the path of their `index.json`.
    `map_location` is a device, a dict from saved devices to new ones, or a function of a CPU tensor and its saved
    device. No file can run code, whatever `weights_only` says. `mmap` is a hint that changes nothing.
    """
    execute.refuse_capture("load", "load before calling it")
    if isinstance(f, str | os.PathLike):
        name, read = os.fspath(f), Path(f).read_bytes
    else:
        name, read = str(getattr(f, "name", "the file")), _binary(f, "read").read
    return _loaded(read, name, map_location, is_shard=False)


def _loaded(read: Callable[[], bytes], name: str, map_location: Any, is_shard: bool) -> Any:
    """The bytes are read here, so that no caller holds them while the tensors are placed."""
    data, place = read(), placer(map_location, name)
    if not is_shard and shards.recognises(data):
        return shards.read(data, name, lambda path: _loaded(path.read_bytes, str(path), map_location, is_shard=True))
    try:
        if pytorch.recognises(data):
            return pytorch.read(data, place)
        metadata, arrays = container.read(data)
        del data
        return rebuilt(metadata, arrays, place)
    except MapLocationFailed as failure:
        users_error = failure.error
    except FileFormatError as error:
        raise FileFormatError(f"cannot load {name}: {error}") from None
    except (DeviceUnavailableError, MemoryError, UnsupportedError):  # the file is sound, but the device is not fit
        raise
    except RecursionError:
        raise FileFormatError(
            f"cannot load {name}: it is nested too deeply; if it is sound, raise sys.setrecursionlimit()"
        ) from None
    except _MALFORMED as error:
        raise FileFormatError(f"cannot load {name}: it is damaged ({type(error).__name__}: {error})") from error
    raise users_error  # outside the handler, so that its own cause and context stay as they were


def _binary(f: Any, method: str) -> IO[bytes]:
    if not hasattr(f, method) or isinstance(f, io.TextIOBase):
        usage = "save(obj, f)" if method == "write" else "load(f)"
        raise ArgumentError(f"{usage} needs a path or a file opened in binary mode as f, not a {type(f).__name__}")
    return f
