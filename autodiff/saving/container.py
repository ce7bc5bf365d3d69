"""The safetensors container: the length of a JSON header, the header, and then each tensor's bytes."""

from __future__ import annotations

import json
from typing import IO, Any

import numpy as np
import safetensors

from autodiff.saving import foreign
from autodiff.tensor_class import Tensor
from dispatch.dtypes import bfloat16
from dispatch.errors import ArgumentError, FileFormatError

METADATA = "__metadata__"
HEADER_LIMIT = 100_000_000  # bytes; the `safetensors` package refuses more
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}").name for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"float{8 * size}" for size in (2, 4, 8)},
}
CODES = {name: code for code, name in DTYPES.items()}


def _stored_as(name: str) -> np.dtype[Any]:
    return bfloat16.numpy if name == "bfloat16" else np.dtype(np.dtype(name).newbyteorder("<").str)


def fits(values: dict[str, Any], metadata: dict[str, str]) -> bool:
    """Whether `write` can take these values, which it cannot if their header is too long for readers."""
    return len(_encoded_header(values, metadata)) <= HEADER_LIMIT


def _widest_first(values: dict[str, Any]) -> list[tuple[str, Any]]:
    """The named values, widest dtype first, which leaves every tensor's bytes aligned."""
    return sorted(values.items(), key=lambda item: -item[1].itemsize)


def _encoded_header(values: dict[str, Any], metadata: dict[str, str]) -> bytes:
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for name, value in _widest_first(values):
        start, end = end, end + value.nbytes
        header[name] = {"dtype": CODES[value.dtype.name], "shape": list(value.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)


def write(file: IO[bytes], values: dict[str, Any], metadata: dict[str, str]) -> None:
    """Write tensors and arrays one at a time. The `safetensors` package would hold them all on the host, twice."""
    text = _encoded_header(values, metadata)
    if len(text) > HEADER_LIMIT:
        raise ArgumentError(
            f"cannot save {len(values):,} tensors: their header takes {len(text):,} bytes, and safetensors allows "
            f"{HEADER_LIMIT:,}; stack small tensors into larger ones, shorten their keys, or use several files"
        )
    write_all(file, len(text).to_bytes(8, "little") + text)
    for _, value in _widest_first(values):
        write_all(file, raw_bytes(value))


def raw_bytes(value: Tensor | np.ndarray) -> np.ndarray:
    """The elements on the host, row-major and little-endian, as a vector of bytes."""
    array = value.numpy(force=True) if isinstance(value, Tensor) else value
    return np.ascontiguousarray(array, _stored_as(array.dtype.name)).reshape(-1).view(np.uint8)


def write_all(file: IO[bytes], data: Any) -> None:
    """An unbuffered file may take only a part at a time."""
    rest = memoryview(data)
    while rest and (taken := file.write(rest)) is not None:
        rest = rest[taken:]


def read(data: bytes) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """A file's metadata, and its arrays in the order of its header."""
    header = _header(data)
    try:
        found = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError as error:
        raise FileFormatError(f"it is damaged ({error})") from None
    arrays = {}
    for name in filter(found.__contains__, header):
        entry = found[name]
        if entry["dtype"] not in DTYPES:
            raise FileFormatError(f"{name!r} has the dtype {entry['dtype']}, which is not supported")
        arrays[name] = np.frombuffer(entry["data"], _stored_as(DTYPES[entry["dtype"]])).reshape(entry["shape"])
    return header.get(METADATA) or {}, arrays


def _header(data: bytes) -> dict[str, Any]:
    if len(data) < 9:
        raise FileFormatError(f"it is truncated, or empty: it has only {len(data)} bytes")
    if data[8:9] != b"{":
        raise FileFormatError(f"it is {foreign.described(data)}")
    needed = 8 + int.from_bytes(data[:8], "little")
    if needed <= len(data):
        header = json.loads(data[8:needed])
        needed += max((entry["data_offsets"][1] for name, entry in header.items() if name != METADATA), default=0)
    if needed > len(data):
        raise FileFormatError(f"it is truncated: it has {len(data):,} bytes and needs at least {needed:,}")
    return header
