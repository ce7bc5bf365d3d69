"""Makes one graph of a model's traces at several sizes.

The traces must have the same operators, and differ only in constants. Each number that differs has a series: its value
in each trace. The number becomes an expression in earlier tensors' sizes that fits the whole series, or is refused.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from autodiff.export.onnx import values as V
from autodiff.export.onnx.calls import Traced
from autodiff.export.onnx.values import Value, constant, op
from dispatch import dtypes
from dispatch.dtypes import DType

Series = tuple[Any, ...]
Aligned = tuple[Value, ...]  # the same node in each trace

_MOST_FACTORS, _MOST_VARYING = 3, 16
_DIVISORS = (*range(1, 17), 32, 64, 128)
_POWERS = (1, -1, 0.5, -0.5)


class Frozen(Exception):
    """The text says why the graph holds only at one size."""


def generalised(traces: list[Traced], labels: list[dict[int, str]], are_many: bool) -> Traced:
    """Formulas that a few sizes could fit by chance are tried only if the traces `are_many`."""
    merger = _Merger(are_many)
    for nodes, named in zip(zip(*(x.inputs for x in traces)), itertools.chain(labels, itertools.repeat({}))):
        merger.names |= {tuple(x.shape[axis] for x in nodes): label for axis, label in named.items()}
        merger.add(nodes)
    for nodes in _aligned(traces):
        if nodes[0].kind != V.INPUT:
            merger.add(nodes)
    return Traced(*([merger.get(x) for x in group] for group in traces[0]))


def require_alike(traces: list[Traced]) -> None:
    """Refuse, without looking for formulas, what would make a trace at a far size slow or huge."""
    for nodes in _aligned(traces):
        if nodes[0].kind == V.CONSTANT and nodes[0].ndim > 1 and len({x.shape for x in nodes}) > 1:
            raise _table_error(nodes[0])


def _table_error(table: Value) -> Frozen:
    return Frozen(f"{table.provenance.line} makes a table from its size; compute that with tensor operations")


def _aligned(traces: list[Traced]) -> list[Aligned]:
    if len({len(x.outputs) for x in traces}) > 1:
        raise Frozen("the number of results depends on it")
    found: dict[Value, Aligned] = {}
    pending: list[Any] = list(zip(*(x.outputs for x in traces)))
    while pending:
        nodes = pending.pop()
        if found.get(nodes[0], nodes) != nodes or any(_facts(x) != _facts(nodes[0]) for x in nodes):
            line = next(x.provenance.line for x in nodes)
            raise Frozen(f"what is computed at {line} depends on its size, as in a loop over it or a test of it")
        if nodes[0] not in found:
            found[nodes[0]] = nodes
            pending += [operands for operands in zip(*(x.inputs for x in nodes)) if operands[0]]
    return sorted(found.values(), key=lambda nodes: nodes[0].serial)


def _facts(x: Value) -> tuple[Any, ...]:
    data = None if x.kind == V.CONSTANT else x.data
    return x.kind, x.dtype, x.attrs, data, [operand is None for operand in x.inputs], len(x.known_shape or ())


class _Merger:
    def __init__(self, are_many: bool) -> None:
        self.are_many = are_many
        self.merged: dict[Value, Value] = {}  # by the first trace's node
        self.names: dict[Series, str] = {}
        self.axes: dict[Series, tuple[Value, int]] = {}  # where each size that varies is first seen
        self.sizes: dict[Series, Value] = {}  # each a vector of one element
        self.varying: dict[Value, Aligned] = {}  # constants, which are fitted only when something uses them

    def add(self, nodes: Aligned) -> None:
        first = nodes[0]
        V.setting.set(V.setting.get()._replace(provenance=first.provenance))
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
        """A `Reshape`'s inputs. A constant shape lets runtimes fuse more: 0 copies a size, and -1 takes the rest."""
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
            table = self._progression(nodes)
            return table.shaped([self._size_or_name(_shapes(nodes)[0], table, 0)])
        elements = [self._number(series, first).to(first.dtype) for series in zip(*(x.data.flat for x in nodes))]
        vector = elements[0] if len(elements) == 1 else op("Concat", *elements, axis=0)
        return (vector if first.ndim == 1 else op("Reshape", vector, shape=first.shape)).shaped(first.shape)

    def _progression(self, nodes: Aligned) -> Value:
        """Evenly spaced numbers from a fixed start, with a fixed end as from `linspace`, or a fixed step."""
        first, tables = nodes[0], [x.data.astype(np.float64) for x in nodes]
        if first.ndim == 1 and first.dtype.is_floating_point and min(lengths := tuple(map(len, tables))) > 1:
            start, end = (longest := max(tables, key=len))[[0, -1]]
            count = op("Squeeze", self._number(lengths, constant(0)), axes=[0])
            places = op("Range", constant(0), count, constant(1)).to(dtypes.float64)
            if all(_is_close(x, np.linspace(start, end, len(x))) for x in tables):
                gaps = V.where(count > 1, count - 1, 1).to(dtypes.float64)
                return (places / gaps * (end - start) + start).to(first.dtype)
            step = (end - start) / (len(longest) - 1)
            if all(_is_close(x, start + step * np.arange(len(x))) for x in tables):
                return (places * step + start).to(first.dtype)
        raise _table_error(first)

    def _number(self, series: Series, first: Value) -> Value:
        if _is_fixed(series):
            return constant(series[:1], first.dtype)
        is_whole = all(math.isfinite(x) and x == int(x) for x in series)
        fits = itertools.chain(
            self._lines(series, first.dtype),
            self._quotients(tuple(map(int, series))) if is_whole else (),
            self._powers(series) if first.dtype.is_floating_point else (),
            self._roundings(np.array(series, np.int64)) if is_whole and self.are_many else (),
        )
        if (found := next(fits, None)) is None:
            raise Frozen(
                f"a number at {first.provenance.line} depends on its size in a way that no simple formula gives"
            )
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

    def _lines(self, series: Series, dtype: DType) -> Iterator[Value]:
        """Fit a size, or `a * product of sizes + b`. The two least points fix it, as floats round large counts."""
        if series in self.axes:
            yield self._size(series)
        for factors, xs in self._products():
            (low, start), (high, end), *_ = sorted(dict(zip(xs, map(float, series))).items()) * 2
            if low == high or not math.isfinite(end - start):
                continue
            slope = round((end - start) / (high - low))
            offset = round(start) - slope * low
            with np.errstate(all="ignore"):
                line = dtypes.convert(np.array([slope * x + offset for x in xs], np.float64), dtype)
            if np.array_equal(line, series):
                scaled = self._product(factors) if slope == 1 else self._product(factors) * slope
                yield scaled + offset if offset else scaled

    def _quotients(self, series: Series) -> Iterator[Value]:
        for sizes in self.axes:
            if min(series) >= 0 and max(series):
                least = max(x // (y + 1) + 1 for x, y in zip(sizes, series))
                if least == min(x // y for x, y in zip(sizes, series) if y):  # so that only one divisor fits
                    yield self._size(sizes) / least

    def _roundings(self, ys: np.ndarray) -> Iterator[Value]:
        """Fit what padding and cropping compute: `(term + a) // b`, or a size with a cap."""
        for xs, divisors, term in self._terms():
            for divisor in divisors:
                gaps = ys * divisor - xs
                if gaps.max() - gaps.min() == divisor - 1:  # so that only one offset fits
                    total = term() + int(gaps.max())
                    yield total if divisor == 1 else (total - _remainder(total, divisor)) / divisor
        for sizes in self.axes:
            if np.array_equal(np.minimum(sizes, cap := int(ys.max())), ys) and (ys == cap).sum() > 1:
                yield V.where(self._size(sizes) < cap, self._size(sizes), cap)

    def _terms(self) -> Iterator[tuple[np.ndarray, Sequence[int], Callable[[], Value]]]:
        """Each term's series, divisors to try, and value builder. The latest sizes are likeliest, so come first."""
        latest = list(reversed(self.axes))
        for a in latest:
            size = functools.partial(self._size, a)
            yield np.array(a), _DIVISORS, size
            for sign, n in itertools.product((1, -1), _DIVISORS[1:]):
                yield sign * np.array(a) % n, (1, 2), lambda s=sign, n=n, size=size: _remainder(size() * s, n)  # type: ignore[misc]
        for (a, b), sign in itertools.product(itertools.permutations(latest, 2), (-1, 1)):
            yield np.add(a, np.multiply(b, sign)), (1, 2), lambda a=a, b=b, s=sign: self._size(a) + self._size(b) * s  # type: ignore[misc]

    def _powers(self, series: Series) -> Iterator[Value]:
        """Scales such as `1 / n` and `n ** -0.5`."""
        for (factors, xs), power in itertools.product(self._products(), _POWERS):
            scales = np.array(series, np.float64) / np.maximum(xs, 1.0) ** power
            if np.allclose(scales, scales[0], rtol=3e-7, atol=0):
                size = self._product(factors).to(dtypes.float64)
                yield op("Pow", size, constant(power, size.dtype)) * scales[0]


def _remainder(a: Value, divisor: int) -> Value:
    return op("Mod", a, constant(divisor))


def _is_close(table: np.ndarray, formula: np.ndarray) -> bool:
    return np.allclose(table, formula, rtol=0, atol=2e-7 * np.abs(table).max())


def _shapes(nodes: Any) -> list[Series]:
    return list(zip(*(x.shape for x in nodes)))


def _is_fixed(series: Any) -> bool:
    return len(set(series)) == 1
