"""DLPack's C structures, and the Python capsules that carry them."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

from dispatch import dtypes
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, AutodiffError

BFLOAT, COMPLEX = 4, 5
_CATEGORIES = {0: "int", 1: "uint", 2: "float", BFLOAT: "bfloat", COMPLEX: "complex", 6: "bool"}
READ_ONLY, IS_COPIED = 1, 2
# A capsule keeps the address of its name, so these must outlive it.
_USED_NAMES = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}


class ExchangeError(AutodiffError, BufferError, RuntimeError):
    """Memory cannot be shared as asked."""


class Description(ctypes.Structure):
    """DLPack's `DLTensor`."""

    _fields_ = [
        ("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_index", ctypes.c_int32),
        ("ndim", ctypes.c_int32), ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)), ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]  # fmt: skip


class Managed(ctypes.Structure):
    _fields_ = [("tensor", Description), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p)]
    major, flags = 1, 0


class Versioned(ctypes.Structure):
    _fields_ = [
        ("major", ctypes.c_uint32), ("minor", ctypes.c_uint32), ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p), ("flags", ctypes.c_uint64), ("tensor", Description),
    ]  # fmt: skip


def _capsule_function(name: str, result: Any, *more: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *more)((f"PyCapsule_{name}", ctypes.pythonapi))


_name_of = _capsule_function("GetName", ctypes.c_char_p)
_pointer_of = _capsule_function("GetPointer", ctypes.c_void_p, ctypes.c_char_p)
_rename = _capsule_function("SetName", ctypes.c_int, ctypes.c_char_p)
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


def opened(capsule: Any) -> Managed | Versioned:
    if (name := _name_of(capsule)) not in _USED_NAMES:
        raise ArgumentError(f"from_dlpack: this capsule is named {name!r}; a DLPack capsule can be used only once")
    managed = (Managed if name == b"dltensor" else Versioned).from_address(_pointer_of(capsule, name))
    if managed.major != 1:
        raise ExchangeError(f"from_dlpack: DLPack {managed.major} is newer than version 1, which is supported")
    return managed


def dtype_of(described: Description) -> DType:
    category = _CATEGORIES.get(described.code, f"DLPack type {described.code} of ")
    name = "bool" if (category, described.bits) == ("bool", 8) else f"{category}{described.bits}"
    return dtypes.as_dtype(name if described.lanes == 1 else f"{name} x {described.lanes}")


def take(capsule: Any, borrower: object) -> None:
    """Mark a capsule as used. Its memory is given back when `borrower` is dropped."""
    managed = opened(capsule)
    _rename(capsule, _USED_NAMES[_name_of(capsule)])
    if managed.deleter:
        weakref.finalize(borrower, _Deleter(managed.deleter), ctypes.addressof(managed)).atexit = False
