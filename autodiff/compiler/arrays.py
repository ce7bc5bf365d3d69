"""Gives a compiled function tensors in place of its NumPy arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from numpy import ndarray, shares_memory

from autodiff.base import trees
from autodiff.compiler import structure
from autodiff.functions.creation import as_tensor
from dispatch.errors import ArgumentError


@contextmanager
def converted(value: Any) -> Iterator[Any]:
    """Mutable containers are edited in place until the block ends, so that they stay the caller's own objects."""
    conversion = _Conversion()
    try:
        yield conversion.convert(value)
    finally:
        conversion.undo()


class _Conversion:
    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}  # by id, each array and container with what stands for it
        self._mutable: list[Any] = []

    def convert(self, value: Any) -> Any:
        if id(value) not in self._made:
            if structure.is_array(value):
                self._made[id(value)] = value, as_tensor(value)
            elif (children := structure.children_of(value)) is None:
                return value
            else:
                self._made[id(value)] = value, value  # for a container that holds itself
                self._made[id(value)] = value, self._container(value, children)
        return self._made[id(value)][1]

    def _container(self, container: Any, children: dict[Any, Any]) -> Any:
        if not isinstance(container, tuple | slice):
            self._mutable.append(container)
            _replace_children(container, self.convert)
            return container
        new = {key: self.convert(child) for key, child in children.items()}
        return container if all(new[key] is x for key, x in children.items()) else trees.rebuilt(container, new)

    def undo(self) -> None:
        originals = {id(new): old for old, new in self._made.values()}
        for container in self._mutable:
            _replace_children(container, lambda child: originals.get(id(child), child))
        arrays = [(old, new) for old, new in self._made.values() if isinstance(old, ndarray)]
        for old, new in [(old, new) for old, new in arrays if new.storage.writes and old.flags.writeable]:
            copies = [array for array, x in arrays if x is not new and not (x.storage.loans and new.storage.loans)]
            if any(shares_memory(old, array) for array in copies):
                raise ArgumentError("a NumPy argument that was written overlaps a reversed one; pass a .copy() of it")
            if new.shape == old.shape:
                old[...] = new.detach().cpu().numpy()  # a tensor cannot share every array's memory


def _replace_children(container: Any, replace: Callable[[Any], Any]) -> None:
    children = structure.children_of(container)
    base: Any = dict if isinstance(container, dict) else list if isinstance(container, list) else None
    for key, child in list((vars(container) if children is None else children).items()):
        if (new := replace(child)) is not child:
            (base.__setitem__ if base else object.__setattr__)(container, key, new)
