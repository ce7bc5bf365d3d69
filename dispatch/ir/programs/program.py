"""A user's block program as a primitive: a kernel whose rows are programs and whose columns are a block's lanes.

As in Triton, the user writes what one program does to a block of elements. Tracing that gives stores in terms of two
variables, the program's number and the lane, which is already the IR of a row kernel. An access that cannot be proved
inside its tensor reports a fault at run time. `interpreter.py` gives the same primitive its NumPy form.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from dispatch import primitives as P
from dispatch.dtypes import DType, Scalar, int32
from dispatch.errors import IndexingError
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import FAULT, Form, Kernel, Store
from dispatch.ir.programs.interpreter import interpret
from dispatch.ir.values import TRUE, both, compute, const
from dispatch.primitives.base import Result

_FARTHEST = (1 << 18) - 1  # the largest overrun that a fault code can hold, in the bits above its site and sign


@dataclass(frozen=True, eq=False)
class Combiner:
    """A user's function of two values, as an expression of `values.parameter(0)` and `values.parameter(1)`."""

    body: Expr
    identity: Scalar


@dataclass(frozen=True, eq=False)
class Access:
    """A load or store, which must stay inside the argument `name` wherever `mask` holds."""

    name: str
    size: int
    index: Expr  # an int64 value
    mask: Expr
    inside: Expr
    line: str

    def error(self, kernel: str, index: object) -> IndexingError:
        return IndexingError(
            f"{self.line}: kernel {kernel} used index {index} of {self.name}, which has {self.size} elements; "
            "nothing was touched there. Pass a mask that leaves it out"
        )


@dataclass(frozen=True, eq=False)
class Output:
    name: str
    buffer: Buffer
    fill: Scalar | None


class Program(P.Primitive):
    """One specialisation of a user's kernel. Its result is its outputs of one dtype, laid end to end."""

    def __init__(
        self,
        name: str,
        grid: Expr,
        lane: Expr,
        inputs: list[Buffer],
        outputs: list[Output],
        stores: list[Store],
        accesses: list[Access],
    ) -> None:
        super().__init__(name, "input", "dtype device", self._rule, None)
        self.grid, self.lane, self.inputs, self.outputs = grid, lane, inputs, outputs
        self.stores, self.accesses = stores, accesses
        self.arguments: dict[str, Any] = {}
        self.numpy = lambda *args: interpret(self, args[:-2], args[-2], checking=False)

    def offsets(self, dtype: DType) -> tuple[dict[Buffer, int], int]:
        """Where each output of this dtype starts in the result, and the result's size."""
        starts, size = {}, 0
        for output in self.outputs:
            if output.buffer.dtype is dtype:
                starts[output.buffer], size = size, size + output.buffer.size
        return starts, size

    @cached_property
    def places(self) -> list[tuple[DType, int]]:
        """Each output's dtype, and where it starts in the result of that dtype."""
        return [(out.buffer.dtype, self.offsets(out.buffer.dtype)[0][out.buffer]) for out in self.outputs]

    @cached_property
    def has_float_atomics(self) -> bool:
        return any(store.atomic and store.value.dtype.is_floating_point for store in self.stores)

    def _rule(self, *arguments: Any) -> Result:
        *operands, dtype, device = arguments
        return Result((self.offsets(dtype)[1],), dtype, tuple(x.dtype for x in operands), device)

    @cached_property
    def _fault(self) -> list[Store]:
        """One store for all the accesses that are not known to be inside."""
        code = const(0, int32)
        for access in self.accesses:
            if not set(values.conditions(access.inside)) <= set(values.conditions(access.mask)):
                code = compute(P.maximum, code, self._code(access))
        if code.op == "const":
            return []
        worst = values.reduce(P.maximum, self.lane, code)
        return [Store(FAULT, ix.as_index(0), worst, compute(P.lt, const(0, int32), worst))]

    def _code(self, access: Access) -> Expr:
        def explain(code: int) -> Exception:
            distance, negative = code >> P.SITE_BITS + 1, code >> P.SITE_BITS & 1
            index = -1 - distance if negative else access.size + distance
            return access.error(self.name, f"{index} or beyond" if distance == _FARTHEST else index)

        site = P.access_site(f"{self.name} {access.name} {access.size} {access.line}", explain)
        wide = access.index.dtype
        negative = compute(P.lt, access.index, const(0, wide))
        before, after = (
            compute(P.sub, const(-1, wide), access.index),
            compute(P.sub, access.index, const(access.size, wide)),
        )
        distance = values.cast(
            compute(P.minimum, compute(P.where, negative, before, after), const(_FARTHEST, wide)), int32
        )
        tag = compute(P.where, negative, const(site | 1 << P.SITE_BITS, int32), const(site, int32))
        code = compute(P.add, compute(P.mul, distance, const(2 << P.SITE_BITS, int32)), tag)
        return compute(P.where, both(access.mask, compute(P.ne, access.inside, TRUE)), code, const(0, int32))

    def kernels(self, fetchers: list[Any], out: Buffer) -> list[Kernel]:
        """Kernels that read the inputs through `fetchers` and store the outputs of `out`'s dtype."""
        starts, _ = self.offsets(out.dtype)
        fills = [
            _fill(out, starts[output.buffer], output.buffer.size, output.fill)
            for output in self.outputs
            if output.buffer in starts and output.fill is not None and output.buffer.size
        ]
        stores = [
            s._replace(buffer=out, address=ix.add(s.address, starts[s.buffer]))
            for s in self.stores
            if s.buffer in starts
        ]
        if out.dtype is self.outputs[0].buffer.dtype:  # once, however many dtypes there are
            stores += [store for store in self.stores if store.buffer is FAULT] + self._fault
        return [*fills, self._kernel(stores, dict(zip(self.inputs, fetchers)))] if stores else fills

    def _kernel(self, stores: list[Store], sources: dict[Buffer, Any]) -> Kernel:
        kernel = Kernel(Form.ROWS, (self.grid,), tuple(stores), self.lane, amends=True)
        if any(expr.op == "running" for expr in kernel.exprs):
            kernel = replace(kernel, form=Form.SERIAL)
        kernel = kernel.substituted({}, lambda e: sources[e.data](*e.args) if e.op == "load" else e)
        # An input that is fused in may turn out to be the same in every lane.
        counted = [
            for_each_lane(new, self.lane) if _varies_along(old, self.lane) else new
            for old, new in zip(stores, kernel.stores, strict=True)
        ]
        return replace(kernel, stores=tuple(counted))


def for_each_lane(store: Store, lane: Expr) -> Store:
    """A store as if every lane made it. A lane-invariant atomic add runs once, so its value is scaled by the lanes."""
    if store.atomic is not P.add or _varies_along(store, lane):
        return store
    return store._replace(value=compute(P.mul, store.value, const(ix.extent(lane), store.value.dtype)))


def _varies_along(store: Store, lane: Expr) -> bool:
    return any(expr.free & lane.free for expr in (store.address, store.value, store.mask))


def _fill(out: Buffer, start: int, size: int, value: Scalar) -> Kernel:
    i = ix.var("i", size)
    return Kernel(Form.MAP, (i,), (Store(out, ix.add(i, start), const(value, out.dtype)),))
