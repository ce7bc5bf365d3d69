"""A loop over a captured step, whose plan is the same at any length.

The step's arguments are the carries, one slice of each sequence, and constants. Its results are the next carries and
one slice of each output.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dispatch import dtypes, execute, settings
from dispatch import primitives as P
from dispatch.backend import Backend
from dispatch.fusion.providers import providers
from dispatch.graph.capture import Capture
from dispatch.graph.nodes import Graph, Node, Source, Use
from dispatch.graph.simplify import rewritten, simplify
from dispatch.layout import Layout, layout_of
from dispatch.plan.binding import built
from dispatch.plan.replay import Replay
from dispatch.primitives.base import Result
from dispatch.primitives.routines import Routine
from dispatch.tensor import CapturedStorage, DispatchTensor, Storage, new_tensor, wrap

# A call from the host costs as much as many small kernels, so a small step is unrolled several times in a plan.
_MOST_STEPS_A_CALL, _NODES_A_CALL = 10, 300


@dataclass(frozen=True)
class Loop:
    graph: Graph = field(compare=False)
    layouts: tuple[Layout, ...]  # of one step's results, whose nodes may have other shapes once copies are gone
    carries: int
    sequences: int
    length: int
    reverse: bool
    identity: Any  # of the graph

    @classmethod
    def of(cls, graph: Graph, carries: int, sequences: int, length: int, reverse: bool) -> Loop:
        layouts, graph = tuple(node.layout for node in graph.results), simplify(graph)
        primitives = tuple(node.call.primitive for node in graph.nodes if node.call)
        return cls(graph, layouts, carries, sequences, length, reverse, (repr(graph.fingerprint()), primitives))

    def parts(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The carries, the sequences and the constants."""
        end = self.carries + self.sequences
        return list(operands[: self.carries]), list(operands[self.carries : end]), list(operands[end:])

    def results(self) -> list[Layout]:
        return [*self.layouts[: self.carries], *(_stacked(x, self.length) for x in self.layouts[self.carries :])]

    def step(self, operands: Sequence[Any]) -> list[Any]:
        """Run one step by dispatching the graph's primitives again, in the thread's current mode or capture."""
        values: dict[Node, Any] = dict(zip(self.graph.arguments, map(execute.copy, operands)))
        for node in self.graph.nodes:
            if node.source is Source.CONSTANT:
                values[node] = execute.from_host(node.data, node.layout.device)
            elif node.call is not None:
                values[node] = _repeated(node, values)
        return [execute.view(P.reshape, values[node], (x.shape,)) for node, x in zip(self.graph.results, self.layouts)]


def _repeated(node: Node, values: dict[Node, Any]) -> Any:
    call: Any = node.call
    if isinstance(call.primitive, _Result):
        return values[node.inputs[0].node][call.attrs[1]]
    operands = [
        new_tensor(values[x.node].storage, layout, values[x.node].offset + x.offset) if isinstance(x, Use) else x
        for x, layout in zip(node.inputs, call.operands)
    ]
    if isinstance(call.primitive, _Run):
        return run(call.primitive.loop, operands)
    if call.primitive is P.transfer:
        return execute.move(operands[0], node.layout.device)
    if call.primitive is not P.splice:
        return execute.run(call.primitive, operands, call.attrs)
    (strides, offset), whole, part = call.attrs, execute.copy(operands[0]), operands[1]
    execute.write(new_tensor(whole.storage, layout_of(part.shape, part.dtype, part.device, strides), offset), part)
    return whole


def _stacked(layout: Layout, length: int) -> Layout:
    return layout_of((length, *layout.shape), layout.dtype, layout.device)


def _slices(x: DispatchTensor, start: int, count: int) -> Any:
    return execute.view(P.slice, x, (0, start, count, 1))


def captured(function: Callable[[list[Any]], list[Any]], layouts: Sequence[Layout]) -> Graph:
    """The graph of a function that reads only its arguments."""
    capture = Capture()
    with execute.capturing(capture):
        results = [capture.contents(execute.copy(x).storage) for x in function([*map(capture.argument, layouts)])]
    return capture.graph(results)


def run(loop: Loop, operands: Sequence[Any]) -> list[Any]:
    """The last carries, and the stacked outputs."""
    capture: Any = execute.active.capture
    if not (loop.length and loop.layouts) or (capture is not None and capture.decomposes and not capture.is_mapping):
        return _unrolled(loop, operands)
    if capture is None:
        with execute.laziness(False):
            return _in_calls(loop, operands)
    if capture.is_mapping:
        return capture.run_loop(loop, operands)
    routine, number = _routine(loop), len(capture.nodes)
    token = capture.record(routine.check(tuple(x.layout for x in operands), (number,)), operands)  # on any devices
    return [execute.run(routine.result, (token,), (number, n)) for n in range(len(loop.graph.results))]


def _unrolled(loop: Loop, operands: Sequence[Any]) -> list[Any]:
    (carries, sequences, constants), steps = loop.parts(operands), []
    for n in reversed(range(loop.length)) if loop.reverse else range(loop.length):
        slices = [execute.view(P.reshape, _slices(x, n, 1), (x.shape[1:],)) for x in sequences]
        results = loop.step([*carries, *slices, *constants])
        carries = results[: loop.carries]
        steps.append([execute.view(P.reshape, y, ((1, *y.shape),)) for y in results[loop.carries :]])
    if not steps:
        nothing = [(x.shape, x.dtype, x.device) for x in loop.results()[loop.carries :]]
        return [*map(execute.copy, carries), *(execute.run(P.full, (0,), attrs) for attrs in nothing)]
    outputs = [execute.run(P.concat, parts, (0,)) for parts in zip(*(steps[::-1] if loop.reverse else steps))]
    return [*map(execute.copy, carries), *outputs]


def without_loops(graph: Graph) -> Graph:
    """With each loop unrolled, since a file holds only primitives."""
    results: dict[Node, list[Node]] = {}

    def unroll(node: Node, nodes: list[Node]) -> Node:
        call: Any = node.call
        if call and isinstance(call.primitive, _Result):
            return results[node.inputs[0].node][call.attrs[1]]
        if not (call and isinstance(call.primitive, _Run)):
            nodes.append(node)
            return node
        capture, storages = Capture(decomposes=True), [CapturedStorage(use.node.layout) for use in node.inputs]
        capture.values.update({storage: use.node for storage, use in zip(storages, node.inputs)})
        operands = [*map(new_tensor, storages, call.operands, (use.offset for use in node.inputs))]
        with execute.capturing(capture):
            results[node] = [capture.contents(x.storage) for x in _unrolled(call.primitive.loop, operands)]
        nodes += capture.nodes
        return node

    return rewritten(graph, unroll)


def _in_calls(loop: Loop, operands: Sequence[Any]) -> list[Any]:
    most = min(max(_NODES_A_CALL // len(loop.graph.nodes), 1), _MOST_STEPS_A_CALL)
    count = next(n for n in range(most, 0, -1) if loop.length % n == 0)
    replay = _replay(part := replace(loop, length=count), providers(), settings.threads, settings.allows_tf32())
    carries, sequences, constants = loop.parts(operands)
    carries, constants = ([execute.copy(x).storage.buffer for x in group] for group in (carries, constants))
    outputs = [execute.run(P.full, (0,), (x.shape, x.dtype, x.device)) for x in loop.results()[loop.carries :]]
    starts, layouts = range(0, loop.length, count), part.results()
    for start in reversed(starts) if loop.reverse else starts:
        slices = [execute.copy(_slices(x, start, count)).storage.buffer for x in sequences]
        with replay.lock:
            results = replay([*carries, *slices, *constants])
        carries = results[: loop.carries]
        for whole, buffer, layout in zip(outputs, results[loop.carries :], layouts[loop.carries :]):
            execute.overwrite(layout, (whole.storage.buffer, start * layout.size // count), layout, (buffer, 0))
    return [*map(wrap, carries, layouts), *outputs]


@functools.lru_cache(maxsize=64)
def _replay(loop: Loop, *settings: Any) -> Replay:
    carries, sequences, constants = loop.parts([node.layout for node in loop.graph.arguments])
    layouts = [*carries, *(_stacked(x, loop.length) for x in sequences), *constants]
    return built(captured(functools.partial(_unrolled, loop), layouts), ())


class _Run(Routine):
    """A loop as a step of a plan. A primitive has one result, so this gives a token, and `_Result` gets the outputs.

    The `number` tells apart the runs of one loop in one graph.
    """

    def __init__(self, loop: Loop) -> None:
        token = Result((1,), dtypes.int32, device=loop.layouts[0].device)
        super().__init__("scan", "operands", "number", lambda *_: token)
        self.loop, self.kept, self.result = loop, threading.local(), _Result(self, loop.results())
        self.raises = any(node.call.primitive.raises for node in loop.graph.nodes if node.call)

    def prepare(self, backend: Backend, call: P.Call) -> Callable[[Sequence[Any]], Any]:
        layouts = [call.layout(n) for n in range(len(call.operands))]

        def launch(places: Sequence[Any]) -> Any:
            operands = [new_tensor(Storage(buffer, x.span), x, offset) for (buffer, offset), x in zip(places, layouts)]
            with execute.capturing(None), execute.laziness(False):
                vars(self.kept)[str(call.attrs[0])] = _in_calls(self.loop, operands)
            return backend.allocate(call.result)

        return launch


class _Result(Routine):
    def __init__(self, source: _Run, layouts: list[Layout]) -> None:
        def rule(token: Layout, number: int, n: int) -> Result:
            return Result(layouts[n].shape, layouts[n].dtype, device=layouts[n].device)

        super().__init__("scan_result", "token", "number position", rule)
        self.source = source

    def prepare(self, backend: Backend, call: P.Call) -> Callable[[Sequence[Any]], Any]:
        return lambda places: vars(self.source.kept)[str(call.attrs[0])][call.attrs[1]].storage.buffer


_routine = functools.lru_cache(maxsize=64)(_Run)
