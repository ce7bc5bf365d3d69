"""Text, numbers and arrays as C. A user's text only ever becomes a string, never an identifier."""

from __future__ import annotations

import math
import string
from collections.abc import Iterator

import numpy as np

from dispatch import dtypes
from dispatch.dtypes import DType

_TYPES = {"bool": "uint8_t", "float16": "uint16_t", "bfloat16": "uint16_t", "float32": "float", "float64": "double"}
_PLAIN = frozenset((string.ascii_letters + string.digits + " _.,:;'()[]{}<>=+-~#").encode())
_LONGEST_LIST = 1 << 14  # elements; more are written as strings
_PER_STRING, _PER_LINE = 1000, 10  # C promises strings of only 4095 characters
_STRING_KINDS = {1: ("unsigned char", ""), 2: ("uint_least16_t", "u"), 4: ("uint_least32_t", "U")}


def c_type(dtype: DType) -> str:
    return _TYPES.get(dtype.name, f"{dtype.name}_t")


def quoted(text: str) -> str:
    """A C string literal in UTF-8, also safe inside a comment. A null, which would end it, is encoded in two bytes."""
    data = text.encode(errors="surrogatepass").replace(b"\0", b"\xc0\x80")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in data) + '"'


def number(value: float, dtype: DType = dtypes.float64) -> str:
    """A constant that converts exactly to `dtype`. A 16-bit float is its bits."""
    held = dtypes.array_of([value], dtype)
    value = (held if dtype.computed is dtype else held.view(np.uint16))[0].item()
    if not isinstance(value, float):
        return "INT64_MIN" if value == -(2**63) else str(int(value))
    if math.isfinite(value):
        return repr(value)
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def constant(name: str, array: np.ndarray, dtype: DType) -> Iterator[str]:
    """Define `name.values`, by the bits of each element, in a way that suits either byte order.

    A compiler takes a hundred bytes and several microseconds for each number in a list, and next to nothing for
    a character. So a large array is written as strings whose characters are as wide as its elements.
    """
    size, width = max(array.size, 1), dtype.itemsize
    bits = array.reshape(-1).view(f"u{width}") if array.size else np.zeros(1, f"u{width}")
    values = f"{c_type(dtype)} values[{size}];"
    if size <= _LONGEST_LIST or width not in _STRING_KINDS:
        yield f"static const union {{ uint{8 * width}_t bits[{size}]; {values} }} {name} = {{{{\n"
        yield from (f"{line},\n" for line in _lines(bits, "0x", ","))
    else:
        (kind, prefix), starts = _STRING_KINDS[width], range(0, size, _PER_STRING)
        yield f"static const union {{ {kind} bits[{len(starts)}][{_PER_STRING}]; {values} }} {name} = {{{{\n"
        for start in starts:
            yield "\n".join(f'{prefix}"{line}"' for line in _lines(bits[start : start + _PER_STRING], "\\x")) + ",\n"
    yield "}};\n"


def _lines(bits: np.ndarray, prefix: str, separator: str = "") -> Iterator[str]:
    width = bits.itemsize
    data, step = bits.astype(f">u{width}").tobytes(), width * _PER_LINE
    for start in range(0, len(data), step):
        yield prefix + data[start : start + step].hex(" ", width).replace(" ", separator + prefix)
