"""Under `vmap` a tensor has one example's shape and strides. Its storage says where the other examples lie."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dispatch.errors import UnsupportedError
from dispatch.layout import Layout, layout_of
from dispatch.storages import pending
from dispatch.tensor import DispatchTensor, Storage, new_tensor

if TYPE_CHECKING:
    from autodiff.autograd.batching.level import Level
    from autodiff.tensor_class import Tensor


def _of_the_outer(name: str) -> Any:
    """A write inside or outside `vmap` must show on both sides, as a backward pass checks for it."""
    return property(
        lambda self: getattr(self.outer, name) if self.outer else 0,
        lambda self, value: setattr(self.computed().outer, name, value),
    )


class MappedStorage(Storage):
    """Example `n` starts at `start + n * stride` in the `outer` storage, which is of the enclosing level.

    The stride is None for a value that all examples share, until a batched value is written to it.
    """

    __slots__ = ("compute", "level", "outer", "start", "stride", "total")
    writes, data_writes, loans = map(_of_the_outer, ("writes", "data_writes", "loans"))

    def __init__(self, level: Level, layout: Layout) -> None:
        self.level, self.layout, self.refusal = level, layout, None
        self.outer: Any = None
        self.start = 0
        self.stride: int | None = 0
        # Set for a deferred value: `compute` gives all examples, and `total` their sum without making them.
        self.compute: Callable[[], Tensor] | None = None
        self.total: Callable[[], Tensor] | None = None

    def hold(self, values: DispatchTensor, is_batched: bool) -> MappedStorage:
        """`values` is row-major."""
        self.outer, self.start, self.stride = values.storage, values.offset, self.layout.size if is_batched else None
        return self

    def computed(self) -> MappedStorage:
        if self.compute is not None:
            self.hold(self.compute(), is_batched=True)
            self.compute = self.total = None
        return self

    def showing(self, layout: Layout, offset: int) -> Tensor:
        """The enclosing level's view of what a tensor shows, with the examples first if they differ."""
        if self.computed().stride is not None:
            shape, strides = (self.level.size, *layout.shape), (self.stride or 0, *layout.strides)
            layout = layout_of(shape, layout.dtype, layout.device, strides)
        return new_tensor(self.outer, layout, self.start + offset if layout.size else 0)

    @property
    def actual(self) -> Storage:
        """A shared value may outlive the call, as a mask that a layer makes once does."""
        return self.outer.actual if self.stride is None and not (self.start or self.level.depth) else self

    @property
    def buffer(self) -> Any:
        if self.stride is None and not self.start:
            pending.settle(self.actual)  # lazy traces refer to `actual`, and the caller may write
            with self.level.outside() if self.level.is_innermost() else contextlib.nullcontext():
                return self.outer.buffer
        raise UnsupportedError(
            "vmap: this tensor has other values for each example, so it cannot be read, give a shape or decide an "
            "`if`. Choose between values with `where`, or return the tensor and read it outside"
            if self.level.depth
            else "this tensor was made inside vmap, and has no values outside; return it from the function"
        )


def is_per_example(x: Any) -> bool:
    """Whether `x` is a tensor that differs between the examples of any `vmap`."""
    storage = x.storage if isinstance(x, DispatchTensor) else None
    while isinstance(storage, MappedStorage):
        if storage.stride is not None:
            return True
        storage = storage.outer
    return False
