"""Describes the tensors that leave a compiled function, so that each call can make them from its own buffers."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from autodiff.compiler import structure
from autodiff.compiler.replaying.passing import view_of_argument
from autodiff.tensor_class import Tensor
from dispatch.graph.capture import Capture
from dispatch.graph.nodes import Node
from dispatch.graph.varying import Varying
from dispatch.layout import Layout
from dispatch.tensor import CapturedStorage, Storage, new_tensor

Owner = Tensor | int
"""A real tensor, or the position of a tensor argument."""


def tensor_of(owner: Owner, given: list[Tensor]) -> Tensor:
    return given[owner] if isinstance(owner, int) else owner


class Output(NamedTuple):
    """A view of one of a call's storages, which are its arguments' and then its results'; or of `fixed`."""

    position: int
    layout: Layout | None  # None for an argument itself
    offset: int = 0
    fixed: Storage | None = None

    def make(self, given: list[Tensor], arguments: list[Tensor], results: list[Storage]) -> Tensor:
        position, layout, offset, fixed = self
        if layout is None:
            return given[position]
        if fixed is None and position < len(arguments):
            return view_of_argument(given[position], arguments[position], layout, offset)
        return new_tensor(fixed or results[position - len(arguments)], layout, offset)


class Outputs:
    """Gathers outputs while the captured tensors are alive. What it builds keeps none of them."""

    def __init__(self, capture: Capture, stand_ins: list[Tensor], existed: Callable[[Any], bool]) -> None:
        self.outputs: list[Output] = []
        self.results: list[Node] = []
        self.tensors: list[Tensor] = []
        self.plain: list[Any] = []  # the numbers and strings that leave with them
        self.objects: list[Any] = []  # all else that does, and that a replay would hand out again
        self._capture, self._stand_ins, self._existed = capture, stand_ins, existed
        self._positions = {id(storage): n for n, storage in enumerate(capture.arguments)}
        self._seen: dict[int, int] = {}

    def result(self, node: Node) -> int:
        """Make a node a result, and return its position among them."""
        self.results.append(node)
        return len(self.results) - 1

    def includes(self, storage: Storage) -> bool:
        return id(storage) in self._positions

    def add(self, tensor: Tensor) -> int:
        if id(tensor) not in self._seen:
            self._seen[id(tensor)] = len(self.outputs)
            self.tensors.append(tensor)
            self.outputs.append(self._describe(tensor))
        return self._seen[id(tensor)]

    def _describe(self, tensor: Tensor) -> Output:
        storage = tensor.storage
        if not isinstance(storage, CapturedStorage):
            return Output(0, tensor.layout, tensor.offset, storage)
        if id(storage) not in self._positions:
            self._positions[id(storage)] = len(self._capture.arguments) + self.result(self._capture.contents(storage))
        position = self._positions[id(storage)]
        itself = position < len(self._stand_ins) and self._stand_ins[position] is tensor
        return Output(position, None if itself else tensor.layout, tensor.offset)

    def builder(self, value: Any) -> Callable[[list[Tensor]], Any]:
        """A function that makes `value` again from one call's outputs."""
        return structure.builder(value, self._leaf, self._existed)

    def _leaf(self, leaf: Any) -> Callable[[list[Tensor]], Any]:
        if type(leaf) is Varying:
            read = leaf.read
            return lambda outputs: read()
        if type(leaf) is Tensor and self._is_made_anew(leaf):
            return itemgetter(self.add(leaf))
        if isinstance(leaf, np.ndarray) and not self._existed(leaf):
            return lambda outputs: leaf.copy()
        (self.plain if isinstance(leaf, (*structure.BY_VALUE, float)) else self.objects).append(leaf)
        return lambda outputs: leaf

    def _is_made_anew(self, tensor: Tensor) -> bool:
        """A real tensor is passed on as it is, unless the function made it as a view."""
        if isinstance(tensor.storage, CapturedStorage):
            return True
        return tensor.origin is not None if tensor.requires_grad else not self._existed(tensor)
