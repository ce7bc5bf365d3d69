"""Runs an exported graph beside the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx.reference
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from autodiff.export.onnx.calls import ExampleCall
from autodiff.export.onnx.files import is_too_large, without_weights
from autodiff.functions.creation import arange
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.errors import UnsupportedError
from dispatch.layout import Shape

# As a share of a result's largest element. A wrong graph is far outside these, and rounding far inside.
_TOLERANCE, _TOLERANCE_OF_16_BITS = 1e-2, 1e-1
_LIKELY_CAUSE = "The model may take another path at this size, as `squeeze()` does at 1"


class Runtime:
    """onnxruntime, or ONNX's much slower reference for a dtype that onnxruntime has no kernel for.

    Before onnx 1.24 the reference could not gather from over 64 elements.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.weights = without_weights(model) if is_too_large(model) else (model, {})
        self.session = _session(self.model) or onnx.reference.ReferenceEvaluator(self.model)

    def run(self, inputs: Sequence[Tensor]) -> list[Any]:
        arrays = {entry.name: x.numpy(force=True) for entry, x in zip(self.model.graph.input, inputs)}
        arrays |= {name: onnx.numpy_helper.to_array(x) for name, x in self.weights.items()}
        with np.errstate(all="ignore"):
            return self.session.run(None, arrays)  # type: ignore[return-value]


def _session(model: onnx.ModelProto) -> Any:
    options, graph = onnxruntime.SessionOptions(), model.graph
    options.log_severity_level = 4
    types = [x.data_type for x in graph.initializer] + [
        x.type.tensor_type.elem_type for x in [*graph.input, *graph.output]
    ]
    if onnx.TensorProto.BFLOAT16 in types:
        return None
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except NoKernel:
        return None


def resized(example: Tensor, shape: Shape) -> Tensor:
    """The example thinned out or stretched, so that its values stay valid and in order."""
    for dim, (old, new) in enumerate(zip(example.shape, shape)):
        if old != new:
            example = example.index_select(dim, arange(new) * old // new) if old else example.new_zeros(shape)
    return example


class Checker:
    def __init__(self, model: onnx.ModelProto, call: ExampleCall) -> None:
        self.call, self.names = call, [x.name for x in model.graph.output]
        self.is_random = any(node.op_type.startswith("Random") for node in model.graph.node)
        is_narrow = any(x.dtype in (dtypes.float16, dtypes.bfloat16) for x in [*call.inputs, *call.module.parameters()])
        self.tolerance = _TOLERANCE_OF_16_BITS if is_narrow else _TOLERANCE
        try:
            self.runtime = Runtime(model)
        except Exception as error:
            raise UnsupportedError(f"onnx.export: onnxruntime cannot load the graph. It says: {error}") from error

    def check(self, choices: Sequence[Sequence[Shape]]) -> None:
        """Compare graph and model at the first shapes in `choices` where the model accepts the resized example."""
        for shapes in choices:
            try:
                inputs, expected = self._expected(shapes)
                break
            except Exception as error:
                if shapes is choices[-1]:
                    error.add_note(
                        f"onnx.export ran the model on its example, resized to {_listed(shapes)}, to check it"
                    )
                    raise
        try:
            found = self.runtime.run(inputs)
        except Exception as error:
            raise _refusal(shapes, "does not run", f"The runtime says: {error}") from error
        self._compare(shapes, expected, found)

    def check_least(self, shapes: Sequence[Shape]) -> None:
        """Check at sizes of 1 or 2, where only wrong values count: not errors, nor an axis that `squeeze()` drops."""
        try:
            inputs, expected = self._expected(shapes)
            found = self.runtime.run(inputs)
        except Exception:
            return
        self._compare(shapes, [*map(np.squeeze, expected)], [*map(np.squeeze, found)])

    def _expected(self, shapes: Sequence[Shape]) -> tuple[list[Tensor], list[np.ndarray]]:
        inputs = [resized(x.detach(), shape) for x, shape in zip(self.call.inputs, shapes)]
        return inputs + self.call.state, [x.numpy(force=True) for x in self.call.run(inputs)]

    def _compare(self, shapes: Sequence[Shape], expected: list[np.ndarray], found: list[np.ndarray]) -> None:
        for name, ours, theirs in zip(self.names, expected, found):
            if ours.shape != theirs.shape:
                raise _refusal(
                    shapes, f"gives {name!r} the shape {list(theirs.shape)} and the model {list(ours.shape)}"
                )
            if not self.is_random and not _agree(ours, theirs, self.tolerance):
                raise _refusal(shapes, f"and the model disagree on {name!r}")


def _listed(shapes: Sequence[Shape]) -> list[list[int]]:
    return [list(shape) for shape in shapes]


def _refusal(shapes: Sequence[Shape], problem: str, cause: str = _LIKELY_CAUSE) -> UnsupportedError:
    return UnsupportedError(
        f"onnx.export: at input shapes {_listed(shapes)}, the graph {problem}, so nothing was written. {cause}"
    )


def _agree(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    if ours.dtype.kind in "biu":
        return np.array_equal(ours, theirs)
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    largest = np.abs(ours[np.isfinite(ours)]).max(initial=1e-3)
    return np.allclose(ours, theirs, rtol=0, atol=tolerance * largest, equal_nan=True)
