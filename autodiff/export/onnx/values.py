"""An ONNX graph under construction, in which each value is the node that computes it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx

from dispatch import dtypes
from dispatch.dtypes import DType
from dispatch.layout import Shape

# What a value can be, besides one of ONNX's operators.
INPUT, WEIGHT, CONSTANT, NTH_OUTPUT, MISSING = "input", "weight", "constant", "nth output", "missing"


class Provenance(NamedTuple):
    """Where in the user's model a value was made."""

    module: str = ""
    line: str = ""
    operation: str = ""


class Setting(NamedTuple):
    opset: int
    provenance: Provenance
    is_general: bool = False  # whether a form must be the same at every size, even where a quicker one would do


setting: ContextVar[Setting] = ContextVar("setting")
_serials = itertools.count()


class NoForm(Exception):
    """The chosen opset cannot express this. The text, if any, says why."""


def require(condition: Any) -> None:
    if not condition:
        raise NoForm


def _binary(name: str, dtype: DType | None = None) -> Callable[[Value, Any], Value]:
    return lambda self, other: op(name, self, like(other, self), dtype=dtype)


@dataclass(eq=False, repr=False)
class Value:
    kind: str
    dtype: DType
    inputs: tuple[Value | None, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    data: Any = None  # a constant's array, a weight's tensor, or why a form is missing
    known_shape: Shape | None = None  # known only for constants, and values that a tensor of the model has held
    provenance: Provenance = field(default_factory=lambda: setting.get().provenance)
    serial: int = field(default_factory=_serials.__next__)

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __and__, __or__, __xor__ = map(_binary, ("And", "Or", "Xor"))
    __lt__, __gt__, equals = (_binary(name, dtypes.bool) for name in ("Less", "Greater", "Equal"))

    def __neg__(self) -> Value:
        return op("Neg", self)

    def __invert__(self) -> Value:
        return op("Not", self)

    @property
    def shape(self) -> Shape:
        assert self.known_shape is not None
        return self.known_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def to(self, dtype: DType) -> Value:
        if dtype is self.dtype:
            return self
        source = self
        if self.dtype.is_floating_point and dtype in (dtypes.uint8, dtypes.int8, dtypes.int16):  # our cast saturates
            source = op("Clip", self.to(self.dtype.computed), *(constant(n, self.dtype.computed) for n in dtype.limits))
        return op("Cast", source, to=element_type(dtype), dtype=dtype)

    def reshape(self, shape: Iterable[int]) -> Value:
        source: Any = self.inputs[0] if self.kind == "Reshape" else self
        if source.known_shape == (shape := tuple(shape)):
            return source
        return op("Reshape", source, shape=shape, allowzero=1 if 0 in shape else None).shaped(shape)

    def permute(self, order: Iterable[int]) -> Value:
        order = list(order)
        return self if order == sorted(order) else op("Transpose", self, perm=order)

    def shaped(self, shape: Iterable[int]) -> Value:
        self.known_shape = tuple(shape)
        return self

    def output(self, position: int, dtype: DType | None = None) -> Value:
        """Another result of the same operator."""
        return Value(NTH_OUTPUT, dtype or self.dtype, (self,), {"position": position})


def element_type(dtype: DType) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype.numpy))


def constant(data: Any, dtype: DType = dtypes.int64) -> Value:
    array = dtypes.convert(np.asarray(data), dtype)
    return Value(CONSTANT, dtype, data=array, known_shape=array.shape)


def like(x: Any, peer: Value) -> Value:
    return x if isinstance(x, Value) else constant(x, peer.dtype)


@functools.cache
def _schema(name: str, opset: int) -> Any:
    return onnx.defs.get_schema(name, opset) if onnx.defs.has(name, opset) else None


def op(name: str, /, *operands: Value | None, dtype: DType | None = None, **named: Any) -> Value:
    """Apply an operator. Opsets disagree on which named arguments are inputs and which attributes, so the schema says.

    The result has the first operand's dtype unless another is given. Named arguments that are None are left out.
    """
    opset = setting.get().opset
    if (schema := _schema(name, opset)) is None:
        raise NoForm(f"opset {opset} has no {name}; choose a later opset_version")
    inputs, attrs, formals = list(operands), {}, [formal.name for formal in schema.inputs]
    for key, x in named.items():
        if x is not None and key in formals:
            inputs += [None] * (formals.index(key) + 1 - len(inputs))
            inputs[formals.index(key)] = x if isinstance(x, Value) else constant(x)
        elif x is not None and key in schema.attributes:
            attrs[key] = list(x) if isinstance(x, tuple) else x
        elif x is not None:
            raise NoForm(f"{name} has no {key} in opset {opset}; choose a later opset_version")
    _check_types(schema, inputs)
    return Value(name, dtype or next(x.dtype for x in inputs if x), tuple(inputs), attrs)


def _check_types(schema: Any, inputs: list[Value | None]) -> None:
    chosen: dict[str, DType] = {}
    for position, x in enumerate(inputs):
        if x is not None:
            formal = schema.inputs[min(position, len(schema.inputs) - 1)]
            spelling = f"tensor({onnx.TensorProto.DataType.Name(element_type(x.dtype)).lower()})"
            if spelling not in formal.types or chosen.setdefault(formal.type_str, x.dtype) is not x.dtype:
                raise NoForm(f"{schema.name} does not take {x.dtype.name} in opset {setting.get().opset}")


def where(condition: Value, a: Any, b: Any) -> Value:
    peer = a if isinstance(a, Value) else b
    if peer.dtype is dtypes.bool:  # which runtimes seldom have a kernel for
        return (condition & a) | (~condition & b)
    return op("Where", condition, like(a, peer), like(b, peer), dtype=peer.dtype)


def arange(size: int, step: int = 1) -> Value:
    return op("Range", constant(0), constant(size * step), constant(step)).shaped((size,))


def needed_for(outputs: Iterable[Value]) -> list[Value]:
    """The values that `outputs` depend on, in order of creation, which is a topological order."""
    found, pending = set(), list(outputs)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += filter(None, value.inputs)
    return sorted(found, key=lambda value: value.serial)


def replaced(value: Value, **changes: Any) -> Value:
    """A copy with a new serial number, so that it sorts after every existing value."""
    return replace(value, serial=next(_serials), **changes)
