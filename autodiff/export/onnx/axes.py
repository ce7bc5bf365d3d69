"""Dynamic axes: the user's names for them, and the other sizes at which the model is traced to learn their effect."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from autodiff.export.onnx.calls import ExampleCall, Traced
from autodiff.export.onnx.sizes import Frozen, generalised, require_alike
from autodiff.export.onnx.values import needed_for
from dispatch.errors import ArgumentError, UnsupportedError
from dispatch.layout import Shape

Labels = list[dict[int, str]]
"""For each input or output, the name of each dynamic axis."""

Probe = dict[str, int]

_FEWEST_PROBES = 3  # two sizes fit any line, and a third tests it
_USUAL_PROBES, _SCATTERED_PROBES = 8, 24
_SPARE = (13, 38, 19, 100, 23, 58, 29, 94, 37, 41, 43, 47)
_FAR = (521, 2053, 2**17)  # past the usual limits on a sequence's length


def labels_of(dynamic_axes: Mapping[str, Any], names: Sequence[str], shapes: Sequence[Shape]) -> Labels:
    labels: Labels = []
    for name, shape in zip(names, shapes):
        given = dynamic_axes.get(name, {})
        if not isinstance(given, Mapping | list | tuple):
            raise ArgumentError(f"onnx.export: the dynamic axes of {name!r} must be like {{0: 'batch'}}, not {given!r}")
        labels.append({})
        for axis, label in (given if isinstance(given, Mapping) else dict.fromkeys(given)).items():
            if type(axis) is not int or not -len(shape) <= axis < len(shape):
                raise ArgumentError(f"onnx.export: {name!r} has the shape {list(shape)}, and so no axis {axis!r}")
            labels[-1][axis % len(shape)] = str(label or f"{name}_axis_{axis % len(shape)}")
    return labels


class Dynamic(NamedTuple):
    graph: Traced  # whose shapes have a name for each size that varies
    other_shapes: list[list[Shape]]  # input shapes at which to check the graph, smallest first
    least_shapes: list[list[Shape]]  # input shapes with a size of 1 or 2, where traces take shortcuts


class _NotTaken(Frozen):
    """The model itself accepts too few sizes, so tracing it more thoroughly cannot help."""


class _Prober:
    """Traces the model at other sizes, cheaply as it needs no data. `is_thorough` adds general forms and more sizes."""

    def __init__(self, call: ExampleCall, example: Traced, labels: Labels, is_thorough: bool) -> None:
        self.call, self.example, self.labels, self.sizes = call, example, labels, Probe()
        self.is_thorough = is_thorough
        self.taken = {size for value in needed_for(example.outputs) for size in value.known_shape or ()}
        for x, named in zip(example.inputs, labels):
            for axis, label in named.items():
                if self.sizes.setdefault(label, x.shape[axis]) != x.shape[axis]:
                    sizes = f"{self.sizes[label]} and {x.shape[axis]}"
                    raise ArgumentError(f"onnx.export: the axes named {label!r} have the sizes {sizes} in the example")

    def shapes(self, sizes: Probe) -> list[Shape]:
        pairs = zip(self.example.inputs, self.labels)
        return [tuple(sizes.get(named.get(axis, ""), n) for axis, n in enumerate(x.shape)) for x, named in pairs]

    def candidates(self, n: int) -> list[int]:
        """Sizes to try for an axis of size `n`: near and far, odd and even, and multiples for models that halve images.

        Views take shortcuts at a size of 1 and where two sizes agree, so the example's own sizes are left out.
        """
        spread = [n + 1, 2 * n, n + 2, 257, 3, n + 3, n - 1, 3 * n, 7, n - 2, 4 * n + 1, n // 2, 4 * n, 5 * n, 11]
        found = [size for size in dict.fromkeys(spread) if size > 1 and size not in self.taken]
        spare = [size for size in _SPARE if size not in self.taken and size not in found]
        found += spare[: max(_USUAL_PROBES - len(found), 0)]
        if self.is_thorough:
            others = [size for size in range(n + 4, 2 * n + 260) if size not in self.taken and size not in found]
            found += random.Random(n).sample(others, _SCATTERED_PROBES)
        return found

    def far(self, n: int) -> list[int]:
        sizes = [*_FAR[:-1], (_FAR[-1] // max(n, 1) + 2) * max(n, 1)]
        return [size for size in sizes if size not in self.taken and size not in self.candidates(n)]

    def traced(self, probes: list[Probe], fewest: int = _FEWEST_PROBES) -> list[tuple[Probe, Traced]]:
        """Traces at the probes that the model accepts, except where a tensor becomes empty and so takes shortcuts."""
        traces, failures, empty = [], [], _count_empty(self.example)
        for sizes in probes:
            try:
                if _count_empty(trace := self.call.trace(self.shapes(sizes), self.is_thorough)) <= empty:
                    traces.append((sizes, trace))
            except UnsupportedError as error:
                raise Frozen(f"at {_shown(sizes)}, {error}") from None
            except Exception as error:  # whatever the model raises for a size that it does not take
                failures.append(f"at {_shown(sizes)} the model raises {type(error).__name__}: {error}")
        if len(traces) < fewest:
            raise _NotTaken(failures[0] if failures else "too few other sizes could be tried")
        return traces

    def merged(self, traces: list[tuple[Probe, Traced]]) -> Traced:
        are_many = self.is_thorough and len(traces) >= _SCATTERED_PROBES
        return generalised([trace for _, trace in traces], self.labels, are_many)

    def alone(self, label: str) -> list[tuple[Probe, Traced]]:
        """Vary one axis. Far sizes wait until the near traces agree, as a loop over the axis would be slow there."""
        n = self.sizes[label]
        near = self.traced([{label: size} for size in self.candidates(n)])
        require_alike([trace for _, trace in near])
        return near + self.traced([{label: size} for size in self.far(n)], 0)

    def together(self, taken: dict[str, list[int]]) -> list[tuple[Probe, Traced]]:
        """Vary all axes at once. The graph is fitted only to these traces, so they cover every size in `taken`."""
        traces = self.traced(_shuffled(taken), 0)
        seen = {pair for sizes, _ in traces for pair in sizes.items()}
        missed = [(label, n) for label in taken for n in taken[label] if (label, n) not in seen]
        return traces + self.traced([_among_small(*pair, taken) for pair in missed], _FEWEST_PROBES - len(traces))

    def dynamic(self) -> Dynamic:
        """Each axis is tried alone first, so that a refusal can name it."""
        taken: dict[str, list[int]] = {}
        try:
            for label in self.sizes:
                group = [label]
                graph = self.merged(traces := self.alone(label))
                taken[label] = [sizes[label] for sizes, _ in traces]
            if len(self.sizes) > 1:
                group = list(self.sizes)
                graph = self.merged(traces := self.together(taken))
        except Frozen as reason:
            raise type(reason)(f"{' and '.join(map(repr, group))} cannot be dynamic, since {reason}") from None
        others = sorted((sizes for sizes, _ in traces), key=lambda sizes: math.prod(sizes.values()))
        least = [{label: n} for label, size in self.sizes.items() for n in (1, 2) if n != size]
        return Dynamic(graph, [*map(self.shapes, others[:_FEWEST_PROBES])], [*map(self.shapes, least)])


def _count_empty(trace: Traced) -> int:
    return sum(value.kind == "ConstantOfShape" for value in needed_for(trace.outputs))


def _shuffled(taken: dict[str, list[int]]) -> list[Probe]:
    """Each axis goes through its sizes in an order of its own, so that no size is a simple function of another."""
    source, count = random.Random(0), max(_USUAL_PROBES, *map(len, taken.values()))
    columns = [itertools.cycle(source.sample(sizes, len(sizes))) for sizes in taken.values()]
    return [dict(zip(taken, row)) for row in itertools.islice(zip(*columns), count) if len(set(row)) == len(row)]


def _among_small(label: str, size: int, taken: dict[str, list[int]]) -> Probe:
    """A probe with `label` at `size`, and every other axis at its smallest size that no other axis has."""
    sizes = {label: size}
    for other, choices in taken.items():
        sizes.setdefault(other, min(choices, key=lambda n: (n in sizes.values(), n)))
    return sizes


def _shown(sizes: Probe) -> str:
    return ", ".join(f"{label}={size}" for label, size in sizes.items())


def made_dynamic(call: ExampleCall, example: Traced, labels: Labels, unnamed: set[str]) -> Dynamic:
    """Axes that the user left `unnamed` may have to be equal, as the batch sizes of two inputs are."""
    try:
        return _first_that_works(call, example, labels)
    except Frozen as reason:
        tied = _tied(example, labels, unnamed)
        if tied == labels:
            raise UnsupportedError(f"onnx.export: {reason}") from None
    return made_dynamic(call, example, tied, set())


def _first_that_works(call: ExampleCall, example: Traced, labels: Labels) -> Dynamic:
    try:
        return _Prober(call, example, labels, False).dynamic()
    except _NotTaken:
        raise
    except Frozen:
        return _Prober(call, example, labels, True).dynamic()


def _tied(example: Traced, labels: Labels, unnamed: set[str]) -> Labels:
    """The labels, with one name shared by the unnamed axes that have the same position and size."""
    first: dict[tuple[int, int], str] = {}
    return [
        {
            axis: first.setdefault((axis, x.shape[axis]), label) if label in unnamed else label
            for axis, label in named.items()
        }
        for x, named in zip(example.inputs, labels)
    ]
