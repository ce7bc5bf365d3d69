"""One call as a rule sees it: how to read its operands, and how sizes enter its kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from dispatch import primitives as P
from dispatch.ir import index as ix
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import Form, Kernel, Store
from dispatch.ir.values import TRUE, both, cast
from dispatch.layout import Layout, Shape, broadcast_strides, collapse

Fetch = Callable[[Expr, Expr], Expr]
"""From an address relative to an operand's first element, and a mask, to the element."""


class Sizes:
    """How sizes and strides enter a kernel: here, as constants."""

    fixed = True

    def __call__(self, n: int) -> ix.Index:
        return n

    def address(self, index: Expr, shape: Shape, strides: Shape) -> Expr:
        """Where the element at a row-major position lies."""
        return _fixed_address(index, shape, strides)


@lru_cache(maxsize=1 << 12)
def _fixed_address(index: Expr, shape: Shape, strides: Shape) -> Expr:
    runs = collapse(shape, strides) if all(shape) else []
    return ix.linear(zip(ix.unravel(index, [n for n, _ in runs]), [stride for _, stride in runs]))


@dataclass(frozen=True)
class Site:
    """One call being lowered. Each of `sources` fetches a tensor operand, or is a number's expression."""

    call: P.Call
    sources: Sequence[Fetch | Expr]
    size: Sizes
    mask: Expr = TRUE
    tf32: bool = False  # whether a float32 matmul may round its operands to TF32

    def layout(self, position: int) -> Layout:
        return self.call.layout(position)

    def read(self, position: int, *groups: tuple[Expr, Iterable[int]], shape: Shape | None = None) -> Expr:
        """An element of an operand, broadcast to `shape`. Each group is a row-major position in some dimensions."""
        source = self.sources[position]
        if isinstance(source, Expr):
            return source
        layout = self.layout(position)
        shape = layout.shape if shape is None else shape
        return cast(
            source(self.address(shape, broadcast_strides(layout, shape), groups), self.mask), self.call.dtypes[position]
        )

    def whole(self, at: Expr) -> Expr:
        """The element of the first operand, which is shaped like the result, at a row-major position."""
        return self.read(0, (at, range(self.call.result.ndim)))

    def address(self, shape: Shape, strides: Shape, groups: Iterable[tuple[Expr, Iterable[int]]]) -> Expr:
        parts = []
        for index, chosen in groups:
            if dims := list(chosen):
                parts.append(self.size.address(index, tuple(shape[d] for d in dims), tuple(strides[d] for d in dims)))
        return parts[0] if len(parts) == 1 else ix.add(*parts)

    def where(self, mask: Expr) -> Site:
        return replace(self, mask=both(self.mask, mask))

    def var(self, name: str, extent: int) -> Expr:
        return ix.var(name, self.size(extent))

    def map(self, out: Buffer, value: Callable[[Expr], Expr]) -> Kernel:
        """The kernel that stores `value(position)` everywhere."""
        i = self.var("i", out.size)
        return Kernel(Form.MAP, (i,), (Store(out, ix.normal(i), value(ix.normal(i))),))

    def rows(self, out: Buffer, length: int, value: Callable[[Site, Expr, Expr], Expr]) -> Kernel:
        """The kernel that stores `value(site, position, column)`, which reduces over `column`, of this length."""
        row, column = self.var("row", out.size), self.var("column", length)
        store = Store(out, ix.normal(row), cast(value(self, ix.normal(row), column), out.dtype))
        return Kernel(Form.ROWS, (row,), (store,), column)
