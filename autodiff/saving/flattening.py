"""Takes a nested value apart into named tensors and a JSON tree that describes the rest."""

from __future__ import annotations

import json
import math
import sys
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from autodiff.base.variants import unpaired
from autodiff.nn.parameter import Buffer, Parameter
from autodiff.saving import container
from autodiff.saving.plain import FACTORIES, FORMS, Encoding
from autodiff.saving.rebuilding import TREE, TREE_TENSOR, VERSION
from autodiff.tensor_class import Tensor
from dispatch.errors import DTypeError

_SPARE_LEVELS = 150  # Python stack frames kept free, so `load` can make the innermost values, even from a deep call
_LONG_INTEGER = 10**sys.int_info.default_max_str_digits  # Python refuses to parse a longer decimal number
_UNHASHABLE = (Mapping, list, set, deque, bytearray, np.ndarray, Namespace, SimpleNamespace)

Keys = tuple[Any, ...]


def flattened(value: Any) -> tuple[dict[str, str], dict[str, Any]]:
    """A file's metadata, and its tensors and arrays by name, in the oldest format that can hold them."""
    writer = _Writer()
    try:
        tree = _encoded(writer.described(value, ()))
    except RecursionError:
        raise DTypeError("save: the value is nested too deeply; does a container hold itself?") from None
    metadata = {"format": "pt", VERSION: str(writer.format), TREE: tree}  # other libraries look for "pt"
    if not container.fits(writer.values, metadata):
        name = writer.add(np.frombuffer(tree.encode(), np.uint8), (TREE,))
        metadata = {"format": "pt", VERSION: str(max(writer.format, 2)), TREE_TENSOR: name}
    return metadata, writer.values


def _encoded(tree: Any) -> str:
    """The tree as JSON. It is encoded inside spare lists, to prove that the parser, which recurses alike, has room."""
    for _ in range(_SPARE_LEVELS):
        tree = [tree]
    return json.dumps(tree, separators=(",", ":"))[_SPARE_LEVELS:-_SPARE_LEVELS]


class _Writer:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.format = 1
        self._first: dict[Any, str] = {}  # the first name of each view of a storage

    def described(self, value: Any, path: Keys) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.name in container.CODES and not np.ma.isMA(value):
            return {"array" if isinstance(value, np.ndarray) else "scalar": self.add(np.asarray(value), path)}
        if value is None or isinstance(value, str) or _is_json_number(value):
            return value
        if isinstance(value, list):
            return [self.described(item, (*path, n)) for n, item in enumerate(value)]
        if node := self._container(value, path):
            return node
        tag, form = _form(value, path)
        return self._tagged(tag, self.described(form.parts(value), path), form.since)

    def add(self, value: Any, path: Keys) -> str:
        name = ".".join(map(str, path)).encode(errors="replace").decode() or "value"
        while name in self.values or name == container.METADATA:
            name += "~"
        self.values[name] = value
        return name

    def _tagged(self, tag: str, content: Any, since: int) -> dict[str, Any]:
        self.format = max(self.format, since)
        return {tag: content}

    def _container(self, value: Any, path: Keys) -> dict[str, Any] | None:
        if isinstance(value, defaultdict) and (factory := _factory_name(value)):
            return self._tagged("defaultdict", [factory, self._pairs(value, path)], 2)
        if isinstance(value, Mapping):
            return {"ordered" if isinstance(value, OrderedDict) else "dict": self._pairs(value, path)}
        if isinstance(value, Namespace | SimpleNamespace):
            tag = "namespace" if isinstance(value, Namespace) else "simplenamespace"
            return self._tagged(tag, self._pairs(vars(value), path), 2)
        if isinstance(value, deque):
            return self._tagged("deque", [value.maxlen, self.described(list(value), path)], 2)
        return None

    def _pairs(self, mapping: Mapping[Any, Any], path: Keys) -> list[list[Any]]:
        _require_hashable(mapping, path)
        return [[self.described(k, (*path, "key")), self.described(v, (*path, k))] for k, v in mapping.items()]

    def _tensor(self, tensor: Tensor, path: Keys) -> dict[str, Any]:
        """A tied tensor is stored under each of its names, so that other readers find them all."""
        name = self.add(real := unpaired(tensor), path)
        view = (real.storage, real.offset, real.shape, real.stride(), real.dtype)
        self.format = 3 if tensor.is_complex() else self.format
        first = self._first.setdefault(view, name)
        facts = {
            "tensor": name,
            "device": str(tensor.device),
            "complex": tensor.is_complex(),
            "tied": first != name and first,
            "checkpointing": tensor.autodiff.checkpointing,
            "parameter": isinstance(tensor, Parameter),
            "buffer": isinstance(tensor, Buffer) and ("persistent" if tensor.persistent else "transient"),
        }
        return {key: fact for key, fact in facts.items() if fact}


def _form(value: Any, path: Keys) -> tuple[str, Encoding]:
    if isinstance(value, set | frozenset):
        _require_hashable(value, path)
    if not isinstance(value, np.ndarray) or _is_array_of_plain_values(value):
        for tag, form in FORMS.items():
            if isinstance(value, form.kind):
                return tag, form
    raise unsaveable(value, path)


def _is_json_number(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and abs(value) < _LONG_INTEGER


def _is_array_of_plain_values(array: np.ndarray) -> bool:
    return (array.dtype.kind in "USOc" or array.dtype == np.dtype("T")) and not np.ma.isMA(array)


def _factory_name(mapping: defaultdict[Any, Any]) -> str | None:
    return next((name for name, factory in FACTORIES.items() if factory is mapping.default_factory), None)


def _require_hashable(keys: Any, path: Keys) -> None:
    """A hashable subclass of a dict or a list is saved as its base, which could not be a key again."""
    for key in keys:
        if isinstance(key, tuple):
            _require_hashable(key, path)
        elif isinstance(key, _UNHASHABLE):
            raise DTypeError(f"save: cannot store a {type(key).__name__} as a key{_where(path)}; use a tuple")


def _where(path: Keys) -> str:
    return " at " + "".join(f"[{key!r}]" for key in path) if path else ""


def unsaveable(value: Any, path: Keys) -> DTypeError:
    what = f"a {type(value).__name__}" + (f" of {value.dtype}" if isinstance(value, np.ndarray) else "")
    if hasattr(value, "state_dict"):
        remedy = "save its state_dict(), and give that to load_state_dict() later"
    elif hasattr(value, "get_state"):
        remedy = "save its get_state(), and give that to set_state() later"
    else:
        remedy = "turn it into dicts, lists, numbers, strings or tensors, as vars() does for most objects"
    return DTypeError(
        f"save: cannot store {what}{_where(path)}, since a file holds no code; {remedy}. "
        "Or pass allow_pickle=True, to both save and load"
    )
