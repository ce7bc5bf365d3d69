"""The few calls into CUDA's driver that CuPy lacks or makes too slowly. All work goes to the default stream."""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from typing import Any

from dispatch.errors import KernelError

_MOST_DYNAMIC_SHARED_BYTES = 8  # a function's attribute


class LaunchConfig(ctypes.Structure):
    _fields_ = [
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    ]


class KernelNode(ctypes.Structure):
    _fields_ = [
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("extra", c_void_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
    ]


@cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def supports(release: int) -> bool:
    """Whether the driver runs code from a major CUDA release. True with no driver, as code is then only compiled."""
    version = c_int()
    try:
        status = library().cuDriverGetVersion(byref(version))
    except OSError:
        return True
    return bool(status) or release <= version.value // 1000


def explain(status: int) -> str:
    text = c_char_p()
    library().cuGetErrorString(status, byref(text))
    return f"CUDA error {status}: {(text.value or b'unknown').decode()}"


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise KernelError(f"{name} failed with {explain(status)}")


def created(name: str, *arguments: Any) -> c_void_p:
    """The handle that a call returns through its first argument."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def allow_shared_bytes(function: Any, count: int) -> int:
    """Let a function's launches ask for `count` bytes of shared memory. Returns `count`."""
    if count:
        call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED_BYTES, count)
    return count


def parameter_block(words: int) -> tuple[Any, Any]:
    """Room for 64-bit kernel arguments, and the array of their addresses that the driver takes."""
    values = (ctypes.c_uint64 * words)()
    return values, (c_void_p * words)(*range(ctypes.addressof(values), ctypes.addressof(values) + 8 * words, 8))
