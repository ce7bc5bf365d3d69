"""Rebuilds a saved node's call.

A primitive's own rule trusts its callers, so the preconditions that they guarantee are checked here first.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from autodiff.kernels.definition import DEFINED
from autodiff.plans.fields import INT64, Field, require, within
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.errors import FileFormatError
from dispatch.graph.capture import Capture
from dispatch.graph.nodes import Node, Use, computed
from dispatch.ir.programs.program import Program
from dispatch.layout import Layout, layout_of

_PRIMITIVES = {**P.TABLE, "splice": P.splice, "transfer": P.transfer}
_LEAST_DIMS = {P.matmul: 2, P.argsort: 1}


def computed_node(entry: Field, result: Layout, earlier: list[Node]) -> Node:
    """The node that an entry describes, which must compute a `result` from `earlier` nodes."""
    operands, inputs = _operands(entry["operands"], earlier)
    try:
        call = (_kernel_call if "kernel" in entry else _primitive_call)(entry, operands, result)
        for x, dtype in zip(inputs, call.dtypes):
            if not isinstance(x, Use):
                dtypes.convert_scalar(x, dtype)
    except FileFormatError:
        raise
    except Exception as error:  # a kernel's grid and outputs are the user's functions, which may raise anything
        raise FileFormatError(f"{entry.path} does not fit its operands ({error})") from error
    with within(entry.path):
        facts = [(x.shape, x.dtype, x.device) for x in (call.result, result)]
        require(facts[0] == facts[1], f"{call.primitive} gives a {call.result}, but a {result} was saved")
        devices = {x.device for x in operands if isinstance(x, Layout)}
        require(call.primitive is P.transfer or devices <= {result.device}, "its operands are on another device")
    return computed(call, inputs)


def _operands(listed: Field, earlier: list[Node]) -> tuple[tuple[Any, ...], list[Any]]:
    """Each operand's layout or type, and its `Use` or value."""
    operands: list[Any] = []
    inputs: list[Any] = []
    for operand in listed.items():
        if "of" in operand:
            node = operand["of"].among(earlier)
            layout, offset = operand.view(node.layout)
            operands.append(layout)
            inputs.append(Use(node, offset))
        else:
            inputs.append(operand.number())
            operands.append(type(inputs[-1]))
    return tuple(operands), inputs


def _primitive_call(entry: Field, operands: tuple[Any, ...], result: Layout) -> P.Call:
    primitive = entry["primitive"].one_of(_PRIMITIVES)
    with within(entry.path):
        _check_operands(primitive, operands)
    if isinstance(primitive, P.Elementwise):
        return _elementwise_call(primitive, entry["converted"], operands, result)
    if primitive is P.splice:
        target, offset = entry.placed(operands[1].shape, operands[0])
        require(target.size and not target.overlaps, f"{entry.path} writes to no element, or to one twice")
        return primitive.check(operands, (target.strides, offset))
    if primitive is P.transfer and operands[0].device is result.device:  # two devices have become one
        primitive = P.cast
    return primitive.check(operands, tuple(_attribute(name, entry, operands, result) for name in primitive.attrs))


def _check_operands(primitive: P.Primitive, operands: tuple[Any, ...]) -> None:
    count = max(len(operands), 1) if primitive is P.concat else len(primitive.operands)
    require(len(operands) == count, f"{primitive} takes {count} operands, not {len(operands)}")
    for position, x in enumerate(operands):
        name = primitive.operand_name(position)
        if name not in primitive.numbers:
            least = _LEAST_DIMS.get(primitive, 0)
            require(isinstance(x, Layout) and x.ndim >= least, f"{name} must be a tensor of {least} dimensions or more")
        elif isinstance(x, Layout) and not isinstance(primitive, P.Elementwise):
            require(x.ndim == 0, f"{name} must be a number or a 0-d tensor")
    if primitive in (P.splice, P.transfer):
        require(operands[0].contiguous, f"{primitive} needs a row-major operand")
        require(operands[0].dtype is operands[-1].dtype, f"{primitive} needs operands of one dtype")
    if primitive is P.first_true:
        require(operands[0].dtype is dtypes.bool, "first_true needs a mask")


def _attribute(name: str, entry: Field, operands: tuple[Any, ...], result: Layout) -> Any:
    match name:
        case "shape" | "dtype" | "device":
            return getattr(result, name)
        case "size" | "blocks":
            return entry[name].integer()
        case "low" | "high":
            return entry[name].integer(*INT64)
        case "dim":
            return entry[name].integer(0, operands[0].ndim - 1)
        case "dims":
            dims = [dim.integer(0, operands[0].ndim - 1) for dim in entry[name].items()]
            require(dims == sorted(set(dims)), f"{entry.path}.dims should be in increasing order")
            return tuple(dims)
        case "padding":
            return tuple(tuple(n.integer() for n in side.items(3)) for side in entry[name].items(operands[0].ndim))
    raise FileFormatError(f"{entry.path} has the attribute {name}, which no plan can hold")


def _elementwise_call(primitive: P.Primitive, listed: Field, operands: tuple[Any, ...], result: Layout) -> P.Call:
    """Keep the saved type promotion, whatever the default dtype is here, if the primitive can compute in its dtypes."""
    converted = tuple(name.dtype() for name in listed.items(len(operands)))
    widened = tuple(dtype.computed for dtype in converted)
    shapes = [x.shape if isinstance(x, Layout) else () for x in operands]
    call = primitive.check(tuple(layout_of(shape, dtype, result.device) for shape, dtype in zip(shapes, widened)), ())
    if call.dtypes != widened or call.result.dtype is not result.dtype.computed:
        raise listed.wrong(f"dtypes from which {primitive} computes a {result.dtype.name}")
    if primitive is P.where and converted[1:] != (result.dtype, result.dtype):
        raise listed.wrong(f"{result.dtype.name} for both choices")
    layout = layout_of(call.result.shape, result.dtype, result.device)
    return replace(call, operands=operands, dtypes=converted, result=layout)


def _kernel_call(entry: Field, operands: tuple[Any, ...], result: Layout) -> P.Call:
    program = _program(entry, result)
    found = [(x.dtype, x.size) if isinstance(x, Layout) and x.contiguous else None for x in operands]
    fits = found == [(buffer.dtype, buffer.size) for buffer in program.inputs]
    require(fits, f"{entry.path}: the kernel {program} that is defined here takes other operands than the saved one")
    return program.check(operands, (result.dtype, result.device))


def _program(entry: Field, result: Layout) -> Program:
    """The kernel of that name that this process has defined, specialised as the saved one was."""
    name = entry["kernel"].of_type(str)
    if (kernel := DEFINED.get(name)) is None:
        raise FileFormatError(
            f"it calls the kernel {name!r}, which is not defined; the defined ones are {sorted(DEFINED)}. Import the "
            "module that defines it first. replan=True cannot stand in for it, since the function itself calls it"
        )
    saved = {key.of_type(str): value for key, value in entry["arguments"]["dict"].pairs()}
    capture = Capture()
    with execute.capturing(capture):
        arguments = {}
        for key, value in saved.items():
            if key in kernel.signature.tensors:
                shape, dtype = value["tuple"].items(2)
                layout = layout_of(shape["tuple"].shape(), dtype["dtype"].dtype(), result.device)
                arguments[key] = capture.argument(layout)
            else:
                arguments[key] = value.tree()
        return kernel.specialised(kernel.signature.bind((), arguments))[0]
