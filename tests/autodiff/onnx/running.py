"""Runs exported files in onnxruntime."""

import io

import numpy as np
import onnx
import onnxruntime

import autodiff as ad
from autodiff.base import trees


def exported(model, args, **options):
    """The file that `export` writes, which has passed ONNX's checker."""
    ad.onnx.export(model, args, file := io.BytesIO(), **options)
    onnx.checker.check_model(proto := onnx.load_from_string(file.getvalue()), full_check=True)
    return proto


def run(proto, *inputs):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    arrays = [x.numpy(force=True) if isinstance(x, ad.Tensor) else x for x in trees.leaves(inputs)]
    return session.run(None, {entry.name: x for entry, x in zip(session.get_inputs(), arrays, strict=True)})


def assert_agrees(proto, model, *inputs, tolerance=1e-4):
    with ad.no_grad():
        expected = trees.tensors(model(*trees.mapped(ad.clone, inputs)))
    for theirs, ours in zip(run(proto, *inputs), expected, strict=True):
        np.testing.assert_allclose(theirs, ours.numpy(force=True), rtol=0, atol=tolerance, strict=True)


def operators(proto):
    return [node.op_type for node in proto.graph.node]


def shape_of(entry):
    return [dim.dim_param or dim.dim_value for dim in entry.type.tensor_type.shape.dim]
