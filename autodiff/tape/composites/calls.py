"""One call of a composite as one operation.

The arguments' layouts and Python values form a signature. For a new signature the body is traced once, on stand-in
tensors, into a graph of primitives and a subgraph of gradient nodes. Later calls look both up, hand the former to lazy
mode or to eager mode's plans, and wrap the resulting storages as tensors. A call that cannot be keyed runs its body.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.base import trees
from autodiff.base.variants import Paired, unpaired
from autodiff.tape import anomaly
from autodiff.tape.composites import cache
from autodiff.tape.composites.folding import Subgraph
from autodiff.tape.composites.patches import tensor_methods
from autodiff.tape.graph import GradNode
from autodiff.tape.modes import mode
from autodiff.tape.record import context_of
from dispatch import execute
from dispatch.devices import META, Device
from dispatch.dtypes import DType
from dispatch.graph import NotComposite
from dispatch.layout import Layout, Size
from dispatch.primitives import Primitive
from dispatch.tensor import DISABLED, DispatchTensor, Enabled, Storage, new_tensor, shown_by

if TYPE_CHECKING:
    from dispatch.graph.composite import Decomposition

RUN_PARTS: Any = object()
"""The answer for a call that is to run its Python function."""

_BY_VALUE = frozenset({type(None), int, str, Device, DType})
_BY_IDENTITY = (Primitive, DType, Enum)


class _Arguments:
    """A call's arguments, split into a signature, the floats, and the operands."""

    __slots__ = ("contexts", "floats", "offsets", "signature", "storages")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.signature: list[Any] = [function]
        self.floats: list[str] = []
        self.storages: list[Storage] = []
        self.offsets: list[int] = []
        self.contexts: list[Any] = []

    def add(self, values: Iterable[Any], tracks: bool) -> bool:
        """Returns False if one of the values cannot be part of a signature."""
        signature = self.signature
        for x in values:
            if isinstance(x, DispatchTensor):
                if x.origin is not None and x.origin.alias is not None:
                    return False  # a stand-in would not count writes as a `.data` does
                if type(x) is not tensor_methods.cls and tensor_methods.are_overridden(type(x)):
                    return False
                context: Any = DISABLED if not tracks else x.context if x.origin is None else context_of(x)
                signature += x.layout, context.checkpointing
                self.storages.append(x.storage)
                self.offsets.append(x.offset)
                self.contexts.append(context)
            elif (kind := type(x)) in _BY_VALUE:
                signature.append(x)
            elif kind is float:
                signature.append(kind)
                self.floats.append(x.hex())  # as text, so that NaN is NaN and 0.0 is not -0.0
            elif kind is bool or isinstance(x, _BY_IDENTITY):
                signature += kind, x
            elif isinstance(x, (tuple, list)):
                signature += kind, len(x)
                if not self.add(x, tracks):
                    return False
            else:
                return False
        return True


class Returned(NamedTuple):
    """How to make a call's return value from its result storages, of which the visible ones come first."""

    places: list[tuple[Layout, int]]
    present: list[bool] | None  # for a tuple, which items are not None
    subgraph: Subgraph | None

    @classmethod
    def of(cls, name: str, operands: list[Any], value: Any, capture: Decomposition) -> tuple[list[Storage], Returned]:
        """From the value that a call on stand-ins gave. The storages are the composite's results."""
        outputs = [x for x in (value if type(value) is tuple else [value]) if x is not None]
        if not all(isinstance(x, DispatchTensor) for x in outputs):
            raise NotComposite("it returns something else than tensors")
        storages = [x.storage for x in outputs]
        if len({*storages} - capture.arguments.keys()) < len(storages) or any(x.refusal for x in storages):
            raise NotComposite("a result shares memory with an operand or with another result")
        subgraph = Subgraph.of(name, operands, outputs)
        present = [x is not None for x in value] if type(value) is tuple else None
        returned = cls([(x.layout, x.offset) for x in outputs], present, subgraph)
        return storages + (subgraph.take_residuals() if subgraph else []), returned

    def value(self, results: list[Storage], operands: list[Storage], offsets: list[int], contexts: list[Any]) -> Any:
        places, present, subgraph = self
        if present is None:
            value = new_tensor(results[0], *places[0]) if places else None
            outputs = [value]
        else:
            outputs = [new_tensor(storage, *place) for storage, place in zip(results, places)]
            unused = iter(outputs)
            value = tuple([next(unused) if is_present else None for is_present in present])
        if subgraph is not None:
            subgraph.attach(outputs, operands + results, offsets, contexts)
        return value


def call_at_once(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    device = args[0].layout.device if args and isinstance(args[0], DispatchTensor) else _device_of(args, kwargs)
    if device is None or anomaly.enabled or (trace := execute.recorder(function, device)) is None:
        return RUN_PARTS
    given, tracks = _Arguments(function), mode.enabled
    if not given.add((*args, *kwargs.values()) if kwargs else args, tracks):
        return RUN_PARTS
    signature = (*given.signature, len(args), *kwargs, mode.inference, tuple(given.floats))
    if (found := cache.known(signature)) is None:
        name, decompose = function.__name__.strip("_"), partial(_decompose, function, args, kwargs)
        found = cache.specialised(trace, name, signature, _Shown(name, given.signature), decompose)
    if found.composite is None or (results := trace.apply(found.composite, given.storages, given.offsets)) is None:
        return RUN_PARTS
    return found.details.value(results, given.storages, given.offsets, given.contexts)


def _device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Device | None:
    """The device of a call that starts with no tensor, but with keywords, a list of tensors or a random draw."""
    first = args[0] if args else next(iter(kwargs.values()), None)
    if type(first) is list and first:
        first = first[0]
    if isinstance(first, DispatchTensor):
        return first.layout.device
    is_draw = type(first) in (tuple, Size)
    return next((x for x in args if type(x) is Device and x is not META), None) if is_draw else None


def as_own(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a result that is a view of a temporary its own base, as it is when the composite runs as one operation.

    Otherwise a write to it would go to a base that the user cannot see, and pass by its hooks.
    """
    outputs: Any = result if type(result) is tuple else (result,)
    for x in outputs:
        if isinstance(x, DispatchTensor) and not isinstance(x, Paired) and x.origin is not None:
            others = trees.tensors((args, kwargs, outputs))
            if sum(unpaired(other).storage is x.storage for other in others) == 1:
                x.context, x.origin = context_of(x), None
    return result


class _Shown(NamedTuple):
    """Describes a call in the report. It is formatted on demand, since the report prints few calls."""

    name: str
    signature: list[Any]

    def __repr__(self) -> str:
        return f"{self.name}({', '.join([str(x) for x in self.signature if isinstance(x, Layout)][:4])})"


def _decompose(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], capture: Decomposition
) -> tuple[list[Storage], Returned]:
    operands: list[Any] = []

    def stand_in(x: Any) -> Any:
        if not isinstance(x, DispatchTensor):
            return x
        operands.append(operand := capture.operand(x.layout))
        if mode.enabled and (strategy := context_of(x).checkpointing):
            if strategy != "none":
                raise NotComposite("recipes for recomputing are kept for each of its parts")
            operand.context = Enabled(GradNode("operand", x.layout, ()))
        return operand

    args, kwargs = trees.mapped(stand_in, (args, kwargs))
    before = [(x.context, shown_by(x)) for x in operands]
    with execute.capturing(capture):
        result = function(*args, **kwargs)
    if before != [(x.context, shown_by(x)) for x in operands]:
        raise NotComposite("it changes an operand's history")
    return Returned.of(function.__name__.strip("_"), operands, result, capture)
