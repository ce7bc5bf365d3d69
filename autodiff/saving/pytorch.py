"""Reads PyTorch's zip checkpoints without PyTorch.

The pickle inside is never given a real class or function. Each name on the allow-list becomes an inert record of
how it was used, and values are made from the records afterwards.
"""

from __future__ import annotations

import io
import pickle
import zipfile
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.nn.parameter import Parameter
from autodiff.saving.placing import Placer
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.devices import Device
from dispatch.errors import FileFormatError
from dispatch.layout import Size, layout_of
from dispatch.tensor import new_tensor

_STORAGES = "Bool Byte Char Short Int Long Half BFloat16 Float Double"  # in the order of `dtypes.ALL`
_CONSTANTS: dict[str, Any] = {
    **{f"torch.{name}Storage": dtype for name, dtype in zip(_STORAGES.split(), dtypes.ALL)},
    **{f"torch.{dtype.name}": dtype for dtype in dtypes.ALL},
    **dict.fromkeys(["torch.Tensor", "numpy.ndarray", "builtins.dict", "builtins.list", "builtins.int"]),
}


class _Record:
    """A name from the pickle, or a call of one, with the items and the state that it was then given."""

    __slots__ = ("arguments", "items", "name", "state")

    def __init__(self, name: str, arguments: Any = None) -> None:
        self.name, self.arguments, self.state = name, arguments, None
        self.items: list[tuple[Any, Any]] = []

    def __call__(self, *arguments: Any) -> _Record:
        return _Record(self.name, arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> _Record:
        full = f"{module}.{name}".replace("__builtin__.", "builtins.").replace("numpy.core.", "numpy._core.")
        if full not in _CONSTANTS and full not in _CALLS:
            raise FileFormatError(
                f"it refers to {module}.{name}, and only dense tensors and plain values are loaded; "
                "in PyTorch, save state_dict()s and not whole objects"
            )
        return _Record(full)

    def persistent_load(self, pid: Any) -> _Record:
        return _Record("storage", pid)


def _tensor(whole: Tensor, offset: int, shape: Any, strides: Any, requires_grad: bool = False, *_: Any) -> Tensor:
    numbers = (offset, *shape, *strides)
    if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in numbers):
        raise FileFormatError("it is damaged: a tensor has a malformed shape")
    if 0 in shape:
        return whole.new_empty(shape).requires_grad_(requires_grad)
    if offset + sum((n - 1) * stride for n, stride in zip(shape, strides)) >= whole.numel():
        raise FileFormatError("it is damaged: a tensor reaches outside its storage")
    if whole.offset or not whole.is_contiguous():
        raise FileFormatError("it is damaged: a tensor has another for its storage")
    layout = layout_of(tuple(shape), whole.dtype, whole.device, tuple(strides))
    return new_tensor(whole.storage, layout, offset).requires_grad_(requires_grad)


def _numpy_dtype(code: str, *_: Any, state: Any) -> np.dtype[Any]:
    dtype = np.dtype(str(code))
    if dtype.kind not in "biuf":
        raise FileFormatError(f"it holds NumPy values of {dtype}, and only real numbers are loaded")
    return dtype.newbyteorder(state[1])


def _numpy_array(*_: Any, state: Any) -> np.ndarray:
    _, shape, dtype, column_major, data = state
    return np.frombuffer(data, dtype).reshape(shape, order="F" if column_major else "C").copy()


_CALLS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda data, requires_grad, hooks: Parameter(data, requires_grad),
    "torch._utils._rebuild_parameter_with_state": lambda data, requires_grad, *_: Parameter(data, requires_grad),
    "torch.Size": Size,
    "torch.device": Device,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": lambda *_: {},
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # how protocol 2 spells bytes
    "numpy.dtype": _numpy_dtype,
    "numpy._core.multiarray._reconstruct": _numpy_array,
    "numpy._core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
}


class _Builder:
    def __init__(self, archive: zipfile.ZipFile, folder: str, place: Placer) -> None:
        self._archive, self._folder, self._place = archive, folder, place
        self._built: dict[int, Any] = {}
        self._storages: dict[Any, Tensor] = {}

    def value(self, node: Any) -> Any:
        if not isinstance(node, _Record | dict | list | tuple | set | frozenset):
            return node
        if id(node) not in self._built:
            self._built[id(node)] = self._build(node)
        return self._built[id(node)]

    def _build(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {self.value(key): self.value(item) for key, item in node.items()}
        if not isinstance(node, _Record):
            return type(node)(map(self.value, node))
        if node.arguments is None:
            return _CONSTANTS[node.name]
        arguments = self.value(node.arguments)
        if node.name == "storage":
            return self._storage(*arguments[1:4])
        make = _CALLS[node.name]
        result = make(*arguments, **({"state": self.value(node.state)} if make in (_numpy_dtype, _numpy_array) else {}))
        for key, item in node.items:
            result[self.value(key)] = self.value(item)
        return result

    def _storage(self, dtype: dtypes.DType, key: str, location: str) -> Tensor:
        if (key, dtype) not in self._storages:
            array = np.frombuffer(self._archive.read(f"{self._folder}data/{key}"), dtype.numpy)
            self._storages[key, dtype] = self._place(array, location)
        return self._storages[key, dtype]


def recognises(data: bytes) -> bool:
    """Whether a file is a zip archive. The ninth byte of a safetensors file opens its header."""
    return data.startswith(b"PK\x03\x04") and data[8:9] != b"{"


def read(data: bytes, place: Placer) -> Any:
    """The value in a checkpoint. Tensors that shared a storage still do."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = archive.namelist()
            folder = names[0].partition("/")[0] + "/"
            if f"{folder}data.pkl" not in names:
                raise FileFormatError("it is a zip archive, but not a PyTorch checkpoint")
            if f"{folder}constants.pkl" in names:
                raise FileFormatError("it is a TorchScript program; in PyTorch, save its state_dict()")
            if f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") != b"little":
                raise FileFormatError("it was written on a big-endian machine; save it as safetensors there")
            records = _Unpickler(io.BytesIO(archive.read(f"{folder}data.pkl"))).load()
            return _Builder(archive, folder, place).value(records)
    except (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError) as error:
        raise FileFormatError(f"it is a truncated or damaged PyTorch checkpoint ({error})") from None
