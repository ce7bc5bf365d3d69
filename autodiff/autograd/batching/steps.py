"""Captures the step of a `scan`, and later the steps of its backward passes, into one pool of nodes.

The step is traced once, on stand-ins for the carry and for one slice of each sequence. Its backward step is traced into
the same pool, so it can use the forward step's values, and `step_graph` cuts out the nodes that one loop needs. Tensors
that the step closes over become extra arguments, which is closure conversion.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from autodiff.functions.creation import arange, tensor
from autodiff.tape import graph
from autodiff.tape.modes import mode
from autodiff.tape.record import context_of
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.errors import UnsupportedError
from dispatch.graph.capture import Capture, Draws
from dispatch.graph.nodes import Graph, Node
from dispatch.layout import Layout, layout_of
from dispatch.tensor import DispatchTensor, Enabled, new_tensor, shown_by

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


class Port(NamedTuple):
    """An input or an output of a step, in its graph of primitives and, if it is tracked, in its gradient graph."""

    node: Node
    gradient: Any = None


def blocks_per_draw() -> int:
    return 1 if execute.active.capture is None else execute.active.capture.blocks_per_draw


class StepCapture(Capture):
    """Each tensor that the step closes over becomes one more argument, which is the same at every step."""

    is_transform = True

    def __init__(self) -> None:
        super().__init__()
        self.first_order = graph.next_order()  # gradient nodes that are older lie outside
        self.blocks_per_draw = blocks_per_draw()
        self.enclosing: Capture | None = None
        self.closed_over: dict[Any, Tensor] = {}  # stand-ins, by the outer tensor's storage, layout and offset

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self.enclosing = execute.active.capture
        with execute.capturing(self):
            yield

    def outside(self) -> contextlib.AbstractContextManager[None]:
        return execute.capturing(None if self.enclosing is None or self.enclosing.is_over else self.enclosing)

    def inputs(self, layouts: Sequence[Layout], tracked: Sequence[bool]) -> tuple[list[Tensor], list[Port]]:
        stand_ins = [self.argument(layout.dense) for layout in layouts]
        for x, is_tracked in zip(stand_ins, tracked):
            if is_tracked and mode.enabled and x.dtype.is_floating_point:
                x.context = Enabled(graph.EntryNode(self, x))
        return stand_ins, [Port(self.arguments[x.storage], x.context.node) for x in stand_ins]

    def outputs(self, tensors: Sequence[Tensor]) -> list[Port]:
        return [Port(self.contents(execute.copy(x).storage), context_of(x).node) for x in tensors]

    def checks(self) -> list[Node]:
        return [node for node in self.nodes if node.call and node.call.primitive.raises]

    def step_graph(self, inputs: list[Port], outputs: list[Port], checks: Sequence[Node]) -> tuple[Graph, list[Tensor]]:
        """The subgraph that the ports and checks need, and the closed-over tensors that are its last arguments."""
        needed = {*checks, *(port.node for port in inputs + outputs)}
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(operand for _, operand, _ in node.uses())
        constants = {self.arguments[x.storage]: shown for shown, x in self.closed_over.items()}
        constants = {node: shown for node, shown in constants.items() if node in needed}
        nodes, arguments = [node for node in self.nodes if node in needed], [port.node for port in inputs]
        whole = Graph(nodes, [*arguments, *constants], results=[port.node for port in outputs])
        return whole, [new_tensor(*shown) for shown in constants.values()]

    # What a capture is told

    def _own(self, x: Any) -> Any:
        if not isinstance(x, DispatchTensor) or x.storage in self.values:
            return x
        if shown_by(x) not in self.closed_over:
            self.closed_over[shown_by(x)] = self.argument(x.layout.dense)
        return self.closed_over[shown_by(x)]

    def record(self, call: P.Call, operands: Sequence[Any]) -> Any:
        own = [*map(self._own, operands)]
        return super().record(
            replace(call, operands=tuple(getattr(x, "layout", type(x)) for x in own), launch=None), own
        )

    def write(self, target: DispatchTensor, source: DispatchTensor) -> None:
        if target.storage not in self.values:
            self.refuse(f"it writes to a {target.layout} from outside; carry that, and return its new value")
        super().write(target, self._own(source))

    def rebinds(self, tensor: DispatchTensor, values: DispatchTensor) -> bool:
        if tensor.storage not in self.values:
            self.refuse(f"it sets the .data of a {tensor.layout} from outside; carry that, and return its new value")
        return False

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedError(f"{self.user_line()}: scan cannot capture this step, since {reason}")

    def feed(self, read: Callable[[], Any], layout: Layout) -> Any:
        with self.outside():
            value = execute.runtime_value(read, layout.dtype, layout.device)
            return value if isinstance(value, DispatchTensor) else tensor(value, layout.dtype, layout.device)

    def assume(self, read: Callable[[], Any]) -> Any:
        with self.outside():
            return execute.assume(read)

    def draw(self, advance: Callable[[int], Any], blocks: int, dtype: DType, device: Device) -> tuple[Any, Any]:
        """The seed and the counter are two more sequences, so a backward pass finds the same draws."""
        draws = self.draws.setdefault(advance, Draws(advance))
        if device not in draws.fed:
            draws.fed[device] = self.argument(layout_of((), dtype, device)), self.argument(layout_of((), dtype, device))
        seed, first = draws.fed[device]
        counter = execute.run(P.add, (first, draws.blocks * self.blocks_per_draw))
        draws.blocks += blocks
        return seed, counter

    def keys(self, length: int, reverse: bool) -> tuple[list[Port], list[Tensor]]:
        """Take all the steps' draws from their generators, in the order that a Python loop would."""
        ports, sequences, outer = [], [], execute.active.capture
        for draws in self.draws.values():
            blocks, home = draws.blocks * length, next(iter(draws.fed))
            key = draws.advance(blocks) if outer is None else outer.draw(draws.advance, blocks, dtypes.int64, home)
            turns = arange(length, device=home).flip(0) if reverse else arange(length, device=home)
            for device, stand_ins in draws.fed.items():
                ports += [Port(self.arguments[x.storage]) for x in stand_ins]
                steps = (0, draws.blocks * self.blocks_per_draw)
                sequences += [(turns * step + start).to(device) for start, step in zip(key, steps)]
        return ports, sequences
