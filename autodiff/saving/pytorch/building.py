"""Makes values from a checkpoint's records."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.saving.placing import Placer
from autodiff.saving.pytorch import allowed, tensors
from autodiff.saving.pytorch.records import STORAGE, Record
from autodiff.tensor_class import Tensor
from dispatch.dtypes import DType


class Builder:
    def __init__(self, storage_bytes: Callable[[Any], bytes | memoryview], place: Placer) -> None:
        self._storage_bytes, self._place = storage_bytes, place
        self._built: dict[int, tuple[Any, Any]] = {}  # a node is kept beside its value, so that its id stays its own
        self._storages: dict[Any, Tensor] = {}

    def value(self, node: Any) -> Any:
        """What a node stands for. One that is met twice gives the same object."""
        if isinstance(node, type) and issubclass(node, Record):
            return allowed.constant(node.name)
        if not isinstance(node, Record | dict | list | tuple | set | frozenset):
            return node
        if id(node) not in self._built:
            self._built[id(node)] = node, self._build(node)
        return self._built[id(node)][1]

    def _build(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {self.value(key): self.value(item) for key, item in node.items()}
        if not isinstance(node, Record):
            return type(node)(map(self.value, node))
        result = self._call(node)
        for key, item in node.pairs:
            result[self.value(key)] = self.value(item)
        if node.appended:  # not the result's own method, which an attribute from the file could replace
            deque.extend(result, self.value(node.appended))
        return result

    def _call(self, record: Record) -> Any:
        if record.name == STORAGE:
            return self._storage(*self.value(record.arguments))
        if record.name == "torch._tensor._rebuild_from_type_v2":
            return self._attributed(*record.arguments)
        if record.name in allowed.CALLS_WITH_STATE:
            return allowed.CALLS_WITH_STATE[record.name](self.value(record.state), *self.value(record.arguments))
        if record.name in allowed.CALLS:
            return allowed.CALLS[record.name](*self.value(record.arguments))
        raise allowed.refusal(record.name, record.state)

    def _attributed(self, rebuild: type[Record], kind: type[Record], arguments: Any, attributes: Any) -> Tensor:
        if kind.name != "torch.Tensor":  # a subclass may mean anything by its values
            raise allowed.refusal(kind.name)
        return tensors.attributed(self.value(rebuild(*arguments)), self.value(attributes))

    def _storage(self, dtype: DType, key: Any, device: str, start: int = 0, count: int | None = None) -> Tensor:
        if (key, dtype) not in self._storages:
            self._storages[key, dtype] = self._place(np.frombuffer(self._storage_bytes(key), dtype.numpy), device)
        whole = self._storages[key, dtype]
        return whole if count is None else tensors.view(whole, start, (count,), (1,))
