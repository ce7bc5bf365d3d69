"""What must still be so for a captured function to do the same again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from autodiff import changes
from autodiff.compiler.places import Place, same
from dispatch.tensor import DispatchTensor


def facts(tensor: DispatchTensor) -> tuple[Any, ...]:
    """All about a tensor that a plan relies on, besides its values."""
    node = tensor.context.node
    return tensor.storage, tensor.layout, tensor.offset, node, node and tuple(node.hooks or ())


class Guards:
    """Modules and tensors are looked at only when `changes.epoch` has moved, so the cost does not grow with a model."""

    def __init__(
        self,
        places: dict[Place, Any],
        announced: set[Place],
        tensors: Iterable[tuple[DispatchTensor, tuple[Any, ...]]],
        assumptions: list[tuple[Callable[[], Any], Any]],
    ) -> None:
        self.places = places
        self._always = [(place.read, value) for place, value in places.items() if place not in announced]
        self._announced = [(place.read, value) for place, value in places.items() if place in announced]
        self._tensors = list(tensors)
        self._assumptions = assumptions
        self._epoch = -1

    def hold(self) -> bool:
        for read, value in self._always:
            if (now := read()) is not value and not same(value, now):
                return False
        if (epoch := changes.epoch) != self._epoch:
            if not all(same(value, read()) for read, value in self._announced) or self._changed_tensor() is not None:
                return False
            self._epoch = epoch
        for read, answer in self._assumptions:  # noqa: SIM110  (a generator would double the cost)
            if read() != answer:
                return False
        return True

    def _changed_tensor(self) -> DispatchTensor | None:
        for tensor, (*storage, node, hooks) in self._tensors:
            *storage_now, node_now, hooks_now = facts(tensor)
            if storage_now != storage or type(node_now) is not type(node) or hooks_now != hooks:
                return tensor
        return None

    def changed_places(self) -> list[Place]:
        return [place for place, value in self.places.items() if not same(value, place.read())]

    def explain(self) -> str:
        """In words, what no longer holds."""
        if places := self.changed_places():
            return f"{places[0]} changed"
        if (tensor := self._changed_tensor()) is not None:
            return f"a {tensor.layout} was moved, replaced, frozen or unfrozen"
        changed = [
            f"a value that was {answer!r} became {now!r}"
            for read, answer in self._assumptions
            if (now := read()) != answer
        ]
        return changed[0] if changed else "a gradient was set or cleared"
