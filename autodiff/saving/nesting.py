"""Takes a nested value apart into named tensors and a JSON description of the rest, and puts it together again."""

from __future__ import annotations

import base64
import json
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from autodiff.nn.parameter import Parameter
from autodiff.saving.container import CODES, METADATA
from autodiff.saving.placing import Placer
from autodiff.tensor_class import Tensor
from dispatch.devices import Device
from dispatch.dtypes import DType, as_dtype
from dispatch.errors import DTypeError, FileFormatError
from dispatch.layout import Size

FORMAT = 1
_VERSION, _TREE = "autodiff.format", "autodiff.tree"

# By tag. A subclass comes before its base, and any other subclass is saved as its base.
_SEQUENCES: dict[str, Any] = {"size": Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "dtype": (DType, lambda dtype: dtype.name, as_dtype),
    "device": (Device, str, Device),
    "path": (PurePath, str, Path),
}


def flattened(value: Any) -> tuple[dict[str, str], dict[str, Any]]:
    """A file's metadata, and its tensors and arrays by name."""
    writer = _Writer()
    try:
        tree = json.dumps(writer.described(value, ()), separators=(",", ":"))
    except RecursionError:
        raise DTypeError("save: the value is nested too deeply; does a container hold itself?") from None
    return {"format": "pt", _VERSION: str(FORMAT), _TREE: tree}, writer.values  # other libraries look for "pt"


class _Writer:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._first: dict[Any, str] = {}  # the first name of each view of a storage

    def described(self, value: Any, path: tuple[Any, ...]) -> Any:
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.name in CODES and not np.ma.isMA(value):
            return {"array" if isinstance(value, np.ndarray) else "scalar": self._add(np.asarray(value), path)}
        if isinstance(value, Mapping):
            pairs = [[self.described(k, (*path, "key")), self.described(v, (*path, k))] for k, v in value.items()]
            return {"ordered" if isinstance(value, OrderedDict) else "dict": pairs}
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.described(item, (*path, n)) for n, item in enumerate(value)]
            return next(({tag: items} for tag, kind in _SEQUENCES.items() if isinstance(value, kind)), items)
        for tag, (kind, as_text, _) in _TEXTS.items():
            if isinstance(value, kind):
                return {tag: as_text(value)}
        raise _unsaveable(value, path)

    def _add(self, value: Any, path: tuple[Any, ...]) -> str:
        name = ".".join(map(str, path)).encode(errors="replace").decode() or "value"
        while name in self.values or name == METADATA:
            name += "~"
        self.values[name] = value
        return name

    def _tensor(self, tensor: Tensor, path: tuple[Any, ...]) -> dict[str, Any]:
        """A tied tensor is stored under each of its names, so that other readers find them all."""
        name = self._add(tensor, path)
        first = self._first.setdefault((tensor.storage, tensor.offset, tensor.shape, tensor.stride()), name)
        facts = {
            "tensor": name,
            "device": str(tensor.device),
            "tied": first != name and first,
            "checkpointing": tensor.autodiff.checkpointing,
            "parameter": isinstance(tensor, Parameter),
        }
        return {key: fact for key, fact in facts.items() if fact}


def _unsaveable(value: Any, path: tuple[Any, ...]) -> DTypeError:
    what = f"a {type(value).__name__}" + (f" of {value.dtype}" if isinstance(value, np.ndarray) else "")
    where = " at " + "".join(f"[{key!r}]" for key in path) if path else ""
    if hasattr(value, "state_dict"):
        remedy = "save its state_dict(), and give that to load_state_dict() later"
    elif hasattr(value, "get_state"):
        remedy = "save its get_state(), and give that to set_state() later"
    else:
        remedy = "turn it into dicts, lists, numbers, strings or tensors, as vars() does for a namespace"
    return DTypeError(f"save: cannot store {what}{where}, since a file holds no code; {remedy}")


def rebuilt(metadata: dict[str, str], arrays: dict[str, np.ndarray], place: Placer) -> Any:
    """The saved value. Another library's file gives a dict of its tensors."""
    if _VERSION not in metadata:
        tensors = {name: place(array, "cpu") for name, array in arrays.items()}
        # `safetensors.torch.save_model` stores tied weights once, and notes the names that it left out.
        return tensors | {
            name: tensors[kept]
            for name, kept in metadata.items()
            if kept in tensors and name not in tensors and name != "format"
        }
    if int(metadata[_VERSION]) > FORMAT:
        raise FileFormatError(
            f"it is in format {metadata[_VERSION]}, which is newer than this version's {FORMAT}; "
            "upgrade autodiff-dispatch"
        )
    return _Reader(arrays, place).value(json.loads(metadata[_TREE]))


class _Reader:
    def __init__(self, arrays: dict[str, np.ndarray], place: Placer) -> None:
        self._arrays, self._place = arrays, place
        self._placed: dict[str, Tensor] = {}

    def value(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.value(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "tensor" in node:
            return self._tensor(node)
        ((tag, content),) = node.items()
        if tag in ("array", "scalar"):
            array = np.require(self._arrays[content], requirements="W")
            return array if tag == "array" else array[()]
        if tag in ("dict", "ordered"):
            return (dict if tag == "dict" else OrderedDict)(self.value(content))
        return _SEQUENCES[tag](self.value(content)) if tag in _SEQUENCES else _TEXTS[tag][2](content)

    def _tensor(self, node: dict[str, Any]) -> Tensor:
        name = node.get("tied", node["tensor"])
        if name not in self._placed:
            self._placed[name] = self._place(self._arrays[name], node["device"])
        tensor = self._placed[name].detach()
        tensor = Parameter(tensor, requires_grad=False) if node.get("parameter") else tensor
        return tensor.requires_grad_(checkpointing=node["checkpointing"]) if "checkpointing" in node else tensor
