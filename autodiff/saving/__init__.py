"""`ad.save` and `ad.load`: nested tensors and plain values in one file, as safetensors or as PyTorch's."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

from autodiff.saving import container, pytorch, shards
from autodiff.saving.atomic import replacing
from autodiff.saving.flattening import flattened
from autodiff.saving.placing import MapLocationFailed, placer
from autodiff.saving.pytorch.trusting import Trust
from autodiff.saving.rebuilding import rebuilt
from dispatch import execute
from dispatch.errors import (
    ArgumentError,
    DeviceUnavailableError,
    DTypeError,
    FileFormatError,
    UnsupportedDTypeError,
    UnsupportedError,
)

__all__ = ["load", "save"]

File = str | os.PathLike[str] | IO[bytes]
# What the readers raise on meeting a value of the wrong type or size.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def save(
    obj: Any,
    f: File,
    pickle_module: Any = None,
    pickle_protocol: int | None = None,
    _use_new_zipfile_serialization: bool | None = None,
    *,
    format: Literal["safetensors", "torch"] | None = None,
    allow_pickle: bool = False,
) -> None:
    """Write nested tensors, arrays and plain values to a path or a binary file. A path is replaced atomically.

    The format is safetensors, unless `format="torch"` or an option that only that has asks for `torch.save`'s.
    `allow_pickle=True` also saves whole modules and any other object that can be pickled.
    """
    execute.refuse_capture("save", "save between calls")
    _require_standard(pickle_module, "save")
    if _format(format, allow_pickle or (pickle_protocol, _use_new_zipfile_serialization) != (None, None)) == "torch":
        as_zip = _use_new_zipfile_serialization in (None, True)
        write = pytorch.writer(obj, _protocol(pickle_protocol), allow_pickle, as_zip)
    else:
        metadata, values = flattened(obj)
        write = partial(container.write, values=values, metadata=metadata)
    if isinstance(f, str | os.PathLike):
        with replacing(f) as file:
            write(file)
    else:
        write(_binary(f, "write"))


def load(
    f: File,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    allow_pickle: bool = False,
    **pickle_load_args: Any,
) -> Any:
    """Read what `save` wrote, any safetensors file, or a PyTorch checkpoint.

    For weights in several files, give the path of their `index.json`.
    `map_location` is a device, a dict from saved devices to new ones, or a function of a CPU tensor and its saved
    device. No file can run code, whatever `weights_only` says, unless `allow_pickle=True` trusts it to.
    `mmap` is a hint that changes nothing.
    """
    execute.refuse_capture("load", "load before calling it")
    _require_standard(pickle_module, "load")
    trust = _trust(allow_pickle, weights_only, pickle_load_args)
    if isinstance(f, str | os.PathLike):
        name, read = os.fspath(f), Path(f).read_bytes
    else:
        name, read = str(getattr(f, "name", "the file")), _binary(f, "read").read
    return _loaded(read, name, map_location, trust, is_shard=False)


def _format(format: str | None, is_pickled: bool) -> str:
    if format not in (None, "safetensors", "torch"):
        raise ArgumentError(f"save: format must be 'safetensors' or 'torch', not {format!r}")
    if format == "safetensors" and is_pickled:
        raise ArgumentError("save: safetensors holds no pickle; leave out pickle's options, or pass format='torch'")
    return format or ("torch" if is_pickled else "safetensors")


def _protocol(protocol: int | None) -> int:
    if protocol is None:
        return 2  # the only one that `torch.load` fully reads with weights_only=True
    if protocol in (0, 1) or protocol > pickle.HIGHEST_PROTOCOL:
        raise ArgumentError(f"save: pickle_protocol must be from 2 to {pickle.HIGHEST_PROTOCOL}, not {protocol}")
    return protocol


def _require_standard(pickle_module: Any, operation: str) -> None:
    if pickle_module not in (None, pickle):
        given = getattr(pickle_module, "__name__", pickle_module)
        raise UnsupportedError(f"{operation}: pickle_module can only be Python's own pickle, not {given!r}")


def _trust(allow_pickle: bool, weights_only: bool | None, options: dict[str, Any]) -> Trust | None:
    if unknown := options.keys() - Trust._fields:
        raise DTypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    if allow_pickle and weights_only:
        raise ArgumentError("load: weights_only=True forbids what allow_pickle=True allows; leave one of them out")
    if not allow_pickle and Trust(**options) != Trust():
        raise ArgumentError(f"load: {min(options)} is for a real unpickler; leave it out, or pass allow_pickle=True")
    return Trust(**options) if allow_pickle else None


def _loaded(read: Callable[[], bytes], name: str, map_location: Any, trust: Trust | None, is_shard: bool) -> Any:
    """The bytes are read here, so that no caller holds them while the tensors are placed."""
    data, place = read(), placer(map_location, name)
    if not is_shard and shards.recognises(data):
        return shards.read(data, name, lambda path: _loaded(path.read_bytes, str(path), map_location, trust, True))
    try:
        if pytorch.recognises(data):
            return pytorch.read(data, place, trust)
        metadata, arrays = container.read(data)
        del data
        return rebuilt(metadata, arrays, place)
    except MapLocationFailed as failure:
        users_error = failure.error
    except (FileFormatError, UnsupportedDTypeError) as error:
        raise FileFormatError(f"cannot load {name}: {error}") from None
    except (DeviceUnavailableError, MemoryError, UnsupportedError):  # the file is sound, but the device is not fit
        raise
    except RecursionError:
        raise FileFormatError(
            f"cannot load {name}: it is nested too deeply; if it is sound, raise sys.setrecursionlimit()"
        ) from None
    except _MALFORMED as error:
        cause = "it is damaged" if trust is None else "it is damaged, or the code that it runs failed"
        raise FileFormatError(f"cannot load {name}: {cause} ({type(error).__name__}: {error})") from error
    raise users_error  # outside the handler, so that its own cause and context stay as they were


def _binary(f: Any, method: str) -> IO[bytes]:
    if not hasattr(f, method) or isinstance(f, io.TextIOBase):
        usage = "save(obj, f)" if method == "write" else "load(f)"
        raise ArgumentError(f"{usage} needs a path or a file opened in binary mode as f, not a {type(f).__name__}")
    return f
