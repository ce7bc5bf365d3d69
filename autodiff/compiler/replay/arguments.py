"""A call's signature, and how its tensors reach a plan.

Arguments that share a storage reach it as one buffer, which spans them all. Their offsets from each other are part of
the signature, so a write through one is seen through the others, as it is eagerly.
"""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Iterable
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from autodiff.base.variants import is_plain_complex
from autodiff.compiler import structure
from autodiff.compiler.guards import kinds
from autodiff.tape import grads
from autodiff.tensor_class import Tensor
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.layout import Layout, Size, layout_of
from dispatch.tensor import DISABLED

_BY_VALUE = frozenset({type(None), bool, int, str, bytes, Size, DType, Device})


class Arguments:
    """What has been found in a call's arguments. A tensor that occurs twice is listed once."""

    __slots__ = ("containers", "has_arrays", "objects", "tensors")

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.containers: dict[int, Any] = {}  # by their ids; they are described by their contents
        self.objects: list[Any] = []  # described by their ids, so whoever keeps a signature keeps these too
        self.has_arrays = False

    def describe(self, values: Iterable[Any]) -> tuple[Any, ...]:
        """A description that is equal for values which differ only in their tensors' contents."""
        found: list[Any] = []
        tensors = self.tensors
        for value in values:  # every call passes through this loop, so tensors are dealt with in it
            if type(value) is not Tensor:
                found.append(self._describe_other(value))
                continue
            description: Any = value.layout
            if value.context is not DISABLED or (value.origin is not None and value.requires_grad):
                description = description, kinds.is_plain_leaf(value), value.context.checkpointing
            if (origin := value.origin) is not None:  # views may refuse writes; `.data` counts them apart
                description = description, "view" if origin.alias is None else ".data", origin.tracked
            if value.__dict__:
                description = description, "with attributes"  # such a call is never replayed
            for earlier in tensors:
                if earlier.storage is value.storage:
                    description = self._shared(value, description)
                    break
            else:
                tensors.append(value)
            found.append(description)
        return tuple(found)

    def _shared(self, value: Tensor, description: Any) -> Any:
        if (n := position_of(value, self.tensors)) is not None:
            return "again", n
        n, first = next((n, x) for n, x in enumerate(self.tensors) if x.storage is value.storage)
        self.tensors.append(value)
        return "beside", n, value.offset - first.offset, description

    def _describe_other(self, value: Any) -> Any:
        kind = type(value)
        if kind in _BY_VALUE:
            return kind, value
        if kind in (float, complex, range) or (isinstance(value, np.generic) and kinds.is_constant(value)):
            return kind, repr(value), pickle.dumps(value)  # by its bits, so that NaN is NaN and 0.0 is not -0.0
        if id(value) in self.containers:
            return "again", kind, list(self.containers).index(id(value))
        if kind is tuple or kind is list:
            if value or kind is list:  # there is only one empty tuple
                self.containers[id(value)] = value
            return kind, *self.describe(value)
        if (children := contents(value)) is not None:
            self.containers[id(value)] = value
            self.objects += [kind] * (kind is not dict)  # for what its class defines
            return kind, self.describe(children), *self.describe(children.values())
        self.has_arrays = self.has_arrays or any(map(structure.is_array, structure.leaves(value, finite=True)))
        self.objects.append(value)
        if kind is MethodType:  # a new one is made each time that it is looked up
            return object, id(value.__self__), id(value.__func__)
        return object, id(value)


def contents(value: Any) -> dict[Any, Any] | None:
    """None unless a value is nothing but its contents, and so can be described by them and made again from them."""
    kind = type(value)
    is_named_tuple = isinstance(value, tuple) and not hasattr(value, "__dict__")
    is_record = dataclasses.is_dataclass(kind) and all(map(kinds.is_written_in_python, kind.__mro__[:-1]))
    is_plain = kind in (list, dict, slice) or is_named_tuple or is_record or is_plain_complex(value)
    children = structure.children_of(value) if is_plain else None
    return structure.attributes_of(value) if children and is_record and not is_named_tuple else children


def position_of(value: Any, values: Iterable[Any]) -> int | None:
    return next((n for n, x in enumerate(values) if x is value), None)


class Span(NamedTuple):
    """The stretch of one storage that holds some of the arguments."""

    first: int  # the position of the first argument in this storage
    start: int  # where the span begins, in elements from the first argument's offset
    layout: Layout


def spans_of(tensors: list[Tensor]) -> list[Span]:
    sharing: dict[Any, list[int]] = {}
    for n, tensor in enumerate(tensors):
        sharing.setdefault(tensor.storage, []).append(n)
    return [_span(positions[0], [tensors[n] for n in positions]) for positions in sharing.values()]


def _span(position: int, tensors: list[Tensor]) -> Span:
    first = tensors[0]
    if len(tensors) == 1:
        return Span(position, -first.layout.before, first.layout.span)
    low = min(x.offset - x.layout.before for x in tensors)
    high = max(x.offset - x.layout.before + x.layout.span.size for x in tensors)
    return Span(position, low - first.offset, layout_of((high - low,), first.dtype, first.device))


def is_bare(tensor: Tensor) -> bool:
    """Whether a tensor is nothing but its values and its context, so that a replay can stand in for it."""
    return type(tensor) is Tensor and not vars(tensor) and not grads.exists(tensor)
