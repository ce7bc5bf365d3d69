"""Reads a plan's file. All of it is checked here, before any kernel is generated from it."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from autodiff.compiler import structure
from autodiff.plans.calls import computed_node
from autodiff.plans.contents import COUNTER, FORMAT, PLAN_KEY, SEED, VERSION_KEY, Contents, Slot
from autodiff.plans.fields import INT64, Field, require
from autodiff.plans.settings import OPERATORS, Expression, SavedSettings
from autodiff.saving import container
from dispatch import dtypes, execute
from dispatch.devices import Device
from dispatch.errors import FileFormatError, UnsupportedError
from dispatch.fusion.builtin import BUILT_IN
from dispatch.fusion.providers import Provider, providers
from dispatch.graph.nodes import Graph, Node, Source
from dispatch.layout import Layout, layout_of
from dispatch.registry import backend_for

_SOURCES = {source.value: source for source in Source}
_DEEPEST_FORMULA = 16


def read(data: bytes, device: Device | None, replan: bool) -> tuple[Contents, tuple[Provider, ...]]:
    """A file's function, on `device` or else where it was, and the providers to plan it with."""
    root, arrays = _parsed(data)
    chosen = providers() if replan else _saved_providers(root["providers"])
    graph = _graph(root, _nodes(root["nodes"], arrays, device))
    names = [name.of_type(str) for _, name in root["state"].pairs()]
    require(len(set(names)) == len(names), "two parts of its state have one name")
    values = [_array(arrays, f"state.{name}", node.layout) for name, node in zip(names, graph.state)]
    feeds = [_feed(numbers, node.layout) for (_, numbers), node in zip(root["feeds"].pairs(), graph.feeds)]
    row_major = [graph.arguments.index(entry.among(graph.arguments)) for entry in root["row_major"].items()]
    blocks, signature = root["random_blocks"].integer(), _signature(root, graph)
    settings = _settings(root, graph)
    _require_devices(graph)
    state = {
        name: execute.from_host(x, node.layout.device).storage for name, x, node in zip(names, values, graph.state)
    }
    return Contents(graph, state, feeds, row_major, blocks, *signature, settings), chosen


def _parsed(data: bytes) -> tuple[Field, dict[str, np.ndarray]]:
    try:
        metadata, arrays = container.read(data)
        return _description(metadata), arrays
    except FileFormatError:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:  # from text that is no JSON
        raise FileFormatError(f"it is damaged ({type(error).__name__}: {error})") from error


def _description(metadata: dict[str, str]) -> Field:
    require(VERSION_KEY in metadata and PLAN_KEY in metadata, "it holds no plan; for tensors, use autodiff.load")
    require(
        metadata[VERSION_KEY] == str(FORMAT),
        f"it is in format {metadata[VERSION_KEY][:20]}, and this version reads {FORMAT}; upgrade autodiff-dispatch",
    )
    return Field(json.loads(metadata[PLAN_KEY]))


def _saved_providers(listed: Field) -> tuple[Provider, ...]:
    """The providers to plan with. Built-in ones are hints, but a user's may change results, so must be registered."""
    wanted = [entry["name"].of_type(str) for entry in listed.items() if not entry["built_in"].of_type(bool)]
    registered = [provider.name for provider in providers()]
    if absent := [name for name in wanted if name not in registered]:
        raise FileFormatError(
            f"it was planned with the provider {absent[0]!r}, which is not registered; the registered ones are "
            f"{registered}. Register it with autodiff.fusion.register, or pass replan=True to do without it"
        )
    return tuple(provider for provider in providers() if provider in BUILT_IN or provider.name in wanted)


def _nodes(listed: Field, arrays: dict[str, np.ndarray], device: Device | None) -> list[Node]:
    nodes: list[Node] = []
    for position, entry in enumerate(listed.items()):
        saved_on = entry["device"].device()
        layout = layout_of(entry["shape"].shape(), entry["dtype"].dtype(), device or saved_on)
        if "source" in entry:
            source = entry["source"].one_of(_SOURCES)
            data = _array(arrays, f"constant.{position}", layout) if source is Source.CONSTANT else None
            nodes.append(Node(layout, source=source, data=data))
        else:
            nodes.append(computed_node(entry, layout, nodes))
    return nodes


def _array(arrays: dict[str, np.ndarray], name: str, layout: Layout) -> np.ndarray:
    require(name in arrays, f"the tensor {name!r} is missing")
    array = arrays[name]
    require((array.shape, array.dtype) == (layout.shape, layout.dtype.numpy), f"the tensor {name!r} is not a {layout}")
    require(
        layout.dtype is not dtypes.bool or not (array.reshape(-1).view(np.uint8) > 1).any(), f"{name!r} is not bool"
    )
    return array


def _graph(root: Field, nodes: list[Node]) -> Graph:
    def inputs(source: Source, listed: list[Field]) -> list[Node]:
        found, present = [entry.among(nodes) for entry in listed], {node for node in nodes if node.source is source}
        require(len(found) == len(present) and set(found) == present, f"it does not list each {source} node once")
        return found

    graph = Graph(
        nodes,
        arguments=inputs(Source.ARGUMENT, root["arguments"].items()),
        state=inputs(Source.STATE, [entry for entry, _ in root["state"].pairs()]),
        feeds=inputs(Source.FEED, [entry for entry, _ in root["feeds"].pairs()]),
        results=[entry.among(nodes) for entry in root["results"].items()],
    )
    for target, value in root["updates"].pairs():
        old, new = target.among(nodes), value.among(nodes)
        if old.source not in (Source.ARGUMENT, Source.STATE) or old in graph.updates:
            raise target.wrong("an argument or state that is updated once")
        if len({(x.size, x.dtype, x.device) for x in (old.layout, new.layout)}) > 1:
            raise value.wrong(f"a node that can replace a {old.layout}")
        graph.updates[old] = new
    return graph


def _feed(listed: Field, layout: Layout) -> list[Any]:
    if layout.dtype.is_floating_point:
        return [x.real() for x in listed.items(layout.size)]
    return [x.value if x.value in (SEED, COUNTER) else x.integer(*INT64) for x in listed.items(layout.size)]


def _settings(root: Field, graph: Graph) -> SavedSettings:
    if "settings" not in root:  # as in the first files of this format
        return SavedSettings({}, {})
    values = {name.of_type(str): value.real() for name, value in root["settings"].pairs()}

    def formula(entry: Field, depth: int = 0) -> Expression:
        if type(entry.value) is str:
            entry.one_of(values)
            return entry.value
        if type(entry.value) is not list or depth == _DEEPEST_FORMULA:
            return entry.real()
        sign, left, right = entry.items(3)
        sign.one_of(OPERATORS)
        return [sign.value, formula(left, depth + 1), formula(right, depth + 1)]

    formulas = {}
    for feed, position, entry in (entry.items(3) for entry in root["formulas"].items()):
        layout = feed.among(graph.feeds).layout
        require(layout.dtype in (dtypes.float32, dtypes.float64), f"{entry.path} is for a feed of {layout.dtype.name}")
        formulas[feed.value, position.integer(0, layout.size - 1)] = formula(entry)
    return SavedSettings(values, formulas)


def _signature(root: Field, graph: Graph) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """The arguments, the keyword arguments and the result."""
    owners = [*graph.arguments, *graph.results, *graph.state]

    def view(entry: Field) -> Slot:
        return Slot(entry["of"].value, *entry.view(entry["of"].among(owners).layout))

    def argument(entry: Field) -> Slot:
        return Slot(entry["of"].value, entry["of"].among(graph.arguments).layout)

    args = tuple(entry.tree(argument) for entry in root["args"].items())
    kwargs = {name.of_type(str): entry.tree(argument) for name, entry in root["kwargs"]["dict"].pairs()}
    supplied = {x.position for x in structure.leaves((args, kwargs)) if isinstance(x, Slot)}
    require(len(supplied) == len(graph.arguments), "its signature does not supply each of its graph's arguments")
    return args, kwargs, root["result"].tree(view)


def _require_devices(graph: Graph) -> None:
    """Refuse what eager mode would on these devices."""
    for node in graph.nodes:
        backend = backend_for(node.layout.device)
        used = [node.layout.dtype, *(node.call.dtypes if node.call else ())]
        lacking = [dtype.name for dtype in used if dtype in backend.missing_dtypes]
        lacking += [node.name] * (node.name in backend.missing_primitives)
        if lacking:
            raise UnsupportedError(f"{backend.device} has no {lacking[0]}, which this plan uses; load it on the CPU")
