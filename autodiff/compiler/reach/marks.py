"""Equal values that can be told from the originals, for places that a function may write but never reads.

Comparing a place before and after a call cannot show a store of what it held already, nor tell `n = 1` from
`n += 1` when `n` was 0. With a mark in the place, it can.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autodiff.compiler.reach.places import Place
from autodiff.nn.modules.module import Module
from autodiff.tensor_class import Tensor


class Number:
    """Adding to it keeps the mark, and `step` is all that has been added."""

    real: Any  # the same number, without the mark
    step: float = 0

    def __iadd__(self, step: float) -> Any:
        if isinstance(total := _marked(self.real + step), Number):
            total.step = self.step + step
        return total


class _Int(Number, int):
    pass


class _Float(Number, float):
    pass


_MARKERS: dict[type, Any] = {int: _Int, float: _Float, Tensor: Tensor.detach}


def can_mark(value: Any) -> bool:
    return type(value) in _MARKERS


def _marked(value: Any) -> Any:
    return _MARKERS[type(value)](value) if can_mark(value) else value


def _put(place: Place, value: Any) -> None:
    """Past any `__setattr__` of the user's."""
    if isinstance(place.owner, type):
        type.__setattr__(place.owner, place.key, value)
    elif isinstance(place.owner, Module):
        vars(place.owner)[place.key] = value
    else:
        place.write(value)


@contextmanager
def marking(places: list[Place]) -> Iterator[None]:
    """What another thread stores meanwhile is kept."""
    values = [(place, original := place.read(), _marked(original)) for place in places]
    try:
        for place, _, mark in values:
            _put(place, mark)
        yield
    finally:
        for place, original, mark in values:
            if (now := place.read()) is mark or isinstance(now, Number):
                _put(place, original if now is mark else now.real)
