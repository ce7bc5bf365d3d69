"""One call of `vmap`: a capture that runs each primitive at once, for all examples, at the enclosing level.

It lies below the gradient graph. So composites, `Function`s and gradient rules see one example, and need no rules here.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.autograd.batching import rules
from autodiff.autograd.batching.storages import MappedStorage
from autodiff.tape.graph import next_order
from dispatch import execute
from dispatch import primitives as P
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.errors import UnsupportedError
from dispatch.execute import active
from dispatch.graph.capture import Capture
from dispatch.layout import Layout, layout_of
from dispatch.plan import loops
from dispatch.tensor import DispatchTensor, new_tensor
from dispatch.wording import user_line

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def levels() -> list[Level]:
    """The calls of `vmap` that are under way, from the outermost."""
    found: list[Level] = []
    capture = active.capture
    while isinstance(capture, Level):
        found.insert(0, capture)
        capture = capture.outer
    return found


@contextlib.contextmanager
def only(kept: Sequence[Level]) -> Iterator[None]:
    """Step outside every call of `vmap` but these."""
    inside = [level for level in levels() if level in kept]
    with execute.capturing(execute.graph_capture()), contextlib.ExitStack() as blocks:
        for level in inside:
            blocks.enter_context(level.entered())
        yield


class Level(Capture):
    is_mapping = is_transform = True

    def __init__(self, size: int, randomness: str) -> None:
        super().__init__(decomposes=True)
        self.size, self.randomness = size, randomness
        self.first_order = next_order()  # gradient nodes that are older lie outside
        self.depth = 0  # how many times it is entered: for the call, or for a backward pass through it
        self.enclosing: Capture | None = None
        self.puts_off = False
        self.put_off: weakref.WeakSet[MappedStorage] = weakref.WeakSet()

    @contextlib.contextmanager
    def entered(self, puts_off: bool = False) -> Iterator[None]:
        """`puts_off` defers matmuls and scatter-adds, as a backward pass may want only their sums over the examples."""
        before = self.enclosing, self.puts_off
        self.enclosing, self.puts_off, self.depth = active.capture, puts_off, self.depth + 1
        try:
            with execute.capturing(self):
                yield
        finally:
            (self.enclosing, self.puts_off), self.depth = before, self.depth - 1

    @property
    def outer(self) -> Capture | None:
        """A compiled call's capture may end at any time, and leave the rest to lazy mode."""
        return None if self.enclosing is None or self.enclosing.is_over else self.enclosing

    def outside(self) -> contextlib.AbstractContextManager[None]:
        return execute.capturing(self.outer)

    def is_innermost(self) -> bool:
        return active.capture is self

    # Tensors on either side

    def mapped(self, batch: DispatchTensor) -> Tensor:
        """One example of a tensor that has the examples first. They share memory."""
        whole = batch.layout
        layout = layout_of(whole.shape[1:], whole.dtype, whole.device, whole.strides[1:])
        storage = MappedStorage(self, layout.span)
        storage.outer, storage.start, storage.stride = batch.storage, batch.offset - layout.before, whole.strides[0]
        return new_tensor(storage, layout, layout.before)

    def is_batched(self, x: Any) -> bool:
        storage = x.storage if isinstance(x, DispatchTensor) else None
        return type(storage) is MappedStorage and storage.level is self and storage.stride is not None

    def unmapped(self, x: Any) -> Any:
        """`x` as the enclosing level sees it, which is with the examples first if it `is_batched`."""
        storage = x.storage if isinstance(x, DispatchTensor) else None
        if type(storage) is not MappedStorage:
            return x if storage is None else new_tensor(storage, x.layout, x.offset)
        if storage.level is self:
            return storage.showing(x.layout, x.offset)
        if storage.stride is None and not storage.level.depth:  # such as a mask that an earlier call kept
            return self.unmapped(storage.showing(x.layout, x.offset))
        return new_tensor(storage, x.layout, x.offset)

    def stacked(self, x: Tensor) -> Tensor:
        """All examples of `x`. Call it at the enclosing level."""
        return self.unmapped(x) if self.is_batched(x) else self.unmapped(x).expand(self.size, *x.shape)

    def summed(self, x: Tensor) -> Tensor:
        """The sum of `x` over the examples. Call it at the enclosing level."""
        storage = x.storage
        if type(storage) is MappedStorage and storage.level is self and storage.total is not None:
            total = storage.total().contiguous()
            return new_tensor(total.storage, x.layout, total.offset + x.offset)
        return self.stacked(x).sum(0)

    def _result(self, values: Tensor, layout: Layout, is_batched: bool) -> Any:
        return new_tensor(MappedStorage(self, layout).hold(values, is_batched), layout)

    # What a capture is told

    def record(self, call: P.Call, operands: Sequence[Any]) -> Any:
        with self.outside():
            flags, values = list(map(self.is_batched, operands)), list(map(self.unmapped, operands))
            if call.primitive is P.random_bits and self.randomness == "different":
                blocks, device = call.attrs
                return self._result(execute.run(P.random_bits, values, (self.size * blocks, device)), call.result, True)
            if not any(flags):
                return self._result(execute.run(call.primitive, values, call.attrs), call.result, False)
            batch = rules.Batch(self.size, call, values, flags)
            if self.puts_off and call.primitive in rules.TOTALS and call.result.size:
                return self._put_off(batch)
            return self._result(rules.batched(batch), call.result, True)

    def _put_off(self, batch: rules.Batch) -> Any:
        storage = MappedStorage(self, batch.call.result)
        storage.compute, storage.total = lambda: rules.batched(batch), lambda: rules.TOTALS[batch.call.primitive](batch)
        self.put_off.add(storage)
        return new_tensor(storage, batch.call.result)

    def record_varying(self, primitive: P.Primitive, operands: Sequence[Any]) -> Any:
        """A number that varies between compiled calls passes for a float, and the enclosing capture feeds it."""
        kinds = tuple(x.layout if isinstance(x, DispatchTensor) else x.__class__ for x in operands)
        return self.record(primitive.check(kinds, ()), operands)

    def write(self, target: DispatchTensor, source: DispatchTensor) -> None:
        with self.outside():
            for storage in list(self.put_off):  # a deferred value may read what is about to change
                storage.computed()
            if self.is_batched(source) and not self.is_batched(target):
                self._give_each_example_its_own(target)
            execute.write(self.unmapped(target), self.unmapped(source))

    def _give_each_example_its_own(self, tensor: DispatchTensor) -> None:
        storage = tensor.storage
        if type(storage) is not MappedStorage or storage.level is not self:
            raise UnsupportedError(
                f"{user_line()}: under vmap, each example would write its own values to one {tensor.layout} that they "
                "share. Pass one for each example as an argument. For batch norm, that is its stacked buffers; "
                "or use eval() or track_running_stats=False"
            )
        counts = storage.writes, storage.data_writes
        storage.hold(execute.copy(self.stacked(new_tensor(storage, storage.layout))), is_batched=True)
        storage.writes, storage.data_writes = counts

    def move(self, tensor: DispatchTensor, result: Layout) -> Any:
        with self.outside():
            return self._result(execute.move(self.unmapped(tensor), result.device), result, self.is_batched(tensor))

    def constant(self, array: np.ndarray, layout: Layout) -> Any:
        with self.outside():
            return self._result(execute.from_host(array, layout.device), layout, False)

    def draw(self, advance: Callable[[int], Any], blocks: int, dtype: DType, device: Device) -> tuple[Any, Any]:
        if self.randomness == "error":
            raise UnsupportedError(
                f"{user_line()}: a random draw under vmap needs randomness='different', for each example to get its "
                "own, or 'same'. For dropout, eval() turns it off"
            )
        blocks *= self.size if self.randomness == "different" else 1
        with self.outside():
            return advance(blocks) if self.outer is None else self.outer.draw(advance, blocks, dtype, device)

    @property
    def blocks_per_draw(self) -> int:  # type: ignore[override]
        return (self.size if self.randomness == "different" else 1) * (self.outer.blocks_per_draw if self.outer else 1)

    def run_loop(self, loop: loops.Loop, operands: Sequence[Any]) -> list[Any]:
        """One loop, whose step is mapped. Any carry may come to differ between examples, so all are batched."""
        flags = [n < loop.carries or self.is_batched(x) for n, x in enumerate(operands)]

        def step(batches: list[Any]) -> list[Any]:
            level = Level(self.size, self.randomness)
            with level.entered():
                results = loop.step([level.mapped(x) if flag else x for x, flag in zip(batches, flags)])
            return [level.stacked(x) for x in results]

        with self.outside():
            values = [self.stacked(x) if flag else self.unmapped(x) for x, flag in zip(operands, flags)]
            carries, sequences, constants = loop.parts(values)
            sequences = [x.transpose(0, 1) if flag else x for x, flag in zip(sequences, flags[loop.carries :])]
            slices = [layout_of(x.shape[1:], x.dtype, x.device) for x in sequences]
            graph = loops.captured(
                step, [*(x.layout.dense for x in carries), *slices, *(x.layout.dense for x in constants)]
            )
            mapped = loops.Loop.of(graph, loop.carries, loop.sequences, loop.length, loop.reverse)
            results = loops.run(mapped, [*carries, *sequences, *constants])
            results[loop.carries :] = [y.transpose(0, 1).contiguous() for y in results[loop.carries :]]
        return [self._result(y, layout, True) for y, layout in zip(results, loop.results())]

    # The rest is the enclosing level's business

    def feed(self, read: Callable[[], Any], layout: Layout) -> Any:
        with self.outside():
            return execute.runtime_value(read, layout.dtype, layout.device)

    def assume(self, read: Callable[[], Any]) -> Any:
        with self.outside():
            return execute.assume(read)

    def refuse(self, reason: str) -> None:
        if self.outer is not None:
            with self.outside():
                self.outer.refuse(reason)

    def reshaped(self, source: DispatchTensor, result: DispatchTensor) -> None:
        if self.outer is not None and not self.puts_off:
            self.outer.reshaped(self.unmapped(source), self.unmapped(result))

    def rebinds(self, tensor: DispatchTensor, values: DispatchTensor) -> bool:
        if type(tensor.storage) is not MappedStorage:
            raise UnsupportedError(f"{user_line()}: under vmap, .data cannot be set on a tensor from outside")
        return False

    @property
    def is_real(self) -> bool:  # type: ignore[override]
        return self.outer is None or self.outer.is_real

    @property
    def keeps_formulas(self) -> bool:  # type: ignore[override]
        return self.outer is None or self.outer.keeps_formulas
