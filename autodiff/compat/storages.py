"""Tensors as bytes and addresses, which libraries use to find tied weights and to read and write their own files."""

from __future__ import annotations

import itertools
import os
import weakref
from typing import Any

import numpy as np

from autodiff.compat.unsupported import refuse
from autodiff.functions.creation import empty, from_numpy
from autodiff.tensor_class import Tensor
from dispatch import dtypes, execute
from dispatch.devices import Device
from dispatch.tensor import Storage, new_tensor

# OpenCL has no addresses, so each storage there gets a range of its own that no host memory can be in.
_ranges = itertools.count(1 << 62, 1 << 38)
_starts: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()


def data_ptr(self: Tensor) -> int:
    """The address of the first element. It holds until the tensor is next written."""
    execute.refuse_capture("data_ptr", "read it outside")
    if self.is_meta or not self.numel():
        return 0
    if self.is_cpu:
        return int(self.numpy(force=True).ctypes.data)
    if interface := getattr(self.detach(), "__cuda_array_interface__", None):
        return int(interface["data"][0])
    return _starts.setdefault(self.storage, next(_ranges)) + self.offset * self.itemsize


class TypedStorage:
    """All the elements that a tensor and its views share."""

    def __init__(self, elements: Tensor) -> None:
        self._elements = elements

    def __len__(self) -> int:
        return self._elements.numel()

    size = __len__

    def nbytes(self) -> int:
        return self._elements.nbytes

    def element_size(self) -> int:
        return self._elements.itemsize

    def data_ptr(self) -> int:
        return data_ptr(self._elements)

    @property
    def device(self) -> Device:
        return self._elements.device

    def untyped(self) -> UntypedStorage:
        return UntypedStorage(self._elements)


class UntypedStorage(TypedStorage):
    """A `TypedStorage` whose size is counted in bytes."""

    def __init__(self, size: int | Tensor = 0) -> None:
        super().__init__(size if isinstance(size, Tensor) else empty(size, dtype=dtypes.uint8, device="cpu"))

    @staticmethod
    def from_file(filename: str, shared: bool = False, nbytes: int = 0) -> UntypedStorage:
        """A file's first bytes, mapped into memory. Writes reach the file only if `shared`."""
        if not nbytes:
            return UntypedStorage()
        return UntypedStorage(from_numpy(np.memmap(os.fspath(filename), mode="r+" if shared else "c", shape=nbytes)))

    __len__ = size = TypedStorage.nbytes

    def element_size(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        part = self._elements.view(dtypes.uint8)[index]
        return UntypedStorage(part) if isinstance(index, slice) else part.item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._elements.numpy().view(np.uint8), dtype, copy=copy)

    def resize_(self, size: int) -> None:
        refuse("UntypedStorage.resize_", "drop the tensor to free its memory")


def typed(storage: Storage) -> TypedStorage:
    """What `tensor.storage()` gives. Here `tensor.storage` is an attribute, so this serves as `Storage.__call__`."""
    return TypedStorage(new_tensor(storage, storage.layout).view(-1))


def untyped_storage(self: Tensor) -> UntypedStorage:
    return typed(self.storage).untyped()
