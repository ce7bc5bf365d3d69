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
from autodiff.functions.creation import arange
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.errors import UnsupportedError
from dispatch.layout import Shape

# As a share of a result's largest element. A wrong graph is far outside these, and rounding far inside.
_TOLERANCE, _TOLERANCE_OF_16_BITS = 1e-2, 1e-1


def evaluate(model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> list[Any]:
    """By onnxruntime, or by ONNX's much slower reference for a dtype that onnxruntime has no kernel for."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not any(x.data_type == onnx.TensorProto.BFLOAT16 for x in model.graph.initializer) and all(
        x.type.tensor_type.elem_type != onnx.TensorProto.BFLOAT16 for x in [*model.graph.input, *model.graph.output]
    ):
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            return session.run(None, inputs)
        except NoKernel:
            pass
    with np.errstate(all="ignore"):
        return onnx.reference.ReferenceEvaluator(model).run(None, inputs)  # type: ignore[return-value]


def resized(example: Tensor, shape: Shape) -> Tensor:
    """The example cut short or repeated, so that its values stay valid."""
    for dim, (old, new) in enumerate(zip(example.shape, shape)):
        if old != new:
            example = example.index_select(dim, arange(new) % old) if old else example.new_zeros(shape)
    return example


def check(model: onnx.ModelProto, call: ExampleCall, shapes: Sequence[Shape]) -> None:
    inputs = [resized(x.detach(), shape) for x, shape in zip(call.inputs, shapes)]
    expected = [x.numpy(force=True) for x in call.run(inputs)]
    inputs += call.state
    problem = f"onnx.export: at input shapes {[list(shape) for shape in shapes]}, the graph"
    advice = "so nothing was written. A size of 1, as in `squeeze()`, may take another path through the model"
    try:
        found = evaluate(model, {x.name: tensor.numpy(force=True) for x, tensor in zip(model.graph.input, inputs)})
    except Exception as error:
        raise UnsupportedError(f"{problem} does not run, {advice}. The runtime says: {error}") from error
    is_random = any(node.op_type.startswith("Random") for node in model.graph.node)
    is_narrow = any(x.dtype in (dtypes.float16, dtypes.bfloat16) for x in [*inputs, *call.module.parameters()])
    for output, ours, theirs in zip(model.graph.output, expected, found):
        if ours.shape != theirs.shape:
            sizes = f"the shape {list(theirs.shape)} and the model {list(ours.shape)}"
            raise UnsupportedError(f"{problem} gives {output.name!r} {sizes}, {advice}")
        if not is_random and not _agree(ours, theirs, _TOLERANCE_OF_16_BITS if is_narrow else _TOLERANCE):
            raise UnsupportedError(f"{problem} and the model disagree on {output.name!r}, {advice}")


def _agree(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    if ours.dtype.kind in "biu":
        return np.array_equal(ours, theirs)
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    largest = np.abs(ours[np.isfinite(ours)]).max(initial=1e-3)
    return np.allclose(ours, theirs, rtol=0, atol=tolerance * largest, equal_nan=True)
