"""Pickles a value as `torch.save` would, under PyTorch's names, which are written and never imported."""

from __future__ import annotations

import functools
import inspect
import io
import pickle
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np

from autodiff.base.variants import Paired, unpaired
from autodiff.functions.conversion import view_as_complex
from autodiff.nn.hooks import Hook
from autodiff.nn.modules.module import Module
from autodiff.nn.parameter import Buffer, Parameter
from autodiff.saving.flattening import unsaveable
from autodiff.saving.pytorch import allowed, layers
from autodiff.saving.pytorch.records import STORAGE, full_name, storage_key
from autodiff.tensor_class import Tensor
from dispatch.devices import CPU, META, Device, Kind
from dispatch.dtypes import DType
from dispatch.errors import DTypeError
from dispatch.layout import Size, layout_of
from dispatch.tensor import new_tensor

# The pickler that is written in Python. The one in C imports every name that it writes.
_PythonPickler: Any = pickle._Pickler


@dataclass(frozen=True, eq=False)
class _Name:
    """One of PyTorch's classes, functions or constants."""

    dotted: str

    def __reduce__(self) -> str:
        return self.dotted

    def __call__(self) -> None:
        """Pickle insists that what makes an object can be called."""


_name = functools.cache(_Name)  # so that pickle writes each name once


@dataclass(frozen=True)
class _Stored:
    """A reference from the pickle to the storage with this key."""

    key: str
    whole: Tensor


def pickled(value: Any, protocol: int, allow_pickle: bool, zipped: bool) -> tuple[bytes, dict[str, Tensor]]:
    """The pickle, and by key a vector over each storage that it refers to."""
    pickler = _Pickler(file := io.BytesIO(), protocol, allow_pickle, zipped)
    try:
        pickler.dump(value)
    except RecursionError:
        raise DTypeError("save: the value is nested too deeply; raise sys.setrecursionlimit()") from None
    return file.getvalue(), {stored.key: stored.whole for stored in pickler.storages.values()}


class _Pickler(_PythonPickler):
    def __init__(self, file: io.BytesIO, protocol: int, allow_pickle: bool, zipped: bool) -> None:
        super().__init__(file, protocol)
        self._allow_pickle, self._zipped = allow_pickle, zipped
        self.storages: dict[Any, _Stored] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) is not _Stored:
            return None
        whole = value.whole
        location = str(whole.device) if whole.device.type == Kind.CUDA else "cpu"
        reference = STORAGE, _name(allowed.STORAGE_NAMES[whole.dtype]), value.key, location, whole.numel()
        return reference if self._zipped else (*reference, None)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, DType):
            return value.name
        if isinstance(value, Device):
            return _device(value)
        if type(value) is Size:
            return _name("torch.Size"), (tuple(value),)
        if isinstance(value, Module) and self._allow_pickle:
            return layers.reduced(value, self.proto)
        if not self._allow_pickle and not _is_plain(value):
            raise unsaveable(value, ())
        if inspect.isroutine(value) and (name := layers.pytorch_name(value)):
            return name  # which leads to `save_global` below; left alone, pickle would call its own
        return NotImplemented

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        if type(value) is Hook and not value.with_module:  # see `layers.reduced`
            value = value.function
        elif isinstance(value, str) and type(value).__module__.startswith(("autodiff.", "dispatch.")):
            value = str.__str__(value)  # a device's type or `torch.__version__`, whose classes PyTorch lacks
        super().save(value, save_persistent_id)

    def memoize(self, value: Any) -> None:
        if id(value) not in self.memo:  # Python 3.11 asserts this, yet memoizes arrays of 0 or 1 bytes twice
            super().memoize(value)

    def save_global(self, value: Any, name: str | None = None) -> None:
        if isinstance(value, _Name | DType):
            dotted = value.dotted if isinstance(value, _Name) else f"torch.{value.name}"
        elif (dotted := layers.pytorch_name(value)) == "":
            return super().save_global(value, name)
        module, _, name = dotted.rpartition(".")
        self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        self.memoize(value)

    def _tensor(self, tensor: Tensor) -> Any:
        kind, attributes = type(tensor), dict(vars(tensor))
        if tensor.is_complex():
            kind = Tensor if Paired in kind.__bases__ else kind.__bases__[0]
        if kind is Parameter:
            arguments = tensor.detach(), tensor.requires_grad, _no_hooks()
            if attributes:
                return _name("torch._utils._rebuild_parameter_with_state"), (*arguments, attributes)
            return _name("torch._utils._rebuild_parameter"), arguments
        if kind not in (Tensor, Buffer):
            if not self._allow_pickle:
                raise unsaveable(tensor, ())
            if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not Tensor.__reduce__:
                return NotImplemented
        else:
            attributes |= {"_is_buffer": True} if kind is Buffer else {}
            kind = Tensor
        rebuild = _name("torch._utils._rebuild_tensor_v2")
        facts = *self._view(tensor), tensor.requires_grad, _no_hooks()
        if kind is Tensor and not attributes:
            return rebuild, facts
        return _name("torch._tensor._rebuild_from_type_v2"), (rebuild, kind, facts, attributes)

    def _view(self, tensor: Tensor) -> tuple[Any, ...]:
        if not tensor.is_complex():
            return self._stored(tensor, tensor.dtype), tensor.offset, tuple(tensor.shape), tuple(tensor.layout.strides)
        pairs = unpaired(tensor).detach()
        if pairs.stride(-1) != 1 or any(n % 2 for n in (pairs.offset, *pairs.stride()[:-1])):
            pairs = pairs.clone()  # PyTorch counts whole complex numbers
        strides = tuple(n // 2 for n in pairs.stride()[:-1])
        return self._stored(pairs, tensor.dtype), pairs.offset // 2, tuple(tensor.shape), strides

    def _stored(self, tensor: Tensor, dtype: DType) -> _Stored:
        storage = tensor.storage
        if (storage, dtype) not in self.storages:
            shape = (storage.layout.nbytes // dtype.itemsize, *(2,) * dtype.is_complex)
            whole = new_tensor(storage, layout_of(shape, tensor.dtype, tensor.device))
            whole = view_as_complex(whole) if dtype.is_complex else whole
            self.storages[storage, dtype] = _Stored(storage_key(len(self.storages), tensor.device), whole)
        return self.storages[storage, dtype]


def _no_hooks() -> OrderedDict[Any, Any]:
    return OrderedDict()


def _device(device: Device) -> tuple[Any, ...]:
    if device.type not in (Kind.CPU, Kind.CUDA, Kind.OPENCL, Kind.META):
        raise DTypeError(f"save: PyTorch has no name for {device!r}; save str(device) in its place")
    return _name("torch.device"), (str(device),) if device in (CPU, META) else (str(device.type), device.index)


def _is_plain(value: Any) -> bool:
    """Whether `load` can make a value again without running code. Pickle also asks about what makes the value."""
    if type(value) in (_Name, type(None), bytes, pickle.PickleBuffer) or value is Tensor:
        return True
    if isinstance(value, np.dtype):
        return value.kind in "biufcUSOT"
    if isinstance(value, np.generic):
        return _is_plain(value.dtype)
    named = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
    return allowed.knows(full_name(str(named.__module__), named.__qualname__))
