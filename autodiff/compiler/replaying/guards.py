"""What must still be so for a captured function to do the same again."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any

from autodiff import changes
from autodiff.compiler.reach.places import Place, same
from autodiff.tensor_class import Tensor


def _facts(tensor: Tensor) -> tuple[Any, ...]:
    """All about a tensor that a plan relies on, besides its values."""
    node = tensor.context.node
    return tensor.storage, tensor.layout, tensor.offset, type(node), node and tuple(node.hooks or ())


class Guards:
    """Modules and tensors are looked at only when `changes.epoch` has moved, so the cost does not grow with a model."""

    def __init__(
        self,
        places: dict[Place, Any],
        announced: Container[Place],
        tensors: Iterable[Tensor],
        assumptions: dict[Callable[[], Any], Any],
    ) -> None:
        self.places = places
        self.epoch = -1  # when the announced places and the tensors were last found unchanged
        self._always = [(place.read, value) for place, value in places.items() if place not in announced]
        self._announced = [(place.read, value) for place, value in places.items() if place in announced]
        self._tensors = [(tensor, _facts(tensor)) for tensor in tensors]
        self._assumptions = list(assumptions.items())

    def hold(self) -> bool:
        for read, value in self._always:
            if read() is not value and not same(value, read()):
                return False
        if (epoch := changes.epoch) != self.epoch:
            if not all(same(value, read()) for read, value in self._announced) or self._changed_tensors():
                return False
            self.epoch = epoch
        for read, answer in self._assumptions:  # noqa: SIM110  (a generator would double the cost)
            if read() != answer:
                return False
        return True

    def _changed_tensors(self) -> list[Tensor]:
        return [tensor for tensor, facts in self._tensors if _facts(tensor) != facts]

    def outlived(self) -> bool:
        """Whether a tensor has moved to other memory, so that these guards only keep the old memory alive."""
        return any(tensor.storage is not facts[0] for tensor, facts in self._tensors)

    def changed_places(self) -> list[Place]:
        return [place for place, value in self.places.items() if not same(value, place.read())]

    def explain(self) -> str:
        """In words, what no longer holds."""
        if places := self.changed_places():
            return f"{places[0]} changed"
        if tensors := self._changed_tensors():
            return f"a {tensors[0].layout} was moved, replaced, frozen or unfrozen"
        for read, answer in self._assumptions:
            if (now := read()) != answer:
                return f"a value that was {answer} became {now}"
        return "a gradient was set or cleared"
