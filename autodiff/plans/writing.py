"""Writes a plan's contents as safetensors, with the graph as JSON in the metadata."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.compiler import structure
from autodiff.plans.contents import FORMAT, PLAN_KEY, VERSION_KEY, Contents, Slot
from autodiff.saving import container
from autodiff.saving.atomic import replacing
from dispatch import primitives as P
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.errors import UnsupportedError
from dispatch.fusion.builtin import BUILT_IN
from dispatch.fusion.providers import Provider
from dispatch.graph.nodes import Node, Use
from dispatch.ir.programs.program import Program
from dispatch.layout import Layout
from dispatch.plan.plan import Plan
from dispatch.primitives.routines import Routine
from dispatch.tensor import new_tensor


def refusal(reason: str, action: str = "saved") -> UnsupportedError:
    return UnsupportedError(f"this plan cannot be {action}, since {reason}")


def write(path: str | os.PathLike[str], contents: Contents, plan: Plan, providers: Sequence[Provider]) -> None:
    graph = contents.graph
    number = {node: n for n, node in enumerate(graph.nodes)}
    arrays = {f"constant.{number[node]}": node.data for node in graph.nodes if node.data is not None}
    arrays |= {f"state.{name}": new_tensor(storage, storage.layout) for name, storage in contents.state.items()}
    description = {
        "nodes": [_node(node, number) for node in graph.nodes],
        "arguments": [number[node] for node in graph.arguments],
        "state": [[number[node], name] for node, name in zip(graph.state, contents.state)],
        "feeds": [[number[node], _value(numbers)] for node, numbers in zip(graph.feeds, contents.feeds)],
        "settings": [[name, _value(value)] for name, value in contents.settings.values.items()],
        "formulas": [[*place, _value(formula)] for place, formula in contents.settings.formulas.items()],
        "results": [number[node] for node in graph.results],
        "updates": [[number[old], number[new]] for old, new in graph.updates.items()],
        "row_major": contents.row_major,
        "random_blocks": contents.random_blocks,
        "args": _value(list(contents.args)),
        "kwargs": _value(contents.kwargs),
        "result": _value(contents.result),
        "providers": [{"name": provider.name, "built_in": provider in BUILT_IN} for provider in providers],
        "kernels": [launch.operations for launch in plan.kernels],
    }
    text = json.dumps(description, separators=(",", ":"), allow_nan=False)
    with replacing(path) as file:
        container.write(file, arrays, {VERSION_KEY: str(FORMAT), PLAN_KEY: text})


def _node(node: Node, number: dict[Node, int]) -> dict[str, Any]:
    layout, call = node.layout, node.call
    facts: dict[str, Any] = {"shape": layout.shape, "dtype": layout.dtype.name, "device": str(layout.device)}
    if call is None:
        return {"source": node.name, **facts}
    facts["operands"] = [
        _view(number[x.node], call.layout(position), x.offset) if isinstance(x, Use) else _value(x)
        for position, x in enumerate(node.inputs)
    ]
    if isinstance(call.primitive, Routine):
        raise refusal(f"it calls a library for {node.name}, and a file holds only primitives and kernels")
    if isinstance(call.primitive, Program):
        return {"kernel": node.name, **facts, "arguments": _value(call.primitive.arguments)}
    if isinstance(call.primitive, P.Elementwise):  # whose rule may depend on the default dtype
        facts["converted"] = [dtype.name for dtype in call.dtypes]
    # A dtype or a device among the attributes is always the result's.
    attrs = {name: x for name, x in zip(call.primitive.attrs, call.attrs) if name not in ("shape", "dtype", "device")}
    return {"primitive": node.name, **facts, **attrs}


def _view(owner: int, layout: Layout, offset: int) -> dict[str, Any]:
    return {"of": owner, "shape": layout.shape, "strides": layout.strides, "offset": offset}


def _value(value: Any) -> Any:
    """A file names no class, so a named tuple becomes a tuple, and a dataclass a dict."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, Slot):
        return {"tensor": _view(value.position, value.layout, value.offset)}
    if isinstance(value, DType | Device):
        return {"dtype": value.name} if isinstance(value, DType) else {"device": str(value)}
    if isinstance(value, tuple | list):
        items = [_value(item) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if not isinstance(value, slice) and (children := structure.children_of(value)) is not None:
        return {"dict": [[_value(key), _value(child)] for key, child in children.items()]}
    raise refusal(
        f"a {type(value).__name__} is among its arguments, its results or a kernel's constants, and a file holds only "
        "tensors, numbers, strings, dtypes, devices, and tuples, lists and dicts of those"
    )
