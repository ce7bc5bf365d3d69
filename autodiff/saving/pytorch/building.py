"""Makes values from a checkpoint's records."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.nn.modules.module import Module
from autodiff.saving.placing import Placer
from autodiff.saving.pytorch import allowed, layers, tensors, vouched
from autodiff.saving.pytorch.records import STORAGE, Record, saved_device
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
            found = vouched.find(node.name)
            return allowed.constant(node.name) if found is None else found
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
        if (maker := vouched.find(node.name)) is not None:
            return self._unpickled(maker, node)
        result = self._call(node)
        for key, item in node.pairs:
            result[self.value(key)] = self.value(item)
        if node.appended:  # not `result.extend`, which an attribute from the file could replace
            deque.extend(result, self.value(node.appended))
        if type(result) is OrderedDict and isinstance(node.state, dict) and "_metadata" in node.state:
            vars(result)["_metadata"] = self.value(node.state["_metadata"])  # the versions of a state dict's layers
        return result

    def _unpickled(self, maker: Any, record: Record) -> Any:
        """What pickle would make with a class or function that the user has declared safe."""
        arguments, keywords = self.value(record.arguments), self.value(record.keywords)
        result = maker(*arguments) if record.is_called else maker.__new__(maker, *arguments, **keywords)
        self._built[id(record)] = record, result  # its attributes may lead back to it
        for item in self.value(record.appended):
            result.append(item)
        for key, item in record.pairs:
            result[self.value(key)] = self.value(item)
        if record.state is not None:
            vouched.restore(result, self.value(record.state))
        if isinstance(result, Module):
            layers.adapt(result)
        return result

    def _call(self, record: Record) -> Any:
        if record.keywords:  # nothing on the allow-list takes any
            raise allowed.refusal(record.name, record.state)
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
        subclass = Tensor if kind.name == "torch.Tensor" else vouched.find(kind.name)
        if not (isinstance(subclass, type) and issubclass(subclass, Tensor)):  # an unknown subclass may redefine values
            raise allowed.refusal(kind.name)
        return tensors.of_class(subclass, self.value(rebuild(*arguments)), self.value(attributes))

    def _storage(self, dtype: DType, key: Any, device: str, start: int = 0, count: int | None = None) -> Tensor:
        if (key, dtype) not in self._storages:
            values = np.frombuffer(self._storage_bytes(key), dtype.numpy)
            self._storages[key, dtype] = self._place(values, saved_device(key, device))
        whole = self._storages[key, dtype]
        return whole if count is None else tensors.view(whole, start, (count,), (1,))
