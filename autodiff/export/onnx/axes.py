"""Dynamic axes: which the user named, and the other sizes at which the model is traced to learn how it follows them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from autodiff.export.onnx.calls import ExampleCall, Traced
from autodiff.export.onnx.sizes import Frozen, generalised
from autodiff.export.onnx.values import needed_for
from dispatch.errors import ArgumentError, UnsupportedError
from dispatch.layout import Shape

Labels = list[dict[int, str]]
"""For each input or output, the name of each dynamic axis."""

Sizes = dict[str, int]

_FEWEST_PROBES = 3  # two sizes fit any line, and a third tests it
_LARGE = 257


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
    other_shapes: list[Shape]  # of the inputs, to check it at


class _Prober:
    """Tracing needs no data, so it is cheap at any size."""

    def __init__(self, call: ExampleCall, example: Traced, labels: Labels) -> None:
        self.call, self.example, self.labels, self.sizes = call, example, labels, Sizes()
        for x, named in zip(example.inputs, labels):
            for axis, label in named.items():
                if self.sizes.setdefault(label, x.shape[axis]) != x.shape[axis]:
                    sizes = f"{self.sizes[label]} and {x.shape[axis]}"
                    raise ArgumentError(f"onnx.export: the axes named {label!r} have the sizes {sizes} in the example")

    def shapes(self, sizes: Sizes) -> list[Shape]:
        pairs = zip(self.example.inputs, self.labels)
        return [tuple(sizes.get(named.get(axis, ""), n) for axis, n in enumerate(x.shape)) for x, named in pairs]

    def candidates(self, n: int) -> list[int]:
        """Near and far, of every parity, and multiples for models that halve an image.

        Views take shortcuts at a size of 1 and where two sizes agree, so the example's own sizes are left out.
        """
        taken = {size for value in needed_for(self.example.outputs) for size in value.known_shape or ()}
        spread = (n + 1, 2 * n, n + 2, _LARGE, 3, n + 3, n - 1, 3 * n, 7, n - 2, 4 * n + 1, n // 2, 4 * n, 5 * n, 11)
        return [size for size in dict.fromkeys(spread) if size > 1 and size not in taken]

    def merged(self, probes: list[Sizes]) -> tuple[list[Sizes], Traced]:
        """The probes that the model takes, and one graph for them all."""
        traces, failures = [], []
        for sizes in probes:
            try:
                traces.append((sizes, self.call.trace(self.shapes(sizes))))
            except Exception as error:  # whatever the model raises for a size that it does not take
                failures.append(f"at {_shown(sizes)} the model raises {type(error).__name__}: {error}")
        if len(traces) < _FEWEST_PROBES:
            raise Frozen(failures[0] if failures else "too few other sizes could be tried")
        return [sizes for sizes, _ in traces], generalised([traced for _, traced in traces], self.labels)

    def dynamic(self, groups: list[list[str]]) -> Dynamic:
        """The axes of a group vary together. Each group is tried alone first, so that a refusal can name it."""
        taken = []
        try:
            for group in groups:
                probes, graph = self.merged([dict.fromkeys(group, n) for n in self.candidates(self.sizes[group[0]])])
                taken.append(probes)
            if len(groups) > 1:
                group = list(self.sizes)
                probes, graph = self.merged(_combined(taken))
        except Frozen as reason:
            named = " and ".join(map(repr, group))
            raise UnsupportedError(f"onnx.export: {named} cannot be dynamic, since {reason}") from None
        return Dynamic(graph, self.shapes(min(probes, key=lambda sizes: sum(sizes.values()))))


def _combined(taken: list[list[Sizes]]) -> list[Sizes]:
    """Each group goes through its sizes from another start, so that no size is a simple function of another."""
    combined = []
    for turn in range(2 * max(map(len, taken))):
        chosen = [probes[(turn + n * (1 + turn // len(probes))) % len(probes)] for n, probes in enumerate(taken)]
        if len({size for sizes in chosen for size in sizes.values()}) == len(chosen):
            combined.append({label: size for sizes in chosen for label, size in sizes.items()})
    return combined


def _shown(sizes: Sizes) -> str:
    return ", ".join(f"{label}={size}" for label, size in sizes.items())


def made_dynamic(call: ExampleCall, example: Traced, labels: Labels, unnamed: set[str]) -> Dynamic:
    """Axes that the user left `unnamed` may have to be equal, as the batch sizes of two inputs are."""
    prober = _Prober(call, example, labels)
    alone = [[label] for label in prober.sizes]
    tied: dict[Any, list[str]] = {}
    for named in labels:
        for axis, label in named.items():
            group = tied.setdefault((axis, prober.sizes[label]) if label in unnamed else label, [])
            group += [label] * (label not in group)
    try:
        return prober.dynamic(alone)
    except UnsupportedError:
        if len(tied) == len(alone):
            raise
    first = {label: group[0] for group in tied.values() for label in group}
    return made_dynamic(call, example, [{axis: first[x] for axis, x in named.items()} for named in labels], set())
