"""Exports a model to ONNX. `autodiff.onnx` is the public face, and imports this only when it is used.

`tracing` runs the model on stand-ins and gives each operation its form, from `layers` if it is a composite that ONNX
has an operator for and else from `primitives`. For dynamic `axes` the model is traced at several sizes, and `sizes`
merges the traces. `writing` names the graph's nodes, `checking` runs it beside the model, and `files` stores it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from autodiff.export.onnx import values as V
from autodiff.export.onnx.axes import labels_of, made_dynamic
from autodiff.export.onnx.calls import ExampleCall, numbered
from autodiff.export.onnx.checking import Checker
from autodiff.export.onnx.files import is_too_large, without_weights
from autodiff.export.onnx.writing import OnnxWriter
from dispatch.errors import ArgumentError


class Weights(NamedTuple):
    """What becomes of the model's parameters and buffers."""

    kept: bool
    listed: bool  # as inputs
    folded: bool


def converted(
    call: ExampleCall,
    input_names: list[str],
    output_names: Sequence[str] | None,
    dynamic_axes: Mapping[str, Any],
    weights: Weights,
    verify: bool,
) -> onnx.ModelProto:
    token = V.setting.set(V.Setting(call.opset, V.Provenance()))
    try:
        shapes = [tuple(x.shape) for x in call.inputs]
        graph, dynamic = call.trace(shapes), None
        state = call.state_names()
        output_names = renamed(numbered("output", len(graph.outputs) - len(state)), output_names, "output")
        input_names, output_names = input_names + state, output_names + [f"{name}.next" for name in state]
        _check_names([*input_names, *output_names], dynamic_axes, state)
        output_labels = labels_of(dynamic_axes, output_names, [x.shape for x in graph.outputs])
        if any(labels := labels_of(dynamic_axes, input_names[: len(shapes)], shapes)):
            given = {x for axes in dynamic_axes.values() if isinstance(axes, Mapping) for x in axes.values()}
            unnamed = {label for named in labels for label in named.values()} - given
            dynamic = made_dynamic(call, graph, labels, unnamed)
            graph = dynamic.graph
    finally:
        V.setting.reset(token)

    def written(kept: bool, listed: bool, folded: bool) -> onnx.ModelProto:
        return OnnxWriter(graph, call.tensors_by_name(), input_names, output_names, folded).model(
            call.opset, kept, listed
        )

    model = written(*weights)
    _label_outputs(model, output_labels)
    onnx.checker.check_model(without_weights(model)[0] if is_too_large(model) else model, full_check=True)
    if dynamic or verify:
        checker = Checker(model if weights.kept else written(True, False, False), call)
        checker.check([shapes])
    if dynamic:
        checker.check(dynamic.other_shapes)
        for least in dynamic.least_shapes:
            checker.check_least(least)
    return model


def renamed(defaults: list[str], given: Sequence[str] | None, role: str) -> list[str]:
    if isinstance(given, str) or not all(isinstance(name, str) and name for name in given or ()):
        raise ArgumentError(f"onnx.export: {role}_names must be a list of names, not {given!r}")
    if len(names := list(given or ())) > len(defaults):
        raise ArgumentError(f"onnx.export: {len(names)} {role}_names were given for {len(defaults)} {role} tensors")
    return names + defaults[len(names) :]


def _check_names(names: list[str], dynamic_axes: Mapping[str, Any], state: list[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ArgumentError(f"onnx.export: two inputs or outputs are named {repeated[0]!r}")
    if unknown := [name for name in dynamic_axes if name not in names]:
        raise ArgumentError(f"onnx.export: dynamic_axes names {unknown[0]!r}, but the inputs and outputs are {names}")
    if fixed := [name for name in state if dynamic_axes.get(name)]:
        raise ArgumentError(f"onnx.export: {fixed[0]!r} is the model's own tensor, whose shape cannot be dynamic")


def _label_outputs(model: onnx.ModelProto, labels: list[dict[int, str]]) -> None:
    """Name outputs' dynamic axes. An axis that follows an input's keeps that name, and a fixed axis keeps its size."""
    inputs = {dim.dim_param for x in model.graph.input for dim in x.type.tensor_type.shape.dim}
    for output, named in zip(model.graph.output, labels):
        for axis, label in named.items():
            dim = output.type.tensor_type.shape.dim[axis]
            if dim.dim_param and dim.dim_param not in inputs and label not in inputs:
                dim.dim_param = label
