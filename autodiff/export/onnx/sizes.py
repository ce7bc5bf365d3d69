"""Makes one graph of a model's traces at several sizes.

The traces must have the same operators, and differ only in constants. Each number that differs has a series: its value
in each trace. It becomes an expression in the sizes of earlier tensors that gives the whole series, or else is refused.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from autodiff.export.onnx import values as V
from autodiff.export.onnx.calls import Traced
from autodiff.export.onnx.values import Value, constant, op
from dispatch import dtypes

Series = tuple[Any, ...]
Aligned = tuple[Value, ...]  # the same node in each trace

_MOST_FACTORS, _MOST_VARYING = 3, 16
_POWERS = (1, -1, 0.5, -0.5)


class Frozen(Exception):
    """The text says why the graph holds only at one size."""


def generalised(traces: list[Traced], labels: list[dict[int, str]]) -> Traced:
    merger = _Merger()
    for nodes, named in zip(zip(*(x.inputs for x in traces)), itertools.chain(labels, itertools.repeat({}))):
        merger.names |= {tuple(x.shape[axis] for x in nodes): label for axis, label in named.items()}
        merger.add(nodes)
    for nodes in _aligned(traces):
        if nodes[0].kind != V.INPUT:
            merger.add(nodes)
    return Traced(*([merger.get(x) for x in group] for group in traces[0]))


def _aligned(traces: list[Traced]) -> list[Aligned]:
    if len({len(x.outputs) for x in traces}) > 1:
        raise Frozen("the number of results depends on it")
    found: dict[Value, Aligned] = {}
    pending: list[Any] = list(zip(*(x.outputs for x in traces)))
    while pending:
        nodes = pending.pop()
        if found.get(nodes[0], nodes) != nodes or any(_facts(x) != _facts(nodes[0]) for x in nodes):
            line = next(x.site.line for x in nodes)
            raise Frozen(f"what is computed at {line} depends on its size, as in a loop over it or a test of it")
        if nodes[0] not in found:
            found[nodes[0]] = nodes
            pending += [operands for operands in zip(*(x.inputs for x in nodes)) if operands[0]]
    return sorted(found.values(), key=lambda nodes: nodes[0].serial)


def _facts(x: Value) -> tuple[Any, ...]:
    data = None if x.kind == V.CONSTANT else x.data
    return x.kind, x.dtype, x.attrs, data, [operand is None for operand in x.inputs], len(x.known_shape or ())


class _Merger:
    def __init__(self) -> None:
        self.merged: dict[Value, Value] = {}  # by the first trace's node
        self.names: dict[Series, str] = {}
        self.axes: dict[Series, tuple[Value, int]] = {}  # where each size that varies is first seen
        self.sizes: dict[Series, Value] = {}  # each a vector of one element
        self.varying: dict[Value, Aligned] = {}  # constants, which are fitted only when something uses them

    def add(self, nodes: Aligned) -> None:
        first = nodes[0]
        V.setting.set(V.setting.get()._replace(site=first.site))
        if first.kind == V.CONSTANT and len({(x.shape, x.data.tobytes()) for x in nodes}) > 1:
            self.varying[first] = nodes
            return
        inputs = self._reshape_inputs(nodes) if first.kind == "Reshape" else [x and self.get(x) for x in first.inputs]
        self.merged[first] = value = V.replaced(first, inputs=tuple(inputs), known_shape=None)
        if all(x.known_shape is not None for x in nodes):
            shape = [self._size_or_name(series, value, axis) for axis, series in enumerate(_shapes(nodes))]
            value.shaped(shape)

    def get(self, first: Value) -> Value:
        if first not in self.merged:
            self.merged[first] = self._fitted(self.varying[first])
        return self.merged[first]

    def _size_or_name(self, series: Series, value: Value, axis: int) -> Any:
        if _is_fixed(series):
            return series[0]
        self.axes.setdefault(series, (value, axis))
        return self.names.setdefault(series, f"size_{len(self.names)}")

    def _reshape_inputs(self, nodes: Aligned) -> list[Any]:
        """A constant shape lets runtimes fuse more. In one, 0 copies the operand's size and -1 takes what is left."""
        operands, shapes = zip(*(x.inputs for x in nodes))
        if shapes[0] in self.varying and not nodes[0].attrs:
            old = _shapes(operands) if all(x.known_shape is not None for x in operands) else []
            wanted = enumerate(zip(*(x.data.tolist() for x in shapes)))
            shape = [
                size[0] if _is_fixed(size) else 0 if old[axis : axis + 1] == [size] else -1 for axis, size in wanted
            ]
            if shape.count(-1) <= 1:
                return [self.get(operands[0]), constant(shape)]
        return [self.get(operands[0]), self.get(shapes[0])]

    def _fitted(self, nodes: Aligned) -> Value:
        first = nodes[0]
        if any(x.shape != first.shape for x in nodes) or first.data.size > _MOST_VARYING:
            raise Frozen(f"{first.site.line} makes a table from its size; compute that with tensor operations")
        elements = [self._number(series, first).to(first.dtype) for series in zip(*(x.data.flat for x in nodes))]
        vector = elements[0] if len(elements) == 1 else op("Concat", *elements, axis=0)
        return vector if first.ndim == 1 else op("Reshape", vector, shape=first.shape).shaped(first.shape)

    def _number(self, series: Series, first: Value) -> Value:
        if _is_fixed(series):
            return constant(series[:1], first.dtype)
        is_whole = all(math.isfinite(x) and x == int(x) for x in series)
        fits = itertools.chain(
            self._integers(tuple(map(int, series))) if is_whole else (),
            self._powers(series) if first.dtype.is_floating_point else (),
        )
        if (found := next(fits, None)) is None:
            raise Frozen(f"a number at {first.site.line} depends on its size in a way that no simple formula gives")
        return found

    def _size(self, series: Series) -> Value:
        if series not in self.sizes:
            value, axis = self.axes[series]
            self.sizes[series] = op("Gather", op("Shape", value, dtype=dtypes.int64), constant([axis]))
        return self.sizes[series]

    def _products(self) -> Iterator[tuple[tuple[Series, ...], list[int]]]:
        """Known sizes, then products of them, each with its factors."""
        for count in range(1, _MOST_FACTORS + 1):
            for factors in itertools.combinations_with_replacement(self.axes, count):
                yield factors, [math.prod(sizes) for sizes in zip(*factors)]

    def _product(self, factors: tuple[Series, ...]) -> Value:
        return functools.reduce(operator.mul, map(self._size, factors))

    def _integers(self, series: Series) -> Iterator[Value]:
        """A size, a line through a product of sizes, or a quotient of a size."""
        if series in self.axes:
            yield self._size(series)
        for factors, xs in self._products():
            low, high = xs.index(min(xs)), xs.index(max(xs))
            slope = (series[high] - series[low]) // max(xs[high] - xs[low], 1)
            if _is_fixed(offsets := [y - slope * x for x, y in zip(xs, series)]):
                scaled = self._product(factors) if slope == 1 else self._product(factors) * slope
                yield scaled + offsets[0] if offsets[0] else scaled
        for sizes in self.axes:
            divisors = [d for d in range(2, max(sizes) + 1) if all(x // d == y for x, y in zip(sizes, series))]
            if len(divisors) == 1:
                yield self._size(sizes) / divisors[0]

    def _powers(self, series: Series) -> Iterator[Value]:
        """Scales such as `1 / n` and `n ** -0.5`."""
        for (factors, xs), power in itertools.product(self._products(), _POWERS):
            scales = np.array(series, np.float64) / np.maximum(xs, 1.0) ** power
            if np.allclose(scales, scales[0], rtol=3e-7, atol=0):
                size = self._product(factors).to(dtypes.float64)
                yield op("Pow", size, constant(power, size.dtype)) * scales[0]


def _shapes(nodes: Any) -> list[Series]:
    return list(zip(*(x.shape for x in nodes)))


def _is_fixed(series: Any) -> bool:
    return len(set(series)) == 1
