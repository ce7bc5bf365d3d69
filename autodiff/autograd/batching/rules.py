"""How each primitive runs for all examples at once. Gradients need no rules, since they are made of primitives."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.functions.arguments import require
from autodiff.functions.creation import empty, ones
from autodiff.functions.shapes import stack
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.layout import Layout
from dispatch.primitives.routines import Routine

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


class Batch(NamedTuple):
    """A primitive's call for one example, and its operands. `flags` marks those with a leading batch dimension."""

    size: int
    call: P.Call
    operands: list[Any]
    flags: list[bool]

    def run(self, operands: Any, *attrs: Any) -> Tensor:
        return execute.run(self.call.primitive, operands, attrs)

    def stacked(self) -> list[Tensor]:
        """Every operand, with the examples first."""
        return [x if flag else x.expand(self.size, *x.shape) for x, flag in zip(self.operands, self.flags)]

    def aligned(self) -> list[Any]:
        """The operands, such that broadcasting from the right leaves the examples first."""
        rank = self.call.result.ndim + 1
        return [
            x.reshape(self.size, *[1] * (rank - x.ndim), *x.shape[1:]) if flag and x.ndim < rank else x
            for x, flag in zip(self.operands, self.flags)
        ]


def batched(batch: Batch) -> Tensor:
    """The results of all examples, row-major."""
    kinds = (batch.call.primitive, *type(batch.call.primitive).__mro__)
    return next((RULES[kind] for kind in kinds if kind in RULES), _one_by_one)(batch).contiguous()


def _elementwise(batch: Batch) -> Tensor:
    """In type promotion a 0-d operand yields to the others, and must still do so now that it has a batch dimension."""
    call, operands = batch.call, batch.aligned()
    if not any(flag and x.ndim == 1 for x, flag in zip(batch.operands, batch.flags)):
        return batch.run(operands)
    converted = [
        execute.copy(x, dtype) if getattr(x, "dtype", dtype) is not dtype else x
        for x, dtype in zip(operands, call.dtypes)
    ]
    return batch.run(converted).to(call.result.dtype)


def _as_it_is(batch: Batch) -> Tensor:
    return batch.run(batch.stacked(), *batch.call.attrs)


def _along_a_dimension(batch: Batch) -> Tensor:
    return batch.run(batch.stacked(), batch.call.attrs[0] + 1)


def _reduction(batch: Batch) -> Tensor:
    return batch.run(batch.operands, tuple(dim + 1 for dim in batch.call.attrs[0]))


def _check_argument(batch: Batch) -> Tensor:
    require(batch.operands[0], "under vmap, an example has invalid values, such as NaN or a negative probability")
    return _nothing(batch)


def _nothing(batch: Batch) -> Tensor:
    return empty(batch.size, *batch.call.result.shape, dtype=batch.call.result.dtype, device=batch.call.result.device)


def _full(batch: Batch) -> Tensor:
    result = batch.call.result
    return execute.copy(batch.aligned()[0].expand(batch.size, *result.shape), result.dtype)


def _pad(batch: Batch) -> Tensor:
    (a, value), (padding,) = batch.operands, batch.call.attrs
    if not batch.flags[1]:
        return batch.run((a, value), ((0, 0, 0), *padding))
    is_inside = batch.run((ones(batch.call.layout(0).shape, dtype=dtypes.bool, device=a.device), False), padding)
    padded = batch.run((batch.stacked()[0], 0), ((0, 0, 0), *padding))
    return padded.where(is_inside, batch.aligned()[1].to(a.dtype))


def _matmul(batch: Batch) -> Tensor:
    a, b = batch.aligned()
    if b.ndim == 2:  # a weight that the examples share meets all their rows in one product
        return batch.run((a.flatten(0, -2), b)).reshape(*a.shape[:-1], b.shape[1])
    return batch.run((a, b))


def _routine(batch: Batch) -> Tensor:
    return _as_it_is(batch) if batch.call.primitive.takes_batches else _one_by_one(batch)  # type: ignore[attr-defined]


def _one_by_one(batch: Batch) -> Tensor:
    """For a user's kernel, of which nothing is known."""

    def example(n: int) -> Tensor:
        operands = [x[n] if flag else x for x, flag in zip(batch.operands, batch.flags)]
        wanted = [isinstance(layout, Layout) and layout.contiguous for layout in batch.call.operands]
        return batch.run([x.contiguous() if dense else x for x, dense in zip(operands, wanted)], *batch.call.attrs)

    return stack([example(n) for n in range(batch.size)]) if batch.size else _nothing(batch)


RULES: dict[Any, Callable[[Batch], Tensor]] = {
    P.Elementwise: _elementwise,
    P.Reduction: _reduction,
    Routine: _routine,
    P.check_argument: _check_argument,
    P.full: _full,
    P.pad: _pad,
    P.matmul: _matmul,
    **dict.fromkeys((P.cast, P.argsort, P.check_range, P.check_divisor, P.check_probable), _as_it_is),
    **dict.fromkeys((P.concat, P.gather, P.scatter, P.scatter_add, P.cumsum, P.cummax), _along_a_dimension),
}


# A shared weight's gradient is a sum over the examples. These functions give that sum without its terms, which together
# would be as large as the weight times the batch.


def _joined(x: Tensor, dim: int) -> Tensor:
    """The examples, end to end along one of their own dimensions."""
    return x.movedim(0, dim).flatten(dim, dim + 1)


def _total_of_matmuls(batch: Batch) -> Tensor:
    a, b = batch.stacked()
    return batch.run((_joined(a, a.ndim - 2), _joined(b, b.ndim - 3)))


def _total_of_scatters(batch: Batch) -> Tensor:
    (dim,), (_, index, source), a = batch.call.attrs, batch.stacked(), batch.operands[0]
    start = a.sum(0) if batch.flags[0] else a * batch.size
    return batch.run((start, _joined(index, dim), _joined(source, dim)), dim)


TOTALS: dict[P.Primitive, Callable[[Batch], Tensor]] = {P.matmul: _total_of_matmuls, P.scatter_add: _total_of_scatters}
