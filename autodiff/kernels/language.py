"""What a kernel's function may call."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from autodiff.kernels import tracing
from autodiff.kernels.blocks import Block, any_lanes, computed, index_of, mistake
from autodiff.kernels.tracing import Pointer, recording
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import DType, Scalar
from dispatch.execute import as_number
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Expr, walk
from dispatch.ir.kernel import FAULT, Store
from dispatch.ir.programs.program import Access, Combiner, for_each_lane
from dispatch.wording import user_line

__all__ = [
    "abs", "arange", "associative_scan", "atomic_add", "atomic_max", "atomic_min", "ceil", "cos", "cumsum",
    "debug_print", "erf", "exp", "expm1", "floor", "load", "log", "log1p", "max", "maximum", "min", "minimum",
    "num_programs", "program_id", "reduce", "sigmoid", "sin", "sqrt", "store", "sum", "tanh", "where",
]  # fmt: skip

MOST_LANES = 1 << 16
Value = Block | Scalar


def program_id() -> Block:
    """Which point of the grid this is, from 0."""
    return Block(values.value_of(recording().grid))


def num_programs() -> int:
    """The size of the grid."""
    return ix.extent(recording().grid)


def arange(start: int, end: int | None = None) -> Block:
    """A block of consecutive integers. All of a kernel's blocks have one length."""
    start, end = (0, start) if end is None else (start, end)
    if type(start) is not int or type(end) is not int or not 0 < end - start <= MOST_LANES:
        raise mistake(f"arange takes constant integers, for 1 to {MOST_LANES} lanes; loop over a longer run")
    current, lane = recording(), ix.var("column", end - start)
    if current.lane is not None and current.lane is not lane:
        earlier = ix.extent(current.lane)
        raise mistake(f"this block has {end - start} lanes, but an earlier one has {earlier}; use one length")
    current.lane = lane
    return Block(values.value_of(lane), has_lanes=True) + start


def _value(x: Any, dtype: DType) -> Expr:
    if isinstance(x, Block):
        return values.cast(x.value, dtype)
    if not isinstance(x, numbers.Real):
        raise mistake(f"expected a block or a number, not a {type(x).__name__}")
    return values.const(as_number(x, "kernel"), dtype)


def _mask(mask: Any) -> Expr:
    if mask is not None and not (isinstance(mask, bool) or (isinstance(mask, Block) and mask.dtype is dtypes.bool)):
        shown = mask.dtype.name if isinstance(mask, Block) else repr(mask)
        raise mistake(f"a mask must be bool, not {shown}; compare it, as in i < n")
    return values.TRUE if mask is None else _value(mask, dtypes.bool)


def _place(pointer: Any, index: Any, mask: Any, writing: bool) -> tuple[Expr, Expr]:
    """An address, and where it is both wanted and inside the argument."""
    if not isinstance(pointer, Pointer):
        raise mistake(f"expected one of the kernel's tensor arguments, not a {type(pointer).__name__}")
    if pointer.writable != writing:
        raise mistake(
            f"{pointer.name} is an {'input, so it cannot be written' if writing else 'output, so it cannot be read'}"
        )
    if not (type(index) is int or (isinstance(index, Block) and index.dtype.category is dtypes.Category.INTEGER)):
        raise mistake(f"an index into {pointer.name} must be an integer; convert it with .to(autodiff.int64)")
    wanted, size, position = _mask(mask), pointer.numel(), _value(index, dtypes.int64)
    if (address := index_of(index)) is not None:
        inside = values.below(address, size)
    else:
        address, wide = ix.lookup(position, size or 1), Block(position)
        inside = ((wide >= 0) & (wide < size)).value
    recording().accesses.append(Access(pointer.name, size, position, wanted, inside, user_line()))
    return address, wanted if wanted is inside else values.both(wanted, inside)


def load(pointer: Pointer, index: Value, mask: Block | None = None, other: Value | None = None) -> Block:
    """Elements of an input. Where `mask` is false they are `other`, which a masked load must give."""
    if mask is not None and other is None:
        raise mistake("a masked load must say what the other lanes hold, as in other=0, or other=-inf before a max")
    address, where = _place(pointer, index, mask, False)
    element = values.load(pointer.buffer, address, where)
    if other is not None:
        element = values.compute(P.where, _mask(mask), element, _value(other, pointer.dtype))
    return Block(element, any_lanes(index, mask, other))


def store(pointer: Pointer, index: Value, value: Value, mask: Block | None = None) -> None:
    """Write elements of an output, converted to its dtype."""
    address, where = _place(pointer, index, mask, True)
    recording().stores.append(Store(pointer.buffer, address, _value(value, pointer.dtype), where))


def _atomic(combine: P.Elementwise, name: str) -> Callable[..., None]:
    def atomic(pointer: Pointer, index: Value, value: Value, mask: Block | None = None) -> None:
        address, where = _place(pointer, index, mask, True)
        if pointer.dtype.itemsize < 4 or not pointer.filled:
            raise mistake(f"{name} needs an output of 32 or 64 bits with a fill value, as in Like(x, fill=0)")
        current, made = recording(), Store(pointer.buffer, address, _value(value, pointer.dtype), where, combine)
        lane = current.lane if any_lanes(index, value, mask) else None
        current.stores.append(made if lane is None else for_each_lane(made, lane))

    atomic.__name__, atomic.__doc__ = name, f"Combine values into an output by {combine.name}, safely from many lanes."
    return atomic


atomic_add = _atomic(P.add, "atomic_add")
atomic_max = _atomic(P.maximum, "atomic_max")
atomic_min = _atomic(P.minimum, "atomic_min")


def debug_print(label: str, value: Block, mask: Block | None = None) -> None:
    """Print `label[position] = value` for each lane of each program, in no fixed order."""
    current = recording()
    shown = _value(value, value.dtype.computed if isinstance(value, Block) else dtypes.float32)
    lanes = [current.lane] if current.lane is not None and current.lane.free & shown.free else []
    current.stores.append(Store(FAULT, ix.ravel([current.grid, *lanes]), shown, _mask(mask), label=str(label)))


def where(condition: Block, a: Value, b: Value) -> Block:
    """`a` where the condition holds, else `b`."""
    return computed(P.where, Block(_mask(condition), any_lanes(condition)), a, b)


def _elementwise(primitive: P.Elementwise) -> Callable[..., Block]:
    def function(*operands: Value) -> Block:
        if len(operands) != len(primitive.operands):
            raise mistake(f"{primitive.name} takes {len(primitive.operands)} values, not {len(operands)}")
        return computed(primitive, *operands)

    function.__name__, function.__doc__ = primitive.name, f"As `autodiff.{primitive.name}`, on blocks."
    return function


abs, floor, ceil, sqrt, sin, cos = map(_elementwise, (P.abs, P.floor, P.ceil, P.sqrt, P.sin, P.cos))
exp, expm1, log, log1p, tanh, erf = map(_elementwise, (P.exp, P.expm1, P.log, P.log1p, P.tanh, P.erf))
sigmoid, maximum, minimum = map(_elementwise, (P.sigmoid, P.maximum, P.minimum))


def _along_lanes(build: Callable[[Any, Expr, Expr], Expr], block: Any, combine: Any, identity: Scalar = 0) -> Block:
    """16-bit floats are combined in float32, and bools as integers by the built-in sum."""
    current = recording()
    if current.lane is None or not isinstance(block, Block):
        raise mistake("only a block can be reduced or scanned; make one from arange()")
    dtype = dtypes.int64 if combine is P.add and not block.dtype.is_floating_point else block.dtype.computed
    if not isinstance(combine, P.Elementwise):
        tracing.active.recording = None
        try:
            body = _value(combine(Block(values.parameter(0, dtype)), Block(values.parameter(1, dtype))), dtype)
        finally:
            tracing.active.recording = current
        if any(expr.op in ("var", "load") for expr in walk([body])):
            raise mistake("a combining function may use only its two arguments and constants")
        if not isinstance(identity, numbers.Real):
            raise mistake(f"an identity must be a constant number, not a {type(identity).__name__}")
        combine = Combiner(body, as_number(identity, "kernel"))
    return Block(build(combine, current.lane, values.cast(block.value, dtype)), build is values.running)


def reduce(block: Block, combine: Callable[[Block, Block], Block], identity: Scalar) -> Block:
    """One value from a block. `combine` must be associative and commutative, with `identity` as its identity."""
    return _along_lanes(values.reduce, block, combine, identity)


def associative_scan(block: Block, combine: Callable[[Block, Block], Block], identity: Scalar) -> Block:
    """Each lane combined with all those before it. `combine` must be associative."""
    return _along_lanes(values.running, block, combine, identity)


def sum(block: Block) -> Block:
    """The sum of a block's lanes."""
    return _along_lanes(values.reduce, block, P.add)


def max(block: Block) -> Block:
    """The greatest of a block's lanes."""
    return _along_lanes(values.reduce, block, P.maximum)


def min(block: Block) -> Block:
    """The least of a block's lanes."""
    return _along_lanes(values.reduce, block, P.minimum)


def cumsum(block: Block) -> Block:
    """The running sum along a block."""
    return _along_lanes(values.running, block, P.add)
