"""Tracing: records primitives in a graph in place of running them, and changes no real tensor.

The graph is functional, in SSA form. A node is the contents of one storage at one time, and a tensor is a view of the
node that its storage now holds. So views need no nodes, and a write only gives the storage a new node: a copy of the
source if the write covers the whole storage, and otherwise a `splice` into the old node.

A graph has three kinds of input. *Arguments* are given at each call. *State* is the real tensors that the function
used, such as parameters. *Feeds* are Python numbers that are read afresh at each call, such as a learning rate. An
input whose storage ends with another node than it began with becomes an update.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dispatch import execute
from dispatch import primitives as P
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.errors import CaptureError
from dispatch.graph.nodes import Graph, Node, Source, Use, computed
from dispatch.graph.varying import Varying
from dispatch.layout import Layout, layout_of
from dispatch.tensor import CapturedStorage, DispatchTensor, Storage, new_tensor, shown_by
from dispatch.wording import user_line


@dataclass
class Draws:
    """All that one call takes from one random generator."""

    advance: Callable[[int], tuple[int, int]]
    blocks: int = 0
    key: tuple[int, int] = (0, 0)  # the seed and first counter of the call under way
    fed: dict[Device, tuple[Any, Any]] = field(default_factory=dict)


@dataclass
class Feed:
    """Numbers of one dtype that travel to one device together."""

    storage: Storage
    reads: list[Callable[[], Any]]


class Capture:
    """Tracks the node that each storage holds now. A write to a storage gives it a new node."""

    user_line = staticmethod(user_line)
    keeps_formulas = False  # whether a formula is one node, and not one for each of its steps

    blocks_per_draw = 1  # under `vmap`, each example may take its own part of a generator's stream
    is_transform = False  # whether this is a capture by `vmap` or `scan`, whose tensors must not outlive it
    is_mapping = False  # whether this is a capture by `vmap`, which runs each primitive at once
    has_symbolic_sizes = False  # whether this is a capture for export, whose graph may run at other sizes
    is_real = False  # whether the graph is going to run, in place of the call

    class Key(functools.partial[int]):
        """Reads a part of the random key of the call under way."""

    def __init__(self, decomposes: bool = False) -> None:
        self.is_over = False
        self.decomposes = decomposes  # whether a composite must give its primitives, and no template
        self.has_templates = False  # whether any composite has recorded a template
        self.on_assumed: Callable[[Any], Any] = lambda answer: None  # sees each assumed value, which may be stateful
        self.nodes: list[Node] = []
        self.phase = 0
        self.values: weakref.WeakKeyDictionary[Storage, Node] = weakref.WeakKeyDictionary()
        self.arguments: dict[Storage, Node] = {}
        self.state: dict[Storage, Node] = {}
        self.feeds: dict[tuple[DType, Device], Feed] = {}
        self.draws: dict[Any, Draws] = {}
        self.assumptions: dict[Callable[[], Any], Any] = {}
        self.writes_before: dict[Storage, tuple[int, int]] = {}
        self._rebound: dict[int, tuple[DispatchTensor, DispatchTensor]] = {}  # by id: a tensor, and its original view
        self.row_major_arguments: set[int] = set()  # positions of arguments whose strides affect reads or writes
        self._reshaped: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()

    def refuse(self, reason: str) -> None:
        """Report that the call does something that no single graph can hold."""
        raise CaptureError(f"{user_line()}: this call has no single graph, since {reason}")

    def fence(self) -> None:
        """Start a new phase. A plan runs the phases in order, and shares no common subexpression between them."""
        self.phase += 1

    def new_storage(self, layout: Layout) -> Storage:
        return CapturedStorage(layout)

    def _tensor(self, node: Node) -> Any:
        node.phase = self.phase
        self.nodes.append(node)
        storage = self.new_storage(node.layout)
        self.values[storage] = node
        return new_tensor(storage, node.layout)

    def contents(self, storage: Storage) -> Node:
        """The node that a storage holds. A real storage becomes state when it is first seen."""
        if (node := self.values.get(storage)) is None:
            _ = storage.buffer  # raises if it belongs to another capture
            node = self.values[storage] = self.state[storage] = Node(storage.layout, source=Source.STATE)
            self.writes_before[storage] = storage.writes, storage.data_writes
            self.nodes.append(node)
        return node

    def use(self, tensor: DispatchTensor) -> Use:
        return Use(self.contents(tensor.storage.actual), tensor.offset)

    def argument(self, layout: Layout) -> Any:
        """A stand-in for a row-major tensor that each call supplies."""
        tensor = self._tensor(Node(layout, source=Source.ARGUMENT))
        self.arguments[tensor.storage] = self.nodes[-1]
        return tensor

    def constant(self, array: np.ndarray, layout: Layout) -> Any:
        return self._tensor(Node(layout, source=Source.CONSTANT, data=array.copy(), line=self.user_line()))

    def record(self, call: P.Call, operands: Sequence[Any]) -> Any:
        return self._tensor(
            computed(call, [self.use(x) if isinstance(x, DispatchTensor) else x for x in operands], self.user_line())
        )

    def call_composite(self, composite: Any, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A graph holds a composite's primitives. An exporter may have an operator for the whole."""
        return body(*args, **kwargs)

    def viewed(self, view: P.View, tensor: DispatchTensor, attrs: tuple[Any, ...], result: DispatchTensor) -> None:
        """A graph needs only a view's strides. An exporter may need to know how it was made."""

    def slicing(self, bounds: slice) -> bool:
        """`x[...]` is about to take a slice. Returns whether to make a view even of a full slice, for an exporter."""
        return False

    def record_varying(self, primitive: P.Primitive, operands: Sequence[Any]) -> Any:
        """Record an elementwise primitive, with each varying float fed at the precision that a constant would have."""
        call = primitive.check(tuple(x.layout if isinstance(x, DispatchTensor) else x.__class__ for x in operands), ())
        fed = [
            self.feed(x.read, layout_of((), dtype, call.result.device)) if type(x) is Varying else x
            for x, dtype in zip(operands, call.dtypes)
        ]
        return self.record(replace(call, operands=tuple(getattr(x, "layout", type(x)) for x in fed)), fed)

    def move(self, tensor: DispatchTensor, result: Layout) -> Any:
        dense = execute.copy(tensor)
        return (
            dense
            if result.device is tensor.device
            else self.record(P.transfer.check((dense.layout,), (result.device,)), [dense])
        )

    def write(self, target: DispatchTensor, source: DispatchTensor) -> None:
        storage, (old, offset) = target.storage.actual, self.use(target)
        if storage in self._reshaped:
            self.row_major_arguments.add(self._reshaped[storage])
        if target.layout.contiguous and target.layout.size == old.layout.size:
            self.values[storage] = self.contents(execute.copy(source).storage)
        elif target.layout.size:
            call = P.splice.check((old.layout, source.layout), (target.layout.strides, offset))
            self.values[storage] = self.contents(
                self._tensor(computed(call, [Use(old), self.use(source)], self.user_line())).storage
            )

    def reshaped(self, source: DispatchTensor, result: DispatchTensor) -> None:
        """Note a result that is a view or a copy by its source's strides, which for a real argument may differ."""
        if source.storage in self.arguments:
            self._reshaped[source.storage] = list(self.arguments).index(source.storage)
            self._reshaped[result.storage] = self._reshaped[source.storage]

    def is_outside(self, tensor: DispatchTensor) -> bool:
        """Whether a tensor exists outside the capture."""
        return not isinstance(tensor.storage, CapturedStorage) or id(tensor) in self._rebound

    def rebinds(self, tensor: DispatchTensor, values: DispatchTensor) -> bool:
        """In a dry run, do `tensor.data = values` if `tensor` exists outside the capture, and say whether it does.

        A saved plan cannot give a real tensor another storage. So `tensor` shares the storage of `values` only until
        `settle`, which writes the final contents to the original storage.
        """
        if self.is_real or not self.is_outside(tensor):
            return False
        if (values.shape, values.dtype, values.device) != (tensor.shape, tensor.dtype, tensor.device):
            raise CaptureError(
                f"{user_line()}: a compiled function cannot change the shape, dtype or device of a {tensor.layout} "
                "that exists outside it; move or convert it before the call"
            )
        if id(tensor) not in self._rebound:
            self._rebound[id(tensor)] = tensor, new_tensor(*shown_by(tensor))
            self.use(tensor)
        self.use(values)
        tensor.storage, tensor.layout, tensor.offset = values.storage, values.layout, values.offset
        return True

    def feed(self, read: Callable[[], Any], layout: Layout) -> Any:
        """A 0-d tensor that holds `read()` as of each call."""
        kind = (layout.dtype, layout.device)
        if kind not in self.feeds:
            self.feeds[kind] = Feed(self._tensor(Node(layout, source=Source.FEED)).storage, [])
        feed = self.feeds[kind]
        feed.reads.append(read)
        self.values[feed.storage].layout = layout_of((len(feed.reads),), *kind)
        return new_tensor(feed.storage, layout, len(feed.reads) - 1)

    def draw(
        self, advance: Callable[[int], tuple[int, int]], blocks: int, dtype: DType, device: Device
    ) -> tuple[Any, Any]:
        """The seed and counter for `blocks` of a generator's stream. A call advances the stream once, for all draws."""
        draws = self.draws.setdefault(advance, Draws(advance))
        if device not in draws.fed:
            layout, reads = layout_of((), dtype, device), [self.Key(lambda n: draws.key[n], n) for n in range(2)]
            draws.fed[device] = self.feed(reads[0], layout), self.feed(reads[1], layout)
        seed, first = draws.fed[device]
        counter = execute.run(P.add, (first, draws.blocks))
        draws.blocks += blocks
        return seed, counter

    def assume(self, read: Callable[[], Any]) -> Any:
        """Return `read()`, and note that the graph is right only while that stays the same."""
        answer = read()
        self.assumptions.setdefault(read, answer)
        self.on_assumed(answer)
        return answer

    def constants(self) -> dict[Node, None]:
        """In order, the nodes that depend on no input."""
        found: dict[Node, None] = {}
        for node in self.nodes:
            if node.source in (None, Source.CONSTANT) and all(x in found for _, x, _ in node.uses()):
                found[node] = None
        return found

    def settle(self) -> None:
        """Restore the original storage of each real tensor whose `.data` was set, and write its final values there."""
        with execute.capturing(self):
            while self._rebound:
                tensor, real = self._rebound.popitem()[1]
                if shown_by(tensor) != shown_by(real):
                    execute.write(real, tensor)
                tensor.storage, tensor.layout, tensor.offset = real.storage, real.layout, real.offset

    def restore(self) -> None:
        """Undo what recording did to real tensors. Call it once nothing more is to be recorded."""
        self.settle()
        for storage, writes in self.writes_before.items():
            storage.writes, storage.data_writes = writes

    def graph(self, results: Sequence[Node], kept: Sequence[Node] = ()) -> Graph:
        """The function that has been recorded, with these nodes as its outputs."""
        inputs = {**self.arguments, **self.state}
        return Graph(
            list(self.nodes),
            arguments=list(self.arguments.values()),
            state=list(self.state.values()),
            feeds=[self.values[feed.storage] for feed in self.feeds.values()],
            results=list(results),
            kept=list(kept),
            updates={
                node: self.values[storage] for storage, node in inputs.items() if self.values[storage] is not node
            },
        )
