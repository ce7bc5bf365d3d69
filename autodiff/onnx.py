"""Export to ONNX, with PyTorch's arguments. Using it takes the `onnx` extra."""

from __future__ import annotations

import enum
import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from autodiff.base import trees
from autodiff.base.missing import explain_missing
from autodiff.functions.creation import tensor
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, UnsupportedError
from dispatch.wording import type_name

__all__ = ["ONNXProgram", "OperatorExportTypes", "TrainingMode", "export"]
__getattr__ = explain_missing(__name__)

File = str | os.PathLike[str] | IO[bytes]

_OPSETS, _DEFAULT_OPSET = range(11, 24), 20
# These options steer PyTorch's two exporters. Each is accepted only with a false or empty value.
_INERT_OPTIONS = (
    "artifacts_dir", "custom_opsets", "custom_translation_table", "dump_exported_program",
    "export_modules_as_functions", "profile", "report",
)  # fmt: skip
_HINTS = ("autograd_inlining", "fallback", "operator_export_type")  # whatever they say, the graph computes the same


class TrainingMode(enum.Enum):
    """The mode that a module is exported in. `PRESERVE` is whichever it is in now."""

    EVAL, PRESERVE, TRAINING = False, None, True


class OperatorExportTypes(enum.Enum):
    """PyTorch's choices for an operation that ONNX lacks. Here that is always refused, so all write the same file."""

    ONNX, ONNX_ATEN_FALLBACK, ONNX_FALLTHROUGH = range(3)


class ONNXProgram:
    """An exported model. `model_proto` is the `onnx` package's form of it."""

    def __init__(self, model_proto: Any) -> None:
        self.model_proto = model_proto

    def __call__(self, *args: Any) -> list[Tensor]:
        """Run it in onnxruntime, on the tensors among the arguments in the order of its inputs."""
        from autodiff.export.onnx.checking import Runtime

        inputs, graph = trees.tensors(args), self.model_proto.graph
        given = {x.name for x in graph.initializer}
        if len(inputs) != len(names := [x.name for x in graph.input if x.name not in given]):
            raise ArgumentError(f"the exported model takes the tensors {names}, but was given {len(inputs)}")
        return [tensor(x, device="cpu") for x in Runtime(self.model_proto).run(inputs)]

    def save(self, destination: File, *, external_data: bool = False) -> None:
        """Write it, atomically to a path. With `external_data`, or from 2 GB on, weights go in `<path>.data`."""
        from autodiff.export.onnx.files import write

        _check_file(destination)
        write(self.model_proto, destination, external_data)

    def optimize(self) -> None:
        """The graph is already as simple as this exporter makes it."""


def _check_file(file: Any) -> None:
    if isinstance(file, io.TextIOBase) or not (isinstance(file, str | os.PathLike) or hasattr(file, "write")):
        raise ArgumentError(f"onnx.export writes to a path or to a file opened with 'wb', not to {file!r}")


def export(
    model: Callable[..., Any],
    args: Any = (),
    f: File | None = None,
    *,
    kwargs: dict[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    dynamic_shapes: Any = None,
    training: TrainingMode = TrainingMode.EVAL,
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = False,
    do_constant_folding: bool = True,
    optimize: bool = True,
    external_data: bool = False,
    verify: bool = False,
    verbose: bool | None = None,
    dynamo: bool = True,
    **options: Any,
) -> ONNXProgram:
    """Export what `model(*args, **kwargs)` computes, and write it to `f` if that is given.

    The tensors among the arguments become the graph's inputs. With dynamic axes, or with `verify`, the graph is run
    beside the model before anything is written. There is one exporter, and `dynamo=False` only means what it does in
    PyTorch's older one: that a dict at the end of `args` holds keywords.
    """
    opset = _DEFAULT_OPSET if opset_version is None else opset_version
    _check_options(opset, training, options)
    _check_kinds(model, kwargs=kwargs, dynamic_axes=dynamic_axes)
    if f is not None:
        _check_file(f)
    exporter = _exporter()
    args = tuple(args) if isinstance(args, tuple) and not hasattr(args, "_fields") else (args,)
    if not dynamo and kwargs is None and args and isinstance(args[-1], dict):
        args, kwargs = args[:-1], args[-1]
    call = exporter.ExampleCall(model, args, kwargs or {}, opset, training.value)
    input_names = exporter.renamed(call.input_names(), input_names, "input")
    if dynamic_shapes is not None:
        if dynamic_axes:
            raise ArgumentError("onnx.export takes dynamic_axes or dynamic_shapes, not both")
        dynamic_axes = dict(zip(input_names, _axes_by_input(dynamic_shapes, call.by_parameter())))
    listed = bool(keep_initializers_as_inputs) or not export_params
    weights = exporter.Weights(export_params, listed, do_constant_folding and optimize and not listed)
    program = ONNXProgram(exporter.converted(call, input_names, output_names, dynamic_axes or {}, weights, verify))
    if verbose:
        print(
            *(f"{', '.join(x.output)} = {x.op_type}({', '.join(x.input)})" for x in program.model_proto.graph.node),
            sep="\n",
        )
    if f is not None:
        program.save(f, external_data=external_data)
    return program


def _exporter() -> Any:
    try:
        from autodiff.export import onnx
    except ModuleNotFoundError as error:
        raise ImportError(f"onnx.export needs {error.name}: pip install 'autodiff-dispatch[onnx]'") from None
    return onnx


def _check_kinds(model: Any, **mappings: Any) -> None:
    if not callable(model):
        hint = "; build the model, and load the state dict into it" if isinstance(model, Mapping) else ""
        raise ArgumentError(f"onnx.export takes a module or a function, not a {type_name(model)}{hint}")
    for name, value in mappings.items():
        if not isinstance(value, Mapping | None):
            raise ArgumentError(f"onnx.export: {name} must be a dict by name, not a {type_name(value)}")


def _check_options(opset: Any, training: Any, options: dict[str, Any]) -> None:
    if isinstance(opset, float) or opset not in _OPSETS:
        raise ArgumentError(f"onnx.export: opset_version must be from {_OPSETS[0]} to {_OPSETS[-1]}, not {opset!r}")
    if not isinstance(training, TrainingMode):
        raise ArgumentError(
            f"onnx.export: training must be a TrainingMode, such as TrainingMode.EVAL, not {training!r}"
        )
    for name, value in options.items():
        if name not in _INERT_OPTIONS + _HINTS:
            raise ArgumentError(f"onnx.export has no argument {name!r}")
        if name in _INERT_OPTIONS and value:
            raise UnsupportedError(f"onnx.export: {name} belongs to PyTorch's exporters; leave it out")


def _axes_by_input(spec: Any, arguments: Any) -> list[dict[int, Any]]:
    """`dynamic_shapes` is nested like the arguments, which it lists in order or by name. None means static."""
    if isinstance(arguments, Tensor):
        axes = spec if isinstance(spec, Mapping) else dict(enumerate(spec or ()))
        return [{axis: getattr(x, "__name__", x) for axis, x in axes.items() if x is not None and type(x) is not int}]
    if spec is None or not trees.tensors(arguments):
        return [{} for _ in trees.tensors(arguments)]
    keyed = arguments if isinstance(arguments, dict) else dict(enumerate(arguments))
    specs = spec if isinstance(spec, Mapping) else dict(zip(keyed, spec))
    if len(spec) > len(keyed) or specs.keys() - keyed.keys():
        raise ArgumentError(f"onnx.export: dynamic_shapes {spec!r} does not match the arguments, {list(keyed)}")
    return [axes for key, x in keyed.items() for axes in _axes_by_input(specs.get(key), x)]
