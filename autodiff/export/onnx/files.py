"""Writes a model. Protocol buffers hold at most 2 GB, so the weights of a larger one go in a second file."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import IO

import onnx
from onnx import helper

from autodiff.saving.atomic import replacing
from dispatch.errors import ArgumentError

_LARGEST_INTERNAL = 2**31 - 2**26  # bytes of weights, which leaves room for the nodes
_SMALLEST_EXTERNAL = 1024  # bytes. Runtimes read shapes, which are small, only from the graph's own file


def _bytes_of(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def is_too_large(model: onnx.ModelProto) -> bool:
    return sum(map(_bytes_of, model.graph.initializer)) > _LARGEST_INTERNAL


def _split(whole: onnx.ModelProto) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
    """A copy of the model without its large tensors, and a list of those tensors, which are not copied."""
    model, tensors = onnx.ModelProto(), whole.graph.initializer
    for source, target, skipped in ((whole, model, "graph"), (whole.graph, model.graph, "initializer")):
        target.MergeFrom(type(source)(**{key.name: x for key, x in source.ListFields() if key.name != skipped}))
    is_large = [_bytes_of(x) >= _SMALLEST_EXTERNAL and x.HasField("raw_data") for x in tensors]
    model.graph.initializer.extend(x for x, large in zip(tensors, is_large) if not large)
    return model, [x for x, large in zip(tensors, is_large) if large]


def without_weights(whole: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, onnx.TensorProto]]:
    """The same graph with its large tensors as its last inputs, which can be checked and run at any size."""
    model, large = _split(whole)
    listed = {x.name for x in model.graph.input}
    model.graph.input.extend(
        helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in large if x.name not in listed
    )
    return model, {x.name: x for x in large}


def write(model: onnx.ModelProto, destination: str | os.PathLike[str] | IO[bytes], external_data: bool) -> None:
    is_split = external_data or is_too_large(model)
    if not isinstance(destination, str | os.PathLike):
        if is_split:
            what = "external_data" if external_data else "a model of 2 GB or more"
            raise ArgumentError(f"onnx.export: {what} needs a path, beside which the weights can go")
        destination.write(model.SerializeToString())
        return
    with replacing(destination) as file:
        file.write(
            (_with_data_in(model, Path(f"{os.fspath(destination)}.data")) if is_split else model).SerializeToString()
        )


def _with_data_in(whole: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    model, large = _split(whole)
    with replacing(path) as file:
        for x in large:
            stub = model.graph.initializer.add(
                name=x.name, data_type=x.data_type, dims=x.dims, data_location=x.EXTERNAL
            )
            for key, value in {"location": path.name, "offset": file.tell(), "length": _bytes_of(x)}.items():
                stub.external_data.add(key=key, value=str(value))
            file.write(x.raw_data)
    return model
