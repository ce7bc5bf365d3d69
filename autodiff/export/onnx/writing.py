"""Turns values into ONNX's own messages, under the names of the model's modules and weights."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import autodiff
from autodiff.export.onnx import values as V
from autodiff.export.onnx.calls import Traced
from autodiff.export.onnx.values import Value
from dispatch import execute
from dispatch.tensor import new_tensor, shown_by

# Operators that only rearrange elements, each with its NumPy form. On weights they are constant-folded while writing.
_REARRANGEMENTS: dict[str, Any] = {
    "Transpose": lambda a, perm: a.transpose(perm),
    "Reshape": lambda a, shape, allowzero=0: a.reshape(shape),
    "Unsqueeze": lambda a, axes: np.expand_dims(a, tuple(axes)),
    "Gather": lambda a, indices, axis=0: a.take(indices, axis),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
}


class _Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)

    def fresh(self, stem: str) -> str:
        name = next(x for n in itertools.count() if (x := f"{stem}_{n}" if n else stem) not in self.taken)
        self.taken.add(name)
        return name


class OnnxWriter:
    def __init__(
        self, graph: Traced, tensors: dict[str, Any], inputs: list[str], outputs: list[str], folds: bool
    ) -> None:
        self.graph, self.output_names, self.folds = graph, outputs, folds
        self.values = V.needed_for(graph.outputs)
        self.users = collections.Counter([*graph.outputs, *(x for value in self.values for x in value.inputs)])
        self.weight_names = {shown_by(x): name for name, x in reversed(tensors.items())}
        self.names, self.node_names = _Names([*inputs, *outputs]), _Names(())
        self.named: dict[Value | None, str] = {None: "", **dict(zip(graph.inputs, inputs))}
        self.arrays: dict[str, np.ndarray] = {}
        self.weights: dict[str, Value] = {}
        self.constants: dict[tuple[Any, ...], str] = {}
        self.nodes: dict[Value, Any] = {}

    def model(self, opset: int, keeps_weights: bool, lists_weights: bool) -> onnx.ModelProto:
        """Weights that are listed are inputs too, which a caller may replace or, if they are not kept, must give."""
        for value in self.values:
            if value not in self.named:
                self.named[value] = self._add(value)
        nodes = list(self.nodes.values())
        for value, name in zip(self.graph.outputs, self.output_names):
            if self.named[value] != name:
                nodes.append(
                    helper.make_node("Identity", [self.named[value]], [name], self.node_names.fresh("Identity"))
                )
        used = {name for node in nodes for name in node.input} - (set() if keeps_weights else self.weights.keys())
        inputs = [(self.named[x], x) for x in self.graph.inputs] + list(self.weights.items()) * lists_weights
        graph = helper.make_graph(
            nodes,
            "main",
            [_described(*entry) for entry in inputs],
            [_described(*entry) for entry in zip(self.output_names, self.graph.outputs)],
        )
        opsets = [helper.make_opsetid("", opset)]
        producer: Any = {"producer_name": "autodiff", "producer_version": autodiff.__version__}
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets), **producer
        )
        for name, array in self.arrays.items():
            if name in used:  # each is made in place, since copying a message serialises it, which fails from 2 GB on
                tensor = model.graph.initializer.add(name=name, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
                tensor.dims.extend(array.shape)
                tensor.raw_data = numpy_helper.from_array(array).raw_data
        return model

    def _add(self, value: Value) -> str:
        if value.kind == V.WEIGHT:
            name = self._array(self.weight_names.get(value.data, "tensor"), execute.to_host(new_tensor(*value.data)))
            self.weights[name] = value
            return name
        if value.kind == V.CONSTANT:
            if (key := (value.dtype, value.data.shape, value.data.tobytes())) not in self.constants:
                self.constants[key] = self._array("constant", value.data)
            return self.constants[key]
        if value.kind == V.NTH_OUTPUT:
            return self._nth_output(value)
        inputs = [self.named[x] for x in value.inputs]
        if _is_whole_slice(value):
            return inputs[0]
        if self.folds and self._can_fold(value):
            folded = _REARRANGEMENTS[value.kind](*(self.arrays[name] for name in inputs), **value.attrs)
            return self._array(f"{inputs[0].partition('/')[0]}/{value.kind}", folded)
        while inputs and not inputs[-1]:
            inputs.pop()
        name = self.node_names.fresh(f"{value.provenance.module}/{value.kind}".lstrip("/"))
        self.nodes[value] = helper.make_node(value.kind, inputs, [self._result(value, name)], name, **value.attrs)
        return self.nodes[value].output[0]

    def _nth_output(self, value: Value) -> str:
        node, position = self.nodes[value.inputs[0]], value.attrs["position"]  # type: ignore[index]
        node.output.extend([""] * (position + 1 - len(node.output)))
        node.output[position] = self._result(value, node.name)
        return node.output[position]

    def _result(self, value: Value, stem: str) -> str:
        outputs = self.graph.outputs
        return self.output_names[outputs.index(value)] if value in outputs else self.names.fresh(stem)

    def _array(self, stem: str, array: np.ndarray) -> str:
        self.arrays[name := self.names.fresh(stem)] = np.asarray(array)
        return name

    def _can_fold(self, value: Value) -> bool:
        """Whether to constant-fold a rearrangement. Not if the file would then hold a weight twice, as a tied one."""
        return value.kind in _REARRANGEMENTS and all(
            x and self.named[x] in self.arrays and (x.kind == V.CONSTANT or self.users[x] == 1) for x in value.inputs
        )


def _is_whole_slice(value: Value) -> bool:
    """Whether a `Slice` has no step and keeps a whole axis of fixed size. A dynamic size is a name, not an int."""
    if value.kind != "Slice" or len(value.inputs) > 4 or any(x.kind != V.CONSTANT for x in value.inputs[1:] if x):
        return False
    whole, _, _, axes = (x or value for x in value.inputs)
    sizes = [x.known_shape and x.shape[axes.data[0]] for x in (whole, value)]
    return isinstance(sizes[0], int) and sizes[0] == sizes[1]


def _described(name: str, value: Value) -> Any:
    return helper.make_tensor_value_info(name, V.element_type(value.dtype), value.shape)
